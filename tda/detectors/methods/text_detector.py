"""The base class of detectors that have their own model, whose output is their only column."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tda.detectors.detector import Detector
from tda.encoder.base_extractor import WindowFeatureExtractor
from tda.encoder.settings import OUTPUT, EncoderIdentity, WindowSettings
from tda.encoder.window_steps import TokenBatch
from tda.text.windows import WindowSplitter

if TYPE_CHECKING:
    import torch


class LoadedTextModel(NamedTuple):
    """`identity` covers everything loaded from the encoder. `relative_cost` is in encoder passes per window."""

    identity: EncoderIdentity
    compute_output: Callable[[TokenBatch], np.ndarray]
    relative_cost: float = 1


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TextDetector(Detector):
    """A detector with its own model. The encoder's tokenizer defines the windows, so all methods see the same text."""

    supports_split_placement: ClassVar[bool] = False
    has_embedded_model: ClassVar[bool] = True
    window_splitter_class: ClassVar[type[WindowSplitter]] = WindowSplitter

    columns: tuple[str, ...] = (OUTPUT,)

    @abstractmethod
    def _load_model(self, name: str, tokenizer: Any, device: torch.device, precision: str) -> LoadedTextModel: ...

    def _score_windows(self, features: np.ndarray) -> np.ndarray:
        return features[:, 0]

    def load_reader(
        self,
        windows: WindowSettings,
        encoder: str | None,
        precision: str | None = None,
        thread_count: int | None = None,
    ) -> WindowFeatureExtractor:
        import torch
        from transformers import AutoTokenizer

        from tda.encoder.device import reject_int8, select_device, select_precision
        from tda.encoder.models.hub import from_pretrained
        from tda.encoder.output_extractor import ModelOutputExtractor

        reject_int8(precision)
        name = encoder or self.extraction.encoder.name
        device = select_device() if self.uses_gpus else torch.device("cpu")
        precision = precision or select_precision(device)
        tokenizer = from_pretrained(AutoTokenizer, name)
        loaded = self._load_model(name, tokenizer, device, precision)
        self.extraction.encoder.check_matches(loaded.identity)
        extraction = replace(self.extraction, encoder=loaded.identity, precision=precision, windows=windows)
        window_splitter = self.window_splitter_class(tokenizer, windows.tokens, windows.cleanup)
        return ModelOutputExtractor(
            extraction, window_splitter, loaded.compute_output, loaded.relative_cost, device, thread_count
        )

    def __repr__(self) -> str:
        return f"<{self.method} detector on {self.extraction.encoder.name}, {self._calibration_state}>"
