"""Send one HTTP request, with limits on its duration, response size and target addresses."""

import asyncio
import socket
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from io import BufferedReader, BytesIO
from typing import Any

import aiohttp
from yarl import URL

from tda.corpus.scrape.settings import PageFailureReason, PageFetchError, check_content_size
from tda.corpus.scrape.urls import is_public_address
from tda.io.readers.compression import DecompressedStream, detect_compression

USER_AGENT_TOKEN = "tda"
_HEADERS = {
    "User-Agent": f"{USER_AGENT_TOKEN}/{version('tda')} (article scraper for a text corpus; obeys robots.txt)",
    "Accept": "text/html,application/xhtml+xml,*/*;q=0.1",
    "Accept-Encoding": "gzip",
}
_MAX_HEADER_BYTES = 1 << 16


@dataclass(frozen=True)
class HttpResponse:
    """An HTTP response.

    `body` is empty unless `status` is 2xx. `public` is whether it may come from a public address.
    """

    status: int
    content_type: str
    location: str
    retry_after: str
    body: bytes
    public: bool


class _AddressFilter:
    """A socket factory that checks the resolved address, so that a second DNS lookup cannot bypass the check."""

    def __init__(self, public_only: bool) -> None:
        self._public_only = public_only
        self.allowed_addresses: list[str] = []
        self.refused = False

    def __call__(self, address_info: tuple[Any, ...]) -> socket.socket:
        family, socket_type, protocol, _, (address, *_) = address_info
        if self._public_only and not is_public_address(address):
            self.refused = True
            raise PermissionError
        self.allowed_addresses.append(address)
        return socket.socket(family, socket_type, protocol)


async def send_request(url: URL, public_only: bool, timeout_seconds: float, max_bytes: int) -> HttpResponse:
    """GET `url` without following redirects. The body is decompressed and truncated to `max_bytes + 1` bytes."""
    address_filter = _AddressFilter(public_only)
    try:
        async with (
            asyncio.timeout(timeout_seconds),
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=address_filter),
                headers=_HEADERS,
                timeout=aiohttp.ClientTimeout(),
                max_field_size=_MAX_HEADER_BYTES,
                auto_decompress=False,
            ) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            body = bytearray()
            while HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES and len(body) <= max_bytes:
                if not (block := await response.content.read(max_bytes + 1 - len(body))):
                    break
                body += block
    except TimeoutError:
        raise PageFetchError(PageFailureReason.TIMED_OUT, f"over {timeout_seconds:g} s; raise --timeout") from None
    except ValueError as error:
        # A bad certificate is a ValueError too.
        reason = PageFailureReason.UNREACHABLE if isinstance(error, OSError) else PageFailureReason.NOT_A_URL
        raise PageFetchError(reason, type(error).__name__) from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        if address_filter.refused and not address_filter.allowed_addresses:
            raise PageFetchError(PageFailureReason.PRIVATE) from None
        raise PageFetchError(PageFailureReason.UNREACHABLE, type(error).__name__) from None
    content_type, location, retry_after = (
        response.headers.get(name, "") for name in ("Content-Type", "Location", "Retry-After")
    )
    content = _decompress_body(bytes(body), max_bytes)
    return HttpResponse(
        response.status,
        content_type,
        location,
        retry_after,
        content,
        any(map(is_public_address, address_filter.allowed_addresses)),
    )


def _decompress_body(body: bytes, max_bytes: int) -> bytes:
    """Decompress `body`. Unlike aiohttp, raise an error if the gzip stream is truncated."""
    if not (compression := detect_compression(body)):
        return body
    check_content_size(max_bytes, body)
    stream = DecompressedStream(BufferedReader(BytesIO(body)), compression)
    content = BufferedReader(stream).read(max_bytes + 1)
    if stream.error_reason and len(content) <= max_bytes:
        raise PageFetchError(PageFailureReason.UNREACHABLE, f"the response is {stream.error_reason}")
    return content
