"""Run a pipeline job from the command line, and print its summary."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from tda.cli.console import print_stderr, print_stdout, write_stdout
from tda.cli.progress import open_progress_display
from tda.pipeline.job import Job
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.run import plan_run, run_job
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.pipeline.state.summary import RunSummary
from tda.pipeline.state.tracker import RunFailure
from tda.report.text import escape_unprintable, format_percent, format_rate
from tda.workflows.scan.alerts import ALERT_STATUS, mark_alert_delivered

_MAX_PRINTED_FAILURES = 20
_MAX_PRINTED_SKIPPED_FILES = 5
_METADATA_REASONS = ("marker", "checksum", "hidden", "earlier version")


def run_and_exit(
    job: Job,
    inputs: InputSettings,
    state_file: StateFile,
    resources: ResourceSettings,
    on_finish: Callable[[OutputDirectory], None] | None = None,
) -> None:
    """Run `job`, call `on_finish`, and exit with a nonzero status after an alert or a failure.

    An alert takes precedence: status 1 would cause a retry, which adds no rows and so raises no alert.
    """
    summary = run_and_report(job, inputs, state_file, resources)
    if on_finish:
        on_finish(state_file.output)
    if (alert := summary.job_fields.get("alert")) and alert["raised"]:
        mark_alert_delivered(state_file.output)
        raise click.exceptions.Exit(ALERT_STATUS)
    if not summary.complete:
        raise click.exceptions.Exit(1)


def run_and_report(
    job: Job,
    inputs: InputSettings,
    state_file: StateFile,
    resources: ResourceSettings,
    quiet: bool = False,
) -> RunSummary:
    """Run `job` with a progress display, and print its summary. With `quiet`, print it only for an incomplete run."""
    with open_progress_display(job.kind) as on_progress:
        summary = run_job(job, inputs, state_file, resources, on_progress)
    if not (quiet and summary.complete):
        _print_summary(summary, inputs, state_file.output)
    return summary


def print_dry_run(job: Job, inputs: InputSettings, state_file: StateFile) -> None:
    """Print the status, size and URI of each file that a run would read or prune."""
    plan = plan_run(job, inputs, state_file)
    for file in plan.files_to_read:
        file_state = state_file.state.sources.get(file.uri)
        status = "new" if file_state is None else "unfinished" if file_state.version is None else "changed"
        write_stdout(f"{status}\t{file.size}\t{escape_unprintable(file.uri)}\n")
    for source in plan.sources_to_prune:
        write_stdout(f"gone\t0\t{escape_unprintable(source)}\n")
    unchanged_count = len(plan.listing.files) - len(plan.files_to_read)
    print_stderr(_format_file_counts(len(plan.files_to_read), "to read", unchanged_count, plan.listing.skip_counts))
    for line in _describe_skipped_files(plan.listing.get_reported_skips()):
        print_stderr(line)
    for message in plan.listing.failures.values():
        print_stderr(f"Error: {message}")
    if plan.listing.failures:
        raise click.exceptions.Exit(1)


def _print_summary(summary: RunSummary, inputs: InputSettings, output: OutputDirectory) -> None:
    stats, total, fields = summary.work, summary.total, summary.job_fields
    lines = [_format_file_counts(summary.files_read, "read", summary.files_unchanged, summary.skip_counts)]
    lines += _describe_skipped_files(summary.skipped)
    if stats.rows_per_second:
        devices = ", ".join(sorted({encoder["device"] for encoder in stats.encoders}))
        lines.append(f"This run: {stats.rows_scored:,} rows at {stats.rows_per_second:,.1f} rows/s on {devices}.")
    if summary.moved:
        lines.append(f"Files renamed or compressed: {len(summary.moved):,}.")
    if summary.pruned:
        lines.append(f"Files pruned: {len(summary.pruned):,}.")
    if total.rows:
        statuses = ", ".join(f"{count:,} {status}" for status, count in total.statuses.items() if count)
        lines.append(f"{output.get_shard_uri('')} contains {total.rows:,} rows: {statuses}.")
    else:
        cause = f": {_describe_missing_rows(inputs)}" if summary.complete else ""
        lines.append(f"No rows are stored in {output.get_shard_uri('')}{cause}.")
    if fields.get("share_flagged") is not None:
        fpr = format_rate(fields["fpr"])
        lines.append(
            f"Flagged: {fields['flagged']:,} ({fields['share_flagged']:.1%}), at a false-positive rate of {fpr}."
        )
        if estimate := fields["estimate"]:
            lines += _describe_estimate(estimate)
    elif summary.kind == "scores" and total.rows and not total.statuses["ok"]:
        lines.append("No row has a score. See the column `reason`.")
    elif summary.kind == "scores" and not fields["calibration"]:
        lines.append("The detector is not calibrated, so rows have scores and no verdicts. See `tda calibrate`.")
    if (added := fields.get("added")) and added["share_flagged"] is not None and added["rows"] < total.rows:
        flagged = f"{added['flagged']:,} flagged ({added['share_flagged']:.1%})"
        lines.append(f"Added since the last run: {added['rows']:,} rows, {flagged}.")
    lines.append(f"Summary: {output.get_summary_uri(summary.run)}")
    print_stdout(*lines)
    # A failure that aborted the run is last in the list, and must be printed.
    print_failures(summary.failures[-_MAX_PRINTED_FAILURES:])
    if not summary.complete:
        print_stderr("Incomplete. The summary lists every failure. Run the same command to retry.")
    if (alert := fields.get("alert")) and alert["raised"]:
        if alert["share"] is None:
            print_stderr("Alert: none of the added rows has a score. See the columns `status` and `reason`.")
        else:
            print_stderr(
                f"Alert: {alert['share']:.2%} of the newly scored rows are flagged. The limit is "
                f"{format_rate(alert['limit'])}."
            )


def print_failures(failures: Sequence[RunFailure]) -> None:
    for failure in failures:
        rows = f"rows {failure.rows[0]} to {failure.rows[1]} of " if failure.rows else ""
        needs_prefix = failure.source and (rows or failure.source not in failure.message)
        print_stderr(f"Error: {f'{rows}{failure.source}: ' if needs_prefix else ''}{failure.message}")


def _describe_missing_rows(inputs: InputSettings) -> str:
    if inputs.sample < 1:
        return f"--sample {inputs.sample:g} selected none. Pass a larger fraction and a new --out"
    return "the inputs have none"


def _describe_estimate(estimate: dict[str, Any]) -> list[str]:
    point, low, high = map(format_percent, (estimate["point"], *estimate["machine_share"]))
    lines = [f"Estimated machine text: {point} of the scored rows (95% interval: {low} to {high})."]
    if not estimate["has_machine_references"]:
        lines.append("The detector has no machine reference, so this assumes that machine text scores clearly higher.")
    if not estimate["fits_references"]:
        lines.append("The scores fit neither reference, so the interval was widened. See `tda calibrate`.")
    return lines


def _describe_skipped_files(skipped: dict[str, str]) -> list[str]:
    """Return a line for each of the first skipped files that may contain texts."""
    lines = [f"Skipped: {uri}: {reason}." for uri, reason in skipped.items() if reason not in _METADATA_REASONS]
    omitted_count = len(lines) - _MAX_PRINTED_SKIPPED_FILES
    omitted_lines = [f"Skipped: {omitted_count:,} more files."] if omitted_count > 0 else []
    return lines[:_MAX_PRINTED_SKIPPED_FILES] + omitted_lines


def _format_file_counts(file_count: int, action: str, unchanged_count: int, skip_counts: dict[str, int]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skip_counts.items())
    suffix = f"; skipped: {reasons}." if reasons else "."
    return f"Files: {file_count:,} {action}, {unchanged_count:,} unchanged{suffix}"
