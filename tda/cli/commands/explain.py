"""The `tda score` and `tda explain` commands, which score one text in this process."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.command import TypedCommand
from tda.cli.console import print_stdout
from tda.cli.page_output import resolve_page_uri
from tda.cli.text_input import SingleTextArgs, read_input_text
from tda.encoder.memory import skip_garbage_collection
from tda.errors import TdaError, UsageError

if TYPE_CHECKING:
    from tda.detectors.scored_text import ScoredText

_DEFAULT_PAGE = "explanation.html"
_SCORE_TOLERANCE = 0.0005  # scores are printed with three decimals

_SCORING = options.combine_options(
    click.argument("text", required=False),
    click.option("--file", metavar="FILE", help="File that contains one document, such as a .txt file."),
    options.add_key("text"),
    options.ENCODING,
    options.RECORDS_KEY,
    options.add_detector(),
    options.add_fpr("0.01"),
    options.DETECTOR_MODELS,
    options.DEVICE,
    options.STORES,
    options.SETTINGS_FILE,
)


@dataclass(frozen=True)
class _ScoringArgs(SingleTextArgs, argument_types.ModelArgs):
    detector: str | None
    fpr: float | None


@dataclass(frozen=True)
class ScoreArgs(_ScoringArgs):
    as_json: bool


@click.command(cls=TypedCommand)
@_SCORING
@options.add_json("Print the verdict, the window scores and the spans as JSON.")
def score(args: ScoreArgs) -> None:
    """Score one text from TEXT, a file or standard input.

    \b
    Example:
      tda score --file essay.txt
    """
    from tda.report.explanation.verdict import format_verdict_lines

    scored_text = _score_input_text(args)
    print_stdout(*([json.dumps(asdict(scored_text.verdict))] if args.as_json else format_verdict_lines(scored_text)))


@dataclass(frozen=True)
class ExplainArgs(_ScoringArgs):
    scan: str | None
    id: str | None
    out: str | None


@click.command(cls=TypedCommand)
@_SCORING
@click.option(
    "--scan", metavar="SCAN", help="Output directory of `tda scan`. Its detector and settings become the defaults."
)
@click.option("--id", metavar="ID", help="Document of --scan to explain: its id, or <source>#<row>.")
@options.add_out("FILE", f"Output HTML file. [default: {_DEFAULT_PAGE}]", required=False)
def explain(args: ExplainArgs) -> None:
    """Explain the score of one text from TEXT, a file, standard input or a scan.

    Prints the verdict, and writes an HTML page that contains the text, with its machine spans highlighted.

    \b
    Example:
      tda explain --file essay.txt
      tda explain --scan scan --id 4711 --out 4711.html
    """
    from tda.io.storage import get_storage
    from tda.report.explanation.verdict import format_verdict_lines

    page_uri = resolve_page_uri(args.out, _DEFAULT_PAGE, args.output_endpoint)
    if args.scan is None and args.id is None:
        scored_text, name, notes = _score_input_text(args), args.file or "a text", list[str]()
    else:
        scored_text, name, notes = _score_scanned_document(args)
    print_stdout(*format_verdict_lines(scored_text))
    if scored_text.verdict.score is None:
        raise TdaError("the text has no score to explain, so no page was written.")

    from tda.report.explanation.page import Explanation

    explanation = Explanation(scored_text, name, notes)
    print_stdout(*explanation.format_lines())
    get_storage(page_uri, args.output_endpoint).write(page_uri, explanation.render_html())
    print_stdout("", f"Page: {page_uri}")


@skip_garbage_collection()
def _score_input_text(args: _ScoringArgs) -> ScoredText:
    from tda.detectors.file import load_detector
    from tda.detectors.scored_text import score_text

    text = read_input_text(args)
    detector = load_detector(
        args.detector,
        args.output_endpoint,
        language_model=args.language_model,
        external_classifier=args.external_classifier,
    )
    return score_text(detector, text, args.fpr, args.max_windows, args.encoder, args.precision)


@skip_garbage_collection()
def _score_scanned_document(args: ExplainArgs) -> tuple[ScoredText, str, list[str]]:
    """Rescore the document `args.id` of `args.scan`. Return the result, its id, and a note if the scan's differs."""
    from tda.detectors.scored_text import score_text
    from tda.pipeline.state.store import StateFile
    from tda.report.explanation.verdict import format_signed
    from tda.report.scan.documents import find_row
    from tda.workflows.scan.job import ScanJob
    from tda.workflows.scan.lookup import fetch_texts

    if args.scan is None or args.id is None or args.text or args.file:
        raise UsageError("a scanned document requires both --scan and --id, and no TEXT or --file.")
    state_file = StateFile(argument_types.open_output(args.scan, ScanJob.kind, args.output_endpoint))
    if not (settings := state_file.state.settings):
        raise UsageError(f"{state_file.output.uri} contains no scan. Pass the --out of `tda scan` as --scan.")
    row = find_row(state_file, args.id)
    row_key = row["source"], row["row"]
    if row["score"] is None:
        raise TdaError(f"the scan gave {row['id']} no score ({row['status']}): {row['reason']}.")
    if not (text := fetch_texts(state_file, [row_key], args.endpoint).get(row_key)):
        raise TdaError(f"row {row['row']} of {row['source']} was changed or deleted after the scan. Rerun the scan.")

    job = ScanJob.for_output(
        state_file,
        detector=args.detector,
        fpr=args.fpr,
        max_windows=args.max_windows,
        encoder=args.encoder,
        language_model=args.language_model,
        external_classifier=args.external_classifier,
    )
    fpr = job.fpr if job.detector.calibration else None
    # Another detector may not support the scan's precision.
    is_scan_detector = job.detector.weights_hash == settings["detector"]
    precision = args.precision or (settings["extraction"]["precision"] if is_scan_detector else None)
    scored_text = score_text(job.detector, text, fpr, job.windows.max_windows, job.encoder, precision)
    verdict = scored_text.verdict
    has_same_score = verdict.score is not None and abs(verdict.score - row["score"]) < _SCORE_TOLERANCE
    if has_same_score and verdict.flagged == row["flagged"]:
        return scored_text, row["id"], []
    stored = f"{format_signed(row['score'])}, {'flagged' if row['flagged'] else 'not flagged'}"
    note = f"The scan has {stored}. The new result differs because of rounding or the specified options."
    return scored_text, row["id"], [note]
