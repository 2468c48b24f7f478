"""Continue prompts with a Hugging Face causal language model."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import cast

import numpy as np
import torch
import xxhash
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tda.corpus.generate.decoding import GumbelNoise, RepetitionPenalty, has_attention_cache
from tda.corpus.generate.sampling import DEFAULT_GENERATOR, SamplingSettings
from tda.encoder.device import select_device
from tda.encoder.inference import run_inference
from tda.encoder.models.bert import cast_language_model, hash_model
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.onednn_linear import optimize_linear_layers
from tda.errors import UsageError

CHAT_INSTRUCTION = "Write an article in plain prose."
_MAX_CACHE_BYTES = 3 << 30
_MAX_BATCH_SIZE = 256
_TOKENS_PER_ROUND = 8


@dataclass
class _GenerationState:
    prompt: str
    key: str
    prompt_tokens: list[int]
    new_tokens: list[int] = field(default_factory=list)


class TextGenerator:
    """Generate text with a causal language model, loaded by name or directory, on CUDA if available.

    A model with a chat template receives `CHAT_INSTRUCTION`, and its response is prefilled with the prompt. Some base
    models have a template too: `use_chat_template=False` passes only the prompt. `cpu_precision` is the model's data
    type on a CPU; on a GPU the model keeps its stored type. `weights_hash` is the same on every device, and is
    `stored_hash` if that identifies the same weights.
    """

    def __init__(
        self,
        name: str = DEFAULT_GENERATOR,
        use_chat_template: bool = True,
        cpu_precision: str = "float32",
        stored_hash: str | None = None,
    ) -> None:
        self.name = name
        self.device = select_device()
        on_gpu = self.device.type == "cuda"
        self._tokenizer = from_pretrained(AutoTokenizer, name)
        # On a CPU, eager attention for one new token is faster than the fused kernel in float32, and slower otherwise.
        attention = "eager" if cpu_precision == "float32" else None
        options = {"dtype": "auto"} if on_gpu else {"dtype": torch.float32, "attn_implementation": attention}
        model = from_pretrained(AutoModelForCausalLM, name, **options)
        if "cache" not in inspect.signature(model.forward).parameters or not has_attention_cache(model.config):
            raise UsageError(f"{name} has no attention cache, which generation requires. Choose a transformer.")
        self.weights_hash = hash_model([model], self._tokenizer)
        # Outputs that earlier releases generated on a GPU have the hash of the weights in their stored type.
        if stored_hash not in (None, self.weights_hash) and any(
            hash_model([model], self._tokenizer, dtype) == stored_hash for dtype in (torch.bfloat16, torch.float16)
        ):
            self.weights_hash = str(stored_hash)
        if not on_gpu and cpu_precision != "float32":
            cast_language_model(model, cpu_precision)
        self._model = model.to(self.device).eval()
        optimize_linear_layers(model)
        # The model's generation defaults, such as a repetition penalty, would silently alter the sampling.
        eos_token_ids = model.generation_config.eos_token_id
        self._eos_token_ids: list[int] = (
            [eos_token_ids] if isinstance(eos_token_ids, int) else list(eos_token_ids or ())
        )
        self._pad_token_id = self._eos_token_ids[0] if self._eos_token_ids else 0
        model.generation_config = GenerationConfig(
            eos_token_id=self._eos_token_ids or None, pad_token_id=self._pad_token_id
        )
        self._context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._chat_prefix_ids: list[int] = []
        if use_chat_template and self._tokenizer.chat_template:
            request = [{"role": "user", "content": CHAT_INSTRUCTION}]
            chat_prefix = self._tokenizer.apply_chat_template(request, add_generation_prompt=True, return_dict=True)
            self._chat_prefix_ids = chat_prefix["input_ids"]

    def continue_texts(
        self,
        prompts: Sequence[str],
        sampling: SamplingSettings,
        batch_size: int = 32,
        on_progress: Callable[[int, int], None] | None = None,
        keys: Sequence[str] | None = None,
        should_stop: Callable[[str], bool] | None = None,
    ) -> list[str]:
        """Return each prompt followed by its continuation, in input order. `on_progress` receives (done, total).

        On one device type, a text depends only on `sampling`, its prompt and its key (by default the prompt), and on
        its batch only through rounding. A text ends within `_TOKENS_PER_ROUND` tokens after `should_stop` returns True
        for it.
        """
        tokens = [self._tokenize_prompt(prompt) for prompt in prompts]
        for prompt, token_ids in zip(prompts, tokens, strict=True):
            if len(token_ids) > self._get_max_prompt_tokens(sampling):
                raise UsageError(
                    f"{self.name} has a context of {self._context_length} tokens, but the prompt {prompt[:40]!r} has "
                    f"{len(token_ids)} and max new tokens is {sampling.max_new_tokens}. Reduce one of them."
                )
        states = list(map(_GenerationState, prompts, keys or prompts, tokens, strict=True))
        return self._generate_texts(states, sampling, batch_size, on_progress, should_stop)

    def can_fit_prompt(self, prompt: str, sampling: SamplingSettings) -> bool:
        """Return whether `prompt` and `sampling.max_new_tokens` fit the model's context."""
        return len(self._tokenize_prompt(prompt)) <= self._get_max_prompt_tokens(sampling)

    def sample_texts(self, keys: Sequence[str], sampling: SamplingSettings, batch_size: int = 32) -> list[str]:
        """Return one unprompted text for each of `keys`, which seed the sampling. A text may be empty."""
        start_ids = self._chat_prefix_ids or [self._tokenizer.bos_token_id]
        if start_ids == [None]:
            raise UsageError(f"{self.name} has no beginning-of-sequence token, so it requires prompts.")
        return self._generate_texts(
            [_GenerationState("", key, start_ids) for key in keys], sampling, batch_size, None, None
        )

    def get_max_batch_size(self, token_count: int) -> int:
        """Return the largest batch of texts with `token_count` tokens whose key-value cache fits `_MAX_CACHE_BYTES`."""
        config = self._model.config.get_text_config()
        return min(
            max(_MAX_CACHE_BYTES // (8 * token_count * config.num_hidden_layers * config.hidden_size), 1),
            _MAX_BATCH_SIZE,
        )

    def _generate_texts(
        self,
        states: list[_GenerationState],
        sampling: SamplingSettings,
        batch_size: int,
        on_progress: Callable[[int, int], None] | None,
        should_stop: Callable[[str], bool] | None,
    ) -> list[str]:
        if batch_size < 1:
            raise UsageError(f"batch size must be 1 or more; got {batch_size}.")
        by_length = sorted(states, key=lambda state: len(state.prompt_tokens))

        def generate_batch(indices: np.ndarray) -> None:
            self._generate_batch([by_length[index] for index in indices], sampling, should_stop)

        for start in range(0, len(states), batch_size):
            run_inference(generate_batch, np.arange(start, min(start + batch_size, len(states))))
            if on_progress:
                on_progress(min(start + batch_size, len(states)), len(states))
        return list(map(self._decode_text, states))

    def _tokenize_prompt(self, prompt: str) -> list[int]:
        if not prompt.strip():
            raise UsageError("a prompt is blank. Pass at least one word in each prompt.")
        return self._chat_prefix_ids + self._tokenizer.encode(
            prompt, add_special_tokens=not self._chat_prefix_ids, split_special_tokens=True, verbose=False
        )

    def _get_max_prompt_tokens(self, sampling: SamplingSettings) -> float:
        return self._context_length - sampling.max_new_tokens

    def _generate_batch(
        self, states: list[_GenerationState], sampling: SamplingSettings, should_stop: Callable[[str], bool] | None
    ) -> None:
        """Generate in rounds of `_TOKENS_PER_ROUND` tokens, removing finished sequences from the batch after each."""
        width, device = max(len(state.prompt_tokens) for state in states), self.device
        padding = torch.tensor([width - len(state.prompt_tokens) for state in states], device=device)
        rows = [([self._pad_token_id] * width + state.prompt_tokens)[-width:] for state in states]
        ids = torch.tensor(rows, device=device)
        seeds = (xxhash.xxh3_64_intdigest(f"{sampling.seed} {state.key}".encode()) for state in states)
        random_generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        cache = DynamicCache(config=self._model.config)
        for generated_count in range(0, sampling.max_new_tokens, _TOKENS_PER_ROUND):
            count = min(_TOKENS_PER_ROUND, sampling.max_new_tokens - generated_count)
            ids = self._model.generate(
                input_ids=ids,
                attention_mask=(torch.arange(ids.shape[1], device=device) >= padding[:, None]).long(),
                do_sample=False,
                min_new_tokens=min(max(sampling.min_new_tokens - generated_count, 0), count),
                max_new_tokens=count,
                logits_processor=_build_logits_processors(random_generators, padding, sampling),
                cache=cache,
            )
            active_indices = []
            for index, (state, new_tokens) in enumerate(zip(states, ids[:, width:].tolist(), strict=True)):
                state.new_tokens = list(takewhile(lambda token: token not in self._eos_token_ids, new_tokens))
                if len(state.new_tokens) == len(new_tokens) and not (
                    should_stop and should_stop(self._decode_text(state))
                ):
                    active_indices.append(index)
            if not active_indices:
                return
            if len(active_indices) < len(states):
                states, random_generators = (
                    [states[index] for index in active_indices],
                    [random_generators[index] for index in active_indices],
                )
                ids, padding = ids[active_indices], padding[active_indices]
                # Unlike batch_select_indices, reorder_cache also supports recurrent layers.
                cache.reorder_cache(cast(torch.LongTensor, torch.tensor(active_indices, device=device)))

    def _decode_text(self, state: _GenerationState) -> str:
        # Decoded alone, a continuation loses its leading space in SentencePiece vocabularies.
        prompt_text, full_text = self._tokenizer.batch_decode(
            [state.prompt_tokens, state.prompt_tokens + state.new_tokens],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        # The last token can end in the middle of a character.
        return state.prompt + full_text[len(prompt_text) :].rstrip("\N{REPLACEMENT CHARACTER}")


def _build_logits_processors(
    random_generators: list[torch.Generator], padding_lengths: torch.Tensor, sampling: SamplingSettings
) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenalty(sampling.repetition_penalty, padding_lengths))
    if sampling.temperature != 1:
        processors.append(TemperatureLogitsWarper(float(sampling.temperature)))
    if sampling.top_k:
        processors.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        processors.append(TopPLogitsWarper(sampling.top_p))
    processors.append(GumbelNoise(random_generators))
    return processors
