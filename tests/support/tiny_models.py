"""Tiny models with random weights, and texts for them, which exercise real code paths at a fraction of the cost."""

import json
import random
import string

_SENTENCES = {
    "human": "the old river ran past our house and we swam there every summer until dusk",
    "machine": "moreover a robust framework will leverage key insights to foster seamless innovation overall",
}
WORDS = {label: sentence.split() for label, sentence in _SENTENCES.items()}


def save_encoder(directory, seed=0, layers=2, heads=2, masked_head=False, label_count=0):
    import torch
    from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel, BertTokenizer

    characters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *characters]
    tokens += [*(f"##{character}" for character in characters), *WORDS["human"], *WORDS["machine"]]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=32,
        max_position_embeddings=128,
        initializer_range=0.4,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model_class = BertForMaskedLM if masked_head else BertModel
        if label_count:
            model_class, config.num_labels = BertForSequenceClassification, label_count
        model_class(config).save_pretrained(directory)
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return str(directory)


def save_language_model(directory, seed=0):
    import torch
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    config = GPT2Config(
        vocab_size=len(vocabulary),
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.4,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        GPT2LMHeadModel(config).save_pretrained(directory)
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    return str(directory)


def save_word_model(directory):
    """Save a causal model whose tokens are whole words, so that it generates sentences with random weights."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = [word.title() for word in WORDS["machine"]]
    vocabulary = {token: index for index, token in enumerate(["It", *words, *(f"{word}." for word in words[2:5])])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="It"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 512}
    config = GPT2Config(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=None, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        GPT2LMHeadModel(config).save_pretrained(directory)
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
    return str(directory)


def make_article(seed, sentences=5, label="human"):
    rng = random.Random(f"{label}{seed}")
    return " ".join(f"{' '.join(rng.choices(WORDS[label], k=7)).capitalize()}." for _ in range(sentences))


def make_text(index, label="human", words=40):
    """Return a deterministic text. Only human texts have commas, which pattern features detect with any weights."""
    sampled_words = random.Random(f"{label}{index}").choices(WORDS[label] + [","] * 4 * (label == "human"), k=words)
    return f"{' '.join(sampled_words)} {index}."


def make_rows(indices):
    labels = ("human", "machine")
    return [{"id": f"d{n}", "text": make_text(n, labels[n % 2]), "label": labels[n % 2]} for n in indices]


def make_json_lines(indices):
    return "".join(f"{json.dumps(row)}\n" for row in make_rows(indices)).encode()
