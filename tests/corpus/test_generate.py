from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tda.corpus.generate.generator import CHAT_INSTRUCTION, TextGenerator, _build_logits_processors
from tda.corpus.generate.sampling import DEFAULT_GENERATOR, SamplingSettings
from tda.encoder.models.hub import from_pretrained
from tda.errors import UsageError

PROMPTS = ["The committee met on Tuesday to discuss", "Water", "Café owners in Zürich say", "It was late, and"]
SHORT = SamplingSettings(max_new_tokens=8)
GREEDY = replace(SHORT, top_k=1)
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@pytest.fixture(scope="module")
def gpt2():
    return TextGenerator()


@pytest.fixture
def tokenizer():
    return from_pretrained(AutoTokenizer, DEFAULT_GENERATOR)


def save_tiny_model(directory, tokenizer, **generation):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, initializer_range=0.5)).eval()
    model.generation_config.update(**generation)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


def save_model_of_type(directory, tiny_word_model, model_type, settings):
    tokenizer = from_pretrained(AutoTokenizer, tiny_word_model)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "initializer_range": 0.5}
    sizes |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | {"tie_word_embeddings": False}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def decode_greedily(model, tokens, count):
    """Return `count` greedy tokens, computed without a cache, padding or `generate`."""
    generated_ids = []
    with torch.no_grad():
        for _ in range(count):
            generated_ids.append(model(torch.tensor([tokens + generated_ids])).logits[0, -1].argmax().item())
    return generated_ids


@pytest.mark.model
def test_text_keeps_prompt_and_depends_on_seed_not_batch(gpt2):
    progress = []
    single_batch = gpt2.continue_texts(PROMPTS, SHORT)
    split_batches = gpt2.continue_texts(
        PROMPTS[::-1], SHORT, batch_size=3, on_progress=lambda *step: progress.append(step)
    )
    reseeded = gpt2.continue_texts(PROMPTS, replace(SHORT, seed=1))

    assert all(text.startswith(prompt) and text != prompt for prompt, text in zip(PROMPTS, single_batch, strict=True))
    assert split_batches[::-1] == single_batch
    assert progress == [(3, 4), (4, 4)]
    assert not set(reseeded) & set(single_batch)


@pytest.mark.model
def test_top_k_one_in_padded_batch_matches_greedy_decoding(gpt2, tokenizer):
    model = from_pretrained(AutoModelForCausalLM, DEFAULT_GENERATOR)
    expected = [
        prompt + tokenizer.decode(decode_greedily(model, tokenizer.encode(prompt), 8)) for prompt in PROMPTS[:2]
    ]
    assert gpt2.continue_texts(PROMPTS[:2], GREEDY) == expected


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (SamplingSettings(temperature=1, top_k=0), [0.5, 0.3, 0.15, 0.05]),
        (SamplingSettings(temperature=0.5, top_k=0), [0.5**2, 0.3**2, 0.15**2, 0.05**2]),
        (SamplingSettings(temperature=1, top_k=2), [0.5, 0.3, 0, 0]),
        (SamplingSettings(temperature=1, top_k=0, top_p=0.9), [0.5, 0.3, 0.15, 0]),
        (SamplingSettings(temperature=1, top_k=0, repetition_penalty=2), [0.5**2, 0.3, 0.15, 0.05]),
    ],
)
def test_samples_follow_configured_distribution(sampling, weights):
    sample_count = 5000
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(sample_count, 1)
    random_generators = [torch.Generator().manual_seed(seed) for seed in range(sample_count)]
    sampler = _build_logits_processors(random_generators, torch.ones(sample_count), sampling)
    padded_ids = torch.tensor([1, 0]).repeat(sample_count, 1)
    counts = Counter(sampler(padded_ids, logits).argmax(dim=1).tolist())

    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    frequencies = [counts[token] / sample_count for token in range(4)]
    assert frequencies == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)


@pytest.mark.model
def test_chat_template_prefills_response_with_prompt(tmp_path, tokenizer):
    tokenizer.chat_template = TEMPLATE
    model = save_tiny_model(tmp_path, tokenizer)
    prompt = "A literal <|endoftext|> is"
    prompt_ids = tokenizer.encode(prompt, split_special_tokens=True)
    in_chat = tokenizer.encode(f"user: {CHAT_INSTRUCTION}<|endoftext|>assistant:\n") + prompt_ids
    expected = {
        use_template: prompt + tokenizer.decode(decode_greedily(model, tokens, 8))
        for use_template, tokens in [(True, in_chat), (False, prompt_ids)]
    }

    assert tokenizer.eos_token_id not in prompt_ids
    assert expected[True] != expected[False]
    for use_template, text in expected.items():
        assert TextGenerator(str(tmp_path), use_chat_template=use_template).continue_texts([prompt], GREEDY) == [text]


@pytest.mark.model
def test_generation_stops_at_eos_after_min_new_tokens(tmp_path, tokenizer):
    generated_ids = decode_greedily(save_tiny_model(tmp_path, tokenizer), tokenizer.encode("Water"), 8)
    end = next(index for index, token in enumerate(generated_ids) if token != generated_ids[0])
    save_tiny_model(tmp_path, tokenizer, eos_token_id=[tokenizer.eos_token_id, generated_ids[end]])
    generator = TextGenerator(str(tmp_path))

    stopped, _ = generator.continue_texts(["Water", PROMPTS[0]], GREEDY)
    [longer] = generator.continue_texts(["Water"], replace(GREEDY, min_new_tokens=8))

    assert stopped == "Water" + tokenizer.decode(generated_ids[:end])
    assert longer.startswith(stopped)
    assert longer != stopped


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6, "head_dim": 8}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bloom", {}),
    ],
)
def test_removing_finished_rows_preserves_other_rows_for_every_cache_type(
    tmp_path, tiny_word_model, model_type, settings
):
    model, tokenizer = save_model_of_type(tmp_path, tiny_word_model, model_type, settings)
    tokens = {(1,): 8, (2, 3, 4): 20, (5, 6, 7, 8, 9): 20}
    prompts = [tokenizer.decode(list(prompt_ids)) for prompt_ids in tokens]

    texts = TextGenerator(str(tmp_path)).continue_texts(
        prompts, replace(GREEDY, max_new_tokens=20), should_stop=lambda text: text.startswith(prompts[0])
    )

    assert texts == [
        tokenizer.decode([*prompt_ids, *decode_greedily(model, list(prompt_ids), count)])
        for prompt_ids, count in tokens.items()
    ]


@pytest.mark.parametrize("model_type", ["mamba", "rwkv"])
def test_model_without_attention_is_rejected(tmp_path, tiny_word_model, model_type):
    save_model_of_type(tmp_path, tiny_word_model, model_type, {})
    with pytest.raises(UsageError, match="has no attention cache"):
        TextGenerator(str(tmp_path))


@pytest.mark.model
def test_model_generation_defaults_are_ignored(tmp_path, tokenizer):
    generated_ids = decode_greedily(save_tiny_model(tmp_path, tokenizer), tokenizer.encode("Water"), 8)
    save_tiny_model(tmp_path, tokenizer, suppress_tokens=generated_ids, num_beams=3, repetition_penalty=5.0)
    assert TextGenerator(str(tmp_path)).continue_texts(["Water"], GREEDY) == ["Water" + tokenizer.decode(generated_ids)]


@pytest.mark.parametrize(("prompt", "message"), [(" \n", "blank"), ("word " * 1020, "context of 1024 tokens")])
def test_invalid_prompt_is_rejected_before_generation(gpt2, prompt, message):
    progress = []
    with pytest.raises(UsageError, match=message):
        gpt2.continue_texts(["Water", prompt], SHORT, batch_size=1, on_progress=lambda *step: progress.append(step))
    assert progress == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": -1}, "top-k"),
        ({"top_p": 0}, "top-p"),
        ({"repetition_penalty": 0.5}, "repetition penalty"),
        ({"max_new_tokens": 0}, "max new tokens"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "min new tokens"),
    ],
)
def test_invalid_sampling_settings_are_rejected(settings, message):
    with pytest.raises(UsageError, match=message):
        SamplingSettings(**settings)
