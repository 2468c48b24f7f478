"""Build the demo corpus: passages of the Python manual, and GPT-2's continuations of their first words."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

from tda.encoder.settings import DEFAULT_ENCODER
from tda.io.storage import NotFound, get_storage, join_uri, resolve_uri
from tda.io.writing import encode_json_line

LABELLED_PAIRS = 140
UNLABELLED_PAIRS = 10
PROMPT_WORDS = 6
TEXT_TOKENS = 80
PASSAGE_WORDS = 70
MIN_WORDS = 40
# GPT-2 spends some tokens on line breaks and markup, which are then dropped.
NEW_TOKENS = 88

_CODE_OR_TABLE = re.compile(r">>>|::=|[|#={}\[\]<>\\]|-{3}|\*{3}|\S {3,}\S")
# Paragraphs that end in a colon introduce code and are skipped, so a colon would identify a text as GPT-2's.
_CHARACTER_REPLACEMENTS = str.maketrans(":\N{RIGHT SINGLE QUOTATION MARK}", ".'", '*"')
_NOT_PROSE = re.compile(r"(?:[^A-Za-z0-9,.;?!'-]|\B'|'\B)+")


@dataclass(frozen=True)
class DemoCorpus:
    """Two JSON Lines files with no passage in common. In `unlabelled`, only the ids identify GPT-2's texts."""

    labelled: str
    unlabelled: str


def build_demo_corpus(directory: str, on_progress: Callable[[int, int], None] | None = None) -> DemoCorpus:
    """Write the corpus to a local or S3 `directory`, unless it exists. `on_progress` gets (texts generated, total)."""
    directory = resolve_uri(directory)
    corpus = DemoCorpus(join_uri(directory, "labelled.jsonl"), join_uri(directory, "unlabelled.jsonl"))
    storage = get_storage(directory)
    try:
        storage.stat(corpus.labelled)
        storage.stat(corpus.unlabelled)
    except NotFound:
        rows = _make_rows(on_progress)
        unlabelled_rows = [{"id": row["id"], "text": row["text"]} for row in rows[: 2 * UNLABELLED_PAIRS]]
        storage.write(corpus.unlabelled, b"".join(map(encode_json_line, unlabelled_rows)))
        storage.write(corpus.labelled, b"".join(map(encode_json_line, rows[len(unlabelled_rows) :])))
    return corpus


def extract_human_passages(manual: Mapping[str, str]) -> dict[str, str]:
    """Return passages of consecutive prose paragraphs of `manual`, keyed by their first words. No paragraph repeats."""
    passages: dict[str, str] = {}
    used: set[str] = set()
    for _, topic in sorted(manual.items()):
        words: list[str] = []
        for paragraph in _iter_prose_paragraphs(topic):
            if paragraph not in used:
                used.add(paragraph)
                words += paragraph.split()
            if len(words) >= PASSAGE_WORDS:
                passages.setdefault(" ".join(words[:PROMPT_WORDS]), " ".join(words))
                words = []
    return passages


def normalize_prose(text: str) -> str:
    """Reduce `text` to one line of words and sentence punctuation. Markup and line breaks would leak the label."""
    text = _NOT_PROSE.sub(" ", text.translate(_CHARACTER_REPLACEMENTS))
    return re.sub(r" (?=[,.;?!]+(?: |$))", "", text).strip()


def _iter_prose_paragraphs(topic: str) -> Iterator[str]:
    for block in re.split(r"\n\s*\n", topic):
        block = block.strip()
        is_sentences = block[:1].isupper() and block.endswith(".") and "\n" in block
        if is_sentences and not _CODE_OR_TABLE.search(block):
            yield normalize_prose(re.sub(r"(?<=\w-)\n *", "", block))


def _make_rows(on_progress: Callable[[int, int], None] | None) -> list[dict[str, str]]:
    """Return a human row followed by a machine row for each passage."""
    # Imported here so that a second run, which finds the files, loads neither torch nor transformers.
    from transformers import AutoTokenizer

    from tda.corpus.generate.generator import TextGenerator
    from tda.corpus.generate.sampling import DEFAULT_GENERATOR, SamplingSettings
    from tda.encoder.models.hub import from_pretrained

    passages = extract_human_passages(topics)
    prompts = random.Random(0).sample(sorted(passages), LABELLED_PAIRS + UNLABELLED_PAIRS)
    sampling = SamplingSettings(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    generated = TextGenerator().continue_texts(prompts, sampling, batch_size=50, on_progress=on_progress)
    tokenizer = from_pretrained(AutoTokenizer, DEFAULT_ENCODER)
    rows = []
    for index, (prompt, continuation) in enumerate(zip(prompts, generated, strict=True)):
        pair = _truncate_to_equal_length([passages[prompt], normalize_prose(continuation)], tokenizer)
        # GPT-2 sometimes generates code or digits, which leaves too little prose.
        if min(len(text.split()) for text in pair) < MIN_WORDS:
            continue
        for text, label, generator in zip(pair, ("human", "machine"), ("human", DEFAULT_GENERATOR), strict=True):
            rows.append(
                {
                    "id": f"{index:03}-{label}",
                    "text": text,
                    "label": label,
                    "group": f"{index:03}",
                    "generator": generator,
                    "domain": "python-manual",
                }
            )
    return rows


def _truncate_to_equal_length(texts: list[str], tokenizer: Any) -> list[str]:
    """Truncate `texts` at word boundaries to the same token count, because many features grow with that count."""
    prefixes = []
    for text in texts:
        spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"][:TEXT_TOKENS]
        prefixes.append({count: text[:end] for count, (_, end) in enumerate(spans, 1) if not text[end:][:1].strip()})
    count = max(set.intersection(*map(set, prefixes)))
    return [by_count[count] for by_count in prefixes]
