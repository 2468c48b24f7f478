"""Plan the minimum computation that produces a list of columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tda.encoder.settings import EXTERNAL_COLUMNS, LENGTH_COLUMN, LIKELIHOOD_COLUMNS, EncoderIdentity, get_ngram_columns
from tda.errors import UsageError
from tda.features.settings import FeatureSettings


@dataclass(frozen=True)
class ColumnSelection:
    """Maps the values at `source_indices`, in a flattened result of one type, to the output's `columns`."""

    source_indices: np.ndarray
    columns: np.ndarray

    def __bool__(self) -> bool:
        return len(self.source_indices) > 0


@dataclass(frozen=True)
class LayerPlan:
    """The columns from one layer. `feature_mask` is `topology` as bool [heads, graph and barcode features].

    `pooled` selects from the concatenation of the mean state, the [CLS] state and the head outputs at [CLS].
    `map_heads` are the indices of the heads whose maps `topology` and `pattern` index, or None for all heads.
    """

    topology: ColumnSelection
    pattern: ColumnSelection
    pooled: ColumnSelection
    feature_mask: np.ndarray
    map_heads: np.ndarray | None


@dataclass(frozen=True)
class TokenHead:
    """Gives each token's log-odds of machine text: its state after `layer`, times float32 `weight`, plus `bias`."""

    layer: int
    weight: np.ndarray
    bias: float


class FeaturePlan:
    """The source of each of `columns`. `layers` ends at the last layer that a column or `token_head` needs.

    `ngram_weights` produce the n-gram columns. `skips_unused_maps` is faster, but rounds differently from an
    extraction of all features.
    """

    def __init__(
        self,
        columns: Sequence[str],
        encoder: EncoderIdentity,
        features: FeatureSettings,
        ngram_weights: np.ndarray | None = None,
        token_head: TokenHead | None = None,
        skips_unused_maps: bool = False,
    ) -> None:
        self.features, self._ngram_weights, self.token_head = features, ngram_weights, token_head
        self.width = len(columns)
        unassigned = {name: index for index, name in enumerate(columns)}

        def select_columns(names: list[str]) -> ColumnSelection:
            index_pairs = [
                (source_index, unassigned.pop(name)) for source_index, name in enumerate(names) if name in unassigned
            ]
            return ColumnSelection(*np.array(index_pairs, np.int64).reshape(-1, 2).T.copy())

        self.length = select_columns([LENGTH_COLUMN])
        self.likelihood = select_columns(list(LIKELIHOOD_COLUMNS))
        self.external = select_columns(list(EXTERNAL_COLUMNS))
        self.passage_model_count = bool(self.likelihood) + bool(self.external)
        self.ngram = select_columns([] if ngram_weights is None else get_ngram_columns(ngram_weights.shape[1]))
        topology_names = features.get_feature_names("graph") + features.get_feature_names("barcode")
        column_prefixes = {name.partition(".")[0] for name in columns}
        self.layers: list[LayerPlan] = []
        min_depth = token_head.layer + 1 if token_head else 0
        while (layer := len(self.layers)) < (encoder.layers if unassigned else min_depth):
            heads = [f"L{layer}H{head}" for head in range(encoder.heads)]
            mapped = [head for head in heads if head in column_prefixes or not skips_unused_maps]
            map_heads = None if mapped == heads else np.flatnonzero(np.isin(heads, mapped))
            topology = select_columns([f"{head}.{name}" for head in mapped for name in topology_names])
            pattern = select_columns(
                [f"{head}.{name}" for head in mapped for name in features.get_feature_names("pattern")]
            )
            states = [
                f"L{layer}.{state_name}{unit}" for state_name in ("hidden", "cls") for unit in range(encoder.width)
            ]
            pooled = select_columns(states + [f"{head}.{name}" for head in heads for name in encoder.head_output_names])
            feature_mask = np.zeros((len(mapped), len(topology_names)), bool)
            feature_mask.flat[topology.source_indices] = True
            self.layers.append(LayerPlan(topology, pattern, pooled, feature_mask, map_heads))
        if unassigned:
            raise UsageError(
                f'"{encoder.name}" has no column {next(iter(unassigned))}: '
                f"it has {encoder.layers} layers of {encoder.heads} heads, numbered from 0."
            )
        dense = [self.length, self.likelihood, self.external, self.ngram]
        dense += [layer_selection for layer in self.layers for layer_selection in (layer.pattern, layer.pooled)]
        self.dense_columns = np.concatenate([selection.columns for selection in dense])
        self.topology_head_count = sum(int(layer.feature_mask.any(axis=1).sum()) for layer in self.layers)

    def compute_ngram_scores(self, passages: Sequence[str]) -> np.ndarray | None:
        """Return the n-gram columns of `passages` as float32 [passages, columns], or None if the plan has none."""
        if not self.ngram or self._ngram_weights is None:
            return None
        from tda.features.ngrams import score_ngrams  # imports Numba

        return score_ngrams(passages, self._ngram_weights)[:, self.ngram.source_indices]
