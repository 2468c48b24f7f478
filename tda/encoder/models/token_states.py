"""Compute the encoder's state and top attention targets for each token: the nodes of a window's graph."""

import numpy as np
import torch
from torch import Tensor

from tda.encoder.inference import run_inference
from tda.encoder.models.bert import Encoder, build_model_inputs
from tda.encoder.window_steps import TokenBatch
from tda.errors import TdaError

ATTENDED_TOKEN_COUNT = 4


def make_node_dtype(width: int) -> np.dtype:
    """Return a node's dtype. `attended` has the positions of its top attention targets, `attention` their fractions."""
    return np.dtype(
        [
            ("state", "<f2", width),
            ("attended", "<i2", ATTENDED_TOKEN_COUNT),
            ("attention", "<f2", ATTENDED_TOKEN_COUNT),
            ("separator", "<i2"),
        ]
    )


def compute_token_nodes(encoder: Encoder, tokens: TokenBatch) -> list[np.ndarray]:
    """Return an array for each window, with one `make_node_dtype` record per token. States are the last layer's."""
    indices = np.arange(len(tokens.ids))
    parts = run_inference(lambda part: _compute_batch_nodes(encoder, tokens.select_windows(part)), indices)
    return [window for windows in parts for window in windows]


@torch.inference_mode()
def _compute_batch_nodes(encoder: Encoder, tokens: TokenBatch) -> list[np.ndarray]:
    inputs = build_model_inputs(tokens.ids, tokens.lengths, encoder.device)
    ids, padding = inputs["input_ids"], inputs["attention_mask"] == 0
    attention = torch.zeros(*ids.shape, ids.shape[1], device=ids.device)
    for output in encoder.iter_layer_outputs(
        ids, padding if padding.any() else None, encoder.identity.layers, last_states=True
    ):
        attention += output.maps.sum(1)
    assert output.states is not None
    separators = ids == encoder.tokenizer.sep_token_id
    attention_fractions, attended = _find_top_attended(
        attention, padding | separators | (ids == encoder.tokenizer.cls_token_id)
    )

    nodes = np.zeros(ids.shape, make_node_dtype(encoder.identity.width))
    nodes["state"] = output.states.half().cpu().numpy()
    nodes["separator"] = separators.cpu().numpy()
    nodes["attended"][..., : attended.shape[2]] = attended.cpu().numpy()
    nodes["attention"][..., : attention_fractions.shape[2]] = attention_fractions.cpu().numpy()
    windows = [window[:length] for window, length in zip(nodes, tokens.lengths.tolist(), strict=True)]
    if not all(np.isfinite(window["state"]).all() for window in windows):
        raise TdaError(f'the states of "{encoder.identity.name}" are not finite in float16. Check its weights.')
    return windows


def _find_top_attended(attention: Tensor, special_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the attention fractions and positions of each token's top targets. Unused entries are 0 in both.

    The token itself and `special_mask` are excluded, because most heads attend mainly to the token, [CLS] or [SEP].
    """
    attention.masked_fill_(special_mask[:, None, :], 0).diagonal(dim1=1, dim2=2).zero_()
    weights, positions = attention.topk(min(ATTENDED_TOKEN_COUNT, attention.shape[2]))
    return weights / weights.sum(2, keepdim=True).clamp_min(1e-30), positions * (weights > 0)
