"""The paper's two experiments: classify human passages against a base model's, and against a fine-tuned model's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tda.corpus.documents import Document, write_documents
from tda.corpus.generate.finetune import finetune_generator
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.detectors.file import save_detector
from tda.detectors.methods.gcn.detector import GcnDetector
from tda.detectors.methods.gcn.fitting import GcnInputs, fit_gcn, score_stored_nodes
from tda.detectors.methods.settings import GcnSettings
from tda.encoder.models.pretrained import get_max_tokens, load_supported_config
from tda.encoder.settings import WindowSettings
from tda.errors import UsageError
from tda.evaluation.labels import Split, parse_split
from tda.evaluation.metrics import ConfusionMatrix
from tda.features.settings import MAX_TOKENS
from tda.io.storage import join_uri
from tda.report.corpus_statistics import corpus_statistics
from tda.report.plots import plot_accuracy_points, plot_learning_curves
from tda.report.tables import Table
from tda.studies.attention.runner import (
    ExperimentRunner,
    FittedMethod,
    build_tokenized_inputs,
    compute_sample_metrics,
)
from tda.studies.attention.samples import StudySample
from tda.studies.attention.settings import ExperimentBudget
from tda.studies.attention.splits import StudySplits, count_classes, get_labels, get_texts
from tda.studies.results import ACCURACY_NOTE, StudyResult, format_accuracy, format_class_sizes, get_accuracy
from tda.studies.token_graph.corpora import generate_continuations, partition_articles
from tda.studies.token_graph.settings import GCN_EDGES, GCN_STUDY_TITLES, GcnStudyDesign
from tda.studies.workspace import StudyWorkspace
from tda.workflows.extract.token_states import TokenStatesJob, open_stored_nodes

_MethodScores = dict[str, tuple[FittedMethod, np.ndarray]]  # by method, with the scores of the test split


def run_gcn_study(
    workspace: StudyWorkspace,
    articles: Sequence[Document],
    generator_articles: Sequence[Document],
    design: GcnStudyDesign,
) -> StudyResult:
    """Run both experiments. The generator is fine-tuned on `generator_articles`, or else on a subset of `articles`."""
    runner = _GcnExperimentRunner(
        workspace, design, _make_passage_window(design.encoder), _make_passage_window(design.gcn_encoder)
    )
    partition = partition_articles(articles, design.passages, generator_articles)
    human, tuned_model_uri = partition.passages[: design.passages], join_uri(workspace.uri, "generator")
    workspace.on_step(f"Human passages: {len(human):,}. Fine-tuning the generator on other articles.")
    tuning_result = finetune_generator(
        partition.articles,
        partition.passages,
        design.tuning,
        tuned_model_uri,
        workspace.endpoint,
        workspace.on_progress,
    )
    workspace.on_step(str(tuning_result))

    machine, dropped, corpora = {}, {"human": partition.dropped}, {}
    for name, model in {"base": design.tuning.model, "fine-tuned": tuned_model_uri}.items():
        workspace.on_step(f"Generating with the {name} model.")
        machine[name], dropped[name] = generate_continuations(
            workspace, partition.passages, model, name, design.sampling, len(human)
        )
        corpora[name] = _build_splits([*human, *machine[name]], dropped[name])
        uri = join_uri(workspace.uri, "corpora", f"{name}.jsonl")
        write_documents(uri, [*human, *machine[name]], ["prompt"], workspace.endpoint)
    statistics = corpus_statistics([*human, *(text for texts in machine.values() for text in texts)])
    for warning in statistics.warnings:
        workspace.on_step(f"Warning: {warning}")

    experiments = {name: runner.run_experiment(name, splits) for name, splits in corpora.items()}
    results = {
        "design": asdict(design),
        "generator": asdict(tuning_result),
        "dropped": dropped,
        "statistics": statistics.to_json(),
        "experiments": experiments,
    }
    tables = [_build_accuracy_table(experiments, design.methods), _build_size_table(corpora), *statistics.tables()]
    tables += [_build_dropped_table(dropped)] if any(dropped.values()) else []
    return StudyResult("gcn", results, tables, _plot_experiments(experiments))


@dataclass(frozen=True)
class _GcnExperimentRunner:
    workspace: StudyWorkspace
    design: GcnStudyDesign
    window: WindowSettings
    gcn_window: WindowSettings

    def run_experiment(self, name: str, splits: StudySplits) -> dict[str, Any]:
        workspace, methods = self.workspace, self.design.methods
        workspace.on_step(f"With the {name} model: {splits}.")
        gcn_scores = self._fit_networks(splits) if GCN_EDGES.keys() & methods else {}
        runner = ExperimentRunner(workspace, self.design.encoder, splits, ExperimentBudget(), window=self.window)
        metrics = {}
        for method in methods:
            fitted, scores = gcn_scores.get(method) or (
                runner.fit_method(method),
                runner.score_samples(method, splits.test),
            )
            directory = join_uri(workspace.uri, "detectors", f"{name}-{method}")
            save_detector(fitted.detector, directory, workspace.endpoint)
            metrics[method] = (
                compute_sample_metrics(scores, splits.test).to_json() | fitted.to_json() | {"detector": directory}
            )
            if fitted.curves:
                metrics[method]["curves"] = fitted.curves
        return {"sizes": splits.to_json()["sizes"], "methods": metrics}

    def _fit_networks(self, splits: StudySplits) -> _MethodScores:
        workspace, design = self.workspace, self.design
        text_tokenizer = LabelledTextTokenizer(
            design.gcn_encoder, self.gcn_window, window_splitter_class=GcnDetector.window_splitter_class
        )
        test_texts = text_tokenizer.tokenize_texts(get_texts(splits.test), get_labels(splits.test))
        job, gcn_scores = TokenStatesJob(design.gcn_encoder, None, self.gcn_window), {}
        with open_stored_nodes(workspace.process_texts(job, job.encoder, get_texts(splits.samples))) as store:
            for method in filter(GCN_EDGES.__contains__, design.methods):
                workspace.on_step(f'Fitting the method "{method}".')
                settings = GcnSettings(design.epochs, GCN_EDGES[method])
                inputs = build_tokenized_inputs(workspace, text_tokenizer, splits.train, splits.validation, settings)
                fitted = fit_gcn(GcnInputs(store=store, **vars(inputs)))
                gcn_scores[method] = (
                    FittedMethod(
                        fitted.detector, fitted.setting, len(splits.train), len(splits.validation), fitted.curves
                    ),
                    score_stored_nodes(fitted.detector, store, test_texts),
                )
        return gcn_scores


def _make_passage_window(encoder: str) -> WindowSettings:
    return WindowSettings(min(get_max_tokens(load_supported_config(encoder)), MAX_TOKENS), max_windows=1)


def _build_splits(documents: Sequence[Document], dropped: Counter[str]) -> StudySplits:
    samples = [
        StudySample(document.text, document.machine, document.group or "", parse_split(document.split or ""))
        for document in documents
    ]
    ordered = sorted(samples, key=lambda sample: sample.shuffle_key)
    parts = (Split.TRAIN, Split.VALIDATION, Split.TEST)
    splits = StudySplits(*([sample for sample in ordered if sample.split == part] for part in parts))
    if not all(all(count_classes(part).values()) for part in vars(splits).values()):
        causes = "".join(f"; dropped: {count:,} generated {reason}" for reason, count in dropped.most_common(1))
        raise UsageError(f"a split lacks a class: {splits}{causes}. Add articles in more groups, or raise --passages.")
    return splits


def _build_accuracy_table(experiments: Mapping[str, Any], methods: Sequence[str]) -> Table:
    rows = [
        [
            GCN_STUDY_TITLES[method],
            *(format_accuracy(experiment["methods"][method]) for experiment in experiments.values()),
        ]
        for method in methods
    ]
    return Table("Detection", ["Method", *experiments], rows, ACCURACY_NOTE)


def _build_size_table(corpora: Mapping[str, StudySplits]) -> Table:
    rows = [
        [name, *(format_class_sizes(count_classes(part)) for part in vars(splits).values())]
        for name, splits in corpora.items()
    ]
    return Table("Human + machine texts", ["Generator", "Train", "Validation", "Test"], rows)


def _build_dropped_table(dropped: Mapping[str, Counter[str]]) -> Table:
    reasons = dict.fromkeys(reason for counts in dropped.values() for reason, _ in counts.most_common())
    rows = [[reason, *(f"{counts[reason]:,}" for counts in dropped.values())] for reason in reasons]
    return Table("Dropped in cleaning", ["", *dropped], rows)


def _plot_experiments(experiments: Mapping[str, Any]) -> bytes:
    """Plot the networks' learning curves, or the accuracies if no network was trained."""
    panels = {name: experiment["methods"] for name, experiment in experiments.items()}
    rows = {
        f"{GCN_STUDY_TITLES[method]}: {name} model": (metrics["curves"], ConfusionMatrix(**metrics["confusion_matrix"]))
        for name, methods in panels.items()
        for method, metrics in methods.items()
        if "curves" in metrics
    }
    if rows:
        return plot_learning_curves(rows)
    return plot_accuracy_points(
        {
            name: {GCN_STUDY_TITLES[method]: get_accuracy(metrics) for method, metrics in methods.items()}
            for name, methods in panels.items()
        }
    )
