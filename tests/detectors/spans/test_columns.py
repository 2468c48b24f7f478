"""Test spans with the real tokenizer and splitter, on token scores that are set by each word's author."""

import numpy as np
import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from tda.detectors.calibration import Calibration
from tda.detectors.spans.columns import (
    CANDIDATES_TYPE,
    build_candidates_column,
    compute_span_columns,
    fit_span_calibration,
)
from tda.detectors.spans.segmentation import compute_document_evidence, find_candidates
from tda.encoder.window_steps import WindowResults
from tda.text.windows import Windows, WindowSplitter
from tests.support import tiny_models

HUMAN, OTHER_HUMAN = (tiny_models.make_article(seed, 12) for seed in range(2))
MACHINE, OTHER_MACHINE = (tiny_models.make_article(seed, 12, "machine") for seed in (0, 2))


def fit_calibration(evidence, token_count=400):
    count = len(evidence)
    return fit_span_calibration(evidence, np.full(count, token_count), np.arange(count, dtype="u8"))


CALIBRATION = fit_calibration(np.linspace(-2, 1, 9999))


@pytest.fixture(scope="module")
def find_spans(tiny_encoder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_encoder)
    splitter = WindowSplitter(tokenizer, 48)
    human_ids, machine_ids = (tokenizer.convert_tokens_to_ids(words) for words in tiny_models.WORDS.values())

    def find_document_spans(text, max_windows=0):
        windows, ids = splitter.split_texts(["", text], max_windows)
        token_scores = np.select([np.isin(ids, machine_ids), np.isin(ids, human_ids)], [4.0, -3.0])
        results = WindowResults(windows, np.zeros(len(ids)), token_scores, ["", text])
        candidates = build_candidates_column(results, np.array([False, True]), splitter)
        spans, fractions = (column.to_pylist() for column in compute_span_columns(candidates, CALIBRATION, 0.01))
        assert spans[0] is fractions[0] is None
        return [text[span["start"] : span["end"]] for span in spans[1]], fractions[1]

    return find_document_spans


def test_spans_are_the_machine_passages(find_spans):
    assert find_spans(HUMAN) == ([], 0)
    assert find_spans(f"  {MACHINE}\n") == ([MACHINE], 1)
    text = f"{MACHINE} {HUMAN} {OTHER_MACHINE} {OTHER_HUMAN}"
    assert find_spans(text) == ([MACHINE, OTHER_MACHINE], pytest.approx(len(MACHINE + OTHER_MACHINE) / len(text)))


def test_offsets_index_the_original_text(find_spans):
    obfuscated = MACHINE.replace("e", "e\u200b").replace(" ", "&nbsp;")
    text = f"<html><style>p {{}}</style><p>\U0001f600 {HUMAN.replace(' ', '   ')}</p><p>{obfuscated}</p><p>{HUMAN}</p>"
    assert find_spans(text)[0] == [obfuscated]


def test_a_change_inside_a_sentence_moves_to_the_nearest_boundary(find_spans):
    assert find_spans(f"{HUMAN} The river {MACHINE.lower()[:60]}. {MACHINE}")[0][0].startswith("The river ")
    assert find_spans(f"{HUMAN} The old river ran past our house until dusk moreover. {MACHINE}")[0] == [MACHINE]
    assert find_spans(f"{HUMAN[:-1]}\n\n{MACHINE}")[0] == [MACHINE]


def test_text_without_sentences_is_split_at_a_word(find_spans):
    human, machine = (text.replace(".", "") for text in (HUMAN * 2, f"{MACHINE} {MACHINE}"))
    [span], _ = find_spans(f"{human} {machine}")
    assert span.strip() == machine


def test_spans_stay_near_the_scored_windows(find_spans):
    text = tiny_models.make_article(0, 200, "machine")
    spans, fraction = find_spans(text, max_windows=3)
    assert (len(spans), fraction) == (3, 1)
    assert sum(map(len, spans)) < len(text) / 8
    assert all(span[0].isupper() and span.endswith(".") for span in spans)


def make_candidates(*documents):
    rows = [
        [
            {
                "start": index,
                "end": index + 1,
                "score": score,
                "relative_score": score,
                "tokens": tokens,
                "document_tokens": total,
                "fraction": 0.1,
            }
            for index, (score, tokens, total) in enumerate(candidates)
        ]
        for candidates in documents
    ]
    return pa.chunked_array([pa.array(rows, CANDIDATES_TYPE)])


def count_spans(candidates, fpr, calibration=CALIBRATION):
    return compute_span_columns(candidates, calibration, fpr)[0].value_lengths().to_pylist()


def test_threshold_follows_the_rate_and_the_document_length():
    # A score of 0.98 has a p-value of 0.007, and one of 0.8 has 0.067.
    candidates = make_candidates(
        [(0.98, 400, 400)],
        [(0.98, 400, 4000)],
        [(0.98, 4000, 4000)],
        [(0.8, 400, 400)],
        [(3, 400, 4000), (0.8, 400, 4000), (0.1, 400, 4000)],
    )
    assert count_spans(candidates, 0.01) == [1, 0, 1, 0, 2]
    assert count_spans(candidates, 0.1) == [1, 1, 1, 1, 3]
    assert count_spans(candidates, 0.001) == [0, 0, 0, 0, 1]
    assert count_spans(candidates, 0.01, None) == [None] * 5


def test_long_documents_are_compared_with_long_calibration_texts():
    evidence = np.concatenate([np.linspace(0, 3, 1000), np.linspace(-2, 1, 1000)])
    candidates = make_candidates([(2, 370, 370)], [(2, 400, 400)])
    assert count_spans(candidates, 0.01, fit_calibration(evidence, np.repeat([370, 500], 1000))) == [0, 1]
    assert count_spans(candidates, 0.01, fit_calibration(evidence[1:], np.repeat([370, 500], 1000)[1:])) == [0, 0]


@pytest.mark.parametrize("token_count", [64, 256, 4096])
def test_human_documents_of_any_length_get_spans_within_the_rate(token_count):
    random = np.random.default_rng(0)

    def draw_scores(document_count, length):
        """Each document has its own level, and so has each range of 64 tokens."""
        levels = random.normal(-1, 0.5, (document_count, 1)) + random.normal(0, 1.2, (document_count, length // 64))
        return np.repeat(levels, 64, axis=1)

    reference_scores = np.pad(draw_scores(4000, 256), ((0, 0), (1, 1)))
    windows = Windows(np.arange(4001), np.zeros(4000), np.zeros(4000), np.full(4000, 258))
    calibration = fit_calibration(compute_document_evidence(windows, reference_scores), 256)
    documents = [
        [
            (item.relative_score, item.end - item.start, token_count)
            for item in find_candidates(np.split(scores, token_count // 256 or 1))
        ]
        for scores in draw_scores(300, token_count)
    ]
    assert np.mean(list(map(bool, documents))) > 0.1
    assert np.mean(np.array(count_spans(make_candidates(*documents), 0.05, calibration)) > 0) <= 0.075


def test_span_calibration_is_optional_in_the_stored_form():
    plain = fit_calibration(np.linspace(-1, 1, 99))
    with_spans = Calibration(
        **{name: getattr(plain, name) for name in ("edges", "references", "keys")}, spans=CALIBRATION
    )
    assert Calibration.from_stored(with_spans.to_json(), with_spans.to_tensors()).spans.hash == CALIBRATION.hash
    assert "spans" not in plain.to_json()
    assert Calibration.from_stored(plain.to_json(), plain.to_tensors()).spans is None
    assert fit_calibration(np.append(np.linspace(-1, 1, 98), np.nan)) is None
