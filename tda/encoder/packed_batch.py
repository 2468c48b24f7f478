"""The encoder output that is sent to a CPU worker, which computes the remaining features. Imports no torch."""

from dataclasses import dataclass

import numpy as np

from tda.encoder.plan import FeaturePlan
from tda.features.compressed import CompressedMaps


@dataclass(frozen=True)
class PackedWindowBatch:
    """A few windows: their indices, their `plan.dense_columns`, and the packed maps of each layer with topology.

    `token_scores` is float32 [windows, window tokens] if the plan has a token head.
    """

    window_indices: np.ndarray
    dense_values: np.ndarray
    maps: dict[int, CompressedMaps]
    token_scores: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        token_bytes = 0 if self.token_scores is None else self.token_scores.nbytes
        return self.dense_values.nbytes + token_bytes + sum(packed.nbytes for packed in self.maps.values())

    def split_windows(self, batch_size: int) -> list[PackedWindowBatch]:
        """Split into batches of at most `batch_size` windows."""
        parts = {layer: packed.split_windows(batch_size) for layer, packed in self.maps.items()}
        return [
            PackedWindowBatch(
                self.window_indices[start : start + batch_size],
                self.dense_values[start : start + batch_size],
                {layer: packed[index] for layer, packed in parts.items()},
                None if self.token_scores is None else self.token_scores[start : start + batch_size],
            )
            for index, start in enumerate(range(0, len(self.window_indices), batch_size))
        ]

    def compute_features(self, plan: FeaturePlan) -> np.ndarray:
        """Return all columns of `plan` as float32 [windows, columns]."""
        from tda.features.topology import compute_packed_topology  # imports Numba

        values = np.empty((len(self.window_indices), plan.width), np.float32)
        values[:, plan.dense_columns] = self.dense_values
        for layer_index, packed in self.maps.items():
            layer = plan.layers[layer_index]
            topology = compute_packed_topology(packed, layer.feature_mask, plan.features).reshape(len(values), -1)
            values[:, layer.topology.columns] = topology[:, layer.topology.source_indices]
        return values
