"""The paper's future work, on a smaller sample: other encoders, and other decoding methods."""

from collections.abc import Sequence

from tda.errors import UsageError
from tda.report.plots import plot_accuracy_points
from tda.report.tables import Table
from tda.studies.attention.data import StudyData
from tda.studies.attention.runner import ExperimentRunner
from tda.studies.attention.samples import DECODINGS
from tda.studies.attention.settings import METHOD_TITLES, ExperimentBudget
from tda.studies.attention.splits import StudySplits, remove_overlap, sample_balanced_pairs, split_samples
from tda.studies.results import ACCURACY_NOTE, StudyResult, format_accuracy, get_accuracy


def run_encoder_study(
    data: StudyData, budget: ExperimentBudget, methods: Sequence[str], encoders: Sequence[str]
) -> StudyResult:
    """Compare `encoders` on a sample of the main splits, so that cached texts and features are reused."""
    parts = zip(vars(data.splits).values(), budget.small_sizes, strict=True)
    splits = StudySplits(*(sample_balanced_pairs(part, size) for part, size in parts))
    metrics = {}
    for encoder in encoders:
        runner = ExperimentRunner(data.workspace, encoder, splits, budget)
        metrics[encoder] = {method: runner.evaluate_method(method, splits.test).to_json() for method in methods}
    short_names = [encoder.rpartition("/")[2] for encoder in metrics]
    names = short_names if len(set(short_names)) == len(short_names) else list(metrics)
    rows = [
        [METHOD_TITLES[method], *(format_accuracy(by_method[method]) for by_method in metrics.values())]
        for method in methods
    ]
    panels = {
        name: {METHOD_TITLES[method]: get_accuracy(method_metrics) for method, method_metrics in by_method.items()}
        for name, by_method in zip(names, metrics.values(), strict=True)
    }
    table = Table("Encoders", ["Method", *names], rows, f"{ACCURACY_NOTE} Texts: {splits}.")
    return StudyResult(
        "encoders", {"texts": splits.to_json(), "encoders": metrics}, [table], plot_accuracy_points(panels)
    )


def run_decoding_study(data: StudyData, budget: ExperimentBudget, methods: Sequence[str]) -> StudyResult:
    """Train on each decoding method, and test on each. Machine texts are generated if the inputs have none."""
    samples = data.ensure_machine_texts(DECODINGS, sum(budget.small_sizes))
    decodings = sorted({sample.decoding for sample in samples if sample.is_machine})
    if len(decodings) < 2:
        raise UsageError(
            f"the machine texts have only one decoding method, {decodings[0]!r}. Set each text's method in a column "
            '"decoding", or pass only human texts to have samples generated.'
        )
    splits = {
        name: split_samples([sample for sample in samples if sample.decoding in ("", name)], budget.small_sizes)
        for name in decodings
    }
    # All decoding methods share the human texts, so a text in any test split is excluded from every training split.
    test_samples = [sample for decoding_splits in splits.values() for sample in decoding_splits.test]
    metrics: dict[str, dict[str, dict[str, dict]]] = {method: {} for method in methods}
    for name, decoding_splits in splits.items():
        train, validation = (
            sample_balanced_pairs(remove_overlap(part, test_samples), len(part))
            for part in (decoding_splits.train, decoding_splits.validation)
        )
        splits[name] = StudySplits(train, validation, decoding_splits.test)
        runner = ExperimentRunner(data.workspace, data.encoder, splits[name], budget, test_samples)
        for method in methods:
            metrics[method][name] = {
                other: runner.evaluate_method(method, splits[other].test).to_json() for other in decodings
            }
    rows = [
        [METHOD_TITLES[method], name, *map(format_accuracy, tests.values())]
        for method, trained in metrics.items()
        for name, tests in trained.items()
    ]
    panels = {
        f"tested on {other}": {
            f"{METHOD_TITLES[method]}, trained on {name}": get_accuracy(tests[other])
            for method, trained in metrics.items()
            for name, tests in trained.items()
        }
        for other in decodings
    }
    sizes = " ".join(f"Texts of {name}: {decoding_splits}." for name, decoding_splits in splits.items())
    table = Table("Decoding methods", ["Method", "Trained on", *panels], rows, f"{ACCURACY_NOTE} {sizes}")
    metadata = {
        "encoder": data.encoder,
        "texts": {name: decoding_splits.to_json() for name, decoding_splits in splits.items()},
    }
    return StudyResult("decoding", metadata | {"methods": metrics}, [table], plot_accuracy_points(panels))
