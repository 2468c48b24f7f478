import pickle
import subprocess
import sys
from operator import attrgetter

import pytest
import torch

from tda.detectors.methods.ensemble.finetuning import TokenClassifier
from tda.detectors.methods.ensemble.trainer import SIGNALS_BY_METHOD
from tda.encoder.remote_extractor import RemoteFeatureExtractor
from tda.encoder.window_steps import TokenBatch
from tests.detectors.methods.ensemble.corpora import make_texts

pytestmark = pytest.mark.extended

TEXTS = [*make_texts(range(500, 512)).texts, "", "short", "a literal [SEP] token is plain text in every process"]
WORKER_SCRIPT = """
import pickle, sys
sys.modules.update(dict.fromkeys(["torch", "transformers"]))
steps, texts, batches = pickle.load(sys.stdin.buffer)
prepared = steps.prepare_texts(texts)
pickle.dump((prepared.tokens, steps.finish_texts(prepared, map(steps.finish_batch, batches))), sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def detector(trainer):
    return trainer.fit_detector(SIGNALS_BY_METHOD["default"], min_tokens=8)


@pytest.fixture(scope="module")
def reader(detector):
    return detector.load_reader(detector.extraction.windows, None, "float32")


def test_prepare_and_finish_run_in_a_process_without_torch(detector, reader):
    steps = detector.make_scoring_steps(reader, 0.01)
    assert b"delta." not in pickle.dumps(steps)
    tokens = steps.prepare_texts(TEXTS).tokens
    request = pickle.dumps((steps, TEXTS, list(reader.iter_packed_batches(tokens))[::-1]))
    process = subprocess.run([sys.executable, "-c", WORKER_SCRIPT], input=request, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    worker_tokens, table = pickle.loads(process.stdout)
    assert worker_tokens.ids.tolist() == tokens.ids.tolist()
    expected = reader.run_steps(steps, TEXTS)
    assert table["status"] == expected["status"]
    assert table["score"].to_pylist() == pytest.approx(expected["score"].to_pylist(), abs=1e-3)


def test_response_limit_shrinks_requests_and_keeps_features(reader):
    steps, request_sizes = reader.make_steps(attrgetter("values")), []

    def encode_batches(batches):
        request_sizes.append(max(len(batch.ids) for batch in batches))
        return map(reader.iter_packed_batches, batches)

    expected = RemoteFeatureExtractor(reader.plan, encode_batches).run_steps(steps, TEXTS)
    values = RemoteFeatureExtractor(reader.plan, encode_batches, max_response_bytes=1).run_steps(steps, TEXTS)
    assert request_sizes[0] > request_sizes[1] == 1
    assert values == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("is_packed", [False, True])
def test_token_scores_equal_those_of_the_fine_tuned_model(trainer, reader, is_packed):
    steps = reader.make_steps(attrgetter("token_scores"))
    remote = RemoteFeatureExtractor(reader.plan, lambda batches: map(reader.iter_packed_batches, batches))
    token_scores = (remote if is_packed else reader).run_steps(steps, TEXTS)
    windows, ids = reader.splitter.split_texts(TEXTS, steps.max_windows)
    cached_scores = trainer.compute_token_scores(TokenBatch(ids, windows.tokens))
    model = TokenClassifier(trainer.settings.encoder, depth=2, class_count=2).eval()
    model.import_tensors(trainer.classifier)
    for index, length in enumerate(windows.tokens):
        with torch.no_grad():
            expected = model(torch.from_numpy(ids[index : index + 1, :length]).long())[1][0].numpy()
        assert token_scores[index, :length] == pytest.approx(expected, abs=1e-3)
        assert cached_scores[index, :length] == pytest.approx(expected, abs=1e-3)
