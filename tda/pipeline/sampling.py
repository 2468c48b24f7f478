"""Select the rows of a `--sample`, and compute the signature that identifies a file whatever its sample."""

from collections.abc import Callable

import xxhash

from tda.io.rows import Row

SIGNATURE_ROWS = 8

Signature = list[list[int]]
"""Pairs of a row index and a digest: that of the row's text, or a `PrefixHasher`'s after that row."""


def make_row_sampler(seed: str, fraction: float) -> Callable[[int], bool]:
    """Return a deterministic predicate that selects `fraction` of all row indices."""
    seed_digest = xxhash.xxh3_64_intdigest(seed.encode())
    return lambda index: fraction == 1 or xxhash.xxh3_64_intdigest(b"%d" % index, seed_digest) < fraction * 2**64


class PrefixHasher:
    """Hash the ids and texts of a file's first rows. Invalid rows are ignored, since one may be partially written."""

    def __init__(self) -> None:
        self._hasher = xxhash.xxh3_64()
        self._last_index: int | None = None

    def add_row(self, row: Row) -> None:
        if row.status != "invalid":
            self._hasher.update(f"{row.row_index}\0{row.id or ''}\0{row.text or ''}\0".encode())
            self._last_index = row.row_index

    def get_signature(self) -> Signature:
        return [] if self._last_index is None else [[self._last_index, self._hasher.intdigest()]]
