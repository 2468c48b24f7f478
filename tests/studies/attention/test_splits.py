import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tda.detectors.data.texts import LabelledTextTokenizer
from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.io.rows import ReadSettings
from tda.pipeline.options import InputSettings
from tda.studies.attention.samples import SampleFilter, StudySample, read_samples, subsample_texts
from tda.studies.attention.settings import FIRST_WINDOW, SplitSizes
from tda.studies.attention.splits import count_classes, split_samples, truncate_to_first_window
from tda.studies.workspace import StudyWorkspace
from tests.support import tiny_models


def make_pairs(count, token_count=128, part=Split.NONE):
    return [
        StudySample(
            f"{part} {token_count} {index} {is_machine}",
            is_machine,
            f"{part} {token_count} {index}",
            part,
            token_count=token_count,
        )
        for index in range(count)
        for is_machine in (False, True)
    ]


def get_split_sizes(splits):
    return [tuple(count_classes(part).values()) for part in vars(splits).values()]


def read_paths(*paths, label=None, on_step=pytest.fail, **filter_fields):
    input_settings, workspace = (
        InputSettings((), ReadSettings(labelled=True)),
        StudyWorkspace("/nowhere", None, None, on_step, None),
    )
    return list(read_samples({label: list(map(str, paths))}, input_settings, SampleFilter(**filter_fields), workspace))


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 200), st.booleans(), st.integers(0, 60)), min_size=60, max_size=90))
def test_splits_are_balanced_by_length_and_share_no_text_or_group(rows):
    samples = [
        StudySample(f"text {n}", machine, f"g{group}" * (group > 9), token_count=128 - 99 * (n % 3 == 0))
        for n, machine, group in rows
    ]
    try:
        splits = split_samples(samples, SplitSizes(20, 3, 3))
    except UsageError:
        assume(False)
    parts = vars(splits).values()
    for part in parts:
        assert [(sample.is_machine, sample.token_count) for sample in part[1::2]] == [
            (True, sample.token_count) for sample in part[::2]
        ]
        assert not any(sample.is_machine for sample in part[::2])
    assert max(Counter(sample.text for sample in splits.samples).values()) == 1
    assert (
        max(Counter(group for part in parts for group in {sample.group for sample in part} - {""}).values(), default=1)
        == 1
    )
    assert split_samples(samples[::-1], SplitSizes(20, 3, 3)).to_json()["sizes"] == splits.to_json()["sizes"]


def test_splits_have_requested_sizes_or_shrink_proportionally():
    assert get_split_sizes(split_samples(make_pairs(500), SplitSizes(80, 10, 20))) == [(80, 80), (10, 10), (20, 20)]
    assert get_split_sizes(split_samples(make_pairs(40) + make_pairs(15, 30), SplitSizes(80, 10, 20))) == [
        (40, 40),
        (5, 5),
        (10, 10),
    ]


def test_explicit_test_split_is_unchanged_and_excluded_from_training():
    samples = make_pairs(30)
    test = [samples[0], StudySample("new", True, samples[2].group), StudySample("newer", True)]
    splits = split_samples(samples, SplitSizes(90, 10, 1), test)
    assert splits.test == test
    assert {*splits.train, *splits.validation} == set(samples[4:])


def test_predefined_splits_are_kept_and_missing_split_is_sampled_from_train():
    splits = split_samples(make_pairs(50, part=Split.TRAIN) + make_pairs(30, part=Split.TEST), SplitSizes(40, 10, 20))
    assert get_split_sizes(splits) == [(40, 40), (10, 10), (20, 20)]
    assert [{sample.split for sample in part} for part in vars(splits).values()] == [
        {Split.TRAIN},
        {Split.TRAIN},
        {Split.TEST},
    ]


def test_split_predefined_for_only_one_class_is_resampled():
    samples = [
        replace(sample, split=Split.NONE) if sample.is_machine else sample for sample in make_pairs(70, part=Split.TEST)
    ]
    assert get_split_sizes(split_samples(samples, SplitSizes(40, 10, 20))) == [(40, 40), (10, 10), (20, 20)]


def test_split_rejects_classes_separable_by_length():
    samples = [StudySample(str(index), index % 2 == 1, token_count=128 if index % 2 else 20) for index in range(40)]
    with pytest.raises(UsageError, match="0 and 20 human, and 20 and 0 machine"):
        split_samples(samples, SplitSizes(10, 2, 2))


def test_truncate_to_first_window_drops_empty_texts(tiny_encoder):
    text_tokenizer = LabelledTextTokenizer(tiny_encoder, FIRST_WINDOW)
    texts = [tiny_models.make_text(0, words=300), "\u200b", "the river"]
    long, short = truncate_to_first_window([StudySample(text, False) for text in texts], text_tokenizer)
    assert (long.text, long.token_count) == (" ".join(texts[0].split()[:126]), 128)
    assert (short.text, short.token_count) == ("the river", 4)


def test_subsample_keeps_whole_groups_regardless_of_order():
    subsample = subsample_texts(make_pairs(200), max_count=5)
    assert set(Counter(sample.group for sample in subsample).values()) == {2}
    assert len(subsample) == 40
    assert set(subsample_texts(make_pairs(200)[::-1], max_count=5)) == set(subsample)


def test_read_samples_infers_metadata_from_openai_file_names(tmp_path):
    expected = {
        "webtext.train": (False, Split.TRAIN, "", ""),
        "amazon.valid": (False, Split.VALIDATION, "", ""),
        "small-117M.test": (True, Split.TEST, "small-117M", "pure"),
        "large-762M-k40.valid": (True, Split.VALIDATION, "large-762M", "top-k 40"),
        "amazon-xl-1542M.train": (True, Split.TRAIN, "amazon-xl-1542M", "pure"),
    }
    for name in expected:
        write_jsonl(tmp_path / f"{name}.jsonl", [{"id": 0, "ended": True, "length": 3, "text": name}])
    assert {
        sample.text: (sample.is_machine, sample.split, sample.generator, sample.decoding)
        for sample in read_paths(tmp_path)
    } == expected
    filtered = read_paths(tmp_path, generators=("SMALL-117m", "large-762M"), decodings=("pure",))
    assert {sample.text for sample in filtered} == {"webtext.train", "amazon.valid", "small-117M.test"}
    with pytest.raises(UsageError, match=r"no row has the generator 'gpt2'. The rows have: .*small-117m"):
        read_paths(tmp_path, generators=("gpt2",))


def test_read_samples_reads_grover_articles(tmp_path):
    metadata = {"domain": "example.org", "title": "A title", "date": "April 1, 2019", "authors": None, "ind30k": 3}
    rows = [
        {"article": "Written.", "label": "human", "split": "val", "orig_split": "train_burner", **metadata},
        {"article": "Generated.", "label": "machine", "split": "test", "orig_split": "gen", **metadata},
    ]
    assert read_paths(write_jsonl(tmp_path / "generator=mega~dataset=p0.94.jsonl", rows)) == [
        StudySample("Written.", False, split=Split.VALIDATION),
        StudySample("Generated.", True, split=Split.TEST, generator="grover-mega", decoding="top-p 0.94"),
    ]


def test_read_samples_reports_skipped_rows_and_invalid_label(tmp_path):
    table = tmp_path / "texts.csv"
    table.write_text("\ufeffText;Label\nfirst;Human\n;human\nsecond;1\nthird;\n")
    messages = []
    assert read_paths(table, on_step=messages.append) == [
        StudySample("first", False),
        StudySample("second", True, decoding="pure"),
    ]
    assert messages == [f"Skipped rows of {table}: 1 empty, 1 unlabelled."]
    table.write_text("text,label\nfirst,poem\n")
    with pytest.raises(UsageError, match=r"row 0 of .*texts\.csv: unknown label 'poem'"):
        read_paths(table)


def test_read_samples_rejects_file_without_labels(tmp_path):
    file = write_jsonl(tmp_path / "generated.jsonl", [{"text": "Generated.", "class": "machine"}])
    with pytest.raises(UsageError, match=r'no text of .*generated.jsonl has a "label". Pass --label-key'):
        read_paths(file)
    assert read_paths(file, label="machine") == [StudySample("Generated.", True, decoding="pure")]
