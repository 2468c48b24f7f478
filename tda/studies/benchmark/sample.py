"""The texts and the encoder that a benchmark runs on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pydoc_data.topics import topics

import numpy as np
import torch

from tda.encoder.models.bert import Encoder
from tda.encoder.settings import WindowSettings
from tda.errors import UsageError
from tda.io.rows import ReadSettings, RowReader
from tda.io.storage import get_storage, resolve_uri
from tda.studies.demo_corpus import extract_human_passages
from tda.text.windows import WindowSplitter

WINDOW = WindowSettings(max_windows=1)
_MAX_SEARCHED_TEXTS = 4096


@dataclass(frozen=True)
class BenchmarkSample:
    """Texts from `path`, or else the Python manual: `text_count` full windows per stage, `row_count` per command."""

    path: str | None
    read_settings: ReadSettings
    text_count: int
    row_count: int
    encoder_name: str

    def read_texts(self) -> Iterator[str]:
        if self.path is None:
            passages = list(extract_human_passages(topics).values())
            return (" ".join(passages[start : start + 2]) for start in range(0, len(passages), 2))
        uri = resolve_uri(self.path)
        rows = RowReader(get_storage(uri).stat(uri), self.read_settings)
        return (row.text for row in rows if row.text)

    @cached_property
    def documents(self) -> list[str]:
        """Distinct texts only, because tda scores a duplicate once."""
        unique_texts: dict[str, None] = {}
        for text in self.read_texts():
            unique_texts[text] = None
            if len(unique_texts) == self.row_count:
                break
        return list(unique_texts)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.encoder_name, device=torch.device("cpu"))

    def make_splitter(self) -> WindowSplitter:
        return WindowSplitter(self.encoder.tokenizer, WINDOW.tokens)

    @cached_property
    def full_windows(self) -> np.ndarray:
        """int32 [at least `text_count`, 128]: the first token ids of the texts that fill a window."""
        windows, ids = self.make_splitter().split_texts(list(islice(self.read_texts(), _MAX_SEARCHED_TEXTS)), 1)
        if len(full := ids[windows.tokens == WINDOW.tokens]) < self.text_count:
            raise UsageError(f"only {len(full)} of the texts fill {WINDOW.tokens} tokens. Lower --texts.")
        return full

    def get_windows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids and lengths of `count` full windows, repeating them if there are fewer."""
        return self.full_windows[np.arange(count) % len(self.full_windows)], np.full(count, WINDOW.tokens)

    def get_passages(self, count: int) -> list[str]:
        """Return the text of each of `get_windows(count)`."""
        return list(islice(cycle(self._passages), count))

    @cached_property
    def _passages(self) -> list[str]:
        return self.encoder.tokenizer.batch_decode(self.full_windows, skip_special_tokens=True)

    @cached_property
    def maps(self) -> list[np.ndarray]:
        return self.compute_attention(self.full_windows[: self.text_count])

    @torch.inference_mode()
    def compute_attention(self, ids: np.ndarray) -> list[np.ndarray]:
        """Return each window's attention maps of all layers, as float32 [heads, n, n]."""
        layers = self.encoder.iter_layer_outputs(
            torch.from_numpy(ids), None, self.encoder.identity.layers, last_states=False
        )
        return list(torch.cat([layer.maps for layer in layers], dim=1).numpy())
