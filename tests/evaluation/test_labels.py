import pytest

from tda.errors import UsageError
from tda.evaluation.labels import Split, parse_label, parse_split


@pytest.mark.parametrize(
    ("human", "machine"),
    [
        ("human", "machine"),
        (" Natural ", "GENERATED\r"),
        ("Real", "fake"),
        ("0", "1"),
        ("0.0", "1.00"),
        ("False", "true"),
        ("human-written", "AI_generated"),
    ],
)
def test_parse_label_accepts_common_spellings(human, machine):
    assert (parse_label(human), parse_label(machine)) == (False, True)


@pytest.mark.parametrize("label", ["", "2", "-1", "10", "1.01", "0.5", "not human", "mixed"])
def test_parse_label_error_names_unknown_label(label):
    with pytest.raises(UsageError, match=f"unknown label '{label}'.*human/machine"):
        parse_label(label)


def test_parse_split_accepts_common_spellings():
    names = ["Train", "training set", "dev", "VALID", "val ", "test_set", "held-out", "fold3", ""]
    expected = [Split.TRAIN] * 2 + [Split.VALIDATION] * 3 + [Split.TEST] * 2 + [Split.NONE] * 2
    assert [parse_split(name) for name in names] == expected
