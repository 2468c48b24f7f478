"""A loopback proxy that injects faults in front of a test's S3 server."""

import socket
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.s3.s3_servers import S3Directory

_ERRORS = {
    "throttle": (503, "SlowDown"),
    "deny": (403, "AccessDenied"),
    "storage_full": (507, "InsufficientStorage"),
    "conflict": (409, "ConditionalRequestConflict"),
}


@dataclass
class Fault:
    """An injected fault. `hits` is the number of requests that it has affected so far."""

    name: str
    count: float
    method: str | None = None
    key: str = ""
    after: int = 0
    seconds: float = 0
    hits: int = 0


@dataclass
class RecordedRequest:
    method: str
    path: str
    headers: dict[str, str]
    response_bytes: int = 0


class FaultyS3(S3Directory):
    """An S3 directory whose `endpoint` is the proxy. `client`, `put` and `get` bypass the proxy.

    Each fault affects the next `count` requests (`math.inf` for all). `method="PUT"` and `key="substring"` filter the
    requests, and `after=N` forwards N matching requests first. `requests` records every request.

    To emulate another store, set `intercept(request)`. It returns (status, headers, body), or None to forward.
    """

    def __init__(self, directory):
        self.upstream = urlsplit(directory.endpoint).netloc
        self.requests = []
        self.intercept = lambda _request: None
        self.stopping = threading.Event()
        self.connections = set()
        self._faults = []
        self._lock = threading.Lock()
        self.server = _ProxyServer(("127.0.0.1", 0), _ProxyHandler)
        self.server.proxy = self
        super().__init__(f"http://127.0.0.1:{self.server.server_port}", directory.uri, directory.client)

    def throttle_requests(self, count=1, **filters):
        """Respond with 503 SlowDown."""
        return self._add_fault(Fault("throttle", count, **filters))

    def deny_requests(self, count=1, **filters):
        """Respond with 403 AccessDenied."""
        return self._add_fault(Fault("deny", count, **filters))

    def report_storage_full(self, count=1, **filters):
        """Respond with 507 InsufficientStorage."""
        return self._add_fault(Fault("storage_full", count, **filters))

    def report_conflict(self, count=1, **filters):
        """Respond with 409, as AWS does to concurrent conditional writes."""
        return self._add_fault(Fault("conflict", count, **filters))

    def send_body_slowly(self, count=1, seconds=0.02, **filters):
        """Send the response body one byte every `seconds`."""
        return self._add_fault(Fault("slow_body", count, seconds=seconds, **filters))

    def stall_requests(self, count=1, seconds=600, **filters):
        """Send nothing for `seconds`, then close the connection. TDA_S3_TIMEOUT sets tda's timeout."""
        return self._add_fault(Fault("stall", count, seconds=seconds, **filters))

    def reset_connections(self, count=1, **filters):
        """Drop every open connection, as a server restart does."""
        return self._add_fault(Fault("reset", count, **filters))

    def drop_response(self, count=1, **filters):
        """Forward the request, then close the connection without responding."""
        return self._add_fault(Fault("drop_response", count, **filters))

    def truncate_response(self, count=1, **filters):
        """Close the connection halfway through the response body."""
        return self._add_fault(Fault("truncate_response", count, **filters))

    def clear_faults(self):
        with self._lock:
            self._faults.clear()

    def drop_connections(self):
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def match_fault(self, request):
        """Record `request`, and return the first fault that applies to it."""
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if fault.hits >= fault.count or fault.method not in (None, request.method):
                    continue
                if fault.key not in request.path:
                    continue
                if fault.after:
                    fault.after -= 1
                    continue
                fault.hits += 1
                if fault.name == "reset":
                    self.drop_connections()
                return fault
        return Fault("none", 0)

    def _add_fault(self, fault):
        with self._lock:
            self._faults.append(fault)
        return fault


def build_error_response(status, code, message=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return status, {"content-type": "application/xml", "content-length": "0"}, body


@contextmanager
def start_faulty_proxy(directory):
    proxy = FaultyS3(directory)
    threading.Thread(target=proxy.server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield proxy
    finally:
        proxy.stopping.set()
        proxy.server.shutdown()
        proxy.drop_connections()
        proxy.server.server_close()


class _ProxyServer(ThreadingHTTPServer):
    request_queue_size = 128


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.proxy.connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.proxy.connections.discard(self.connection)

    def relay_request(self):
        proxy = self.server.proxy
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        self.close_connection = True
        # Do not store the partial upload of a killed client.
        if len(body) < length:
            return
        request = RecordedRequest(self.command, unquote(self.path), dict(self.headers))
        fault = proxy.match_fault(request)
        if fault.name == "stall":
            proxy.stopping.wait(fault.seconds)
        if fault.name in ("stall", "reset"):
            return
        if fault.name in _ERRORS:
            status, headers, response_body = build_error_response(*_ERRORS[fault.name])
        else:
            status, headers, response_body = proxy.intercept(request) or self.forward(request, body)
        if fault.name == "drop_response":
            return
        self.close_connection = fault.name == "truncate_response"
        if self.command == "HEAD":
            response_body = b""
        else:
            headers["content-length"] = str(len(response_body))
        request.response_bytes = len(response_body) // 2 if self.close_connection else len(response_body)
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if fault.name != "slow_body":
            self.wfile.write(response_body[: request.response_bytes])
            return
        for index in range(len(response_body)):
            if proxy.stopping.wait(fault.seconds):
                return
            self.wfile.write(response_body[index : index + 1])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay_request

    def forward(self, request, body):
        # The Host header is signed, so it stays the proxy's.
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        with closing(HTTPConnection(self.server.proxy.upstream, timeout=60)) as connection:
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            return response.status, {name.lower(): value for name, value in response.getheaders()}, response.read()

    def log_message(self, *_):
        pass
