"""Compute statistics of the likelihood of each window's tokens under a small causal language model."""

import sys

import numpy as np
import torch
from torch import Tensor

from tda.encoder.models.bert import cast_language_model, hash_model
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.onednn_linear import optimize_linear_layers
from tda.encoder.models.passages import PassageModel, select_attention
from tda.encoder.settings import LIKELIHOOD_COLUMNS, LIKELIHOOD_STATES, MASS_LIMITS, RANK_LIMITS
from tda.errors import UsageError
from tda.text.prefix_tokenizer import configure_backend

_LOGIT_CHUNK_ROWS = {"cpu": 8, "cuda": 512}  # small enough for a CPU's cache
_STATE_DEPTH = 2 / 3
_EPSILON = 1e-3


class LanguageModel(PassageModel):
    """A Hugging Face causal model by name or directory. Its softmax is float32 at any `precision`."""

    columns = LIKELIHOOD_COLUMNS

    def __init__(self, name: str, device: torch.device, window_tokens: int, precision: str = "float32") -> None:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        config = from_pretrained(AutoConfig, name)
        if not any(
            architecture.endswith(("ForCausalLM", "GPT2LMHeadModel")) for architecture in config.architectures or ()
        ):
            raise UsageError(
                f'"{name}" is not a causal language model, such as GPT-2, so it cannot compute likelihoods.'
            )
        tokenizer = from_pretrained(AutoTokenizer, name)
        options = {"dtype": torch.float32, "attn_implementation": select_attention(device, precision)}
        model = from_pretrained(AutoModelForCausalLM, name, **options).requires_grad_(False).eval()
        self.weights_hash = hash_model([model], tokenizer)
        if precision != "float32":
            cast_language_model(model, precision)
        self._model, self._device = model.to(device), device
        optimize_linear_layers(model)
        self._start_token_id = next(
            token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if token is not None
        )
        self._max_tokens = min(2 * window_tokens, getattr(config, "max_position_embeddings", sys.maxsize) - 1)
        self._state_layer = round(_STATE_DEPTH * config.num_hidden_layers)
        self._backend = configure_backend(tokenizer)

    def _tokenize_passages(self, passages: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch(passages, add_special_tokens=False)
        return [encoding.ids[: self._max_tokens] or [self._start_token_id] for encoding in encodings]

    @torch.inference_mode()
    def _compute_rows(self, window_tokens: list[list[int]]) -> np.ndarray:
        lengths = [len(tokens) for tokens in window_tokens]
        # Pad on the right: a causal model does not attend to later positions.
        padded = [
            [self._start_token_id, *tokens, *[self._start_token_id] * (lengths[0] - len(tokens))]
            for tokens in window_tokens
        ]
        ids = torch.tensor(padded, device=self._device)
        token_mask = torch.arange(lengths[0], device=self._device) < torch.tensor(lengths, device=self._device)[:, None]
        output = self._model(input_ids=ids[:, :-1], output_hidden_states=True, use_cache=False)
        rows = _LOGIT_CHUNK_ROWS[self._device.type]
        chunks = zip(output.logits.flatten(0, 1).split(rows), ids[:, 1:].flatten().split(rows), strict=True)
        per_token = (
            torch.cat([_compute_token_values(*chunk) for chunk in chunks], dim=1)[:, token_mask.flatten()].cpu().numpy()
        )
        statistics = [
            _compute_statistics(*window_values)
            for window_values in np.split(per_token, np.cumsum(lengths)[:-1], axis=1)
        ]

        # Normalize each token's state, since a few are hundreds of times as large as the rest.
        states = output.hidden_states[self._state_layer].float()
        states = torch.nn.functional.rms_norm(states, states.shape[-1:]) * token_mask[..., None]
        means = states.sum(1) / token_mask.sum(1, keepdim=True)
        means = torch.nn.functional.pad(means, (0, LIKELIHOOD_STATES - means.shape[1]))
        return np.hstack([np.array(statistics, np.float32), means.cpu().numpy()])


def _compute_token_values(logits: Tensor, target_ids: Tensor) -> Tensor:
    """Return [5, tokens] from `logits` [tokens, vocabulary], in the argument order of `_compute_statistics`."""
    logs = logits.float().log_softmax(-1)
    target_logs = logs.gather(1, target_ids[:, None])
    probabilities = logs.exp()
    is_above = (logs - target_logs).sign_().clamp_min_(0)
    rank = is_above.sum(1) + 1
    mass_above = is_above.mul_(probabilities).sum(1)
    mean = probabilities.mul_(logs).sum(1)
    variance = probabilities.mul_(logs).sum(1) - mean**2
    return torch.stack([target_logs[:, 0], -mean, variance.clamp_min(0), rank, mass_above])


def _compute_statistics(
    log_probability: np.ndarray, entropy: np.ndarray, variance: np.ndarray, rank: np.ndarray, mass_above: np.ndarray
) -> list[float]:
    """Return the LIKELIHOOD_STATISTICS of one window, from arrays with one value per token.

    `variance` is that of the log-probability of a token sampled from the model, and `mass_above` is the probability of
    all likelier tokens. `excess` is the token's log-probability minus the expected value for such a sample.
    """
    excess, log_rank = log_probability + entropy, np.log(rank)
    standard_excess = np.clip(excess / np.sqrt(variance + _EPSILON), -5, 5)
    averaged = [log_probability, entropy, variance, log_rank, mass_above, excess, standard_excess]
    averaged += [rank <= limit for limit in RANK_LIMITS] + [mass_above >= limit for limit in MASS_LIMITS]
    surprise = -log_probability.mean()
    return [
        *(values.mean() for values in averaged),
        *(values.std() for values in (log_probability, entropy, excess)),
        np.abs(np.diff(log_probability)).sum() / max(len(excess) - 1, 1),
        excess.sum() / np.sqrt(variance.sum() + _EPSILON),
        surprise / (entropy.mean() + _EPSILON),
        log_rank.mean() / (surprise + _EPSILON),
    ]
