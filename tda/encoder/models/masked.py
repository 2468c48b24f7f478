"""Compute a window's pseudo-log-likelihood: each token's likelihood under a masked language model, given the others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM

from tda.encoder.batches import BATCH_WINDOWS, iter_batches
from tda.encoder.models.bert import build_model_inputs
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.onednn_linear import optimize_linear_layers
from tda.errors import UsageError


def load_masked_model(name: str) -> Any:
    """Load the frozen float32 model `name`. Raise UsageError if it has no masked-language head."""
    model, loading_info = from_pretrained(AutoModelForMaskedLM, name, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(loading_info["missing_keys"]):
        raise UsageError(
            f'"{name}" cannot predict masked tokens: it lacks {missing[0]}. '
            "Choose an --encoder that was saved with its masked-language head."
        )
    return model.requires_grad_(False).eval()


class PseudoLikelihood:
    """Score windows in `passes` forward passes, each of which masks every `passes`th token.

    If `passes` is 0, each pass masks one token, which is exact.
    """

    def __init__(self, model: Any, mask_token: int, passes: int) -> None:
        self._model, self._mask_token, self._passes = model, mask_token, passes
        optimize_linear_layers(model)
        model.base_model.register_forward_hook(self._select_masked_states, with_kwargs=True)

    @torch.inference_mode()
    def __call__(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return float64 [windows]: the sum of the log-probabilities of the tokens between [CLS] and [SEP]."""
        strides = np.minimum(self._passes or lengths, lengths - 2)
        window_indices = np.repeat(np.arange(len(ids)), strides)
        phases = np.arange(len(window_indices)) - np.repeat(np.cumsum(strides) - strides, strides)
        sums = np.zeros(len(ids))
        for batch in iter_batches(lengths[window_indices], BATCH_WINDOWS[self._model.device.type]):
            batch_windows = window_indices[batch]
            positions = np.arange(ids.shape[1]) - 1
            is_content = (positions >= 0) & (positions < lengths[batch_windows, None] - 2)
            masked = is_content & (positions % strides[batch_windows, None] == phases[batch, None])
            inputs = build_model_inputs(
                np.where(masked, self._mask_token, ids[batch_windows]), lengths[batch_windows], self._model.device
            )
            logits = self._model(**inputs).logits[0].float()
            target_ids = torch.from_numpy(ids[batch_windows][masked]).to(logits.device, torch.long)
            losses = torch.nn.functional.cross_entropy(logits, target_ids, reduction="none")
            sums -= np.bincount(batch_windows[masked.nonzero()[0]], losses.cpu().numpy(), len(ids))
        return sums

    def _select_masked_states(
        self, _module: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Any], output: Any
    ) -> Any:
        """Keep only the states at masked positions, as one row, so that the head predicts no others.

        No input text is tokenized to the mask token.
        """
        ids = arguments[0] if arguments else keywords["input_ids"]
        output.last_hidden_state = output.last_hidden_state[ids == self._mask_token][None]
        return output
