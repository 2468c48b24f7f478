"""A batch of texts as slices of one array of code points, which kernels can read."""

from codecs import utf_32_le_decode
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np


class TextSlices(NamedTuple):
    """Text t is `code_points[starts[t] : ends[t]]`. `code_points` is read-only uint32, and the offsets are int64."""

    code_points: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> Self:
        offsets = np.cumsum([0, *map(len, texts)])
        encoded = "".join(texts).encode("utf-32-le", "surrogatepass")
        return cls(np.frombuffer(encoded, np.uint32), offsets[:-1], offsets[1:])

    def select_texts(self, indices: np.ndarray) -> Self:
        return self._replace(starts=self.starts[indices], ends=self.ends[indices])

    def to_texts(self) -> list[str]:
        view, spans = self.code_points.data, zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [utf_32_le_decode(view[start:end], "surrogatepass")[0] for start, end in spans]
