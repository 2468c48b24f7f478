"""The paper's table 2: every method on one data set. The stored table has a column for each data set run so far."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from tda.encoder.device import get_device_name, select_device
from tda.errors import UsageError
from tda.io.storage import NotFound, join_uri
from tda.pipeline.state.fingerprint import hash_json
from tda.report.plots import plot_accuracy_points
from tda.report.tables import Table
from tda.studies.attention.data import StudyData
from tda.studies.attention.runner import ExperimentRunner
from tda.studies.attention.settings import METHOD_TITLES, ExperimentBudget
from tda.studies.results import (
    ACCURACY_NOTE,
    StudyResult,
    format_accuracy,
    format_class_sizes,
    format_milliseconds,
    get_accuracy,
)
from tda.studies.workspace import StudyWorkspace

STUDY_NAME = "detection"


def run_detection_study(
    data: StudyData, budget: ExperimentBudget, name: str, methods: Sequence[str], timed_text_count: int
) -> StudyResult:
    """Evaluate `methods` on the data set `name`. Stored results of other methods under `name` are kept."""
    workspace, splits = data.workspace, data.splits
    runner = ExperimentRunner(workspace, data.encoder, splits, budget)
    metadata = {"encoder": data.encoder, "texts": splits.to_json()}
    _load_results(workspace, name, metadata)
    metrics = {}
    for method in methods:
        directory = join_uri(workspace.uri, "detectors", f"{method}-{hash_json(name)[:8]}")
        runner.save_method(method, directory)
        metrics[method] = runner.evaluate_method(method, splits.test).to_json() | runner.fit_method(method).to_json()
        metrics[method]["detector"] = directory
    for method in methods:
        metrics[method]["milliseconds_per_text"] = runner.measure_milliseconds(method, timed_text_count)
        metrics[method]["timed_on"] = describe_timing_hardware() if timed_text_count else None

    results = _load_results(workspace, name, metadata)  # read again, as another run may have added to them
    metrics = results.get(name, {}).get("methods", {}) | metrics
    results[name] = metadata | {"methods": {method: metrics[method] for method in METHOD_TITLES if method in metrics}}
    panels = {
        title: {
            METHOD_TITLES[method]: get_accuracy(method_metrics) for method, method_metrics in result["methods"].items()
        }
        for title, result in results.items()
    }
    return StudyResult(
        STUDY_NAME, results, [_build_accuracy_table(results), _build_size_table(results)], plot_accuracy_points(panels)
    )


def _load_results(workspace: StudyWorkspace, name: str, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the stored results by data set. Raise if those of `name` have different `metadata`."""
    results: dict[str, Any] = {}
    with suppress(NotFound):
        results = json.loads(workspace.storage.read(join_uri(workspace.uri, f"{STUDY_NAME}.json"))[0])
    if name in results and any(results[name][key] != value for key, value in metadata.items()):
        raise UsageError(
            f'{workspace.uri} has results named "{name}" for other texts, sizes or another encoder. '
            "Pass another --name."
        )
    return results


def describe_timing_hardware() -> str:
    return f"{get_device_name(select_device())}, threads: {torch.get_num_threads()}"


def _build_accuracy_table(results: dict[str, Any]) -> Table:
    rows = []
    for method, title in METHOD_TITLES.items():
        if any(by_data_set := [result["methods"].get(method) for result in results.values()]):
            costs = (metrics["milliseconds_per_text"] for metrics in by_data_set if metrics and metrics["timed_on"])
            rows.append([title, *map(format_accuracy, by_data_set), format_milliseconds(next(costs, None))])
    note = f"{ACCURACY_NOTE} Times are from the first data set that was timed."
    return Table("Detection", ["Method", *results, "ms per text"], rows, note)


def _build_size_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            *map(format_class_sizes, result["texts"]["sizes"].values()),
            "; ".join(result["texts"]["machine_texts"]),
        ]
        for name, result in results.items()
    ]
    return Table("Human + machine texts", ["Set", "Train", "Validation", "Test", "Machine texts by"], rows)
