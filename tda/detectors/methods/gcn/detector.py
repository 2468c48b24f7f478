"""The detector of Tobolewski et al.: a graph network on an encoder's states of five sentences."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tda.detectors.methods.text_detector import LoadedTextModel, TextDetector
from tda.detectors.tensors import Tensors
from tda.text.passages import PassageSplitter
from tda.text.windows import WindowSplitter

if TYPE_CHECKING:
    import torch

    from tda.detectors.methods.gcn.network import GcnNetwork

HISTORY_COLUMNS = ("train_loss", "train_accuracy", "validation_loss", "validation_accuracy")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GcnDetector(TextDetector):
    """A graph network. Its edges follow attention if `uses_attention_edges` is set, and token order otherwise.

    `history` is float32 [epochs, HISTORY_COLUMNS].
    """

    method: ClassVar[str] = "gcn"
    window_splitter_class: ClassVar[type[WindowSplitter]] = PassageSplitter

    weights: Tensors
    uses_attention_edges: bool
    history: np.ndarray

    @property
    def curves(self) -> dict[str, list[float]]:
        return dict(zip(HISTORY_COLUMNS, self.history.T.tolist(), strict=True))

    def build_network(self, device: torch.device) -> GcnNetwork:
        import torch

        from tda.detectors.methods.gcn.network import GcnNetwork

        with torch.random.fork_rng(devices=()):
            network = GcnNetwork(self.extraction.encoder.width, self.uses_attention_edges)
        network.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        return network.to(device).eval()

    def _load_model(self, name: str, tokenizer: Any, device: torch.device, precision: str) -> LoadedTextModel:
        from tda.encoder.models.bert import Encoder
        from tda.encoder.models.token_states import compute_token_nodes

        network, encoder = self.build_network(device), Encoder(name, precision, device)
        return LoadedTextModel(
            encoder.identity, lambda tokens: network.compute_log_odds(compute_token_nodes(encoder, tokens))
        )

    def to_tensors(self) -> Tensors:
        return self.weights | {"by_attention": np.array([self.uses_attention_edges]), "history": self.history}

    @classmethod
    def from_tensors(cls, tensors: Tensors, **fields: Any) -> Self:
        weights = dict(tensors)
        uses_attention_edges, history = bool(weights.pop("by_attention")[0]), weights.pop("history")
        return cls(weights=weights, uses_attention_edges=uses_attention_edges, history=history, **fields)
