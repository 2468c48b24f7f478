"""The `tda filter` and `tda export` commands, which read a finished scan."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.command import TypedCommand
from tda.cli.console import print_stderr, print_stdout
from tda.cli.store_options import StoreArgs
from tda.errors import UsageError
from tda.report.text import format_rate

if TYPE_CHECKING:
    from tda.pipeline.state.store import StateFile
    from tda.pipeline.state.tracker import RunFailure
    from tda.workflows.export.job import ScoreExportJob
    from tda.workflows.export.runner import ExportSummary
    from tda.workflows.scan.stored_scores import StoredScores

_SCAN_INPUT = options.combine_options(
    click.argument("scan", metavar="SCAN"),
    options.add_fpr("the scan's rate"),
    options.STORES,
    options.ADDRESS,
    options.add_cpus("Number of files to write in parallel. [default: one per core]"),
    options.SETTINGS_FILE,
)


@dataclass(frozen=True)
class _ScanArgs(StoreArgs):
    scan: str
    out: str
    fpr: float | None
    address: str | None
    cpus: int | None


@dataclass(frozen=True)
class FilterArgs(_ScanArgs):
    max_machine_fraction: float | None


@click.command("filter", cls=TypedCommand)
@options.add_out("DIR", "Output directory for kept/ and removed/, which mirror the layout of the inputs.")
@click.option(
    "--max-machine-fraction",
    type=click.FloatRange(0, 1),
    metavar="FRACTION",
    help="Also remove rows whose machine spans cover more than this fraction of the scored text.",
)
@_SCAN_INPUT
def filter_(args: FilterArgs) -> None:
    """Split a scan's inputs into kept and removed documents.

    SCAN is the --out of `tda scan`. Flagged rows are removed, and all others are kept. The inputs are not modified.
    A rerun writes only what is new.

    \b
    Example:
      tda filter scan --out filtered --fpr 0.05
      tda filter scan --out filtered --max-machine-fraction 0.2
    """
    from tda.pipeline.state.model import sum_counts
    from tda.workflows.export.filter import FilterJob, check_scan_has_spans

    if args.out == "-":
        raise UsageError("filter writes directories, not standard output. Pass a directory as --out.")
    scan, scores = _open_scan(args)
    if args.max_machine_fraction is not None:
        if math.isnan(args.max_machine_fraction):
            raise UsageError("--max-machine-fraction must be from 0 to 1; got nan.")
        check_scan_has_spans(scan)
    create_job = partial(FilterJob, max_machine_fraction=args.max_machine_fraction)
    result = _export_and_report(create_job, scores, scan, args.out, args)
    kept_count, removed_count = result.rows
    line = f"{args.out} contains {kept_count:,} kept rows and {removed_count:,} removed"
    if result.failures:
        line += ", with any earlier copies of the skipped files."
    else:
        unscored_count = kept_count + removed_count - sum_counts(scan.state.iter_segments())["ok"]
        line += f", at a false-positive rate of {format_rate(scores.fpr)}. Kept without a score: {unscored_count:,}."
    print_stdout(line)
    _exit_on_failures(result.failures)


@dataclass(frozen=True)
class ExportArgs(_ScanArgs):
    format: str


@click.command(cls=TypedCommand)
@options.add_out("PATH", "Output file with the format's extension, a directory for dolma, or - for standard output.")
@click.option(
    "--format",
    required=True,
    type=click.Choice(["csv", "jsonl", "parquet", "dolma"], case_sensitive=False),
    help="Output format of the scores.",
)
@_SCAN_INPUT
def export(args: ExportArgs) -> None:
    """Write a scan's scores as CSV, JSON Lines, Parquet or Dolma attributes.

    SCAN is the --out of `tda scan`.

    \b
    Example:
      tda export scan --format csv --out scores.csv
      tda export scan --format jsonl --out -
      tda export scan --format dolma --out data/attributes/tda
    """
    if args.out == "-" and args.format not in ("csv", "jsonl"):
        raise UsageError(
            f"--format {args.format} cannot be written to standard output. Pass a path, or use csv or jsonl."
        )
    scan, scores = _open_scan(args)
    export_scores = _export_dolma if args.format == "dolma" else _export_table
    _exit_on_failures(export_scores(scores, scan, args))


def _export_table(scores: StoredScores, scan: StateFile, args: ExportArgs) -> list[RunFailure]:
    from tda.io.writing import open_output_file
    from tda.workflows.export.score_file import check_export_path, export_table
    from tda.workflows.scan.stored_scores import list_scan_failures

    failures = list_scan_failures(scan)
    if args.out == "-":
        export_table(scores, scan, args.format, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return failures
    check_export_path(scan, args.format, uri := argument_types.resolve_output_uri(args.out))
    with open_output_file(uri, args.output_endpoint) as stream:
        row_count = export_table(scores, scan, args.format, stream)
    print_stdout(f"{args.out} contains {row_count:,} rows.")
    return failures


def _export_dolma(scores: StoredScores, scan: StateFile, args: ExportArgs) -> list[RunFailure]:
    from tda.workflows.export.dolma import DolmaExportJob, split_by_dataset

    failures = []
    for directory, view in split_by_dataset(scan, argument_types.resolve_output_uri(args.out), args.endpoint).items():
        result = _export_and_report(DolmaExportJob, scores, view, directory, args)
        print_stdout(f"{directory} contains {result.rows[0]:,} rows.")
        failures += result.failures
    return list(dict.fromkeys(failures))


def _open_scan(args: _ScanArgs) -> tuple[StateFile, StoredScores]:
    from tda.pipeline.state.store import StateFile
    from tda.workflows.scan.stored_scores import StoredScores

    scan = StateFile(argument_types.open_output(args.scan, "scores", args.output_endpoint))
    return scan, StoredScores.from_state_file(scan, args.fpr)


def _export_and_report(
    create_job: Callable[[str | None, StoredScores], ScoreExportJob],
    scores: StoredScores,
    scan: StateFile,
    output_directory: str,
    args: _ScanArgs,
) -> ExportSummary:
    """Run the job from `create_job` on each input file of `scan`, and print the file counts."""
    from tda.cli.progress import open_progress_display
    from tda.pipeline.file_job import ExportDirectory
    from tda.pipeline.options import ResourceSettings
    from tda.workflows.export.runner import run_export
    from tda.workflows.scan.stream_copies import get_input_endpoint

    job = create_job(get_input_endpoint(scan, args.endpoint), scores)
    output = ExportDirectory(argument_types.resolve_output_uri(output_directory), job.kind, args.output_endpoint)
    resources = ResourceSettings(address=args.address, cpus=args.cpus, gpus=(0, 0))
    with open_progress_display(job.kind) as on_progress:
        result = run_export(job, scan, output, resources, on_progress)
    skipped_count = sum(failure.source is not None for failure in result.failures)
    suffix = "".join(
        f", {count:,} {action}" for action, count in (("pruned", result.pruned), ("skipped", skipped_count)) if count
    )
    print_stdout(f"Files: {result.written:,} written, {result.unchanged:,} unchanged{suffix}.")
    if result.missing:
        print_stdout(f"Inputs deleted: {result.missing:,}. Their copies remain until a scan with --prune.")
    return result


def _exit_on_failures(failures: Sequence[RunFailure]) -> None:
    from tda.cli.job_runner import print_failures

    print_failures(failures)
    if failures:
        print_stderr("Incomplete. Run the same command to retry.")
        raise click.exceptions.Exit(1)
