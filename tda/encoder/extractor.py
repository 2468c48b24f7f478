"""Compute feature columns from token windows, in this process or as packed batches that CPU workers finish."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tda.encoder.base_extractor import BatchCallback, WindowFeatureExtractor
from tda.encoder.batches import BATCH_WINDOWS, FINE_TUNED_BATCH_WINDOWS, CorePool, iter_batches
from tda.encoder.device import select_float_precision
from tda.encoder.inference import run_inference
from tda.encoder.models.bert import Encoder, check_window_length
from tda.encoder.models.causal import LanguageModel
from tda.encoder.models.external import ExternalClassifier
from tda.encoder.models.passages import PassageModel
from tda.encoder.packed_batch import PackedWindowBatch
from tda.encoder.plan import ColumnSelection, FeaturePlan, LayerPlan, TokenHead
from tda.encoder.settings import (
    ColumnSettings,
    ExtractionConfig,
    WindowSettings,
)
from tda.encoder.window_steps import TokenBatch, WindowRows, compute_packed_rows
from tda.errors import UsageError
from tda.features.device.packing import PackedTensors, pack_maps, start_host_copy
from tda.features.device.patterns import compute_pattern_distances, mark_tokens
from tda.features.reference import compute_reference_topology
from tda.features.topology import compute_topology
from tda.text.windows import WindowSplitter

_HEADS_PER_PACKED_BATCH = 1152  # about 0.1 seconds of topology computation


class _WindowInputs(NamedTuple):
    """The inputs of a set of windows. Each field has one row per window."""

    ids: np.ndarray
    lengths: np.ndarray
    precomputed_columns: np.ndarray  # float32: the likelihood, external and n-gram columns


class EncoderFeatureExtractor(WindowFeatureExtractor):
    """Compute the columns `names`, or all of `columns`, and skip the work that they do not need. Thread-safe.

    `ngram_weights` produce the n-gram columns among `names`, and `token_head` the token scores. The language model
    and the external classifier run in `language_precision`, or for int8 in the device's best floating-point type.
    """

    plan: FeaturePlan

    def __init__(
        self,
        encoder: Encoder,
        windows: WindowSettings,
        columns: ColumnSettings,
        names: Sequence[str] | None = None,
        threads: int | None = None,
        engine: str = "fast",
        ngram_weights: np.ndarray | None = None,
        language_precision: str = "float32",
        token_head: TokenHead | None = None,
    ) -> None:
        check_window_length(encoder.identity.name, encoder.max_tokens, windows.tokens)
        self.encoder = encoder
        self._engine = engine
        names = columns.get_column_names(encoder.identity) if names is None else names
        self.plan = FeaturePlan(
            names, encoder.identity, columns.features, ngram_weights, token_head, encoder.is_fine_tuned
        )
        self.width, self.device_name = self.plan.width, encoder.device_name
        self._passage_models: list[tuple[PassageModel, ColumnSelection]] = []
        self.extraction = ExtractionConfig(encoder.identity, encoder.precision, windows, columns)
        arguments = encoder.device, windows.tokens, select_float_precision(language_precision, encoder.device)
        if self.plan.likelihood:
            assert columns.language_model
            language_model = LanguageModel(columns.language_model, *arguments)
            self._passage_models.append((language_model, self.plan.likelihood))
            self.extraction = replace(self.extraction, language_weights=language_model.weights_hash)
        if self.plan.external:
            assert columns.external_classifier
            classifier = ExternalClassifier(columns.external_classifier, *arguments)
            self._passage_models.append((classifier, self.plan.external))
            self.extraction = replace(self.extraction, external_weights=classifier.weights_hash)
        self.splitter = WindowSplitter(encoder.tokenizer, windows.tokens, windows.cleanup)
        self.batch_windows: float = BATCH_WINDOWS[encoder.device.type]
        self.packed_batch_size = max(_HEADS_PER_PACKED_BATCH // max(self.plan.topology_head_count, 16), 1)
        vocabulary = encoder.tokenizer.convert_ids_to_tokens(range(len(encoder.tokenizer)))
        self._token_marks = self._to_device(mark_tokens([token or "" for token in vocabulary]))
        self._source_indices = [
            (self._to_device(layer_plan.pattern.source_indices), self._to_device(layer_plan.pooled.source_indices))
            for layer_plan in self.plan.layers
        ]
        self._token_head_weight = self._to_device(token_head.weight.copy()) if token_head else None
        self._map_heads = [
            None if layer.map_heads is None else self._to_device(layer.map_heads) for layer in self.plan.layers
        ]
        self._pool = CorePool(threads)

    @classmethod
    def load(
        cls,
        extraction: ExtractionConfig,
        columns: Sequence[str],
        encoder: Encoder,
        threads: int | None = None,
        **options: Any,
    ) -> Self:
        """Create an extractor for `columns` of a stored `extraction`, whose models must match.

        `options` are passed to `__init__`.
        """
        extraction.encoder.check_matches(encoder.identity)
        extractor = cls(encoder, extraction.windows, extraction.columns, columns, threads, **options)
        if extractor.extraction.language_weights not in (None, extraction.language_weights):
            raise UsageError(
                f'the weights or vocabulary at "{extraction.columns.language_model}" are not those of the language '
                "model that the detector was trained with. Pass --language-model with the original name or path."
            )
        if extractor.extraction.external_weights not in (None, extraction.external_weights):
            raise UsageError(
                f'the weights or vocabulary at "{extraction.columns.external_classifier}" are not those of the '
                "detector's external classifier. Pass --external-classifier with the original name or path."
            )
        return extractor

    def iter_features(self, tokens: TokenBatch, on_first_pass: BatchCallback | None = None) -> Generator[WindowRows]:
        inputs = self._get_inputs(tokens, on_first_pass)
        if self.encoder.device.type == "cuda" and self._engine == "fast":
            batches = self._iter_packed_batches(inputs)
            parts = (part for batch in batches for part in batch.split_windows(self.packed_batch_size))
            yield from self._pool.run_tasks(partial(compute_packed_rows, part, self.plan) for part in parts)
            return
        max_size = FINE_TUNED_BATCH_WINDOWS if self.encoder.is_fine_tuned else BATCH_WINDOWS["cpu"]
        size = min(max_size, -(-len(tokens.ids) // self._pool.thread_count))
        compute_batch = partial(run_inference, partial(self._compute_batch, inputs))
        for rows in self._pool.run_tasks(partial(compute_batch, batch) for batch in iter_batches(tokens.lengths, size)):
            yield from rows

    def iter_packed_batches(
        self, tokens: TokenBatch, on_first_pass: BatchCallback | None = None
    ) -> Generator[PackedWindowBatch]:
        yield from self._iter_packed_batches(self._get_inputs(tokens, on_first_pass))

    def _get_inputs(self, tokens: TokenBatch, on_first_pass: BatchCallback | None) -> _WindowInputs:
        """Run the models that read the passages, and return the encoder's inputs."""
        columns = [np.empty((len(tokens.ids), 0), np.float32)]
        for model, selection in self._passage_models:
            values = model.compute_values(tokens.passages, self._pool, on_first_pass)
            columns.append(values[:, selection.source_indices])
        if self.plan.ngram:
            assert tokens.ngram_scores is not None, "the plan has n-gram columns, and tokens.ngram_scores is None"
            columns.append(tokens.ngram_scores)
        return _WindowInputs(tokens.ids, tokens.lengths, np.hstack(columns, dtype=np.float32))

    def _iter_packed_batches(self, inputs: _WindowInputs) -> Generator[PackedWindowBatch]:
        """Yield the encoder's packed output. Each batch is copied to the host during the next one."""
        pending_copies: list[Callable[[], PackedWindowBatch]] = []
        with self._pool.submit_lock:
            for batch in iter_batches(inputs.lengths, self.batch_windows):
                previous_copies = pending_copies
                pending_copies = run_inference(partial(self._pack_batch, inputs), batch)
                yield from map(call, previous_copies)
        # Another thread can use the device during the last copy.
        yield from map(call, pending_copies)

    def _compute_batch(self, inputs: _WindowInputs, batch: np.ndarray) -> WindowRows:
        lengths = inputs.lengths
        values = np.empty((len(batch), self.plan.width), np.float32)

        def reduce_layer(layer_index: int, layer: LayerPlan, maps: Tensor) -> None:
            # Windows of equal length are adjacent, and are processed as one window with many heads.
            host_maps = maps.cpu().numpy()
            for n, start, count in zip(*np.unique(lengths[batch], return_index=True, return_counts=True), strict=True):
                heads = host_maps[start : start + count].reshape(-1, *host_maps.shape[2:])[:, :n, :n]
                if self._engine == "fast":
                    topology = compute_topology(heads, np.tile(layer.feature_mask, (count, 1)), self.plan.features)
                else:
                    topology = compute_reference_topology(heads, self.plan.features)
                selected = topology.reshape(count, -1)[:, layer.topology.source_indices]
                values[start : start + count, layer.topology.columns] = selected

        dense = self._encode_batch(inputs, batch, reduce_layer).cpu().numpy()
        values[:, self.plan.dense_columns], token_scores = self._split_token_scores(dense)
        return WindowRows(batch, values, token_scores)

    def _pack_batch(self, inputs: _WindowInputs, batch: np.ndarray) -> Callable[[], PackedWindowBatch]:
        packed: dict[int, PackedTensors] = {}

        def reduce_layer(layer_index: int, layer: LayerPlan, maps: Tensor) -> None:
            packed[layer_index] = pack_maps(maps, inputs.lengths[batch], layer.feature_mask, self.plan.features)

        dense = start_host_copy(self._encode_batch(inputs, batch, reduce_layer))
        copy_waiters = {layer_index: tensors.to_host() for layer_index, tensors in packed.items()}

        def wait_for_batch() -> PackedWindowBatch:
            dense_values, token_scores = self._split_token_scores(dense()[0])
            maps = {layer_index: wait_for_copy() for layer_index, wait_for_copy in copy_waiters.items()}
            return PackedWindowBatch(batch, dense_values, maps, token_scores)

        return wait_for_batch

    def _split_token_scores(self, dense: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Split the result of `_encode_batch` into the dense columns and the token scores."""
        column_count = len(self.plan.dense_columns)
        return dense[:, :column_count], dense[:, column_count:] if self.plan.token_head else None

    @torch.inference_mode()
    def _encode_batch(
        self, inputs: _WindowInputs, batch: np.ndarray, reduce_layer: Callable[[int, LayerPlan, Tensor], None]
    ) -> Tensor:
        """Return the plan's dense columns followed by any token scores.

        `reduce_layer` receives the maps of each layer that has topology.
        """
        ids, lengths = inputs.ids[batch], inputs.lengths[batch]
        max_length = int(lengths.max())
        tokens, sizes = self._to_device(ids[:, :max_length]), self._to_device(lengths)
        padding = torch.arange(max_length, device=tokens.device) >= sizes[:, None]
        marks = self._token_marks[tokens]
        layers, token_head = self.plan.layers, self.plan.token_head
        needs_last_states = bool(layers and layers[-1].pooled) or bool(token_head)
        outputs = self.encoder.iter_layer_outputs(
            tokens, padding if lengths.min() < max_length else None, len(layers), needs_last_states, self._map_heads
        )
        dense = [sizes[:, None].float()[:, : len(self.plan.length.source_indices)]]
        dense.append(self._to_device(inputs.precomputed_columns[batch]))
        token_scores = []
        for layer_index, (maps, states, heads) in enumerate(outputs):
            layer, (pattern_indices, pooled_indices) = layers[layer_index], self._source_indices[layer_index]
            if layer.topology:
                reduce_layer(layer_index, layer, maps)
            if layer.pattern:
                dense.append(
                    compute_pattern_distances(maps, sizes, marks, self.plan.features).flatten(1)[:, pattern_indices]
                )
            if layer.pooled and states is not None and heads is not None:
                means = states.float().masked_fill(padding[..., None], 0).sum(1) / sizes[:, None]
                dense.append(torch.cat([means, states[:, 0].float(), heads[:, 0].float()], dim=1)[:, pooled_indices])
            if token_head and layer_index == token_head.layer:
                assert states is not None
                assert self._token_head_weight is not None
                scores = states.float() @ self._token_head_weight + token_head.bias
                token_scores.append(torch.nn.functional.pad(scores, (0, ids.shape[1] - max_length)))
        return torch.cat(dense + token_scores, dim=1)

    def _to_device(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the encoder's device, without waiting for queued GPU work."""
        return torch.from_numpy(array).to(self.encoder.device, non_blocking=True)
