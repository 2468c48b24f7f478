"""Read the public texts from which the shipped detectors are built."""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from tda.errors import UsageError

SourceRow = dict[str, Any]

# The source of each file. Files of one source share texts or prompts, so they are left out together.
SOURCE_BY_FILE = {
    "alpaca-eval": "alpaca-eval",
    "arena-hard": "arena-hard",
    "binoculars-ccnews": "binoculars",
    "biscope": "biscope",
    "biscope-paraphrased": "biscope",
    "c4-realnews": "c4-realnews",
    "cheat": "cheat",
    "core-web": "core-web",
    "core-web-more": "core-web",
    "ellipse": "ellipse",
    "eqbench-stories": "eqbench",
    "fastdetect-api": "fastdetect",
    "fastdetect-open": "fastdetect",
    "evobench": "fastdetect",
    "imbd-edited": "fastdetect",
    "ghostbuster": "ghostbuster",
    "hart": "hart",
    "hart-edited": "hart",
    "l2r": "l2r",
    "medquad": "medquad",
    "outfox": "outfox",
    "reddit-davinci": "reddit",
    "roft": "roft",
    "slop-stories": "slop",
    "webtext-human": "webtext",
    "gpt2xl-samples": "webtext",
}
# Their texts come from corpora that are licensed for research only.
_EXCLUDED_DOMAINS = {("ghostbuster", "reuter"), ("roft", "New York Times")}
_PUBLIC_DOMAIN_CORPORA = {"state_union": "speech", "inaugural": "speech", "gutenberg": "literature"}
_PASSAGE_WORD_COUNT = 400
_MAX_PASSAGES_PER_BOOK = 60


def read_rows(path: Path) -> Iterator[SourceRow]:
    """Yield the rows of a gzip JSON Lines file."""
    with gzip.open(_require_path(path)) as lines:
        yield from map(orjson.loads, lines)


def read_labelled_rows(data_directory: Path) -> Iterator[SourceRow]:
    """Yield the rows of every file in `SOURCE_BY_FILE`, with the added keys `file` and `source`.

    A row with `spans` gives one row for each span.
    """
    for name, source in SOURCE_BY_FILE.items():
        for row in read_rows(data_directory / f"{name}.jsonl.gz"):
            if (source, row["domain"]) in _EXCLUDED_DOMAINS:
                continue
            row |= {"file": name, "source": source}
            if spans := row.pop("spans", None):
                for start, end, label in spans:
                    yield row | {
                        "id": f"{row['id']}:{start}",
                        "text": row["text"][start:end],
                        "label": label,
                        "edit": None,
                    }
            else:
                yield row


def read_public_domain_rows(nltk_directory: Path) -> Iterator[SourceRow]:
    """Yield passages of NLTK's presidential speeches and Project Gutenberg books, which are edited human writing."""
    for corpus, domain in _PUBLIC_DOMAIN_CORPORA.items():
        for path in sorted(_require_path(nltk_directory / "corpora" / corpus).glob("*.txt")):
            passages = list(_split_passages(path.read_text("latin-1")))
            for index in range(0, len(passages), len(passages) // _MAX_PASSAGES_PER_BOOK + 1):
                name = f"{corpus}-{path.stem}"
                row = {"id": f"{name}-{index}", "text": passages[index], "label": "human", "domain": domain}
                yield row | {"group": name if domain == "speech" else None, "file": corpus, "source": "nltk"}


def _split_passages(document: str) -> Iterator[str]:
    words: list[str] = []
    for sentence in re.split(r"(?<=[.!?])\s+", document):
        words += sentence.split()
        if len(words) >= _PASSAGE_WORD_COUNT:
            yield " ".join(words)
            words = []


def _require_path(path: Path) -> Path:
    if not path.exists():
        raise UsageError(f"{path} does not exist. The model card lists the required data.")
    return path
