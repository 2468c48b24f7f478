"""Scrape limits and the reasons why a page can fail."""

from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True)
class ScrapeLimits:
    """`delay` is the interval between requests to one host and `timeout` limits a whole request, both in seconds."""

    delay: float = 1.0
    timeout: float = 30.0
    max_bytes: int = 5_000_000


class PageFailureReason(StrEnum):
    """Why a page has no article. The values are stored in the work directory and must not change."""

    NOT_A_URL = "not an http(s) URL"
    DISALLOWED = "disallowed by robots.txt"
    SLOW_HOST = "Crawl-delay too long"
    DENIED = "access denied"
    TOO_LARGE = "too large"
    PRIVATE = "redirect to a private address"
    DUPLICATE = "same text as an earlier page"
    NOT_FOUND = "not found"
    REFUSED = "request refused"
    BAD_REDIRECT = "bad redirect"
    NOT_HTML = "not HTML"
    NO_TEXT = "no article text"
    NO_ROBOTS = "robots.txt unreachable"
    UNREACHABLE = "connection failed"
    TIMED_OUT = "timed out"
    SERVER_ERROR = "server error"
    RATE_LIMITED = "rate limited"
    UNREADABLE = "file unreadable"


# Transient failures, which make the run incomplete.
RETRYABLE_REASONS = frozenset(
    (
        PageFailureReason.NO_ROBOTS,
        PageFailureReason.UNREACHABLE,
        PageFailureReason.TIMED_OUT,
        PageFailureReason.SERVER_ERROR,
        PageFailureReason.RATE_LIMITED,
        PageFailureReason.UNREADABLE,
    )
)
# Failures that no option or credential can fix, so the page is not requested again.
PERMANENT_REASONS = frozenset(
    (
        PageFailureReason.NOT_FOUND,
        PageFailureReason.REFUSED,
        PageFailureReason.BAD_REDIRECT,
        PageFailureReason.NOT_HTML,
        PageFailureReason.NO_TEXT,
    )
)


class PageFetchError(Exception):
    """A page could not be scraped. `detail` is shown to the user, so it must not contain a URL."""

    def __init__(self, reason: PageFailureReason, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


def check_content_size(max_bytes: int, content: bytes) -> None:
    """Raise `PageFetchError` if `content` is longer than `max_bytes`."""
    if len(content) > max_bytes:
        raise PageFetchError(PageFailureReason.TOO_LARGE, f"over {max_bytes:,} bytes; raise --max-bytes")
