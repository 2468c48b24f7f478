"""The `tda compact` command, which merges the small shards of a scan."""

from dataclasses import dataclass

import click

from tda.cli import argument_types, options
from tda.cli.command import TypedCommand
from tda.cli.console import print_stderr, print_stdout
from tda.cli.store_options import StoreArgs
from tda.errors import UsageError


@dataclass(frozen=True)
class CompactArgs(StoreArgs):
    scan: str
    shard_rows: int
    address: str | None
    cpus: int | None


@click.command(cls=TypedCommand)
@click.argument("scan", metavar="SCAN")
@click.option(
    "--shard-rows",
    type=click.IntRange(2),
    default=32_768,
    show_default=True,
    metavar="N",
    help="Maximum rows of a merged shard. Shards with half as many or more are not rewritten.",
)
@options.combine_options(
    options.STORES,
    options.ADDRESS,
    options.add_cpus("Number of shards to write in parallel. [default: one per core]"),
    options.SETTINGS_FILE,
)
def compact(args: CompactArgs) -> None:
    """Merge the small shards of a scan.

    SCAN is the --out of `tda scan`. Its rows do not change. If a scan is running, that scan commits the merged
    shards.

    \b
    Example:
      tda compact s3://bucket/scan
    """
    from tda.cli.job_runner import print_failures
    from tda.cli.progress import open_progress_display
    from tda.pipeline.compaction import compact_output
    from tda.pipeline.options import ResourceSettings
    from tda.pipeline.state.store import StateFile
    from tda.workflows.scan.job import ScanJob

    state_file = StateFile(argument_types.open_output(args.scan, ScanJob.kind, args.output_endpoint))
    if state_file.state.settings is None:
        raise UsageError(f"{state_file.output.uri} holds no scan. Pass the --out directory of `tda scan`.")
    job, resources = ScanJob.for_output(state_file), ResourceSettings(address=args.address, cpus=args.cpus)
    with open_progress_display("compact") as on_progress:
        result = compact_output(job, state_file, args.shard_rows, resources, on_progress)
    print_stdout(f"Shards: {result.old_shard_count:,} before, {result.new_shard_count:,} now.")
    if result.staged_shard_count:
        print_stdout(f"Merged shards that the running or next scan will commit: {result.staged_shard_count:,}.")
    print_failures(result.failures)
    if result.failures:
        print_stderr("Run the scan again to restore those rows.")
        raise click.exceptions.Exit(1)
