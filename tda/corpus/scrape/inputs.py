"""List the pages to scrape: URLs from list files, and saved HTML files."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from yarl import URL

from tda.corpus.scrape.urls import parse_http_url, strip_credentials
from tda.errors import UsageError
from tda.io.readers.formats import parse_file_name
from tda.io.readers.source import InputSource
from tda.io.rows import MissingColumn, ReadSettings, RowReader, SourceError
from tda.io.storage import StoredFile, get_storage
from tda.pipeline.options import InputSettings
from tda.pipeline.run import list_input_files

_DOCUMENT_FORMATS = ("pdf", "docx")  # neither pages nor lists of URLs
_HTML_START = re.compile(rb"<(!doctype\s+)?html", re.IGNORECASE)
_HTTP_URL = re.compile(r"https?://\S*", re.IGNORECASE)
_ASSET_DIRECTORY = re.compile(r"_files/")


@dataclass(frozen=True)
class PageRequest:
    """A page to scrape. `name` contains no credentials. `location` is None for a row that is not an http(s) URL.

    `listed_at` is the `<file>#<row>` of a URL, which distinguishes pages whose names differ only in stripped
    parameters. `encoding` is the `--encoding` of a saved file.
    """

    name: str
    location: URL | StoredFile | None
    listed_at: str | None = None
    encoding: str | None = None

    @property
    def key(self) -> str:
        """The key of the page's stored result. It changes with a saved file's version or encoding."""
        identity = self.location.with_user(None) if isinstance(self.location, URL) else self.location or self.name
        return hashlib.sha256(f"{identity}{self.encoding or ''}".encode()).hexdigest()[:32]


def list_pages(inputs: InputSettings, url_key: str) -> list[PageRequest]:
    """Return the distinct pages of `inputs`, in input order. `url_key` is the column that holds URLs."""
    if any(map(_HTTP_URL.match, inputs.paths)):
        raise UsageError("inputs must be files, not URLs. Pass a text file with one URL per line.")
    files = [
        file for file in list_input_files(inputs, None) if parse_file_name(file.uri).format not in _DOCUMENT_FORMATS
    ]
    saved_stems = {file.uri.rpartition(".")[0] for file in files if parse_file_name(file.uri).format == "html"}
    settings = replace(inputs.read_settings, text_key=url_key, id_key="", lines=True)
    pages: dict[str, PageRequest] = {}
    for file in files:
        # Browsers save the frames and scripts of page.html in page_files/.
        if any(file.uri[: match.start()] in saved_stems for match in _ASSET_DIRECTORY.finditer(file.uri)):
            continue
        is_html = _is_html(file, inputs.endpoint)
        saved_page = PageRequest(file.uri, file, encoding=settings.encoding)
        for page in [saved_page] if is_html else _iter_listed_pages(file, settings, inputs.endpoint):
            pages.setdefault(page.key, page)
    if not pages:
        raise UsageError("the inputs contain no URL and no HTML file. Pass a text file with one URL per line.")
    return list(pages.values())


def read_prefix(file: StoredFile, size: int, endpoint: str | None) -> bytes:
    """Return the first `size` bytes of `file` after decompression."""
    with get_storage(file.uri, endpoint).open(file) as stream, closing(InputSource(file, stream)) as source:
        content = source.content.read(size)
        if len(content) < size:
            source.require_complete()
        return content


def _is_html(file: StoredFile, endpoint: str | None) -> bool:
    name = parse_file_name(file.uri)
    if name.format:
        return name.format == "html"
    return bool(_HTML_START.search(read_prefix(file, 1024, endpoint)))


def _iter_listed_pages(file: StoredFile, settings: ReadSettings, endpoint: str | None) -> Iterator[PageRequest]:
    url_key = settings.text_key
    try:
        for row in RowReader(file, settings, endpoint):
            if row.status != "empty" and not (row.text or "").lstrip().startswith("#"):
                url = parse_http_url(row.text or "")
                # An unparsable URL may contain a password, so it is named by its file and row.
                listed_at = f"{file.uri}#{row.row_index}"
                yield PageRequest(strip_credentials(url) if url else listed_at, url, listed_at)
    except MissingColumn as error:
        # The columns of a table with no header are its first URLs.
        if any("://" in column for column in error.columns):
            raise UsageError(f'{file.uri} has no header. Add a first line that names the column "{url_key}".') from None
        raise UsageError(_HTTP_URL.sub("(a URL)", str(error)).replace("--text-key", "--url-key")) from None
    except SourceError as error:
        raise SourceError(_HTTP_URL.sub("(a URL)", str(error))) from None
