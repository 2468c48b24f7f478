import pytest

from tda.studies.shipped import spliced
from tests.support import tiny_models


def test_spliced_documents_label_whole_machine_passages_of_100_words():
    human, machine = ([tiny_models.make_article(seed, 20, label) for seed in range(5)] for label in tiny_models.WORDS)
    documents = spliced.splice_documents(["Too short.", *human], machine, 10)
    assert [len(document.machine_spans) for document in documents] == [1, 1, 1, 2]
    passages = [document.text[start:end] for document in documents for start, end in document.machine_spans]
    for passage, text in zip(passages, machine, strict=True):
        assert text.startswith(passage)
        assert len(passage.split()) >= 100


def test_figures_count_characters():
    counts = spliced._count_labels(spliced.LabelledDocument("x" * 100, ((50, 100),)), [{"start": 40, "end": 80}])
    figures = spliced._summarize_counts(*counts)
    names = ("documents_with_span", "character_accuracy", "character_precision", "character_recall")
    assert [figures[name] for name in names] == pytest.approx([1, 0.7, 0.75, 0.6])
