"""Ports for servers that bind them in another process."""

import secrets
import socket
from contextlib import suppress
from itertools import count

_PORTS = range(20_000, 32_000)  # below the ephemeral range, which the kernel assigns to other sockets
_port_indices = count(secrets.randbelow(len(_PORTS)))


def find_free_port():
    """Return a free loopback port. Consecutive calls return distinct ports, even if none has been bound yet."""
    while True:
        port = _PORTS[next(_port_indices) % len(_PORTS)]
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
