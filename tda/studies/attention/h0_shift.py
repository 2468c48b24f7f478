"""The paper's section 6: how the H0 sum differs between the classes, and an ablation of cycles and H1."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from tda.encoder.models.bert import Encoder
from tda.encoder.plan import FeaturePlan
from tda.errors import UsageError
from tda.features.topology import compute_topology
from tda.report.plots import HeatMap, plot_distributions
from tda.report.tables import Table
from tda.studies.attention.columns import get_method_columns
from tda.studies.attention.data import StudyData
from tda.studies.attention.detection import describe_timing_hardware
from tda.studies.attention.runner import ExperimentRunner, compute_sample_metrics
from tda.studies.attention.samples import StudySample
from tda.studies.attention.settings import FIRST_WINDOW, ExperimentBudget
from tda.studies.attention.splits import StudySplits, count_classes, get_labels, get_texts
from tda.studies.results import ACCURACY_NOTE, StudyResult, format_accuracy, format_milliseconds

# Figure 4's head, and then the others of figure 5.
_PAPER_HEADS = ("L9H7", "L7H5", "L8H10", "L9H11", "L0H3", "L5H6")
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_ABLATION = {"all": "All features", "cheap": "Without cycles and H1"}


def run_h0_study(data: StudyData, budget: ExperimentBudget, timed_text_count: int) -> StudyResult:
    splits = data.splits
    # The sum has one bar per token, so across texts of all lengths it mostly measures length.
    full_splits = StudySplits(
        *([sample for sample in part if sample.token_count == FIRST_WINDOW.tokens] for part in vars(splits).values())
    )
    if not all(all(count_classes(part).values()) for part in vars(full_splits).values()):
        raise UsageError(f"each split needs human and machine texts of {FIRST_WINDOW.tokens} tokens. Add longer texts.")
    runner = ExperimentRunner(data.workspace, data.encoder, splits, budget)
    extraction = runner.features.extraction
    columns = get_method_columns("h0-sums", extraction)
    heads = [name.partition(".")[0] for name in columns]

    def load_sums(samples: Sequence[StudySample]) -> np.ndarray:
        return runner.features.load_matrix(get_texts(samples), columns).astype(np.float64)

    single_head = {
        name: _evaluate_single_head(heads, subset, *map(load_sums, vars(subset).values()))
        for name, subset in {"all_texts": splits, "full_windows": full_splits}.items()
    }
    values, is_machine = load_sums(full_splits.train), get_labels(full_splits.train)
    shifts = _compute_shifts(values, is_machine)
    all_heads = runner.evaluate_method("h0-sums", splits.test).to_json()
    ablation = _run_ablation(data, runner, timed_text_count)
    by_head = {
        head: {"shift": float(shift)}
        | {
            name: np.quantile(head_values[mask], _QUANTILES).tolist()
            for name, mask in (("human", ~is_machine), ("machine", is_machine))
        }
        for head, shift, head_values in zip(heads, shifts, values.T, strict=True)
    }
    results: dict[str, Any] = {
        "encoder": data.encoder,
        "texts": splits.to_json(),
        "one_head": single_head,
        "all_heads": all_heads,
    }
    results |= {"ablation": ablation, "quantiles": _QUANTILES, "heads": by_head}

    best_head = single_head["full_windows"]["chosen"]["head"]
    plotted_heads = dict.fromkeys(head for head in (best_head, *_PAPER_HEADS) if head in heads)
    panels = {head + " (chosen)" * (head == best_head): values[:, heads.index(head)] for head in plotted_heads}
    shift_map = HeatMap("machine - human, in deviations", shifts.reshape(-1, extraction.encoder.heads))
    plot = plot_distributions(panels, is_machine, "H0 sum of a full window", shift_map)
    return StudyResult("h0", results, [_build_sum_table(single_head, all_heads), _build_ablation_table(ablation)], plot)


def _evaluate_single_head(
    heads: list[str], splits: StudySplits, train: np.ndarray, validation: np.ndarray, test: np.ndarray
) -> dict[str, Any]:
    """Fit a threshold for each head on `train`, select a head on `validation`, and return its metrics on `test`."""
    mean, deviation = train.mean(axis=0), np.maximum(train.std(axis=0), 1e-9)
    models = [
        LogisticRegression().fit(column[:, None], get_labels(splits.train)) for column in ((train - mean) / deviation).T
    ]
    slopes, intercepts = np.array([(model.coef_[0, 0], model.intercept_[0]) for model in models]).T
    validation_scores, test_scores = (
        (values - mean) / deviation * slopes + intercepts for values in (validation, test)
    )
    accuracies = ((validation_scores > 0) == get_labels(splits.validation)[:, None]).mean(axis=0)
    head_indices = {"chosen": int(accuracies.argmax())}
    head_indices |= {"paper": heads.index(_PAPER_HEADS[0])} if _PAPER_HEADS[0] in heads else {}
    return {
        name: {"head": heads[index], "validation_accuracy": float(accuracies[index])}
        | compute_sample_metrics(test_scores[:, index], splits.test).to_json()
        for name, index in head_indices.items()
    }


def _compute_shifts(values: np.ndarray, is_machine: np.ndarray) -> np.ndarray:
    """Return Cohen's d of each column of `values`."""
    deviation = np.sqrt((values[is_machine].var(axis=0) + values[~is_machine].var(axis=0)) / 2)
    return (values[is_machine].mean(axis=0) - values[~is_machine].mean(axis=0)) / np.maximum(deviation, 1e-9)


def _run_ablation(data: StudyData, runner: ExperimentRunner, timed_text_count: int) -> dict[str, Any]:
    test = runner.splits.test
    is_correct, is_correct_ablated = (
        (runner.score_samples(method, test) > 0) == get_labels(test) for method in _ABLATION
    )
    losses = is_correct.astype(float) - is_correct_ablated
    margin = 1.96 * losses.std() / len(losses) ** 0.5
    topology = _measure_topology_milliseconds(data, runner, test[:timed_text_count]) if timed_text_count else {}
    return {
        "accuracy_lost": [float(losses.mean() + offset) for offset in (0, -margin, margin)],
        "timed_on": describe_timing_hardware() if timed_text_count else None,
        **{
            method: runner.evaluate_method(method, test).to_json()
            | {"milliseconds_per_text": runner.measure_milliseconds(method, timed_text_count)}
            | {"topology_milliseconds": topology.get(method)}
            for method in _ABLATION
        },
    }


@torch.inference_mode()
def _measure_topology_milliseconds(
    data: StudyData, runner: ExperimentRunner, samples: Sequence[StudySample]
) -> dict[str, float]:
    """Return each ablation's time per text for graph and barcode features, from precomputed maps, on one core."""
    encoder, extraction = Encoder(data.encoder), runner.features.extraction
    plans = {
        name: FeaturePlan(get_method_columns(name, extraction), encoder.identity, extraction.columns.features)
        for name in _ABLATION
    }
    tokens = data.text_tokenizer.tokenize_texts(get_texts(samples), get_labels(samples)).tokens
    seconds = np.zeros((len(samples) + 1, len(plans)))
    for iteration, sample_index in enumerate([0, *range(len(samples))]):  # the first iteration loads the kernels
        ids = torch.from_numpy(tokens.ids[sample_index, : tokens.lengths[sample_index]])[None].to(encoder.device)
        maps = [
            layer.maps[0].cpu().numpy()
            for layer in encoder.iter_layer_outputs(ids, None, encoder.identity.layers, False)
        ]
        for plan_index, plan in enumerate(plans.values()):
            started = time.perf_counter()
            for layer, layer_maps in zip(plan.layers, maps, strict=True):
                compute_topology(layer_maps, layer.feature_mask, plan.features)
            seconds[iteration, plan_index] = time.perf_counter() - started
    return dict(zip(plans, (1000 * seconds[1:].mean(axis=0)).tolist(), strict=True))


def _build_sum_table(single_head: dict[str, Any], all_heads: dict[str, Any]) -> Table:
    titles = {"chosen": "One head, chosen on validation", "paper": "The paper's head"}
    rows = [
        [
            f"{titles[name]}: {metrics['head']}",
            texts.replace("_", " "),
            format_accuracy(metrics),
            f"{metrics['auroc']:.3f}",
        ]
        for texts, by_head in single_head.items()
        for name, metrics in by_head.items()
    ]
    rows.append(["Every head's sum together", "all texts", format_accuracy(all_heads), f"{all_heads['auroc']:.3f}"])
    return Table("The H0 sum alone", ["Feature", "Texts", "Accuracy", "AUROC"], rows, ACCURACY_NOTE)


def _build_ablation_table(ablation: dict[str, Any]) -> Table:
    costs = ("topology_milliseconds", "milliseconds_per_text")
    rows = [
        [title, format_accuracy(ablation[method]), *(format_milliseconds(ablation[method][cost]) for cost in costs)]
        for method, title in _ABLATION.items()
    ]
    accuracy_loss = "{:.1f} points ({:.1f} to {:.1f})".format(*(100 * value for value in ablation["accuracy_lost"]))
    header = ["Features", "Accuracy", "Topology, ms per text on one core", "With the encoder, ms per text"]
    return Table("Dropping cycles and H1", header, rows, f"On the same texts, the accuracy lost is {accuracy_loss}.")
