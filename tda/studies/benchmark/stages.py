"""Time each stage against its baselines, on one core."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel

from tda.encoder.batches import BATCH_WINDOWS
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.onednn_linear import make_linear
from tda.encoder.settings import WindowSettings
from tda.features.attention import from_attention
from tda.features.reference import (
    compute_barcode_features,
    compute_distance_matrix,
    describe_barcodes,
    filter_finite_bars,
)
from tda.features.settings import BARCODE_NAMES, FeatureSettings
from tda.features.topology import compute_topology
from tda.studies.benchmark.results import BenchmarkResult, RateMeasurement, TimingComparison
from tda.studies.benchmark.sample import WINDOW, BenchmarkSample
from tda.studies.benchmark.timing import limit_to_one_core, measure_milliseconds

_REPEATS = 5
_REPETITIVE_PHRASES = (
    *("the ", "a b ", "buy now! ", "ha, ", ". ", "; ", "- ", "<br> ", "www."),
    *("00:00 ", "2024-01-01 12:00:00 ", "0 1 2 3 4 5 6 7 8 9 "),
)
_MATRIX_SIDE = 2048
_MAX_ROWS = 50_000
_BATCH_ROWS = 512


def measure_features(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Time all features against the reference engine."""
    tokens = [
        sample.encoder.tokenizer.convert_ids_to_tokens(row) for row in sample.get_windows(sample.text_count)[0].tolist()
    ]

    def make_feature_function(engine: str) -> Callable[[int], Any]:
        return lambda index: np.array(list(from_attention(sample.maps[index], tokens[index], engine=engine).values()))

    from_attention(sample.maps[0][:1], engine="reference")
    yield _compare_functions(
        sample, "all features", "ripser + networkx", make_feature_function("fast"), make_feature_function("reference")
    )


def measure_barcodes(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Time H0 and H1 barcodes against ripser, and against GUDHI if it is installed."""
    settings = FeatureSettings(thresholds=())
    feature_mask = np.ones((len(sample.maps[0]), len(BARCODE_NAMES)), bool)

    def compare_with(baseline_name: str, baseline: Callable[[np.ndarray], list[np.ndarray]]) -> TimingComparison:
        baseline(sample.maps[0][:1])
        return _compare_functions(
            sample,
            "H0 and H1 barcodes",
            baseline_name,
            lambda index: compute_topology(sample.maps[index], feature_mask, settings),
            lambda index: np.array(baseline(sample.maps[index])),
        )

    yield compare_with("ripser", lambda maps: list(map(compute_barcode_features, maps)))
    if find_spec("gudhi"):
        yield compare_with("GUDHI", _compute_gudhi_features)


def _compute_gudhi_features(maps: np.ndarray) -> list[np.ndarray]:
    from gudhi.sklearn import RipsPersistence

    # On attention maps, GUDHI's edge collapses cost three times what they save.
    rips = RipsPersistence([0, 1], input_type="full distance matrix", num_collapses=0, homology_coeff_field=2)
    diagrams = rips.fit_transform(list(map(compute_distance_matrix, maps)))
    return [describe_barcodes(filter_finite_bars(h0), filter_finite_bars(h1)) for h0, h1 in diagrams]


def measure_repetitive(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Time the features of typical texts against those of the slowest repetitive text."""
    _, ids = sample.make_splitter().split_texts([phrase * WINDOW.tokens for phrase in _REPETITIVE_PHRASES], 1)
    with limit_to_one_core():
        worst = max(
            measure_milliseconds(partial(from_attention, maps), _REPEATS)[0] for maps in sample.compute_attention(ids)
        )
        typical = fmean(measure_milliseconds(partial(from_attention, maps), _REPEATS)[0] for maps in sample.maps)
    yield TimingComparison("features of these texts", "of the worst repetitive text", typical, worst)


def measure_encoder(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Time the encoder against transformers, and compare its FLOP rate with one large matrix product's."""
    tda_encoder, precision = sample.encoder, getattr(torch, sample.encoder.precision)
    model = from_pretrained(AutoModel, sample.encoder_name, attn_implementation="eager", dtype=precision)
    batches = torch.from_numpy(sample.get_windows(sample.text_count)[0]).split(BATCH_WINDOWS["cpu"])
    square = torch.rand(_MATRIX_SIDE, _MATRIX_SIDE, dtype=precision)
    multiply = make_linear(square, square[0])

    def run_tda() -> None:
        for batch in batches:
            for _ in tda_encoder.iter_layer_outputs(batch, None, tda_encoder.identity.layers, last_states=False):
                pass

    def run_transformers() -> None:
        for batch in batches:
            model(batch, output_attentions=True)

    with limit_to_one_core(), torch.inference_mode():
        with FlopCounterMode(
            display=False, custom_mapping={torch.ops.mkldnn._linear_pointwise: _count_flops}
        ) as counter:
            run_tda()
        run_transformers()
        tda_time, baseline_time = np.median(
            [[measure_milliseconds(run, 1)[0] for run in (run_tda, run_transformers)] for _ in range(_REPEATS)], 0
        ).tolist()
        matrix_rate = 2 * _MATRIX_SIDE**3 / measure_milliseconds(partial(multiply, square), _REPEATS)[0] / 1e6
    rate = counter.get_total_flops() / tda_time / 1e6
    yield TimingComparison(
        f"attention maps in {tda_encoder.precision}",
        "transformers",
        tda_time / sample.text_count,
        baseline_time / sample.text_count,
    )
    rates = {"GFLOP/s": rate, "GFLOP/s in one large product": matrix_rate, "% of that": 100 * rate / matrix_rate}
    yield RateMeasurement("the encoder's matrix rate", rates)


def _count_flops(input_shape: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 2 * input_shape[-1] * out_shape.numel()


def measure_reading(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Measure reading rates from the CPU time of all threads, so that the rates are per core."""
    for max_windows in (1, WindowSettings.max_windows):
        splitter, texts, row_count, window_count, content_type_seconds = (
            sample.make_splitter(),
            islice(sample.read_texts(), _MAX_ROWS),
            0,
            0,
            0.0,
        )
        start = time.process_time()
        while batch := list(islice(texts, _BATCH_ROWS)):
            batch_windows, _ = splitter.split_texts(batch, max_windows)
            before = time.process_time()
            row_count, window_count = (
                row_count + len(batch_windows.content_types),
                window_count + len(batch_windows.tokens),
            )
            content_type_seconds += time.process_time() - before
        seconds = time.process_time() - start
        rates = {
            "rows": row_count,
            "rows/s": row_count / (seconds - content_type_seconds),
            "windows/s": window_count / (seconds - content_type_seconds),
            "rows/s with a scan's check of language and form": row_count / seconds,
        }
        yield RateMeasurement(f"reading, cleaning and tokenising with --max-windows {max_windows}", rates)


def _compare_functions(
    sample: BenchmarkSample,
    work: str,
    baseline_name: str,
    function: Callable[[int], Any],
    baseline: Callable[[int], Any],
) -> TimingComparison:
    total_time = total_baseline_time = 0.0
    equal = True
    with limit_to_one_core():
        for index in range(sample.text_count):
            function_time, values = measure_milliseconds(partial(function, index), _REPEATS)
            baseline_time, baseline_values = measure_milliseconds(partial(baseline, index), 1)
            total_time, total_baseline_time = total_time + function_time, total_baseline_time + baseline_time
            equal &= np.array_equal(values, baseline_values)
    return TimingComparison(
        work, baseline_name, total_time / sample.text_count, total_baseline_time / sample.text_count, equal
    )
