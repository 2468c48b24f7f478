"""The `tda scan` and `tda extract` commands, which stream a corpus through the pipeline."""

import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.argument_types import ExtractionArgs, IncrementalArgs, LabelledReadingArgs, ModelArgs, ResourceArgs
from tda.cli.command import TypedCommand
from tda.cli.console import print_stderr, print_stdout
from tda.errors import UsageError

if TYPE_CHECKING:
    from tda.pipeline.job import Job
    from tda.pipeline.options import InputSettings
    from tda.pipeline.state.store import StateFile
    from tda.workflows.scan.job import ScanOptions


@dataclass(frozen=True)
class ScanArgs(IncrementalArgs, ModelArgs, ResourceArgs):
    out: str
    detector: str | None
    fpr: float | None
    fail_above: float | None
    upgrade: bool


@click.command(cls=TypedCommand)
@options.INPUTS
@options.add_out("DIR", "Output directory for scores/*.parquet, report.html and runs/<run>/summary.json.")
@options.add_detector("the copy stored in --out, else default")
@options.add_fpr("the rate stored in --out, else 0.01")
@click.option(
    "--fail-above",
    type=options.FRACTION,
    metavar="FRACTION",
    help="Exit with status 3 if more than this fraction (such as 0.05) of the rows added since the last run is "
    "flagged, or if none of them has a score.",
)
@click.option(
    "--upgrade",
    is_flag=True,
    help="Score all rows again with --detector, unless --out already uses it. The old scores remain readable until the "
    "new ones are complete.",
)
@options.combine_options(options.INCREMENTAL, options.READING, options.DETECTOR_MODELS, options.RESOURCES)
def scan(args: ScanArgs) -> None:
    """Score every document in files, directories or globs.

    A rerun scores only new and changed rows. The INPUT - reads standard input, which is copied to DIR/stdin/.

    \b
    Example:
      tda scan s3://bucket/dumps --out s3://bucket/scan --keep url
    """
    from tda.cli.commands.report import report_scan
    from tda.cli.job_runner import print_dry_run, run_and_exit
    from tda.pipeline.state.store import StateFile
    from tda.workflows.scan.alerts import check_alert_limit
    from tda.workflows.scan.job import ScanJob, ScanOptions
    from tda.workflows.scan.upgrade import finish_interrupted_upgrade

    inputs = args.build_incremental_inputs()
    state_file = StateFile(argument_types.open_output(args.out, ScanJob.kind, args.output_endpoint))
    scan_options = ScanOptions(
        detector=args.detector,
        fpr=args.fpr,
        max_windows=args.max_windows,
        encoder=args.encoder,
        precision=args.precision,
        language_model=args.language_model,
        external_classifier=args.external_classifier,
    )
    if args.upgrade:
        _upgrade_scan(state_file, scan_options, inputs, args)
    elif not args.dry_run:
        finish_interrupted_upgrade(state_file)
    job = replace(scan_options.create_job(state_file), alert_limit=args.fail_above)
    if notice := job.get_upgrade_notice():
        print_stderr(notice)
    if args.fail_above is not None:
        check_alert_limit(args.fail_above, job.detector.calibration is not None)
    if "-" in inputs.paths:
        inputs = _store_standard_input(job, inputs, state_file, args)
    if args.dry_run:
        print_dry_run(job, inputs, state_file)
    else:
        run_and_exit(job, inputs, state_file, args.build_resources(), report_scan)


def _upgrade_scan(state_file: StateFile, scan_options: ScanOptions, inputs: InputSettings, args: ScanArgs) -> None:
    from tda.cli.job_runner import run_and_report
    from tda.workflows.scan.upgrade import upgrade_detector

    if not args.detector:
        raise UsageError("--upgrade needs the new detector. Pass it, as in --upgrade --detector default.")
    if args.dry_run:
        raise UsageError("--upgrade reads every file, so --dry-run has nothing to list. Omit one of them.")
    if "-" in inputs.paths:
        raise UsageError(f"--upgrade needs files. Pass {state_file.output.uri}/stdin as the input instead of -.")
    run_scan = partial(run_and_report, resources=args.build_resources(), quiet=True)
    if (dropped_count := upgrade_detector(state_file, scan_options, inputs, run_scan)) is not None:
        suffix = f" Deleted files dropped: {dropped_count:,}." if dropped_count else ""
        print_stdout(f"The scan now uses the detector {args.detector}.{suffix}")


def _store_standard_input(job: Job, inputs: InputSettings, state_file: StateFile, args: ScanArgs) -> InputSettings:
    """Copy standard input into the output directory, and return the inputs that read the copy."""
    from tda.workflows.scan.stream_copies import store_stream

    if len(inputs.paths) > 1:
        raise UsageError("- (standard input) must be the only input. Scan the other inputs in a separate run.")
    for flag, value in (("--dry-run", args.dry_run), ("--include", args.include), ("--exclude", args.exclude)):
        if value:
            raise UsageError(f"{flag} applies to files, not to standard input. Omit it.")
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("nothing is piped to standard input. Pipe records to `tda scan -`, or pass a file.")
    inputs, uri = store_stream(sys.stdin.buffer, job, inputs, state_file)
    print_stderr(f"Standard input is stored as {uri}." if uri else "Standard input is empty.")
    return inputs


@dataclass(frozen=True)
class ExtractArgs(IncrementalArgs, LabelledReadingArgs, ExtractionArgs, ResourceArgs):
    out: str


@click.command(cls=TypedCommand)
@options.INPUTS
@options.add_out("DIR", "Output directory for features/*.parquet and runs/<run>/summary.json.")
@options.combine_options(options.INCREMENTAL, options.LABELLED_READING, options.EXTRACTION, options.RESOURCES)
def extract(args: ExtractArgs) -> None:
    """Extract and store the features of every document.

    A rerun extracts only new and changed rows. --max-windows defaults to 4.

    \b
    Example:
      tda extract labelled.jsonl.gz --out work --max-windows 1
    """
    from tda.cli.job_runner import print_dry_run, run_and_exit
    from tda.pipeline.state.store import StateFile
    from tda.workflows.extract.job import ExtractJob

    inputs = args.build_incremental_inputs()
    state_file = StateFile(argument_types.open_output(args.out, ExtractJob.kind, args.output_endpoint))
    job = args.build_extract_options().create_job(state_file.state.settings)
    if args.dry_run:
        print_dry_run(job, inputs, state_file)
    else:
        run_and_exit(job, inputs, state_file, args.build_resources())
