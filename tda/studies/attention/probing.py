"""The paper's figure 3: which properties a linear probe can predict from each head."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import joblib
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from tda.detectors.methods.linear.detector import Standardiser
from tda.encoder.settings import LENGTH_COLUMN, ColumnSettings
from tda.errors import UsageError
from tda.evaluation.metrics import compute_wilson_interval
from tda.io.storage import NotFound, join_uri
from tda.pipeline.options import InputSettings
from tda.pipeline.run import list_input_files
from tda.pipeline.state.fingerprint import hash_json
from tda.report.plots import HeatMap, plot_heat_maps
from tda.report.tables import Table
from tda.studies.attention.probing_files import ProbingExample, read_probing_file
from tda.studies.attention.probing_tasks import SPLITS, TASK_CATEGORIES, balance_examples, derive_tasks
from tda.studies.attention.settings import FIRST_WINDOW, SplitSizes
from tda.studies.results import StudyResult
from tda.studies.workspace import FeatureLookup, StudyWorkspace
from tda.text.cleanup import CleanText
from tda.workflows.extract.job import ExtractJob

_FAMILIES = {"heads": "Frozen output", "graph": "Graph features", "barcode": "Barcode features"}
_TREEBANK_PATTERNS = ("*.conllu*", "*.ptb*", "*.mrg*")
_C_VALUES = (0.01, 1.0)
_NOTE = (
    "Test accuracy in percent of the head that is best on validation. Counts such as h0_count and edges reveal a "
    "sentence's length, so compare each accuracy with that of the length alone."
)


def run_probing_study(
    workspace: StudyWorkspace,
    inputs: InputSettings,
    encoder: str,
    sizes: SplitSizes,
    task_names: Sequence[str],
    core_count: int | None,
) -> StudyResult:
    """Probe the tasks in `task_names`, or all tasks that `inputs` provide if it is empty."""
    tasks = _load_tasks(workspace, inputs, sizes, task_names)
    job = ExtractJob(encoder, None, FIRST_WINDOW, ColumnSettings(tuple(_FAMILIES)))
    features = workspace.extract_features(
        job, (example.sentence for examples in tasks.values() for example in examples)
    )
    metrics = {}
    for name, examples in tasks.items():
        cache_uri = join_uri(
            workspace.uri, "work", "probes", f"{hash_json([features.extraction.to_json(), examples])[:16]}.json"
        )
        with suppress(NotFound):
            metrics[name] = json.loads(workspace.storage.read(cache_uri)[0])
        if name not in metrics:
            workspace.on_step(f"Probing {name} on {len(examples):,} sentences.")
            metrics[name] = _evaluate_task(features, examples, core_count or joblib.cpu_count())
            workspace.storage.write(cache_uri, json.dumps(metrics[name]).encode())

    rows = [
        [
            name,
            TASK_CATEGORIES.get(name, ""),
            str(len(task["classes"])),
            " / ".join(f"{size:,}" for size in task["sizes"].values()),
            *(f"{100 * task[baseline]:.1f}" for baseline in ("majority", "length_alone")),
            *(f"{100 * task[family]['accuracy']:.1f} ({task[family]['head']})" for family in _FAMILIES),
        ]
        for name, task in metrics.items()
    ]
    header = ["Task", "Kind", "Classes", "Train / validation / test", "Majority", "Length alone", *_FAMILIES.values()]
    maps = {
        name: (
            task["majority"],
            [HeatMap(title, np.array(task[family]["by_head"])) for family, title in _FAMILIES.items()],
        )
        for name, task in metrics.items()
    }
    table = Table("Head-wise probing", header, rows, _NOTE)
    return StudyResult("probing", {"encoder": encoder, "tasks": metrics}, [table], plot_heat_maps(maps))


def _load_tasks(
    workspace: StudyWorkspace, inputs: InputSettings, sizes: SplitSizes, task_names: Sequence[str]
) -> dict[str, list[ProbingExample]]:
    """Return the balanced examples by task. A task file overrides the derived task that has the file's name."""
    inputs = replace(inputs, include=inputs.include or ("*", *_TREEBANK_PATTERNS))
    file_tasks: dict[str, list[ProbingExample]] = {}
    dependencies, trees = [], []
    for file in list_input_files(inputs, workspace.uri):
        content = read_probing_file(file, inputs.endpoint)
        dependencies += content.dependencies
        trees += content.trees
        if content.examples:
            file_tasks.setdefault(file.uri.rpartition("/")[2].partition(".")[0].lower(), []).extend(content.examples)
    available = derive_tasks(dependencies, trees, sizes) | file_tasks
    if missing := [name for name in task_names if name not in available]:
        raise UsageError(f"the inputs have no task {missing[0]!r}. They have: {', '.join(available) or 'none'}.")
    tasks = {}
    for name in task_names or available:
        if examples := balance_examples(
            (example for example in available[name] if CleanText(example.sentence).text), sizes
        ):
            tasks[name] = examples
        else:
            workspace.on_step(f"Skipping {name}: it needs two classes, and sentences of each class in each split.")
    if not tasks:
        raise UsageError("no task has sentences of each class in train, validation and test. Add sentences.")
    return tasks


def _evaluate_task(features: FeatureLookup, examples: Sequence[ProbingExample], core_count: int) -> dict[str, Any]:
    sentences = [example.sentence for example in examples]
    classes, labels = np.unique([example.label for example in examples], return_inverse=True)
    split_masks = [np.array([example.split == part for example in examples]) for part in SPLITS]
    encoder = features.extraction.encoder
    test_count = int(split_masks[-1].sum())
    task: dict[str, Any] = {
        "classes": classes.tolist(),
        "sizes": {part.name.lower(): int(rows.sum()) for part, rows in zip(SPLITS, split_masks, strict=True)},
        "majority": float(np.bincount(labels[split_masks[-1]]).max() / test_count),
        "length_alone": _fit_probe(features.load_matrix(sentences, [LENGTH_COLUMN]), labels, split_masks)[1],
    }
    with joblib.Parallel(core_count) as parallel:
        for family in _FAMILIES:
            matrix = features.load_matrix(sentences, features.extraction.columns.get_family_columns(family, encoder))
            by_head = np.split(matrix, encoder.layers * encoder.heads, axis=1)
            validation_accuracies, accuracies = np.array(
                parallel(joblib.delayed(_fit_probe)(head_values, labels, split_masks) for head_values in by_head)
            ).T
            best = int(validation_accuracies.argmax())
            task[family] = {
                "head": "L{}H{}".format(*divmod(best, encoder.heads)),
                "accuracy": float(accuracies[best]),
                "interval": compute_wilson_interval(float(accuracies[best]), test_count),
                "by_head": accuracies.reshape(encoder.layers, encoder.heads).tolist(),
            }
    return task


def _fit_probe(values: np.ndarray, labels: np.ndarray, split_masks: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the validation and test accuracies at the C that is best on validation."""
    train, *others = split_masks
    values = Standardiser.from_moments(values[train].mean(axis=0), values[train].std(axis=0))(values)
    model, accuracies = LogisticRegression(warm_start=True, tol=1e-3), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for c in _C_VALUES:
            is_correct = model.set_params(alpha=1 / c).fit(values[train], labels[train]).predict(values) == labels
            accuracies.append((float(is_correct[others[0]].mean()), float(is_correct[others[1]].mean())))
    return max(accuracies, key=lambda pair: pair[0])
