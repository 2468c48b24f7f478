import json
import re
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from tda.cli.commands.study.survey import survey
from tda.corpus.documents import Document
from tda.detectors.data.rows import compute_text_keys
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.detectors.detector import TrainingDataHashes
from tda.detectors.file import save_detector
from tda.detectors.methods.tfidf import fit_tfidf
from tda.encoder.settings import WindowSettings
from tda.errors import TdaError, UsageError
from tda.studies.survey.panel import compute_panel_metrics
from tda.studies.survey.sampling import QuestionnaireSettings, sample_questionnaire
from tests.support import tiny_models

PAPER_SETTINGS = QuestionnaireSettings(pairs=4, singles=6, sentences=5, seed=0)
PAIR_CHOICES = {(True, False): "first", (False, True): "second", (True, True): "both", (False, False): "neither"}
MARKUP = '</script></blockquote><img src="missing.png" onerror="document.title=1"> &amp; {{ 7 * 7 }} <!-- ' + "w" * 200


def run_survey(*arguments, exit_code=0):
    result = CliRunner().invoke(survey, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def write_questionnaire(directory, rows, *options, exit_code=0):
    (directory / "corpus.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return run_survey(directory / "corpus.jsonl", "--out", directory / "survey", *options, exit_code=exit_code)


def load_json(directory, name):
    return json.loads((directory / "survey" / f"{name}.json").read_text())


def get_texts(key):
    return [text for question in key["questions"] for text in question["texts"]]


def make_choices(key, predict=lambda text: text["machine"], scale=(1, 5)):
    verdicts = [tuple(map(predict, question["texts"])) for question in key["questions"]]
    return {
        str(number): PAIR_CHOICES.get(predictions) or str(scale[predictions[0]])
        for number, predictions in enumerate(verdicts, 1)
    }


def make_response(key, respondent, **overrides):
    fields = {"format": "tda-survey-answers", "questionnaire": key["questionnaire"], "respondent": respondent}
    return json.dumps(fields | {"saved": "2026-01-01T10:00:00.000Z", "answers": make_choices(key)} | overrides)


def sample_texts(documents, settings=PAPER_SETTINGS, training_hashes=None):
    return sample_questionnaire(lambda: documents, settings, training_hashes or TrainingDataHashes())[0].texts


@pytest.fixture(scope="module")
def detector(tiny_encoder, tmp_path_factory):
    """The directory of a detector that was trained on the first 24 rows."""
    text_tokenizer, texts = (
        LabelledTextTokenizer(tiny_encoder, WindowSettings(tokens=32)),
        [row["text"] for row in tiny_models.make_rows(range(24))],
    )
    windows, directory = (
        text_tokenizer.tokenize_texts(texts, np.arange(24) % 2 == 1),
        tmp_path_factory.mktemp("detector"),
    )
    training_hashes = TrainingDataHashes(compute_text_keys(texts[:20]), compute_text_keys(texts[20:]))
    save_detector(
        fit_tfidf(windows, windows, extraction=text_tokenizer.extraction, min_tokens=20, seen=training_hashes)[0],
        directory,
    )
    return directory


@pytest.fixture
def survey_key(detector, tmp_path):
    """The key of a questionnaire in `tmp_path`. One of its texts has control characters and markup."""
    rows = tiny_models.make_rows(range(38))
    rows[24]["text"] = f"\u202e{rows[24]['text'][:-1]}\x00\x1b\n\n\t{MARKUP}"
    write_questionnaire(tmp_path, rows, "--detector", detector)
    return load_json(tmp_path, "key")


@pytest.fixture
def blank_page(browser, survey_key, tmp_path):
    """Open the unanswered questionnaire in `browser`. A test must cause no console error and no request."""
    path = tmp_path / "survey/questionnaire.html"
    browser.open_page(path)
    browser.driver.execute_script("localStorage.clear()")  # the tests share one browser
    browser.open_page(path, width=360)
    yield
    assert (browser.pop_errors(), browser.pop_requests()) == ([], [])


@pytest.fixture
def selected_choices(browser, blank_page, survey_key):
    """The choices that are selected on the page. All are correct, except that for the human text d26."""
    choices = make_choices(survey_key, lambda text: text["machine"] or text["id"] == "d26")
    for question_number, value in choices.items():
        browser.click_element(f"[name='{question_number}'][value='{value}']")
    return choices


def test_questionnaire_excludes_training_texts_of_detector(survey_key):
    assert {text["id"] for text in get_texts(survey_key)} == {f"d{index}" for index in range(24, 38)}


@pytest.mark.usefixtures("blank_page")
def test_page_displays_markup_as_text_without_overflow(browser, survey_key):
    displayed = browser.get_properties(".quoted", "textContent")
    assert displayed == [text["shown"] for text in get_texts(survey_key)]
    assert f"{tiny_models.make_text(24)[:-1]} {MARKUP}" in displayed
    assert not browser.get_properties("img", "src")
    assert not browser.has_horizontal_overflow()


@pytest.mark.usefixtures("blank_page")
def test_download_lists_unanswered_questions(browser):
    browser.click_element("#download")
    assert browser.find_element("#status").text == "Still to answer: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10."


def test_choices_persist_after_reload(browser, selected_choices):
    browser.driver.refresh()
    assert browser.get_properties(":checked", "value") == list(selected_choices.values())


@pytest.mark.usefixtures("selected_choices")
def test_restart_clears_choices_and_respondent_id(browser, tmp_path):
    respondent = json.loads(browser.download_file("#download", tmp_path / "answers").read_text())["respondent"]
    browser.click_element("#restart")
    browser.driver.switch_to.alert.accept()
    assert browser.find_element("#count").text == "0 of 10 answered"
    assert respondent not in browser.driver.execute_script("return JSON.stringify(localStorage)")


@pytest.mark.usefixtures("selected_choices")
def test_downloaded_and_copied_responses_count_as_one_respondent(browser, tmp_path):
    downloaded_path = browser.download_file("#download", tmp_path / "answers")
    browser.driver.refresh()
    browser.click_element("#copy")
    (tmp_path / "answers/pasted.txt").write_text(browser.get_properties("#written", "value")[0], "utf-8-sig")

    run_survey("--answers", tmp_path / "answers", "--out", tmp_path / "survey")
    result = load_json(tmp_path, "survey")
    assert (result["respondents"], list(result["files_left_out"])) == (1, [str(downloaded_path)])


@pytest.mark.usefixtures("selected_choices")
def test_scoring_reports_respondent_and_detector_metrics(browser, detector, tmp_path):
    browser.download_file("#download", tmp_path / "answers")

    run_survey("--answers", tmp_path / "answers", "--out", tmp_path / "survey", "--detector", detector)
    result = load_json(tmp_path, "survey")
    metrics = result["metrics"]["respondents"]
    assert [metrics[name] for name in ("accuracy", "precision", "recall", "f1")] == [13 / 14, 7 / 8, 1, 14 / 15]
    assert list(result["metrics"]["detector"]["confusion_matrix"].values()) == [7, 0, 7, 0]
    for question in result["questions"]:
        assert question["share_right"] == all(text["id"] != "d26" for text in question["texts"])


def test_scoring_prints_table_and_writes_plot(survey_key, tmp_path):
    choices = make_choices(survey_key, lambda text: text["machine"] or text["id"] == "d26")
    (tmp_path / "response.json").write_text(make_response(survey_key, "a", answers=choices))

    output = run_survey("--answers", tmp_path / "response.json", "--out", tmp_path / "survey")
    assert "92.9 (" in (tmp_path / "survey/survey.md").read_text() in output
    assert (tmp_path / "survey/survey.png").read_bytes().startswith(b"\x89PNG")


def test_content_security_policy_blocks_injected_markup(browser, tmp_path):
    write_questionnaire(tmp_path, tiny_models.make_rows(range(14)))
    page = tmp_path / "survey/questionnaire.html"
    page.write_text(page.read_text().replace("<main>", "<main><script>document.title = 1</script><img src=a.png>"))
    browser.open_page(page)
    assert browser.driver.title == "Person or machine?"
    assert sum("Content Security Policy" in error for error in browser.pop_errors()) == 2
    assert browser.pop_requests() == [page.with_name("a.png").as_uri()]


def test_page_depends_only_on_displayed_texts():
    documents = [Document(**row, generator="a-model") for row in tiny_models.make_rows(range(30))]
    questionnaire, _ = sample_questionnaire(lambda: documents, PAPER_SETTINGS, TrainingDataHashes())
    anonymized = [
        replace(
            question,
            texts=tuple(replace(text, id="", machine=True, generator=None, hashes=[]) for text in question.texts),
        )
        for question in questionnaire.questions
    ]
    assert replace(questionnaire, questions=tuple(anonymized)).render_html() == questionnaire.render_html()


def test_classes_are_balanced_and_order_is_not_determined_by_seed():
    corpora = ([Document(**row) for row in tiny_models.make_rows(range(size))] for size in range(20, 30))
    orders = {tuple(text.machine for text in sample_texts(documents)) for documents in corpora}
    assert len(orders) > 7
    assert {(sum(order[:8]), sum(order[8:])) for order in orders} == {(4, 3)}


@pytest.mark.parametrize(
    "make_fields",
    [
        lambda number, rest: {"text": rest, "group": str(number)},
        lambda number, rest: {"text": f"Case {number} is odd. Then {rest}"},
        lambda number, rest: {"text": f"{tiny_models.make_text(number, 'machine', 12)[:-1]} {rest}"},
    ],
    ids=["group", "first sentence", "prompt"],
)
def test_questionnaire_excludes_linked_texts(make_fields):
    documents = [
        Document(str(index), label=label, **make_fields(index, tiny_models.make_text(100 + index, label)))
        for index in range(14)
        for label in ("human", "machine")
    ]
    assert len({text.id for text in sample_texts(documents)}) == 14
    with pytest.raises(UsageError, match="found 6 among 26 texts"):
        sample_texts(documents[2:])


def test_questionnaire_samples_test_split_without_training_groups():
    documents = [
        Document(**row, split="Test" if index < 16 else "train", group="g" if index in (0, 20) else None)
        for index, row in enumerate(tiny_models.make_rows(range(40)))
    ]
    texts = sample_texts(
        documents,
        training_hashes=TrainingDataHashes(
            compute_text_keys([documents[20].text]), compute_text_keys([documents[1].text])
        ),
    )
    assert {text.id for text in texts} == {f"d{index}" for index in range(2, 16)}


def test_questionnaire_truncates_texts_and_detects_changed_input():
    documents = [Document(label, f"A {label} came.\nIt sat. It left.", label) for label in ("human", "machine")]
    settings = QuestionnaireSettings(pairs=1, singles=0, sentences=2, seed=0)
    assert {text.shown for text in sample_texts(documents, settings)} == {
        "A human came. It sat.",
        "A machine came. It sat.",
    }
    with pytest.raises(TdaError, match="changed"):
        sample_questionnaire(iter([documents, documents[::-1]]).__next__, settings, TrainingDataHashes())


def test_key_file_is_never_overwritten(tmp_path):
    write_questionnaire(tmp_path, tiny_models.make_rows(range(30)))
    before = {file: file.read_bytes() for file in (tmp_path / "survey").iterdir()}
    write_questionnaire(tmp_path, tiny_models.make_rows(range(30)))
    assert "key of another questionnaire" in write_questionnaire(
        tmp_path, tiny_models.make_rows(range(30)), "--seed", 1, exit_code=2
    )
    assert {file: file.read_bytes() for file in (tmp_path / "survey").iterdir()} == before


def test_scoring_counts_or_reports_every_file_and_text(detector, tmp_path):
    rows = tiny_models.make_rows([0, *range(25, 38)])
    rows[1]["text"] = "robust insights"
    write_questionnaire(tmp_path, rows)
    key = load_json(tmp_path, "key")
    unsure = make_choices(key, scale=(3, 3))
    files = {
        "right.answers": make_response(key, "a"),
        "later.json": make_response(key, "b", saved="2026-01-02T10:00:00.000Z", answers=unsure),
        "earlier.json": make_response(key, "b"),
        "other.json": make_response(key, "c", questionnaire="0"),
        "cut.json": make_response(key, "d")[:-9],
        "six.json": make_response(key, "e", answers=unsure | {"7": 6}),
        "time.json": make_response(key, "f", saved="noon"),
        "list.json": "[]",
    }
    for name, content in files.items():
        (tmp_path / "survey" / name).write_text(content)
    output = run_survey(
        "--answers", tmp_path / "survey", "--out", tmp_path / "survey", "--detector", detector, exit_code=1
    )
    result = load_json(tmp_path, "survey")
    assert sorted(uri.rpartition("/")[2] for uri in result["files_left_out"]) == sorted(list(files)[2:])
    assert all(name in output for name in list(files)[2:])
    counts = {name: list(metrics["confusion_matrix"].values()) for name, metrics in result["metrics"].items()}
    assert (counts["respondents"], counts["respondents_without_unsure"]) == ([11, 0, 14, 3], [11, 0, 11, 0])
    assert (counts["detector"], sum(counts["respondents_on_scored_texts"])) == ([6, 0, 6, 0], 24)
    assert re.search(r"d0 .*learnt from this text", output)
    assert re.search(r"d25 .*the detector needs 20", output)
    assert "another questionnaire" in run_survey(
        "--answers", tmp_path / "survey/other.json", "--out", tmp_path / "survey", exit_code=2
    )


def test_intervals_cover_true_accuracy_with_text_and_respondent_variance():
    generator, is_machine, covered_count = np.random.default_rng(0), np.arange(14) % 2 == 1, 0
    questions = np.repeat(np.arange(10), [2] * 4 + [1] * 6)
    for _ in range(60):
        is_correct = (
            generator.normal(size=(30, 1)) / 2 + generator.normal(size=14) + generator.normal(size=(30, 14)) > 0
        )
        accuracy = compute_panel_metrics(is_correct == is_machine, np.ones(14, bool), is_machine, questions).estimates[
            "accuracy"
        ]
        covered_count += accuracy.low <= 0.5 <= accuracy.high
    assert covered_count >= 54
    perfect = compute_panel_metrics(np.tile(is_machine, (50, 1)), np.ones(14, bool), is_machine, questions).estimates[
        "accuracy"
    ]
    assert (perfect.low, perfect.high) == pytest.approx((0.785, 1), abs=1e-3)


def test_survey_reads_and_writes_s3(s3, tmp_path):
    (tmp_path / "corpus.jsonl").write_bytes(tiny_models.make_json_lines(range(14)))
    out = ("--out", f"{s3.uri}/survey", "--output-endpoint", s3.endpoint)
    for _ in range(2):
        run_survey(tmp_path / "corpus.jsonl", *out)
    s3.put("answers/a.json", make_response(json.loads(s3.get("survey/key.json")), "a").encode())
    run_survey("--answers", f"{s3.uri}/answers", "--input-endpoint", s3.endpoint, *out)
    assert json.loads(s3.get("survey/survey.json"))["metrics"]["respondents"]["accuracy"] == 1
