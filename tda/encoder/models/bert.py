"""Run a BERT-family encoder one layer at a time, and yield each layer's attention maps."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from tda.encoder.device import get_device_name, reject_int8, select_device, select_float_precision, supports_int8
from tda.encoder.models.deltas import apply_deltas
from tda.encoder.models.layer import FloatOperations, LayerOperations, LayerOutput, compute_layer_output
from tda.encoder.models.pretrained import get_max_tokens, load_pretrained_encoder, load_supported_config
from tda.encoder.models.tokenizer import load_tokenizer
from tda.encoder.settings import INT8, PRECISIONS, EncoderIdentity
from tda.errors import UsageError

_TOKENIZER_PROBE = "Caf\u00e9 Society, 1938."  # distinguishes tokenizers that differ only in case or accents


class Encoder:
    """A Hugging Face encoder, by hub name or directory. `device` and `precision` default to the hardware's best.

    `deltas` are the weight changes from fine-tuning. `identity` describes the pretrained weights. With `max_depth`,
    only that many layers are converted and can run.

    Only a fine-tuned encoder accepts the precision int8, and `prefers_int8` makes it the default where it is supported.
    Elsewhere int8 is computed in `float_precision`, so that an output can be resumed on any hardware.
    """

    def __init__(
        self,
        name: str,
        precision: str | None = None,
        device: torch.device | None = None,
        deltas: Mapping[str, np.ndarray] | None = None,
        prefers_int8: bool = False,
        max_depth: int | None = None,
    ) -> None:
        if precision not in (None, *PRECISIONS, INT8):
            raise UsageError(f"precision must be {', '.join(PRECISIONS)} or {INT8}; got {precision!r}.")
        if not deltas:
            reject_int8(precision)
        self.device = device or select_device()
        self.device_name = get_device_name(self.device)
        self.float_precision = select_float_precision(precision, self.device)
        uses_int8 = (precision == INT8 if precision else prefers_int8) and supports_int8(self.device)
        self.precision = precision or (INT8 if uses_int8 else self.float_precision)
        config = load_supported_config(name)
        self.tokenizer = load_tokenizer(name)
        model, self._embeddings, self._embedding_projection, parts = load_pretrained_encoder(name, config)
        used_modules = (self._embeddings, self._embedding_projection, *(part for layer in parts for part in layer))
        self.identity = compute_encoder_identity(name, self.tokenizer, *used_modules)
        self.max_tokens = get_max_tokens(config)
        self.is_fine_tuned = bool(deltas)
        apply_deltas(model, deltas or {})
        to_device = methodcaller(
            "to", self.device, torch.float32 if uses_int8 else getattr(torch, self.float_precision)
        )
        self._embeddings, self._embedding_projection = (
            to_device(self._embeddings),
            to_device(self._embedding_projection),
        )
        if uses_int8:
            from tda.encoder.models.int8_layer import Int8Operations  # imports Numba

            make_layer: Callable[..., LayerOperations] = Int8Operations
        else:
            make_layer = partial(FloatOperations, to_device=to_device)
        self._layers = [make_layer(layer, self.identity.heads) for layer in parts[:max_depth]]

    def iter_layer_outputs(
        self,
        ids: Tensor,
        padding: Tensor | None,
        depth: int,
        last_states: bool,
        map_heads: Sequence[Tensor | None] = (),
    ) -> Iterator[LayerOutput]:
        """Yield the output of each of the first `depth` layers.

        `ids` and `padding` are [batch, n]; padded rows of the outputs are undefined. Without `last_states`, the last
        layer computes only its maps, which saves five sixths of its work. `map_heads` has, for each layer, the indices
        of the heads whose maps are needed, or None for all. The fused attention kernel, which stores no map, takes less
        than half of the time.
        """
        assert min(depth, self.identity.layers) <= len(self._layers), f"depth {depth} exceeds the encoder's max_depth"
        states = self._embedding_projection(self._embeddings(input_ids=ids))
        mask = None if padding is None else padding[:, None, None, :]
        for layer_number, layer in enumerate(self._layers[:depth], 1):
            heads = map_heads[layer_number - 1] if map_heads else None
            output = compute_layer_output(layer, states, mask, heads, needs_states=last_states or layer_number < depth)
            states = output.states
            yield output


def compute_encoder_identity(name: str, tokenizer: Any, *modules: nn.Module) -> EncoderIdentity:
    """Return the identity of the encoder `name`, with a hash of `tokenizer` and of the `modules` that are used."""
    config = load_supported_config(name)
    weights = hash_model(list(modules), tokenizer)
    return EncoderIdentity(name, weights, config.num_hidden_layers, config.num_attention_heads, config.hidden_size)


def check_window_length(name: str, max_token_count: int, window_tokens: int) -> None:
    if window_tokens > max_token_count:
        raise UsageError(
            f'"{name}" takes up to {max_token_count} tokens, not {window_tokens}. Pass a smaller --window-tokens.'
        )


def build_model_inputs(ids: np.ndarray, lengths: np.ndarray, device: torch.device) -> dict[str, Tensor]:
    """Convert a batch of windows to the keyword arguments of a transformers model."""
    max_length = int(lengths.max())
    inputs = {"input_ids": ids[:, :max_length], "attention_mask": np.arange(max_length) < lengths[:, None]}
    return {name: torch.from_numpy(array).to(device, torch.long) for name, array in inputs.items()}


def cast_language_model(model: Any, precision: str) -> None:
    """Cast the parameters of a causal `model` to `precision`. Buffers, such as rotary frequencies, stay float32.

    The mean row is first subtracted from the output weights, which leaves the softmax unchanged: GPT-2's logits are
    near -100, where adjacent bfloat16 values differ by 0.5.
    """
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight - head.weight.mean(0), requires_grad=False)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, precision))


def hash_model(modules: list[nn.Module], tokenizer: Any, dtype: torch.dtype = torch.float32) -> str:
    """Return a hash of the parameters of `modules` as `dtype`, and of `tokenizer`'s vocabulary and normalization."""
    digest = xxhash.xxh3_128()
    for module in modules:
        for _, tensor in sorted(module.named_parameters()):
            digest.update(tensor.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
    digest.update(json.dumps([sorted(tokenizer.get_vocab().items()), tokenizer.tokenize(_TOKENIZER_PROBE)]).encode())
    return digest.hexdigest()
