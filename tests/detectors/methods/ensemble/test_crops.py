import numpy as np
import pytest
from transformers import AutoTokenizer

from tda.detectors.methods.ensemble.crops import CropMix, CropSampler, TokenCorpus, compute_document_weights


@pytest.fixture
def sampler(tiny_encoder, request):
    """Document d repeats the punctuation token 5 + d. The 10 human documents are shorter than the machine ones."""
    lengths = np.repeat([20, 130, 500], [5, 5, 10])
    ids, classes = np.repeat(5 + np.arange(20), lengths), np.repeat([0, 1], 10)
    corpus = TokenCorpus(ids, np.cumsum([0, *lengths]), classes, np.zeros(20, int))
    return CropSampler(corpus, AutoTokenizer.from_pretrained(tiny_encoder), 128, getattr(request, "param", CropMix()))


def sample_batches(sampler):
    return [sampler.sample_batch(np.random.default_rng(seed), 1024) for seed in range(100)]


def test_token_classes_follow_the_source_documents(sampler):
    batches = sample_batches(sampler)
    assert {batch.ids.shape[1] for batch in batches} == {32, 64, 96, 128}
    for batch in batches:
        assert np.array_equal(batch.token_classes, batch.ids[:, 1:-1] >= 15)
        assert batch.token_classes[:, -1].mean() == 0.5


def test_splices_join_every_pair_of_labels(sampler):
    spliced = (classes for batch in sample_batches(sampler) for classes in batch.token_classes[batch.documents < 0])
    assert {(classes[0], classes[-1]) for classes in spliced} == {(0, 0), (0, 1), (1, 0), (1, 1)}


def test_difficult_human_documents_are_oversampled(sampler):
    sampler.set_difficulty(np.isin(np.arange(20), [5, 15]).astype(float))
    documents = np.concatenate([batch.documents for batch in sample_batches(sampler)])
    counts = np.bincount(documents[documents >= 0])
    assert counts[5] > 4 * counts[6]
    assert counts[15] < 2 * counts[16]


@pytest.mark.parametrize("sampler", [CropMix(splice_probability=0, hard_positive_boost=4)], indirect=True)
def test_crop_mix_oversamples_missed_machine_documents(sampler):
    sampler.set_difficulty((np.arange(20) > 10).astype(float))
    documents = np.concatenate([batch.documents for batch in sample_batches(sampler)])
    assert documents.min() >= 0
    counts = np.bincount(documents)
    assert counts[10] > 3 * counts[11:].mean()


def test_document_weights_follow_the_root_of_a_domains_size():
    classes, domains = np.repeat([0, 0, 1, 2], [100, 4, 9, 1]), np.repeat([0, 1, 2, 2], [100, 4, 9, 1])
    weights = compute_document_weights(classes, domains, np.ones(len(classes)))
    totals = np.add.reduceat(weights, [0, 100, 104, 113])
    assert totals == pytest.approx([10 / 12, 2 / 12, 3 / 4, 1 / 4])
