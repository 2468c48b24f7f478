"""Measure how temperature and top-k affect the repetition and diversity of generated text."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from tda.corpus.clean import clean_documents
from tda.corpus.documents import Document
from tda.corpus.generate.jobs import ContinuationJob
from tda.corpus.statistics.counts import extract_words
from tda.detectors.data.rows import compute_key
from tda.errors import UsageError
from tda.report.plots import plot_temperature_sweep
from tda.report.tables import Table
from tda.studies.results import StudyResult
from tda.studies.workspace import StudyWorkspace

METRIC_TITLES = {
    "repetition": "Repeated word triples",
    "diversity": "Lexical diversity",
    "variety": "Distinct word pairs",
}
_NOTE = (
    "A repeated triple occurs earlier in the same text. Lexical diversity is a text's fraction of unique words. "
    "Distinct pairs are counted over all texts, truncated to the same number of pairs."
)


def run_sampling_sweep(
    workspace: StudyWorkspace,
    documents: Iterable[Document],
    job: ContinuationJob,
    temperatures: Sequence[float],
    top_ks: Sequence[int],
    passage_count: int,
) -> StudyResult:
    """Measure every combination of `temperatures` and `top_ks` on the same `passage_count` passages and noise."""
    cleaned = clean_documents((document for document in documents if not document.machine), Counter())
    passages = heapq.nsmallest(passage_count, (passage.text for passage in cleaned), key=compute_key)
    if not passages:
        raise UsageError("the inputs have no human passage of five sentences. Check them with `tda corpus clean`.")
    cells = [
        replace(job.sampling, temperature=temperature, top_k=top_k)
        for top_k, temperature in product(top_ks, temperatures)
    ]
    text_sets = [passages]
    for sampling in cells:
        workspace.on_step(f"Generating at temperature {sampling.temperature:g} and top-k {sampling.top_k}.")
        rows = workspace.generate_rows(replace(job, sampling=sampling), passages)
        text_sets.append([row["text"] for row in rows if row["text"]])
    human, *cell_metrics = measure_repetition(text_sets)
    settings = [{"temperature": cell.temperature, "top_k": cell.top_k} for cell in cells]
    results = [setting | metrics for setting, metrics in zip(settings, cell_metrics, strict=True)]

    names = [("human", ""), *((f"{cell.temperature:g}", str(cell.top_k)) for cell in cells)]
    lines = [
        [*name, f"{metrics['texts']:,}", *(f"{metrics[key]:.1%}" if key in metrics else "" for key in METRIC_TITLES)]
        for name, metrics in zip(names, [human, *cell_metrics], strict=True)
    ]
    table = Table("Sampling", ["Temperature", "Top-k", "Passages kept", *METRIC_TITLES.values()], lines, _NOTE)
    grid = np.reshape(
        [[metrics.get(key, np.nan) for metrics in cell_metrics] for key in METRIC_TITLES], (3, len(top_ks), -1)
    )
    panels = {title: (human[key], values) for (key, title), values in zip(METRIC_TITLES.items(), grid, strict=True)}
    plot = plot_temperature_sweep(panels, temperatures, [f"top-k {top_k or 'off'}" for top_k in top_ks])
    return StudyResult("sweep", {"generator": job.generator, "human": human, "cells": results}, [table], plot)


def measure_repetition(text_sets: Sequence[Sequence[str]]) -> list[dict[str, float]]:
    """Return each set's number of `texts` and, unless it is empty, the metrics in `METRIC_TITLES`."""
    words = [list(map(extract_words, texts)) for texts in text_sets]
    pairs = [[pair for text in texts for pair in pairwise(text)] for texts in words]
    min_pair_count = min(filter(None, map(len, pairs)))  # a longer list would repeat itself more
    metrics: list[dict[str, float]] = []
    for texts, set_pairs in zip(words, pairs, strict=True):
        metrics.append({"texts": len(texts)})
        if texts:
            triples = [list(pairwise(pairwise(text))) for text in texts]
            metrics[-1] |= {
                "repetition": 1 - sum(len(set(text_triples)) for text_triples in triples) / sum(map(len, triples)),
                "diversity": float(np.mean([len(set(text)) / len(text) for text in texts])),
                "variety": len(set(set_pairs[:min_pair_count])) / min_pair_count,
            }
    return metrics
