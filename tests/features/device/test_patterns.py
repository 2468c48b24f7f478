import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tda.features.device.patterns import compute_pattern_distances, mark_tokens
from tda.features.settings import FeatureSettings
from tests.support.datasets.attention_maps import make_padded_batch, make_synthetic_maps

SETTINGS = FeatureSettings(pattern_thresholds=(0.025, 0.25, 1.0))


def compute_expected_distances(head, marks):
    n = len(head)
    columns = [*marks.T, marks[:, 2] | marks[:, 3]]
    diagonals = [np.eye(n, k=offset) for offset in (0, -1, 1)]
    distances = []
    for pattern in diagonals + [np.tile(column / max(column.sum(), 1), (n, 1)) for column in columns]:
        norms = np.hypot(np.linalg.norm(head.astype(float)), np.linalg.norm(pattern))
        distances.append(np.linalg.norm(head - pattern) / norms if pattern.any() else 1)
    for threshold in SETTINGS.pattern_thresholds:
        graph = head >= np.float32(threshold)
        for pattern in [diagonal > 0 for diagonal in diagonals] + [np.tile(column, (n, 1)) for column in columns]:
            distances.append(np.sqrt((graph ^ pattern).sum() / (graph.sum() + pattern.sum())) if pattern.any() else 1)
    return distances


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [[40, 1, 2, 17], [128, 128], [512]])
def test_pattern_distances_match_definition(device, dtype, lengths):
    batch, _ = make_padded_batch([make_synthetic_maps(n, seed=n) for n in lengths])
    batch = batch.to(dtype)
    marks = np.random.default_rng(1).integers(12, size=(len(lengths), max(lengths), 1)) == np.arange(4)
    actual = compute_pattern_distances(batch.to(device), lengths, torch.from_numpy(marks), SETTINGS)
    assert (actual.dtype, actual.device.type) == (torch.float32, device)
    for window, n in enumerate(lengths):
        expected = [
            compute_expected_distances(head[:n, :n].float().numpy(), marks[window, :n]) for head in batch[window]
        ]
        assert_allclose(actual[window].cpu().square(), np.square(expected), atol=1e-6)


def test_map_equal_to_pattern_has_zero_distance(device):
    marks = mark_tokens(["[CLS]", "a", ",", "b", ",", ".", "[SEP]"])
    heads = {
        "to_previous": np.eye(7, k=-1),
        "to_sep": np.tile(marks[:, 1], (7, 1)),
        "to_comma": np.tile(marks[:, 2] / 2, (7, 1)),
        "to_punctuation@0.25": np.tile(marks[:, 2:].any(axis=1) / 3, (7, 1)),
    }
    maps = torch.tensor(np.array([list(heads.values())]), dtype=torch.float32, device=device)
    for name, row in zip(heads, compute_pattern_distances(maps, [7], marks[None], SETTINGS)[0], strict=True):
        assert row[SETTINGS.get_feature_names("pattern").index(name)].item() == pytest.approx(0, abs=5e-4)


@pytest.mark.parametrize(
    "tokens",
    [["[CLS]", "[SEP]", ",", "."], ["<s>", "</s>", "Ġ,", "Ġ."], ["<s>", "</s>", "▁,", "▁."]],
    ids=["wordpiece", "roberta", "sentencepiece"],
)
def test_token_marks_support_all_tokenizer_spellings(tokens):
    assert (mark_tokens(tokens) == np.eye(4, dtype=bool)).all()


def test_other_tokens_have_no_mark():
    assert not mark_tokens(["...", '."', "Ġ", "▁", "", "[PAD]", "[cls]", "s"]).any()
    assert mark_tokens([]).shape == (0, 4)
