"""Canonical paths for input files that are reachable through symbolic links."""

import os
from collections.abc import Collection
from pathlib import Path

from tda.io.partitions import parse_partitions
from tda.io.readers.formats import parse_file_name
from tda.io.storage import is_s3, join_uri, resolve_uri


class LinkResolver:
    """Resolves links, unless the link's path determines the format or, with `keeps_partitions`, a partition value."""

    def __init__(self, keeps_partitions: bool) -> None:
        self._keeps_partitions = keeps_partitions
        self._real_directories: dict[str, str] = {}
        self._targets: dict[str, str] = {}

    def resolve_input(self, path: str | Path) -> str:
        real_path = resolve_uri(path)
        if is_s3(real_path) or "=" not in str(path):
            return real_path
        link_path = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (Path.resolve follows links)
        return link_path if self._has_extra_partitions(f"{link_path}/", f"{real_path}/") else real_path

    def resolve_file(self, uri: str) -> str:
        if is_s3(uri):
            return uri
        directory, _, name = uri.rpartition("/")
        if directory not in self._real_directories:
            self._real_directories[directory] = resolve_uri(directory or "/")
        real_uri = join_uri(self._real_directories[directory], name)
        if os.path.islink(real_uri):  # noqa: PTH114 (Path is slow)
            target = resolve_uri(real_uri)
            real_uri = target if parse_file_name(target) == parse_file_name(real_uri) else real_uri
        if self._has_extra_partitions(uri, real_uri):
            self._targets[uri] = real_uri
            return uri
        return real_uri

    def remove_duplicates(self, uris: Collection[str]) -> list[str]:
        """Return resolved `uris` in order, with each file once for each set of partition values that links give it."""
        names = {
            (target, frozenset(parse_partitions(uri).items())): uri
            for uri, target in sorted(self._targets.items(), reverse=True)
            if uri in uris
        }
        targets = {target for target, _ in names}
        return sorted([*names.values(), *(uri for uri in uris if uri not in self._targets and uri not in targets)])

    def _has_extra_partitions(self, uri: str, real_uri: str) -> bool:
        if uri == real_uri or not self._keeps_partitions:
            return False
        return not parse_partitions(uri).items() <= parse_partitions(real_uri).items()
