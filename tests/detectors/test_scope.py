import numpy as np
import pytest

from tda.detectors.assessment import evaluate
from tda.detectors.scope import select_content_types
from tda.detectors.training import calibrate, train
from tests.support.datasets.synthetic_features import make_rows, write_extraction


@pytest.mark.parametrize(
    ("human", "machine", "expected"),
    [
        ({"en": 970, "de": 20, "table": 10}, {"en": 970, "de": 30}, ("en",)),
        ({"en": 900, "de": 100}, {"en": 900, "de": 60}, ("de", "en")),
        ({"en": 1000}, {"en": 800, "de": 200}, ("en",)),
        ({"en": 50_000, "fr": 300}, {"en": 50_000, "fr": 300}, ("en", "fr")),
        ({"code": 300}, {"repetition": 20}, ("code", "repetition")),
        ({"en": 300, "": 1}, {"en": 300}, None),
    ],
)
def test_content_type_is_selected_if_common_in_both_classes(human, machine, expected):
    assert (
        select_content_types(*(np.repeat(list(counts), list(counts.values())) for counts in (human, machine)))
        == expected
    )


def test_rare_content_types_are_excluded_from_training_evaluation_and_calibration(tmp_path):
    def write_rows(name, seed):
        return write_extraction(tmp_path / name, make_rows(400, seed, kind=lambda n: "de" if n < 10 else "en"))

    result = train([write_rows("train", 0)])
    assert result.detector.content_types == ("en",)
    assert sum(size.human + size.machine for size in result.sizes.values()) == 390
    assert any(note.endswith("too rare in one class: 10.") for note in result.notes)
    other = write_rows("other", 1)
    assert evaluate(result.detector, [other]).unscored == {"unsupported": 10}
    assert calibrate(result.detector, [other]).left_out == {"machine": 200, "unscored": 5}
