import shutil
from collections import Counter
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from tda.corpus.documents import Document
from tda.corpus.generate.finetune import finetune_generator
from tda.corpus.generate.finetune_settings import FinetuneSettings
from tda.corpus.generate.jobs import LONG_PROMPT, NO_PASSAGE, ContinuationJob
from tda.corpus.generate.overlap import OverlapIndex
from tda.corpus.generate.sampling import PASSAGE_SAMPLING
from tda.corpus.prose import extract_prose
from tda.encoder.models.hub import add_model_file_versions
from tda.errors import UsageError
from tda.text.sentences import iter_sentences
from tests.support import tiny_models

ARTICLES = [Document(f"a{number}", tiny_models.make_article(number, 10)) for number in range(30)]


def run_finetuning(
    model_path, output_directory, on_step=lambda step: None, classification_texts=(), endpoint=None, **settings
):
    tuning = FinetuneSettings(model_path, **{"epochs": 3, "learning_rate": 0.02} | settings)
    return finetune_generator(ARTICLES, classification_texts, tuning, str(output_directory), endpoint, on_step)


def run_job(job, texts):
    return job.load_model(None, 1).process_texts(texts, lambda fraction: None).to_pylist()


def test_overlap_requires_shared_group_or_three_sentences():
    overlap = OverlapIndex([Document("p", tiny_models.make_article(1), group="g")])
    assert overlap.describe_overlap(tiny_models.make_article(2), "g") == "its group with p"
    assert (
        overlap.describe_overlap(f"{tiny_models.make_article(2)} {tiny_models.make_article(1, 3).upper()}", None)
        == "3 of its sentences with p"
    )
    assert overlap.describe_overlap(f"{tiny_models.make_article(2)} {tiny_models.make_article(1, 2)}", "other") is None
    assert overlap.remove_shared_sentences(
        f"{tiny_models.make_article(2)} {tiny_models.make_article(1, 2)}"
    ) == tiny_models.make_article(2)


def test_overlapping_articles_are_rejected_or_dropped(tiny_word_model, tmp_path):
    classification_texts = [Document("p", f"<p>{tiny_models.make_article(7)}</p>")]
    with pytest.raises(UsageError, match="a7 shares 5 of its sentences with p"):
        run_finetuning(tiny_word_model, tmp_path, classification_texts=classification_texts)
    result = run_finetuning(
        tiny_word_model, tmp_path, classification_texts=classification_texts, drop_overlap=True, max_tokens=500
    )
    assert (result.articles, result.overlapping, result.tokens) == (29, 1, 512)


def test_finetuning_reduces_perplexity_and_resumes_to_same_weights(tiny_word_model, tmp_path, monkeypatch):
    steps, resumed_steps = [], []
    uninterrupted = run_finetuning(tiny_word_model, tmp_path / "whole", steps.append)
    assert uninterrupted.perplexity_after < uninterrupted.perplexity_before / 2

    def raise_at_third_step(step):
        if step == steps[2]:
            raise KeyboardInterrupt

    monkeypatch.setattr("tda.detectors.methods.checkpoint.CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        run_finetuning(tiny_word_model, tmp_path / "cut", raise_at_third_step)
    assert run_finetuning(tiny_word_model, tmp_path / "cut", resumed_steps.append) == uninterrupted
    assert resumed_steps == steps[3:]
    assert len({path.read_bytes() for path in tmp_path.glob("*/*.safetensors")}) == 1
    assert run_finetuning(tiny_word_model, tmp_path / "cut", pytest.fail) == uninterrupted
    with pytest.raises(UsageError, match="holds other files"):
        run_finetuning(tiny_word_model, tiny_word_model)


def test_output_directory_holds_all_files_of_exactly_one_model(tiny_word_model, tmp_path):
    chat = shutil.copytree(tiny_word_model, tmp_path / "chat")
    templates = {"default": "assistant:", "tool_use": "tool:"}
    tokenizer = AutoTokenizer.from_pretrained(chat)
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(chat)
    assert (chat / "additional_chat_templates").is_dir()
    run_finetuning(str(chat), tmp_path / "tuned", epochs=1)
    assert AutoTokenizer.from_pretrained(tmp_path / "tuned").chat_template == templates
    with pytest.raises(UsageError, match="fine-tuned from"):
        run_finetuning(tiny_word_model, tmp_path / "tuned")


def test_generator_is_saved_to_and_loaded_from_s3(tiny_word_model, s3, tmp_path):
    assert run_finetuning(tiny_word_model, s3.uri, endpoint=s3.endpoint) == run_finetuning(tiny_word_model, tmp_path)
    remote, local = (ContinuationJob(name, PASSAGE_SAMPLING, endpoint=s3.endpoint) for name in (s3.uri, str(tmp_path)))
    assert run_job(remote, [tiny_models.make_article(0)]) == run_job(local, [tiny_models.make_article(0)])
    file_versions = add_model_file_versions({}, s3.uri, s3.endpoint)
    run_finetuning(tiny_word_model, s3.uri, endpoint=s3.endpoint, epochs=1)
    assert add_model_file_versions({}, s3.uri, s3.endpoint) != file_versions


def test_continuation_matches_first_five_sentences_without_early_stopping(tiny_word_model):
    from tda.corpus.generate.generator import TextGenerator

    job = ContinuationJob(tiny_word_model, replace(PASSAGE_SAMPLING, max_new_tokens=100))
    passages = [tiny_models.make_article(number) for number in range(8)] + [
        f"{tiny_models.make_article(0, 1)} {tiny_models.make_article(9, 4)}"
    ]
    invalid_passages = ["", tiny_models.make_article(0, 6), f"{'Word ' * 500}ends. {tiny_models.make_article(0, 4)}"]
    *rows, blank, article, long = run_job(job, [*passages, *invalid_passages])
    assert [row["reason"] for row in (blank, article, long)] == [NO_PASSAGE, NO_PASSAGE, LONG_PROMPT]

    prompts = [next(iter_sentences(passage)) for passage in passages]
    full_texts = TextGenerator(tiny_word_model).continue_texts(prompts, job.sampling, keys=passages)
    expected = [" ".join(list(iter_sentences(extract_prose(text, Counter())))[:5]) for text in full_texts]
    assert [(row["prompt"], row["text"]) for row in rows] == list(zip(prompts, expected, strict=True))
    assert prompts[0] == prompts[-1]
    assert expected[0] != expected[-1]
