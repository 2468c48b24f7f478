"""Write the HTML report: with `tda report`, and after a scan or an evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.command import TypedCommand
from tda.cli.console import print_stderr, print_stdout, write_stdout
from tda.cli.page_output import resolve_page_uri
from tda.cli.store_options import StoreArgs
from tda.errors import TdaError, UsageError

if TYPE_CHECKING:
    from tda.pipeline.state.store import OutputDirectory


@dataclass(frozen=True)
class ReportArgs(StoreArgs):
    folder: str  # the name of an argument is also its --settings key
    by: tuple[str, ...]
    as_json: bool
    excerpts: bool
    out: str | None


@click.command(cls=TypedCommand)
@click.argument("folder", metavar="DIR")
@click.option(
    "--by",
    metavar="KEY[:PART]",
    multiple=True,
    help="Also group a scan's rows by this column of its --keep, or by the host, domain, day, month or year in it. "
    "Repeatable.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a scan's tables as JSON. Write a page only with --out.")
@click.option("--excerpts", is_flag=True, help="Quote the most suspicious documents from the scan's inputs.")
@options.add_out("FILE", "Output HTML file. [default: DIR/report.html]", required=False)
@options.combine_options(options.STORES, options.SETTINGS_FILE)
def report(args: ReportArgs) -> None:
    """Write an HTML report of a scan or an evaluation.

    DIR is the --out of `tda scan`, `tda evaluate` or `tda flow`. The page works offline, and contains document text
    only with --excerpts.

    \b
    Example:
      tda report scan --by url:domain --by date:month --excerpts
    """
    from tda.pipeline.state.store import StateFile
    from tda.report.evaluation_page import render_evaluation_page
    from tda.report.scan.page import ScanReport

    output = argument_types.open_output(args.folder, "scores", args.output_endpoint)
    writes_page = not args.as_json or args.out is not None
    if args.excerpts and not writes_page:
        raise UsageError("--excerpts applies to the page, which --json writes only with --out. Pass --out FILE.html.")
    uri = _resolve_report_uri(output.uri, output.endpoint, args.out) if writes_page else None
    state_file = StateFile(output)
    if not state_file.state.run_id:
        page = render_evaluation_page(output.uri, output.endpoint)
        if args.by or args.excerpts or args.as_json or uri is None:
            raise UsageError(f"{output.uri} contains an evaluation, and --by, --json and --excerpts are for scans.")
        _write_page(page, uri, output.endpoint)
        return
    scan_report = ScanReport(state_file, args.by)
    if uri:
        page = scan_report.render_html(args.excerpts, args.endpoint)
        _write_page(page, uri, output.endpoint, print_stderr if args.as_json else print_stdout)
    if args.as_json:
        write_stdout(f"{scan_report.render_json()}\n")


def report_scan(output: OutputDirectory) -> None:
    """Write report.html for the scan in `output`. A failure only prints a warning."""

    def write_report() -> None:
        from tda.pipeline.state.store import StateFile
        from tda.report.scan.page import ScanReport

        scan = ScanReport(StateFile(output))
        scan.save_cache()
        _write_page(scan.render_html(), _resolve_report_uri(output.uri, output.endpoint), output.endpoint)

    _write_or_warn(write_report)


def report_evaluation(directory: str, endpoint: str | None) -> None:
    """Write report.html for the evaluation in `directory`. A failure only prints a warning."""
    from tda.report.evaluation_page import render_evaluation_page

    _write_or_warn(
        lambda: _write_page(
            render_evaluation_page(directory, endpoint), _resolve_report_uri(directory, endpoint), endpoint
        )
    )


def _write_or_warn(write_report: Callable[[], None]) -> None:
    """Call `write_report` and keep the exit status, or a scheduler would repeat a finished scan or miss its alert."""
    try:
        write_report()
    except Exception as error:
        cause = str(error) if isinstance(error, TdaError) else f"{error!r}."
        advice = "The results are stored, and any existing report.html is out of date. Run `tda report` to retry."
        print_stderr(f"Warning: the report was not written: {cause} {advice}")


def _resolve_report_uri(directory: str, endpoint: str | None, out: str | None = None) -> str:
    from tda.io.storage import join_uri

    return resolve_page_uri(out, join_uri(directory, "report.html"), endpoint)


def _write_page(page: bytes, uri: str, endpoint: str | None, print_line: Callable[[str], None] = print_stdout) -> None:
    from tda.io.storage import get_storage

    get_storage(uri, endpoint).write(uri, page)
    print_line(f"Report: {uri}")
