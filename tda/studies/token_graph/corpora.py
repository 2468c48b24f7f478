"""Build the paper's two corpora from human articles: passages, with a base and a fine-tuned model's continuations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from tda.corpus.clean import clean_documents
from tda.corpus.documents import Document
from tda.corpus.generate.jobs import ContinuationJob
from tda.corpus.generate.sampling import SamplingSettings
from tda.detectors.data.rows import compute_key, compute_text_keys
from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.evaluation.splits import GCN_SPLIT_FRACTIONS, assign_splits, find_clusters
from tda.studies.workspace import StudyWorkspace

_OVERSAMPLING_FACTOR = 2  # candidate prompts for each requested passage
_MAX_CLASSIFIED_FRACTION = 0.7  # the remaining articles are for fine-tuning
_MIN_PASSAGE_COUNT = 10


@dataclass(frozen=True)
class ArticlePartition:
    """`passages` are deterministically shuffled, and each has a split. `articles` are for fine-tuning the generator."""

    passages: list[Document]
    articles: list[Document]
    dropped: Counter[str]


def partition_articles(
    articles: Sequence[Document], passage_count: int, generator_articles: Sequence[Document]
) -> ArticlePartition:
    """Cut `articles` into passages. Without `generator_articles`, whole groups are reserved for fine-tuning."""
    human = [replace(article, group=article.group or article.id) for article in articles if not article.machine]
    dropped: Counter[str] = Counter()
    cleaned = sorted(clean_documents(human, dropped), key=lambda passage: compute_key(passage.group or ""))
    max_count = min(
        _OVERSAMPLING_FACTOR * passage_count, len(cleaned) * (1 if generator_articles else _MAX_CLASSIFIED_FRACTION)
    )
    passages: list[Document] = []
    for _, group in groupby(cleaned, lambda passage: passage.group):
        if len(passages) < max_count:
            passages += group
    if len(passages) < _MIN_PASSAGE_COUNT:
        raise UsageError(f"the human articles yield only {len(cleaned)} passages of five sentences. Add articles.")
    passages.sort(key=lambda passage: compute_key(passage.text))
    used_groups = {passage.group for passage in passages}
    tuning_articles = list(generator_articles) or [article for article in human if article.group not in used_groups]
    return ArticlePartition(_assign_splits(passages, passage_count), tuning_articles, dropped)


def _assign_splits(passages: list[Document], passage_count: int) -> list[Document]:
    """Assign splits, whose fractions hold among the first `passage_count` passages: the human class."""
    groups = np.array([compute_key(passage.group or "") for passage in passages], np.uint64)
    clusters, zeros = (
        find_clusters(compute_text_keys(passage.text for passage in passages), groups),
        np.zeros(len(passages), np.int8),
    )
    parts = assign_splits(
        clusters, zeros, zeros > 0, np.arange(len(passages)) < passage_count, zeros, 0, GCN_SPLIT_FRACTIONS
    )
    return [
        replace(passage, split=Split(part).name.lower()) for passage, part in zip(passages, parts.tolist(), strict=True)
    ]


def generate_continuations(
    workspace: StudyWorkspace,
    passages: Sequence[Document],
    generator: str,
    name: str,
    sampling: SamplingSettings,
    required_count: int,
) -> tuple[list[Document], Counter[str]]:
    """Return up to `required_count` continuations that pass cleaning, and the counts of dropped ones by reason."""
    texts: dict[str, Document] = {}
    dropped: Counter[str] = Counter()
    job, attempted_count = ContinuationJob(generator, sampling, endpoint=workspace.endpoint), 0
    while len(texts) < required_count and attempted_count < len(passages):
        missing_count = required_count - len(texts)
        count = (
            int(1.2 * missing_count * attempted_count / max(len(texts), 1)) + 8 if attempted_count else missing_count
        )
        batch = passages[attempted_count : attempted_count + count]
        attempted_count += len(batch)
        rows = workspace.generate_rows(job, [passage.text for passage in batch])
        for passage, row in zip(batch, rows, strict=True):
            if len(texts) == required_count:
                break
            if row["reason"]:
                dropped[row["reason"]] += 1
            else:
                texts.setdefault(row["text"], passage.make_continuation(row["prompt"], row["text"], name))
    return list(texts.values()), dropped
