"""Scrape pages resumably: store each page's result when it arrives, then build the output from the stored results."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import orjson
import xxhash
from yarl import URL

from tda.corpus.documents import Document, exclude_output, write_documents
from tda.corpus.scrape.articles import METADATA_COLUMNS, extract_article
from tda.corpus.scrape.fetcher import PageFetcher
from tda.corpus.scrape.inputs import PageRequest, list_pages, read_prefix
from tda.corpus.scrape.settings import (
    PERMANENT_REASONS,
    RETRYABLE_REASONS,
    PageFailureReason,
    PageFetchError,
    ScrapeLimits,
    check_content_size,
)
from tda.corpus.scrape.urls import has_private_parameters, strip_credentials
from tda.io.rows import SourceError
from tda.io.storage import StorageError, StoredFile, get_storage, join_uri
from tda.io.writing import check_table_name, encode_json_line
from tda.pipeline.options import InputSettings
from tda.pipeline.progress import ProgressCallback, RunProgress

MAX_CONCURRENT_HOSTS = 16


@dataclass(frozen=True)
class ScrapeSummary:
    """Page counts of a scrape. `reused_count` pages came from earlier runs; `failure_log_uri` lists the failures."""

    article_count: int
    reused_count: int
    failure_counts: dict[PageFailureReason, int]
    failure_log_uri: str

    @property
    def retryable_count(self) -> int:
        return sum(count for reason, count in self.failure_counts.items() if reason in RETRYABLE_REASONS)


def scrape_pages(
    inputs: InputSettings,
    url_key: str,
    out: str,
    endpoint: str | None,
    limits: ScrapeLimits,
    on_progress: ProgressCallback,
) -> ScrapeSummary:
    """Scrape the pages that `inputs` list and write their articles to `out`.

    `out` is a resolved URI and `endpoint` is its S3 endpoint. If there is no article, `out` is not modified.
    """
    check_table_name(out)
    pages = list_pages(exclude_output(out, inputs), url_key)
    results = _PageResultStore(f"{out}.work", endpoint)
    pending_pages = [page for page in pages if not results.has_result(page)]
    asyncio.run(_PageScraper(results, limits, inputs.endpoint, on_progress, len(pending_pages)).run(pending_pages))

    documents = results.iter_documents(pages)
    if first := next(documents, None):
        write_documents(out, chain([first], documents), METADATA_COLUMNS, endpoint)
    failure_counts = Counter(failure.reason for failure in results.failed.values())
    failure_log_uri = results.write_failures(pages)
    return ScrapeSummary(
        len(pages) - failure_counts.total(),
        len(pages) - len(pending_pages),
        dict(failure_counts.most_common()),
        failure_log_uri,
    )


class _PageResultStore:
    """Per-page results in the work directory.

    Input listings skip them: `.pages` is hidden and .log is no data format.
    """

    def __init__(self, work_directory: str, endpoint: str | None) -> None:
        self._storage = get_storage(work_directory, endpoint)
        self._pages_uri, self._failure_log_uri = (
            join_uri(work_directory, ".pages"),
            join_uri(work_directory, "failures.log"),
        )
        self._storage.delete_temporary_files(work_directory)
        self._stored_uris = {file.uri for file in self._storage.list_files(self._pages_uri)}
        self.failed: dict[PageRequest, PageFetchError] = {}

    def has_result(self, page: PageRequest) -> bool:
        return self._get_result_uri(page) in self._stored_uris

    def save_result(self, page: PageRequest, record: dict[str, Any]) -> None:
        self._storage.write(self._get_result_uri(page), encode_json_line(record))

    def record_failure(self, page: PageRequest, failure: PageFetchError) -> None:
        # Store a copy, because the traceback references the page's content.
        self.failed[page] = PageFetchError(failure.reason, failure.detail)
        if failure.reason in PERMANENT_REASONS:
            self.save_result(page, {"reason": failure.reason, "detail": failure.detail})

    def iter_documents(self, pages: Sequence[PageRequest]) -> Iterator[Document]:
        """Yield the stored article of each page. Add duplicates and the failures of earlier runs to `failed`."""
        first_page_by_hash: dict[int, PageRequest] = {}
        name_counts: Counter[str] = Counter()
        group_counts: Counter[str] = Counter()
        for page in pages:
            if page in self.failed:
                continue
            record = orjson.loads(self._storage.read(self._get_result_uri(page))[0])
            if "reason" in record:
                self.failed[page] = PageFetchError(PageFailureReason(record["reason"]), record["detail"])
                continue
            text = record.pop("text")
            if (first := first_page_by_hash.setdefault(xxhash.xxh3_128_intdigest(text.encode()), page)) is not page:
                self.failed[page] = PageFetchError(PageFailureReason.DUPLICATE, first.name)
                continue
            group = record["link"] if isinstance(page.location, URL) else page.name
            # Different pages may differ only in parameters that were removed from their names and links.
            if isinstance(page.location, URL) and has_private_parameters(page.location):
                group = _make_unique(group, group_counts)
            yield Document(_make_unique(page.name, name_counts), text, "human", group, extra_columns=record)

    def write_failures(self, pages: Sequence[PageRequest]) -> str:
        """Write the failure log and return its URI."""
        lines = (
            encode_json_line(
                {
                    "page": page.name,
                    "listed_at": page.listed_at,
                    "reason": failure.reason,
                    "detail": failure.detail,
                    "passing": failure.reason in RETRYABLE_REASONS,
                }
            )
            for page in pages
            if (failure := self.failed.get(page))
        )
        self._storage.write(self._failure_log_uri, b"".join(lines))
        return self._failure_log_uri

    def _get_result_uri(self, page: PageRequest) -> str:
        return join_uri(self._pages_uri, f"{page.key}.json")


def _make_unique(name: str, use_counts: Counter[str]) -> str:
    """Return `name` at its first use, then `name#2`, `name#3` and so on."""
    use_counts[name] += 1
    return name if use_counts[name] == 1 else f"{name}#{use_counts[name]}"


class _PageScraper:
    """Scrape hosts concurrently. Parsing and storage run in threads, so they do not consume request timeouts."""

    def __init__(
        self,
        results: _PageResultStore,
        limits: ScrapeLimits,
        endpoint: str | None,
        on_progress: ProgressCallback,
        total: int,
    ) -> None:
        self._results, self._fetcher, self._max_bytes = results, PageFetcher(limits), limits.max_bytes
        self._endpoint, self._on_progress, self._total, self._done = endpoint, on_progress, total, 0

    async def run(self, pages: Sequence[PageRequest]) -> None:
        by_host: defaultdict[str | None, list[PageRequest]] = defaultdict(list)
        for page in pages:
            by_host[page.location.host if isinstance(page.location, URL) else None].append(page)
        queues = iter(sorted(by_host.values(), key=len, reverse=True))
        clock = asyncio.get_running_loop().time
        started = clock()

        async def run_worker() -> None:
            for queue in queues:
                for page in queue:
                    await self._scrape_page(page)
                    self._done += 1
                    self._on_progress(RunProgress("working", self._done, self._done / self._total, clock() - started))

        await asyncio.gather(*(run_worker() for _ in range(MAX_CONCURRENT_HOSTS)))

    async def _scrape_page(self, page: PageRequest) -> None:
        try:
            if page.location is None:
                raise PageFetchError(
                    PageFailureReason.NOT_A_URL, "use an absolute URL that starts with http:// or https://"
                )
            if isinstance(page.location, URL):
                url, response = await self._fetcher.fetch_page(page.location)
                record = await asyncio.to_thread(
                    extract_article, response.body, response.content_type, strip_credentials(url)
                )
            else:
                record = await asyncio.to_thread(self._extract_saved_article, page.location, page.encoding)
        except PageFetchError as failure:
            await asyncio.to_thread(self._results.record_failure, page, failure)
        else:
            await asyncio.to_thread(self._results.save_result, page, record)

    def _extract_saved_article(self, file: StoredFile, encoding: str | None) -> dict[str, str | None]:
        try:
            html = read_prefix(file, self._max_bytes + 1, self._endpoint)
        except (SourceError, StorageError) as error:
            raise PageFetchError(PageFailureReason.UNREADABLE, str(error)) from None
        check_content_size(self._max_bytes, html)
        return extract_article(html, None, None, encoding)
