"""A detector that is a fully fine-tuned encoder with a classification head."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tda.detectors.methods.text_detector import LoadedTextModel, TextDetector
from tda.detectors.tensors import Tensors
from tda.encoder.window_steps import TokenBatch
from tda.errors import UsageError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FineTunedDetector(TextDetector):
    """`weights` is the state dict of a transformers sequence classifier with one output, the log-odds."""

    method: ClassVar[str] = "finetune"

    weights: Tensors

    def _load_model(self, name: str, tokenizer: Any, device: torch.device, precision: str) -> LoadedTextModel:
        import torch
        from transformers import AutoConfig, AutoModelForSequenceClassification

        from tda.encoder.models.bert import compute_encoder_identity
        from tda.encoder.models.hub import from_pretrained

        model = AutoModelForSequenceClassification.from_config(from_pretrained(AutoConfig, name, num_labels=1))
        try:
            model.float().load_state_dict({key: torch.tensor(array) for key, array in self.weights.items()})
        except RuntimeError as error:
            raise UsageError(
                f'"{name}" does not have the architecture of the fine-tuned encoder, "{self.extraction.encoder.name}". '
                "Pass --encoder with the name or path of that encoder."
            ) from error
        return LoadedTextModel(
            compute_encoder_identity(name, tokenizer),
            partial(classify_windows, model.to(device, getattr(torch, precision)).eval()),
        )

    def to_tensors(self) -> Tensors:
        return self.weights

    @classmethod
    def from_tensors(cls, tensors: Tensors, **fields: Any) -> Self:
        return cls(weights=tensors, **fields)


def classify_windows(model: Any, tokens: TokenBatch) -> np.ndarray:
    """Return the float32 [windows] log-odds of `model` for `tokens`."""
    import torch

    from tda.encoder.models.bert import build_model_inputs

    with torch.inference_mode():
        return model(**build_model_inputs(tokens.ids, tokens.lengths, model.device)).logits[:, 0].float().cpu().numpy()
