"""Split a document's token scores into human and machine ranges, and measure the evidence for the machine ranges."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tda.text.windows import Windows

MAX_EVIDENCE_TOKENS = 376  # just under three windows
_LENGTH_EXPONENT = 0.75
# Attention spreads a passage's evidence over its window, so differences within a window are amplified by this factor.
_CONTRAST_GAIN = 2.5
_MIN_CANDIDATE_TOKENS = 16
# The cost of a change of author, in summed token log-odds. Adjacent tokens' scores are far from independent.
_SWITCH_PENALTY = 20.0
# The human level of a document with little human text is estimated as if it had this many more tokens at this score.
_HUMAN_PRIOR_TOKENS, _HUMAN_PRIOR_SCORE = 100, -1.3
# A human author whose passage resembles machine text tends to score high in the rest of the document too.
_CONTEXT_WEIGHT = 0.4


class TokenRange(NamedTuple):
    """The tokens `start:end` of a document, and their mean `score`.

    `relative_score` is lower if the document's human text scores higher than usual, and higher if it scores lower.
    """

    start: int
    end: int
    score: float
    relative_score: float


def get_document_token_scores(windows: Windows, token_scores: np.ndarray, document_index: int) -> list[np.ndarray]:
    """Return the token scores of each window of one document, without [CLS] and [SEP]."""
    indices = range(*windows.offsets[document_index : document_index + 2])
    return [token_scores[index, 1 : windows.tokens[index] - 1] for index in indices]


def find_candidates(scores_by_window: Sequence[np.ndarray]) -> list[TokenRange]:
    """Return the ranges of one document's tokens that may be machine text. No false-positive rate applies."""
    raw_scores = np.concatenate(scores_by_window)
    scores = np.concatenate([_CONTRAST_GAIN * part - (_CONTRAST_GAIN - 1) * part.mean() for part in scores_by_window])
    is_machine = _decode_labels(scores)
    if not is_machine.any():
        return []
    # Topic and style shift both levels, so the second pass splits halfway between this document's own.
    is_machine = _decode_labels(scores - (scores[is_machine].mean() + _estimate_human_level(scores[~is_machine])) / 2)
    edges = np.flatnonzero(np.diff(is_machine, prepend=False, append=False)).reshape(-1, 2).tolist()
    offset = _CONTEXT_WEIGHT * (_estimate_human_level(raw_scores[~is_machine]) - _HUMAN_PRIOR_SCORE)
    means = (float(raw_scores[start:end].mean()) for start, end in edges)
    ranges = (TokenRange(start, end, mean, mean - offset) for (start, end), mean in zip(edges, means, strict=True))
    return [item for item in ranges if item.end - item.start >= _MIN_CANDIDATE_TOKENS and item.score > 0]


def compute_evidence(scores: np.ndarray, token_counts: np.ndarray) -> np.ndarray:
    """Return the float32 test statistic of ranges with these relative `scores`.

    It stops growing at `MAX_EVIDENCE_TOKENS`, so that a long range can be compared with shorter calibration texts.
    """
    return (scores * np.minimum(token_counts / MAX_EVIDENCE_TOKENS, 1) ** _LENGTH_EXPONENT).astype(np.float32)


def compute_document_evidence(windows: Windows, token_scores: np.ndarray) -> np.ndarray:
    """Return float32 [documents]: the largest evidence of each document's candidates, or NaN if it has no windows.

    A document without candidates gets the evidence of all its tokens, so that the values do not tie.
    """
    evidence = np.full(len(windows.offsets) - 1, np.nan, np.float32)
    for index in np.flatnonzero(np.diff(windows.offsets)).tolist():
        scores_by_window = get_document_token_scores(windows, token_scores, index)
        scores = np.concatenate(scores_by_window)
        candidates = find_candidates(scores_by_window) or [TokenRange(0, len(scores), scores.mean(), scores.mean())]
        starts, ends, _, relative_scores = np.transpose(candidates)
        evidence[index] = compute_evidence(relative_scores, ends - starts).max()
    return evidence


def _estimate_human_level(scores: np.ndarray) -> float:
    return float(scores.sum() + _HUMAN_PRIOR_TOKENS * _HUMAN_PRIOR_SCORE) / (len(scores) + _HUMAN_PRIOR_TOKENS)


def _decode_labels(scores: np.ndarray) -> np.ndarray:
    """Return the bool labels that maximize the sum of the true tokens' `scores`, less a penalty for each change.

    This is the Viterbi algorithm for two states, which needs only the difference between their path scores.
    """

    def add_score(margin: float, score: float) -> float:
        return min(max(margin, -_SWITCH_PENALTY), _SWITCH_PENALTY) + score

    values: list[float] = scores.tolist()
    margins = np.array(list(accumulate(values, add_score)))
    # Where the margin is within the penalty, a token has the label of the next one.
    decided_indices = np.append(np.flatnonzero(np.abs(margins[:-1]) > _SWITCH_PENALTY), len(scores) - 1)
    return margins[decided_indices[np.searchsorted(decided_indices, np.arange(len(scores)))]] > 0
