"""The `tda corpus scrape` command, which extracts articles from URLs and saved pages."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.command import TypedCommand
from tda.cli.console import print_stdout
from tda.corpus.scrape.settings import RETRYABLE_REASONS, ScrapeLimits
from tda.errors import TdaError
from tda.extras import require_modules

if TYPE_CHECKING:
    from tda.io.rows import ReadSettings

_SECONDS_PER_DAY = 24 * 3600


@dataclass(frozen=True)
class ScrapeArgs(argument_types.ListingArgs):
    out: str
    url_key: str
    delay: float
    timeout: float
    max_bytes: int
    encoding: str | None
    records_key: str | None

    def build_read_settings(self) -> ReadSettings:
        from tda.io.rows import ReadSettings

        return ReadSettings(encoding=self.encoding, records_key=self.records_key)


@click.command(cls=TypedCommand)
@options.INPUTS
@options.add_out("FILE", "Output file: .jsonl, .jsonl.gz or .parquet. Progress is stored in FILE.work/.")
@options.add_key("url")
@click.option(
    "--delay",
    type=click.FloatRange(0, _SECONDS_PER_DAY),
    default=ScrapeLimits.delay,
    metavar="SECONDS",
    help=f"Minimum delay between requests to one host. [default: {ScrapeLimits.delay:g}]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, _SECONDS_PER_DAY, min_open=True),
    default=ScrapeLimits.timeout,
    metavar="SECONDS",
    help=f"Total timeout for one request. [default: {ScrapeLimits.timeout:g}]",
)
@click.option(
    "--max-bytes",
    type=click.IntRange(1, 1 << 30),
    default=ScrapeLimits.max_bytes,
    metavar="N",
    help=f"Maximum page size after decompression. [default: {ScrapeLimits.max_bytes}]",
)
@options.ENCODING
@options.RECORDS_KEY
@options.LISTING
def scrape(args: ScrapeArgs) -> None:
    """Extract articles from a list of URLs, or from saved HTML.

    A list is a text file with one URL per line, or a table with a URL column. robots.txt is obeyed. A rerun keeps the
    finished pages and retries transient failures.

    \b
    Example:
      tda corpus scrape urls.txt --out articles.jsonl
      tda corpus scrape saved-pages/ --out articles.parquet
    """
    require_modules("tda corpus scrape", "trafilatura", "protego", "w3lib")
    from tda.cli.progress import open_progress_display
    from tda.corpus.scrape.runner import scrape_pages

    uri = argument_types.resolve_output_uri(args.out)
    limits = ScrapeLimits(delay=args.delay, timeout=args.timeout, max_bytes=args.max_bytes)
    with open_progress_display("scrape") as on_progress:
        summary = scrape_pages(args.build_inputs(), args.url_key, uri, args.output_endpoint, limits, on_progress)
    if summary.article_count:
        print_stdout(f"Articles: {summary.article_count:,}, in {uri}")
    if summary.reused_count:
        print_stdout(f"Pages reused from earlier runs: {summary.reused_count:,}")
    if summary.failure_counts:
        print_stdout(f"Pages skipped: {sum(summary.failure_counts.values()):,}, listed in {summary.failure_log_uri}")
    for reason, count in summary.failure_counts.items():
        print_stdout(f"  {reason}: {count:,}{' (to retry)' if reason in RETRYABLE_REASONS else ''}")
    if summary.retryable_count:
        raise TdaError(f"pages failed with transient errors ({summary.retryable_count:,}). Run the same command again.")
    if not summary.article_count:
        raise TdaError(
            f"no page contained an article, so nothing was written. The reasons are in {summary.failure_log_uri}."
        )
