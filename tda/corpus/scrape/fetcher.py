"""Fetch pages with robots.txt rules (RFC 9309), one request at a time per host, and checks at every redirect."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

from protego import Protego
from yarl import URL

from tda.corpus.scrape.http_request import USER_AGENT_TOKEN, HttpResponse, send_request
from tda.corpus.scrape.settings import PageFailureReason, PageFetchError, ScrapeLimits, check_content_size
from tda.corpus.scrape.urls import parse_http_url

MAX_REDIRECTS = 10
MAX_WAIT_SECONDS = 300
_MAX_ROBOTS_BYTES = 512 * 1024
_ROBOTS_TTL_SECONDS = 24 * 3600
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HTML_MEDIA_TYPES = ("text/html", "application/xhtml+xml", "")
_REASONS_BY_STATUS = {
    # The page is not ready, or the response is partial.
    **dict.fromkeys((202, 206), PageFailureReason.SERVER_ERROR),
    **dict.fromkeys((401, 403, 407), PageFailureReason.DENIED),
    **dict.fromkeys((404, 410), PageFailureReason.NOT_FOUND),
    408: PageFailureReason.TIMED_OUT,
    429: PageFailureReason.RATE_LIMITED,
}


@dataclass
class _HostState:
    """Rate-limit state of one host. `retry_after` is the delay in seconds that its last response requested."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_response_time: float = -math.inf
    crawl_delay: float = 0
    retry_after: float = 0


@dataclass
class _RobotsCacheEntry:
    """The cached robots.txt of one origin. If `rules` is None, `error_message` says why fetching it failed."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry_time: float = -math.inf
    rules: Protego | None = None
    error_message: str = ""


class PageFetcher:
    """Fetch HTML pages within `limits`, obeying each host's robots.txt and rate limit."""

    def __init__(self, limits: ScrapeLimits) -> None:
        self._limits = limits
        self._hosts: defaultdict[str | None, _HostState] = defaultdict(_HostState)
        self._robots: defaultdict[URL, _RobotsCacheEntry] = defaultdict(_RobotsCacheEntry)

    async def fetch_page(self, url: URL) -> tuple[URL, HttpResponse]:
        """Return the final URL after redirects and its HTML response, or raise `PageFetchError`."""
        url, response = await _follow_redirects(url, False, self._request_if_allowed)
        if response.status >= HTTPStatus.MULTIPLE_CHOICES or response.status in _REASONS_BY_STATUS:
            default_reason = (
                PageFailureReason.SERVER_ERROR
                if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR
                else PageFailureReason.REFUSED
            )
            raise PageFetchError(_REASONS_BY_STATUS.get(response.status, default_reason), f"HTTP {response.status}")
        if (media_type := response.content_type.partition(";")[0].strip().lower()) not in _HTML_MEDIA_TYPES:
            raise PageFetchError(PageFailureReason.NOT_HTML, ascii(media_type[:80]))
        check_content_size(self._limits.max_bytes, response.body)
        return url, response

    async def _request_if_allowed(self, url: URL, public_only: bool) -> HttpResponse:
        rules = await self._get_rules(url.origin(), public_only)
        if not rules.can_fetch(str(url.with_user(None)), USER_AGENT_TOKEN):
            raise PageFetchError(PageFailureReason.DISALLOWED)
        delay, host = rules.crawl_delay(USER_AGENT_TOKEN) or 0, self._hosts[url.host]
        if delay > max(MAX_WAIT_SECONDS, self._limits.delay):
            raise PageFetchError(PageFailureReason.SLOW_HOST, f"{delay:g} s; pass --delay {delay:g} to wait that long")
        host.crawl_delay = max(host.crawl_delay, delay)
        return await self._send_throttled_request(url, public_only, self._limits.max_bytes)

    async def _get_rules(self, origin: URL, public_only: bool) -> Protego:
        robots = self._robots[origin]
        async with robots.lock:
            if time.monotonic() > robots.expiry_time:
                try:
                    robots.rules = Protego.parse(await self._fetch_robots_text(origin, public_only))
                except PageFetchError as failure:
                    # Do not cache failures specific to this URL: the user may also list the private host.
                    if failure.reason == PageFailureReason.NOT_A_URL or (
                        public_only and failure.reason == PageFailureReason.PRIVATE
                    ):
                        raise
                    robots.rules, robots.error_message = None, ": ".join(filter(None, (failure.reason, failure.detail)))
                robots.expiry_time = time.monotonic() + _ROBOTS_TTL_SECONDS
        if robots.rules is None:
            raise PageFetchError(PageFailureReason.NO_ROBOTS, robots.error_message)
        return robots.rules

    async def _fetch_robots_text(self, origin: URL, public_only: bool) -> str:
        """Return the robots.txt of `origin`, or "" if it has none, which allows every page."""
        try:
            _, response = await _follow_redirects(
                origin / "robots.txt", public_only, partial(self._send_throttled_request, max_bytes=_MAX_ROBOTS_BYTES)
            )
        except PageFetchError as failure:
            if failure.reason == PageFailureReason.BAD_REDIRECT:
                return ""
            raise
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise PageFetchError(PageFailureReason.SERVER_ERROR, f"HTTP {response.status}")
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise PageFetchError(PageFailureReason.RATE_LIMITED)
        # A truncated Allow line would match more paths than the complete line.
        whole_lines = response.body.rpartition(b"\n")[0] if len(response.body) > _MAX_ROBOTS_BYTES else response.body
        return whole_lines.decode("utf-8-sig", "replace")

    async def _send_throttled_request(self, url: URL, public_only: bool, max_bytes: int) -> HttpResponse:
        host = self._hosts[url.host]
        async with host.lock:
            if host.retry_after > MAX_WAIT_SECONDS:
                raise PageFetchError(
                    PageFailureReason.RATE_LIMITED, "not requested, because the host reported a rate limit"
                )
            interval = max(self._limits.delay, host.crawl_delay, host.retry_after)
            await asyncio.sleep(max(0, host.last_response_time + interval - time.monotonic()))
            try:
                response = await send_request(url, public_only, self._limits.timeout, max_bytes)
            finally:
                host.last_response_time = time.monotonic()
            host.retry_after = _parse_retry_after(response)
        return response


async def _follow_redirects(
    url: URL, public_only: bool, request_url: Callable[[URL, bool], Awaitable[HttpResponse]]
) -> tuple[URL, HttpResponse]:
    """Return the final URL and response. After a response from a public host, every later hop must be public."""
    for _ in range(MAX_REDIRECTS + 1):
        response = await request_url(url, public_only)
        if response.status not in _REDIRECT_STATUSES:
            return url, response
        target = parse_http_url(response.location, url) if response.location else None
        if target is None:
            raise PageFetchError(PageFailureReason.BAD_REDIRECT, "its target is not an http(s) URL")
        if url.user and not target.user and target.origin() == url.origin():
            target = target.with_user(url.user).with_password(url.password)
        url, public_only = target, public_only or response.public
    raise PageFetchError(PageFailureReason.BAD_REDIRECT, f"over {MAX_REDIRECTS} hops")


def _parse_retry_after(response: HttpResponse) -> float:
    """Return the delay in seconds that `response` requests.

    A rate limit without a number of seconds gives infinity, so the host is skipped for the rest of the run.
    """
    if response.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE) and response.retry_after:
        return float(response.retry_after) if response.retry_after.isdecimal() else math.inf
    return math.inf if response.status == HTTPStatus.TOO_MANY_REQUESTS else 0
