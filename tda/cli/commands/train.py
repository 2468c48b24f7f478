"""The commands that train, evaluate and calibrate a detector. Each accepts texts or the output of `tda extract`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.argument_types import (
    BaselineArgs,
    ExtractionArgs,
    LabelledInputArgs,
    LabelledReadingArgs,
    ModelArgs,
    ResourceArgs,
)
from tda.cli.command import TypedCommand
from tda.cli.commands.report import report_evaluation
from tda.cli.console import print_stdout
from tda.cli.label_mapping import print_label_mapping
from tda.detectors.methods.registry import DEFAULT_METHOD, METHOD_OPTIONS, METHODS
from tda.detectors.methods.settings import EDGE_TYPES

if TYPE_CHECKING:
    from tda.detectors.dataset import FeatureSource
    from tda.detectors.detector import Detector
    from tda.detectors.training import TrainResult
    from tda.workflows.extract.job import ExtractOptions
    from tda.workflows.train.run import TrainingInputs

_TRAINING = options.combine_options(
    click.option(
        "--method",
        type=click.Choice(list(METHODS)),
        default=DEFAULT_METHOD,
        help="Training method: topological features (linear), a shipped detector's recipe, a baseline, or the token "
        "graph (gcn). [default: linear]",
    ),
    options.add_baselines("Maximum epochs. [default: 3 for default and thorough, 2 for finetune, 100 for gcn]"),
    click.option(
        "--edges", type=click.Choice(EDGE_TYPES), help=f"Edge type of the graph for gcn. [default: {EDGE_TYPES[0]}]"
    ),
    options.add_integer("--seed", 0, "Random seed for the split and for training.", 0),
    options.LABELLED_READING,
    options.EXTRACTION,
    options.RESOURCES,
)
_INFERENCE = options.combine_options(options.LABELLED_READING, options.DETECTOR_MODELS, options.RESOURCES)


def _add_feature_cache(default: str) -> options.Decorator:
    return options.add_work(f"Cache directory for the extracted features. [default: {default}]")


@dataclass(frozen=True)
class _FeatureInputArgs(LabelledReadingArgs, ModelArgs, ResourceArgs):
    """Values that every command in this module has."""

    out: str


@dataclass(frozen=True)
class FlowArgs(_FeatureInputArgs, LabelledInputArgs, ExtractionArgs, BaselineArgs):
    method: str
    edges: str | None
    seed: int


@dataclass(frozen=True)
class TrainArgs(FlowArgs):
    work: str | None


@dataclass(frozen=True)
class CalibrateArgs(_FeatureInputArgs):
    detector: str | None
    work: str | None


@dataclass(frozen=True)
class EvaluateArgs(CalibrateArgs, LabelledInputArgs):
    pass


@click.command(cls=TypedCommand)
@options.LABELLED_INPUTS
@options.add_out("DETECTOR", "Output directory for the detector.")
@_add_feature_cache("DETECTOR.features")
@_TRAINING
def train(args: TrainArgs) -> None:
    """Train a detector, tune it and report metrics on held-out texts.

    An INPUT has the columns text and label (human or machine), or is the --out of `tda extract`.

    \b
    Example:
      tda train labelled.csv --out detector
      tda train --human essays/ --machine generated.jsonl --out detector
    """
    output_uri = argument_types.resolve_output_uri(args.out)
    _train_and_save(args, output_uri, args.work or f"{output_uri}.features")


@click.command(cls=TypedCommand)
@options.LABELLED_INPUTS
@options.add_out("DIR", "Output directory for extracted/, detector/, metrics.json and report.html.")
@_TRAINING
def flow(args: FlowArgs) -> None:
    """Extract, train and evaluate in one command.

    \b
    Example:
      tda flow s3://bucket/labelled --out s3://bucket/experiment
    """
    from tda.detectors.assessment import write_evaluation

    output_uri = argument_types.resolve_output_uri(args.out)
    result = _train_and_save(args, f"{output_uri}/detector", f"{output_uri}/extracted")
    write_evaluation(result.report, result.detector, output_uri, args.output_endpoint)
    _report_metrics(output_uri, args.output_endpoint)


@click.command(cls=TypedCommand)
@options.LABELLED_INPUTS
@options.add_detector()
@options.add_out("DIR", "Output directory for metrics.json and report.html.")
@_add_feature_cache("DIR/extracted")
@_INFERENCE
def evaluate(args: EvaluateArgs) -> None:
    """Evaluate a detector on labelled texts.

    Texts from the detector's training and validation splits are excluded, and counted.

    \b
    Example:
      tda evaluate test.jsonl --detector detector --out results
    """
    from tda.cli.tables import print_report
    from tda.detectors import assessment
    from tda.workflows.extract.job import ExtractOptions

    output_uri, detector = argument_types.resolve_output_uri(args.out), _load_selected_detector(args)
    sources = _get_feature_sources(args, args.work or f"{output_uri}/extracted", ExtractOptions.for_detector(detector))
    report = assessment.evaluate(detector, sources)
    assessment.write_evaluation(report, detector, output_uri, args.output_endpoint)
    print_report(report)
    _report_metrics(output_uri, args.output_endpoint)


@click.command(cls=TypedCommand)
@click.argument("inputs", nargs=-1, required=True, metavar="HUMAN_TEXTS...")
@options.add_detector()
@options.add_out("DETECTOR", "Output directory for the calibrated detector. May be the same as --detector.")
@_add_feature_cache("DETECTOR.features")
@_INFERENCE
def calibrate(args: CalibrateArgs) -> None:
    """Calibrate a detector's thresholds on your own human texts.

    \b
    Example:
      tda calibrate archive-2019/ --out calibrated
    """
    from tda.cli.tables import print_calibration
    from tda.detectors import training
    from tda.detectors.file import check_destination, save_detector
    from tda.workflows.extract.job import ExtractOptions

    output_uri, detector = argument_types.resolve_output_uri(args.out), _load_selected_detector(args)
    check_destination(output_uri, args.output_endpoint)
    work_directory, defaults = args.work or f"{output_uri}.features", ExtractOptions.for_detector(detector)
    sources = _get_feature_sources(args, work_directory, defaults, require_both_classes=False)
    report = training.calibrate(detector, sources)
    save_detector(report.detector, output_uri, args.output_endpoint)
    print_calibration(report)
    print_stdout(f"Detector: {output_uri}")


def _report_metrics(output_uri: str, endpoint: str | None) -> None:
    print_stdout(f"Metrics: {output_uri}/metrics.json")
    report_evaluation(output_uri, endpoint)


def _train_and_save(args: FlowArgs, output_uri: str, work_directory: str) -> TrainResult:
    """Train a detector with `args.method`, save it to `output_uri` and print its metrics."""
    from tda.cli.progress import make_step_logger
    from tda.cli.tables import print_training
    from tda.detectors.file import check_destination, save_detector
    from tda.detectors.training import TrainSettings
    from tda.workflows.train.run import train_detector

    check_destination(output_uri, args.output_endpoint)
    method = METHODS[args.method]
    option_values = {name: value for name in METHOD_OPTIONS if (value := getattr(args, name)) is not None}
    method.check_options(option_values)
    method_settings = method.build_settings(option_values)
    if args.families:
        args = replace(args, families=method.add_required_families(args.families))
    extra_families = ("external",) if args.external_classifier else ()
    settings = TrainSettings(args.families, args.seed, method=method.name, extra_families=extra_families)
    inputs = _prepare_extraction(args, work_directory)
    result = train_detector(inputs, settings, method_settings, option_values.keys(), make_step_logger(method.name))
    save_detector(result.detector, output_uri, args.output_endpoint)
    notes = (*result.report.notes, *_check_shortcuts(args, work_directory))
    result = replace(result, report=replace(result.report, notes=notes))
    if result.setting:
        print_stdout(f"Best setting on validation: {result.setting}.")
    print_training(result)
    _write_learning_curves(result, output_uri, args.output_endpoint)
    print_stdout(f"Detector: {output_uri}")
    return result


def _check_shortcuts(args: FlowArgs, work_directory: str) -> tuple[str, ...]:
    """Return the notes of the shortcut check. Inputs that are stored features have no text, and are omitted."""
    from tda.corpus.documents import convert_rows
    from tda.corpus.statistics.shortcut_check import build_shortcut_notes
    from tda.report.text import escape_unprintable
    from tda.workflows.extract.job import ExtractJob
    from tda.workflows.train.labelled import find_extractions, read_texts

    paths_by_label = {
        label: [path for path in paths if not find_extractions(path, label, args.endpoint)]
        for label, paths in args.get_paths_by_label().items()
    }
    work_output = argument_types.open_output(work_directory, ExtractJob.kind, args.output_endpoint)
    files = read_texts(paths_by_label, args.build_inputs(), work_output)
    return tuple(map(escape_unprintable, build_shortcut_notes(convert_rows(files))))


def _write_learning_curves(result: TrainResult, output_uri: str, endpoint: str | None) -> None:
    from tda.io.storage import get_storage, join_uri

    uri, storage = join_uri(output_uri, "gcn-learning.png"), get_storage(output_uri, endpoint)
    if not result.curves:
        storage.delete_files([uri])  # the stale plot of an overwritten detector
        return
    from tda.report.plots import plot_learning_curves

    storage.write(uri, plot_learning_curves({"GCN": (result.curves, result.report.overall.confusion)}))
    print_stdout(f"Learning curves and confusion matrix: {uri}")


def _load_selected_detector(args: CalibrateArgs) -> Detector:
    from tda.detectors.file import load_detector

    return load_detector(
        args.detector,
        args.output_endpoint,
        language_model=args.language_model,
        external_classifier=args.external_classifier,
    )


def _get_feature_sources(
    args: _FeatureInputArgs, work_directory: str, defaults: ExtractOptions, require_both_classes: bool = True
) -> list[FeatureSource]:
    """Return the features of the inputs. Inputs that are texts are first extracted into `work_directory`."""
    from tda.workflows.train.labelled import collect_features

    return collect_features(*_prepare_extraction(args, work_directory), defaults, require_both_classes)


def _prepare_extraction(args: _FeatureInputArgs, work_directory: str) -> TrainingInputs:
    """Print the label mapping, and return the inputs with the means to extract them into `work_directory`."""
    from tda.cli.job_runner import run_and_report
    from tda.workflows.extract.job import ExtractJob
    from tda.workflows.train.run import TrainingInputs

    work_output = argument_types.open_output(work_directory, ExtractJob.kind, args.output_endpoint)
    print_label_mapping(inputs := args.build_inputs(), work_output)
    runner = partial(run_and_report, resources=args.build_resources())
    return TrainingInputs(args.get_paths_by_label(), inputs, args.build_extract_options(), work_output, runner)
