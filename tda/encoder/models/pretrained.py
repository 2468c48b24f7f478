"""Load the configuration and the modules of a pretrained BERT-family encoder.

The shipped encoder is built from its files directly, because importing transformers takes longer than scoring a hundred
texts. Other encoders load through transformers, which knows their file layouts.
"""

import json
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from tda.encoder.models.hub import SHIPPED_ENCODER, download_file, from_pretrained
from tda.errors import UsageError

# The attribute path of the layer list in transformers, and those of a layer's modules in execution order.
_BERT_LAYOUT = (
    "encoder.layer",
    "attention.self.query attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm "
    "intermediate.dense intermediate.intermediate_act_fn output.dense output.LayerNorm",
)
_DISTILBERT_LAYOUT = (
    "transformer.layer",
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.activation ffn.lin2 output_layer_norm",
)
_ROBERTA_TYPES = ("camembert", "roberta", "xlm-roberta")
_LAYOUTS = {**dict.fromkeys(("bert", "electra", *_ROBERTA_TYPES), _BERT_LAYOUT), "distilbert": _DISTILBERT_LAYOUT}


class PretrainedEncoder(NamedTuple):
    """A frozen float32 `model`, and its modules. Each of `layers` has a layer's nine modules in execution order."""

    model: nn.Module
    embeddings: nn.Module
    embedding_projection: nn.Module
    layers: list[tuple[Any, ...]]


def load_supported_config(name: str) -> Any:
    """Load the configuration of the model `name`. Raise UsageError if its architecture is not supported."""
    if name == SHIPPED_ENCODER:
        return SimpleNamespace(**json.loads(Path(download_file(name, "config.json")).read_bytes()))
    from transformers import AutoConfig

    config = from_pretrained(AutoConfig, name)
    has_absolute_positions = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.model_type not in _LAYOUTS or not has_absolute_positions or getattr(config, "is_decoder", False):
        raise UsageError(
            f'"{name}" ({config.model_type}) cannot be the encoder. '
            f"Use an encoder with absolute positions, of type {', '.join(sorted(_LAYOUTS))}."
        )
    return config


def get_max_tokens(config: Any) -> int:
    """Return the maximum sequence length of the encoder that `config` describes."""
    # RoBERTa's positions start after its padding index.
    return config.max_position_embeddings - (config.pad_token_id + 1) * (config.model_type in _ROBERTA_TYPES)


def load_pretrained_encoder(name: str, config: Any) -> PretrainedEncoder:
    """Load the encoder `name`, whose configuration is `config`."""
    model = _load_bert_files(name, config) if name == SHIPPED_ENCODER else _load_with_transformers(name)
    model.requires_grad_(False).eval()
    layers_path, part_names = _LAYOUTS[config.model_type]
    layers = [attrgetter(*part_names.split())(layer) for layer in attrgetter(layers_path)(model)]
    return PretrainedEncoder(model, model.embeddings, getattr(model, "embeddings_project", nn.Identity()), layers)


def _load_with_transformers(name: str) -> Any:
    from transformers import AutoModel

    model, loading_info = from_pretrained(AutoModel, name, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler")):
        raise UsageError(f'the encoder "{name}" lacks {len(missing)} of its weights, such as {missing[0]}.')
    return model


class _BertEmbeddings(nn.Module):
    def __init__(self, weights: dict[str, Tensor], norm: nn.Module) -> None:
        super().__init__()
        self.word_embeddings, self.position_embeddings, self.token_type_embeddings = (
            nn.Embedding.from_pretrained(weights[f"embeddings.{table}_embeddings.weight"])
            for table in ("word", "position", "token_type")
        )
        self.LayerNorm = norm

    def forward(self, input_ids: Tensor) -> Tensor:
        embeddings = self.word_embeddings(input_ids) + self.token_type_embeddings.weight[0]
        return self.LayerNorm(embeddings + self.position_embeddings.weight[: input_ids.shape[1]])


def _load_bert_files(name: str, config: Any) -> Any:
    """Return a tree of modules with the parameter names of transformers' `BertModel`. It has no `forward`."""
    weights = safetensors.torch.load_file(download_file(name, "model.safetensors"))

    def make_module(path: str) -> nn.Module:
        if path.endswith("act_fn"):
            return nn.GELU()
        module = nn.LayerNorm(config.hidden_size, config.layer_norm_eps) if "Norm" in path else nn.Linear(1, 1)
        module.weight, module.bias = (nn.Parameter(weights[f"{path}.{key}"]) for key in ("weight", "bias"))
        return module

    def make_tree(prefix: str, paths: list[str]) -> nn.Module:
        children: dict[str, list[str]] = {}
        for path in filter(None, paths):
            child, _, remainder = path.partition(".")
            children.setdefault(child, []).append(remainder)
        if not children:
            return make_module(prefix)
        return nn.ModuleDict({child: make_tree(f"{prefix}.{child}", paths) for child, paths in children.items()})

    layers_path, part_names = _BERT_LAYOUT
    layers = (make_tree(f"{layers_path}.{index}", part_names.split()) for index in range(config.num_hidden_layers))
    embeddings = _BertEmbeddings(weights, make_module("embeddings.LayerNorm"))
    return nn.ModuleDict({"embeddings": embeddings, "encoder": nn.ModuleDict({"layer": nn.ModuleList(layers)})})
