"""The paper's figure 2: detectors that were trained on one generator, tested on others."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig

from tda.encoder.models.hub import from_pretrained
from tda.errors import UsageError
from tda.report.plots import plot_accuracy_lines
from tda.report.tables import Table
from tda.studies.attention.data import StudyData
from tda.studies.attention.runner import ExperimentRunner
from tda.studies.attention.samples import PURE, StudySample
from tda.studies.attention.settings import METHOD_TITLES, ExperimentBudget
from tda.studies.attention.splits import count_classes, remove_overlap, sample_balanced_pairs
from tda.studies.results import ACCURACY_NOTE, StudyResult, format_accuracy, format_class_sizes, get_accuracy

_TRAINING_GENERATOR_TITLE = "as in training"


def run_generator_study(
    data: StudyData, budget: ExperimentBudget, methods: Sequence[str], models: Sequence[str], inputs: Sequence[str]
) -> StudyResult:
    """Test on pure samples of `models` and on the machine texts of `inputs`, paired with the human test texts."""
    input_samples = data.read_machine_texts(inputs, budget.unseen_texts)
    for model in models:
        from_pretrained(AutoConfig, model)  # fail on an invalid model name before the long steps
    splits = data.splits
    humans = [sample for sample in splits.test if not sample.is_machine]
    required_count = min(budget.unseen_texts, len(humans))
    generated = [
        sample for model in models for sample in data.generate_samples(model, PURE, required_count, is_unseen=True)
    ]
    by_generator = _group_by_generator(
        remove_overlap([*generated, *input_samples], [*splits.train, *splits.validation])
    )
    unseen = {
        name: sample_balanced_pairs([*humans, *samples], budget.unseen_texts) for name, samples in by_generator.items()
    }
    if not unseen or not all(unseen.values()):
        raise UsageError(
            "an unseen generator has no test text that is absent from training and matches a human text's length. "
            "Pass more texts with --unseen, or set --unseen-models."
        )

    extra_samples = [sample for samples in unseen.values() for sample in samples]
    runner = ExperimentRunner(data.workspace, data.encoder, splits, budget, extra_samples)
    tests = {_TRAINING_GENERATOR_TITLE: splits.test} | unseen
    metrics = {
        method: {name: runner.evaluate_method(method, samples).to_json() for name, samples in tests.items()}
        for method in methods
    }
    sizes = {name: count_classes(samples) for name, samples in tests.items()}
    results: dict[str, Any] = {"encoder": data.encoder, "texts": splits.to_json(), "tests": sizes, "methods": metrics}
    rows = [[METHOD_TITLES[method], *map(format_accuracy, by_test.values())] for method, by_test in metrics.items()]
    rows.append(["Human + machine texts", *map(format_class_sizes, sizes.values())])
    lines = {METHOD_TITLES[method]: list(map(get_accuracy, by_test.values())) for method, by_test in metrics.items()}
    table = Table("Unseen generators", ["Method", *tests], rows, ACCURACY_NOTE)
    return StudyResult(
        "generators", results, [table], plot_accuracy_lines(lines, list(tests), "generator of the test texts")
    )


def _group_by_generator(samples: Sequence[StudySample]) -> dict[str, list[StudySample]]:
    """Group the pure `samples` by generator. A generator without any gets a group for each decoding method."""
    pure = {sample.generator for sample in samples if sample.decoding == PURE}
    groups = defaultdict(list)
    for sample in samples:
        name = sample.generator or "unnamed"
        if sample.generator not in pure:
            groups[f"{name}, {sample.decoding}"].append(sample)
        elif sample.decoding == PURE:
            groups[name].append(sample)
    return groups
