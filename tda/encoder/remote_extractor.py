"""The extractor of a CPU worker, whose models run in another process. Imports no torch."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from tda.encoder.base_extractor import BatchCallback, WindowFeatureExtractor
from tda.encoder.packed_batch import PackedWindowBatch
from tda.encoder.plan import FeaturePlan
from tda.encoder.window_steps import TokenBatch, WindowRows, compute_packed_rows

# A request is large enough to amortize the call, and small enough for its packed maps.
_MAX_REQUEST_WINDOWS = 256
_MAX_RESPONSE_BYTES = 48 << 20
_TYPICAL_HEAD_BYTES = 10 << 10  # for a window of 128 tokens


class RemoteFeatureExtractor(WindowFeatureExtractor):
    """`encode_batches` yields, for each token batch, the batches of another extractor's `iter_packed_batches`.

    Token batches are sized so that each response has about `max_response_bytes` or less.
    """

    plan: FeaturePlan

    def __init__(
        self,
        plan: FeaturePlan,
        encode_batches: Callable[[Sequence[TokenBatch]], Iterator[list[PackedWindowBatch]]],
        max_response_bytes: float = math.inf,
    ) -> None:
        self.plan, self.width, self._encode_batches = plan, plan.width, encode_batches
        self._max_response_bytes = max_response_bytes

    def iter_features(self, tokens: TokenBatch, on_first_pass: BatchCallback | None = None) -> Generator[WindowRows]:
        if not self.plan.passage_model_count:
            tokens = tokens._replace(passages=())
        order = np.argsort(-tokens.lengths, kind="stable")
        size = get_request_windows(self.plan, tokens.ids.shape[1], self._max_response_bytes)
        index_batches = [order[start : start + size] for start in range(0, len(order), size)]
        responses = self._encode_batches([tokens.select_windows(indices) for indices in index_batches])
        for indices, packed_batches in zip(index_batches, responses, strict=True):
            for batch in packed_batches:
                yield compute_packed_rows(batch, self.plan)._replace(indices=indices[batch.window_indices])


def get_request_windows(plan: FeaturePlan, window_tokens: int, max_response_bytes: float = math.inf) -> int:
    """Return the number of windows in one request to the encoder."""
    relative_map_size = max(window_tokens / 128, 1) ** 2
    window_bytes = plan.topology_head_count * relative_map_size * _TYPICAL_HEAD_BYTES + 4 * (plan.width + window_tokens)
    window_limit = min(max_response_bytes, _MAX_RESPONSE_BYTES) / window_bytes
    return min(max(int(window_limit), 1), _MAX_REQUEST_WINDOWS)
