"""Check the default detector's results on the best device against the CPU's, and time it beside RoBERTa."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from operator import attrgetter

import numpy as np
import torch
from tokenizers import BertWordPieceTokenizer
from transformers import AutoModelForSequenceClassification, BertConfig, BertModel, BertTokenizer, RobertaConfig

from tda.detectors.file import load_detector
from tda.detectors.methods.ensemble.detector import DELTA_PREFIX, EnsembleDetector
from tda.detectors.tensors import select_prefix
from tda.encoder.device import select_device, select_precision
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.models.passages import select_attention
from tda.encoder.models.pretrained import load_supported_config
from tda.encoder.settings import INT8, EncoderIdentity
from tda.errors import TdaError
from tda.studies.benchmark.results import BenchmarkResult, RateMeasurement, TimingComparison
from tda.studies.benchmark.sample import WINDOW, BenchmarkSample
from tda.studies.benchmark.timing import measure_steady_rate
from tda.studies.roberta import BATCH_TOKENS

# A weight that is rounded across a threshold changes a count, so a few features may differ in float32 too.
_MIN_EQUAL_FEATURE_FRACTION = 0.99
_MAX_SCORE_DIFFERENCE = 0.05
_VOCABULARY_SIZE = 30_522


def check_device(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Compare features and scores, then rates. Without access to the pretrained encoder, its weights are random."""
    detector, device = load_detector(), select_device()
    assert isinstance(detector, EnsembleDetector)
    texts, identity = sample.documents[: sample.text_count], detector.extraction.encoder
    with tempfile.TemporaryDirectory() as directory:
        try:
            load_supported_config(identity.name)
            name, weights = identity.name, "its weights"
        except TdaError:
            name, weights = _save_random_encoder(identity, texts, directory), "random weights"
        reference, exact, fastest = (
            _load_extractor(detector, name, precision, target)
            for precision, target in (("float32", torch.device("cpu")), ("float32", device), (None, device))
        )
    expected, values, rounded = (extractor.extract_features(texts, 1)[1] for extractor in (reference, exact, fastest))
    equal_fraction = float(np.isclose(values, expected, rtol=1e-3, atol=1e-3).mean())
    exact_difference, rounded_difference = (
        float(np.abs(detector.score_windows(features) - detector.score_windows(expected)).max())
        for features in (values, rounded)
    )
    figures = {
        "% of features equal in float32": 100 * equal_fraction,
        "largest score difference in float32": exact_difference,
        "largest score difference in the fastest precision": rounded_difference,
    }
    yield RateMeasurement(f"the default detector with {weights}, on {fastest.device_name} against the CPU", figures)

    tokens = fastest.make_steps(attrgetter("values"), 1).prepare_texts(texts).tokens
    longest_indices = np.flatnonzero(tokens.lengths == tokens.lengths.max()).tolist()

    def compute_windows(count: int) -> None:
        for _ in fastest.iter_features(tokens.select_windows(np.array(list(islice(cycle(longest_indices), count))))):
            pass

    rates = (
        measure_steady_rate(compute_windows, 2 * int(fastest.batch_windows)).per_second,
        _measure_roberta_rate(device, int(tokens.lengths.max())),
    )
    work = f"its encoder and features in {fastest.encoder.precision}"
    is_equal = equal_fraction >= _MIN_EQUAL_FEATURE_FRACTION and exact_difference <= _MAX_SCORE_DIFFERENCE
    yield RateMeasurement(work, {"windows/s": rates[0], "windows/s of the RoBERTa detector's model": rates[1]})
    yield TimingComparison(work, "the RoBERTa detector's model", 1000 / rates[0], 1000 / rates[1], is_equal)


def _load_extractor(
    detector: EnsembleDetector, name: str, precision: str | None, device: torch.device
) -> EncoderFeatureExtractor:
    deltas = select_prefix(detector.classifier, DELTA_PREFIX)
    encoder = Encoder(name, precision, device, deltas, prefers_int8=detector.extraction.precision == INT8)
    return EncoderFeatureExtractor(
        encoder, WINDOW, detector.extraction.columns, detector.columns, ngram_weights=detector.ngram_weights
    )


def _save_random_encoder(identity: EncoderIdentity, texts: Sequence[str], directory: str) -> str:
    """Write an encoder with the shape of `identity` and a vocabulary from `texts`, and return `directory`."""
    vocabulary = BertWordPieceTokenizer()
    vocabulary.train_from_iterator(texts, _VOCABULARY_SIZE, min_frequency=1, show_progress=False)
    BertTokenizer(vocabulary.get_vocab()).save_pretrained(directory)
    config = BertConfig(
        hidden_size=identity.width,
        intermediate_size=4 * identity.width,
        num_hidden_layers=identity.layers,
        num_attention_heads=identity.heads,
        initializer_range=0.05,  # the default gives almost uniform attention maps
    )
    BertModel(config).save_pretrained(directory)
    return directory


@torch.inference_mode()
def _measure_roberta_rate(device: torch.device, token_count: int) -> float:
    """Return the windows per second of a model with the RoBERTa detector's shape. Its weights do not affect that."""
    precision = select_precision(device)
    config = RobertaConfig()
    model = (
        AutoModelForSequenceClassification.from_config(
            config, attn_implementation=select_attention(device, precision), dtype=precision
        )
        .to(device)
        .eval()
    )
    ids = torch.randint(3, config.vocab_size, (BATCH_TOKENS[device.type] // token_count, token_count), device=device)
    return len(ids) * measure_steady_rate(lambda count: [model(ids).logits.cpu() for _ in range(count)], 1).per_second
