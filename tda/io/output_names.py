"""Relative output paths that preserve the directory layout of the input files."""

from collections.abc import Iterable
from itertools import takewhile

from tda.io.readers.formats import COMPRESSIONS


def find_common_directory(directories: Iterable[str]) -> str:
    """Return the deepest common parent of `directories`. A bucket counts as a top-level directory."""
    return "/".join(_get_common_prefix(map(_split_path, directories)))


def get_relative_path(root: str, uri: str) -> str:
    """Return the path of `uri` relative to its deepest common directory with `root`.

    Empty, `.` and `..` components of an S3 key are escaped, so the result cannot refer to a parent directory.
    """
    parts = _split_path(uri)
    common_length = len(_get_common_prefix([_split_path(root), parts[:-1]]))
    return "/".join(f"%{part}" if part in ("", ".", "..") else part for part in parts[common_length:])


def get_json_lines_name(name: str) -> str:
    """Return `name` with `.jsonl` before any compression suffix: `a.wet.gz` becomes `a.wet.jsonl.gz`."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.jsonl.{suffix}" if suffix.lower() in COMPRESSIONS else f"{name}.jsonl"


def _get_common_prefix(paths: Iterable[list[str]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def _split_path(uri: str) -> list[str]:
    return uri.removeprefix("s3:/").rstrip("/").split("/")
