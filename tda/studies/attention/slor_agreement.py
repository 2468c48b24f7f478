"""Compare SLOR estimated from a few masked passes with exact SLOR."""

from dataclasses import replace

import numpy as np
from scipy.stats import pearsonr, spearmanr

from tda.detectors.methods.slor import fit_unigrams
from tda.report.plots import plot_agreement
from tda.report.tables import Table
from tda.studies.attention.data import StudyData
from tda.studies.attention.splits import get_labels, get_texts
from tda.studies.results import StudyResult
from tda.workflows.extract.job import ExtractOptions


def run_slor_study(data: StudyData, pass_count: int, text_count: int, window_tokens: int) -> StudyResult:
    """Compare the estimate with exact SLOR on the first `window_tokens` of `text_count` validation texts."""
    splits, text_tokenizer = data.splits, data.text_tokenizer
    texts = get_texts(splits.validation[:text_count])
    train_texts = text_tokenizer.tokenize_texts(get_texts(splits.train), get_labels(splits.train))
    detector = fit_unigrams(train_texts, text_tokenizer.tokenizer, pass_count, text_tokenizer.extraction, min_tokens=1)

    def compute_slor(masked_pass_count: int) -> np.ndarray:
        model = replace(detector, passes=masked_pass_count).with_model_hash()
        job = replace(ExtractOptions.for_detector(model), window_tokens=window_tokens).create_job(None)
        return data.workspace.extract_features(job, texts).load_matrix(texts, model.columns)[:, 0].astype(np.float64)

    estimated, exact = compute_slor(pass_count), compute_slor(0)
    values = {
        "pearson": ("Pearson correlation", pearsonr(exact, estimated).statistic),
        "spearman": ("Spearman correlation", spearmanr(exact, estimated).statistic),
        "bias": ("Mean difference from exact, in nats per token", (estimated - exact).mean()),
        "error_deviation": ("Standard deviation of that difference", (estimated - exact).std()),
        "exact_deviation": ("Standard deviation of exact SLOR", exact.std()),
    }
    results = {"encoder": data.encoder, "passes": pass_count, "texts": len(texts), "window_tokens": window_tokens}
    results |= {name: float(value) if np.isfinite(value) else None for name, (_, value) in values.items()}
    results |= {"exact": exact.tolist(), "estimated": estimated.tolist()}
    rows = [[title, f"{value:.3f}"] for title, value in values.values()]
    note = f"On {len(texts):,} texts of up to {window_tokens} tokens."
    table = Table(f"SLOR from {pass_count} passes against exact SLOR", ["Measure", "Value"], rows, note)
    return StudyResult(
        "slor", results, [table], plot_agreement(exact, estimated, ("exact SLOR", f"SLOR from {pass_count} passes"))
    )
