"""Measure throughput on the best device and all cores, and Ray's transfer rate from an encoder to workers."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from tda.detectors.calibration import DEFAULT_FPR
from tda.detectors.file import load_detector
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.packed_batch import PackedWindowBatch
from tda.encoder.remote_extractor import get_request_windows
from tda.encoder.settings import DEFAULT_ENCODER, ColumnSettings
from tda.encoder.window_steps import TokenBatch, WindowSteps
from tda.features.selfcheck import check_kernels
from tda.pipeline.executor.base import ActorResources, Callbacks, Executor
from tda.pipeline.executor.selection import open_executor
from tda.pipeline.options import ResourceSettings
from tda.studies.benchmark.idle_worker import IdleEncoder, consume_batches, read_batch
from tda.studies.benchmark.results import BenchmarkResult, RateMeasurement
from tda.studies.benchmark.sample import WINDOW, BenchmarkSample
from tda.studies.benchmark.timing import measure_steady_rate

_REQUESTS_PER_TASK = 8


def measure_throughput(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Measure windows per second in this process, without Ray."""

    def compute_windows(extractor: EncoderFeatureExtractor, count: int) -> None:
        deque(extractor.iter_features(_get_tokens(sample, extractor, count)), maxlen=0)

    for name, extractor, _ in _iter_extractors(sample):
        rate = measure_steady_rate(partial(compute_windows, extractor), 2 * int(extractor.batch_windows))
        work = f"{name}, on {extractor.device_name} in {extractor.encoder.precision}"
        yield RateMeasurement(work, {"windows/s": rate.per_second, "cores busy": rate.busy_cores})


def measure_transfer(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Measure the split placement without the encoder's cost, by sending one packed batch repeatedly."""
    check_kernels()
    with open_executor(ResourceSettings(address="local"), False, lambda _: None) as executor:
        for name, extractor, steps in _iter_extractors(sample):
            count = get_request_windows(extractor.plan, WINDOW.tokens)
            batches = list(extractor.iter_packed_batches(_get_tokens(sample, extractor, count)))
            encoder = executor.start_actor(IdleEncoder, (batches,), ActorResources(), concurrency=2)
            rates = {
                "MB a window": sum(batch.nbytes for batch in batches) / count / 1e6,
                "windows/s that workers only read": count * _measure_request_rate(executor, encoder, read_batch),
                "windows/s that they finish": count * _measure_request_rate(executor, encoder, steps.finish_batch),
            }
            executor.kill_actor(encoder)
            yield RateMeasurement(f"{name}, packed and sent through Ray", rates)


def _measure_request_rate(executor: Executor, encoder: Any, process_batch: Callable[[PackedWindowBatch], Any]) -> float:
    """Return the requests per second that tasks on all cores send to `encoder` and pass to `process_batch`."""
    arguments = (encoder, executor.create_reference(process_batch), _REQUESTS_PER_TASK)

    def run_tasks(count: int) -> None:
        outcomes: list[Exception | None] = []
        for _ in range(count):
            executor.submit_task(consume_batches, arguments, Callbacks(outcomes.append, outcomes.append))
        while len(outcomes) < count:
            executor.handle_results(1)
        if error := next(filter(None, outcomes), None):
            raise error

    return _REQUESTS_PER_TASK * measure_steady_rate(run_tasks, executor.list_nodes()[0].cores).per_second


def _get_tokens(sample: BenchmarkSample, extractor: EncoderFeatureExtractor, count: int) -> TokenBatch:
    passages = sample.get_passages(count)
    return TokenBatch(*sample.get_windows(count), passages, extractor.plan.compute_ngram_scores(passages))


def _iter_extractors(sample: BenchmarkSample) -> Iterator[tuple[str, EncoderFeatureExtractor, WindowSteps[Any]]]:
    full = EncoderFeatureExtractor(Encoder(sample.encoder_name), WINDOW, ColumnSettings())
    yield "all features", full, full.make_steps(attrgetter("values"))
    # The sample's token ids suit the default detector only if they come from the same vocabulary.
    if sample.encoder_name == DEFAULT_ENCODER:
        detector = load_detector()
        pruned = detector.load_reader(WINDOW, None)
        assert isinstance(pruned, EncoderFeatureExtractor)
        yield "the default detector", pruned, detector.make_scoring_steps(pruned, DEFAULT_FPR)
