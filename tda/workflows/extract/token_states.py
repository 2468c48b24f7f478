"""The job that extracts the nodes of each passage's token graph, for the GCN to train on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from tda.detectors.methods.gcn.store import NodeStore, build_nodes_column, open_node_store
from tda.encoder.batches import BATCH_WINDOWS, CorePool, iter_batches
from tda.encoder.models.bert import Encoder, check_window_length
from tda.encoder.models.token_states import compute_token_nodes
from tda.encoder.settings import OUTPUT, ColumnSettings, ExtractionConfig, WindowSettings
from tda.encoder.window_steps import TokenBatch
from tda.pipeline.job import Job, JobModel, resolve_precision
from tda.pipeline.state.fingerprint import Settings
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.text.passages import PassageSplitter
from tda.workflows.extract.job import build_status_columns

_PASSAGE_CHARACTERS = 512
_WINDOW_WEIGHT = 8  # a window's nodes take about as many bytes as eight windows' features


@dataclass(frozen=True)
class TokenStatesJob(Job):
    kind = "states"
    columns = ("windows",)
    large_shard_rows = 1024

    encoder: str
    precision: str | None
    windows: WindowSettings

    @property
    def requested_settings(self) -> Settings:
        extraction = {"encoder": {"name": self.encoder}, "windows": self.windows.to_json()}
        return {"extraction": extraction | ({"precision": self.precision} if self.precision else {})}

    @property
    def supports_split_placement(self) -> bool:
        return False

    def estimate_window_count(self, text: str) -> int:
        passages = len(text) // _PASSAGE_CHARACTERS or 1
        return _WINDOW_WEIGHT * min(passages, self.windows.max_windows or passages)

    def load_model(self, stored_settings: Settings | None, threads: int) -> JobModel:
        precision = resolve_precision(stored_settings, self.precision)
        return _NodeModel(Encoder(self.encoder, precision), self.windows, threads)


def open_stored_nodes(output: OutputDirectory) -> AbstractContextManager[NodeStore]:
    """Return a context manager for the node store of the token states in `output`."""
    settings = StateFile(output).state.settings
    assert settings
    columns = (output.read_shard(name)["windows"] for name in output.list_shards())
    return open_node_store(ExtractionConfig.from_json(settings["extraction"]), columns)


class _NodeModel:
    cpu_step = None

    def __init__(self, encoder: Encoder, windows: WindowSettings, threads: int) -> None:
        check_window_length(encoder.identity.name, encoder.max_tokens, windows.tokens)
        self._encoder, self._max_windows = encoder, windows.max_windows
        self._splitter = PassageSplitter(encoder.tokenizer, windows.tokens, windows.cleanup)
        self._cores = CorePool(1 if encoder.device.type == "cuda" else threads)
        extraction = ExtractionConfig(encoder.identity, encoder.precision, windows, ColumnSettings((OUTPUT,)))
        self.settings: Settings = {"extraction": extraction.to_json()}
        self.device = encoder.device_name

    def process_texts(self, texts: Sequence[str], on_progress: Callable[[float], None]) -> pa.Table:
        windows, ids = self._splitter.split_texts(texts, self._max_windows)
        tokens = TokenBatch(ids, windows.tokens, windows.passages)
        nodes: dict[int, bytes] = {}
        index_batches = list(iter_batches(tokens.lengths, BATCH_WINDOWS[self._encoder.device.type]))
        steps = (
            partial(compute_token_nodes, self._encoder, tokens.select_windows(indices)) for indices in index_batches
        )
        for indices, batch_nodes in zip(index_batches, self._cores.run_tasks(steps), strict=True):
            nodes.update(zip(indices.tolist(), map(np.ndarray.tobytes, batch_nodes), strict=True))
            on_progress(len(nodes) / len(ids))
        column = build_nodes_column(windows.offsets, tokens, [nodes[index] for index in range(len(ids))])
        return pa.table(build_status_columns(windows) | {"windows": column})
