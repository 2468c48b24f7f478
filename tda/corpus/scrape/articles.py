"""Extract the article and its metadata from an HTML page."""

import trafilatura
import webencodings
from w3lib.encoding import html_body_declared_encoding, html_to_unicode

from tda.corpus.scrape.settings import PageFailureReason, PageFetchError
from tda.corpus.scrape.urls import parse_http_url, strip_credentials

METADATA_COLUMNS = ("title", "authors", "date", "category", "link")
MIN_CHARACTERS = 100


def extract_article(
    html: bytes, content_type: str | None, link: str | None, encoding: str | None = None
) -> dict[str, str | None]:
    """Return the `text` and `METADATA_COLUMNS` of the article in `html`, without network access.

    If `link` is None, the URL that the page declares is used. `encoding` is the WHATWG name of the encoding of a saved
    page, used if its markup declares none.
    """
    if encoding and not html_body_declared_encoding(html):
        content_type = f"text/html; charset={webencodings.lookup(encoding).codec_info.name}"
    try:
        extracted = trafilatura.bare_extraction(
            html_to_unicode(content_type, html)[1],
            url=link,
            with_metadata=True,
            include_comments=False,
            include_tables=False,
            # Otherwise a page with little text yields its menus.
            favor_precision=True,
            # The extensive search accepts any date in the text, such as a copyright year.
            date_extraction_params={"extensive_search": False},
        )
    # trafilatura can raise any exception on a malformed page, which must not abort a long run.
    except Exception as error:
        raise PageFetchError(PageFailureReason.NO_TEXT, f"the page cannot be parsed: {type(error).__name__}") from None
    if not isinstance(extracted, trafilatura.settings.Document):
        raise PageFetchError(PageFailureReason.NO_TEXT)
    paragraphs = [paragraph for line in (extracted.text or "").splitlines() if (paragraph := " ".join(line.split()))]
    text = "\n\n".join(paragraphs[1:] if paragraphs[:1] == [extracted.title] else paragraphs)
    if len(text) < MIN_CHARACTERS:
        raise PageFetchError(PageFailureReason.NO_TEXT, f"under {MIN_CHARACTERS} characters")
    if not link and (declared_url := parse_http_url(extracted.url or "")):
        link = strip_credentials(declared_url)
    metadata = (extracted.title, extracted.author, extracted.date, "; ".join(extracted.categories or ()), link)
    return {"text": text} | {name: value or None for name, value in zip(METADATA_COLUMNS, metadata, strict=True)}
