"""The form in which packed maps leave the encoder's device. It is lossless, and has under half of their bytes.

Each graph and each filtration is a sorted list of integer keys. Only the low bits of a key are stored. Keys with equal
high bits are consecutive and form a bucket, so the size of each bucket restores them.

With `row_bits` from `get_row_bits`, the key of the arc from u to v is `u * row_bits + v`. A graph omits the arcs of its
head's previous graph, whose threshold is higher. The key of an edge is `(ticks * row_bits + u) * row_bits + v`.
"""

import math
from dataclasses import dataclass, fields

import numpy as np

from tda.features.packed import TICKS

ARC_LOW_BITS, EDGE_LOW_BITS = 16, 32


@dataclass(frozen=True)
class CompressedMaps:
    """The graphs and filtrations of a `TopologyWorkload`, for each window of a batch."""

    lengths: np.ndarray  # int32 [windows], real tokens
    arc_counts: np.ndarray  # int32 [windows, graphs, buckets]
    arcs: np.ndarray  # int16 [arcs], one bucket after another
    radii: np.ndarray  # int32 [windows, filtrations], in ticks
    edge_counts: np.ndarray  # int32 [windows, filtrations, buckets]
    edges: np.ndarray  # int32 [edges], one bucket after another

    @property
    def window_count(self) -> int:
        return len(self.lengths)

    @property
    def row_bits(self) -> int:
        """The buckets of a filtration span `TICKS * row_bits**2` keys."""
        return math.isqrt((self.edge_counts.shape[2] << EDGE_LOW_BITS) // TICKS)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))

    def split_windows(self, batch_size: int) -> list[CompressedMaps]:
        """Return views of `batch_size` windows each, in order. The last may have fewer."""
        parts, first_arc, first_edge = [], 0, 0
        for start in range(0, self.window_count, batch_size):
            part = slice(start, start + batch_size)
            arc_counts, edge_counts = self.arc_counts[part], self.edge_counts[part]
            arcs = self.arcs[first_arc : first_arc + int(arc_counts.sum())]
            edges = self.edges[first_edge : first_edge + int(edge_counts.sum())]
            parts.append(CompressedMaps(self.lengths[part], arc_counts, arcs, self.radii[part], edge_counts, edges))
            first_arc, first_edge = first_arc + len(arcs), first_edge + len(edges)
        return parts
