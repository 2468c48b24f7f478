"""Test the explanation page of the shipped `default` detector, with the real BERT model."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from selenium.webdriver import Keys

from tda.detectors.file import load_detector
from tda.detectors.methods.tfidf import TfidfDetector
from tda.detectors.scored_text import score_text
from tda.encoder.settings import STORED_FAMILIES, ColumnSettings
from tda.features.reference import compute_barcodes, compute_graph_measures
from tda.features.settings import FeatureSettings
from tda.report.explanation.feature_descriptions import describe_feature
from tda.report.explanation.page import Explanation
from tda.report.explanation.words import compute_word_effects
from tests.support import prose
from tests.support.datasets.synthetic_features import EXTRACTION

MARKUP = '</script><img src="x" onerror="document.title=1"><!--'
TEXT = f"{prose.MACHINE} {MARKUP} {prose.HUMAN[:250]}"
VISIBLE_COMPONENT = "[data-window]:not([hidden]) [data-part]:not([hidden])"


@pytest.fixture(scope="module")
def scored_text():
    return score_text(load_detector(), TEXT, precision="float32")


@pytest.fixture(scope="module")
def page(scored_text, tmp_path_factory):
    path = tmp_path_factory.mktemp("explanation") / "page.html"
    path.write_bytes(Explanation(scored_text, MARKUP, []).render_html())
    return path


def read_thousandths(browser, selector):
    return [round(1000 * float(text)) for text in browser.get_properties(selector, "textContent")]


def read_integers(browser, selector):
    return [int(token.replace(",", "")) for token in re.findall(r"\b\d[\d,]*", browser.find_element(selector).text)]


def test_displayed_amounts_sum_to_score_and_markup_is_escaped(scored_text, page, browser):
    browser.open_page(page, width=375, theme="dark")
    *parts, total = read_thousandths(browser, ".steps .amount")
    assert sum(parts) == total == round(1000 * scored_text.verdict.score)
    assert len(parts) == 11
    assert len(scored_text.window_scores) == 2
    for number, score in enumerate(scored_text.window_scores, 1):
        window = f'[data-window="{number}"]'
        assert sum(read_thousandths(browser, f"{window} .parts .amount")) == round(1000 * score)
        names = browser.get_properties(f"{window} .parts input", "value")
        for name, amount in zip(names, read_thousandths(browser, f"{window} .parts label .amount"), strict=True):
            assert sum(read_thousandths(browser, f'{window} [data-part="{name}"] li .amount')) == amount

    excerpts = [TEXT[window["start"] : window["end"]] for window in scored_text.verdict.windows]
    assert browser.get_properties(".quoted", "textContent") == [TEXT, *excerpts]
    assert (browser.find_element(".name bdi").text, browser.driver.title) == (MARKUP, f"Explanation of {MARKUP}")
    assert (browser.get_properties("img", "src"), browser.pop_errors(), browser.pop_requests()) == ([], [], [])
    assert not browser.has_horizontal_overflow()


def test_keyboard_selects_figures_that_match_networkx_and_ripser(scored_text, page, browser):
    browser.open_page(page)
    browser.find_element("[name=window]:checked").send_keys(Keys.RIGHT)
    browser.find_element("[name=part2]:checked").send_keys(Keys.RIGHT)
    layer, head, window = read_integers(browser, "#figure-title")
    assert (window, browser.find_element(f"{VISIBLE_COMPONENT} h3").text[:-7]) == (2, f"Layer {layer}, head {head}")

    column, shown = (
        browser.find_element(f"{VISIBLE_COMPONENT} code").text,
        browser.find_element(f"{VISIBLE_COMPONENT} .range").text,
    )
    index, tokens = scored_text.detector.columns.index(column), scored_text.windows.tokens[1]
    low, _, high = scored_text.detector.human_ranges.interpolate_quantiles(tokens)[:, index].tolist()
    actual = [float(token) for token in re.findall(r"\d[\d.]*", shown)]
    assert actual == pytest.approx([scored_text.features[1, index], low, high], abs=(high - low) / 10)

    ids = torch.tensor(
        scored_text.reader.splitter.split_texts([TEXT], 4)[1][1:, :tokens], device=scored_text.reader.encoder.device
    )
    weights = (
        list(scored_text.reader.encoder.iter_layer_outputs(ids, None, layer + 1, False))[-1].maps[0, head].cpu().numpy()
    )
    for keys, threshold in [("", 0.1), (Keys.LEFT * 11, 0.049), (Keys.END, 1)]:
        browser.find_element("#threshold").send_keys(keys)
        edges, _, _, _, component_count, cycle_count = compute_graph_measures(weights, threshold)
        alive = [
            [((b <= 1 - threshold) & (d > 1 - threshold)).sum(), len(b)]
            for b, d in map(np.transpose, compute_barcodes(weights))
        ]
        assert float(browser.find_element("#threshold-value").text) == threshold
        assert read_integers(browser, "#map-summary") + read_integers(browser, "#graph-summary") == [
            edges,
            component_count,
            cycle_count,
        ]
        assert read_integers(browser, "#tree-summary") == [tokens - component_count, tokens - 1]
        assert read_integers(browser, "#barcode-summary") == [*alive[0], *alive[1]]

    browser.find_element("#token").send_keys(Keys.END)
    assert browser.find_element("#tokens .selected").text == "[SEP]"
    browser.click_element('[name=part2][value^="Hidden"]')
    assert not browser.find_element("#figure").is_displayed()
    assert (browser.pop_errors(), browser.pop_requests(), browser.has_horizontal_overflow()) == ([], [], False)


def test_long_text_lists_every_window_score_on_small_page(monkeypatch):
    monkeypatch.setattr("tda.report.explanation.page._MAX_DETAILED_WINDOWS", 1)
    monkeypatch.setattr("tda.report.explanation.text_view._MAX_SHOWN_CHARACTERS", 10_000)
    detector, text = replace(load_detector("fast"), content_types=None), f"{prose.HUMAN} " * 2000
    explanation = Explanation(score_text(detector, text, max_windows=300), "long", [])
    page = explanation.render_html().decode()
    assert len(re.findall(r"\n +\d+ +[+-]\d\.\d{3}  \d+ to", page)) == 300
    assert "characters omitted" in page
    assert "has no token scores" in page
    assert len(page) < 300_000
    assert "The 8 highest of 300 windows:" in explanation.format_lines()


def test_word_effect_equals_the_score_change_from_deleting_the_word():
    detector, words = load_detector("fast"), prose.MACHINE.split()[:80]
    effects = compute_word_effects(score_text(detector, " ".join(words)), [0])
    assert effects[0].amount > 0 > effects[-1].amount
    for effect in (effects[0], effects[-1]):
        shortened = re.sub(rf"(?i)\b{effect.word}\b", "", " ".join(words))
        original_score, new_score = detector.score([" ".join(words), shortened])["score"].to_pylist()
        assert effect.amount == pytest.approx(original_score - new_score, abs=1e-3)


def test_method_without_attribution_shows_only_window_scores(scored_text):
    empty = dict.fromkeys(("terms", "idf", "coefficients"), np.zeros(1))
    detector = TfidfDetector(extraction=EXTRACTION, min_tokens=32, **empty)
    explanation = Explanation(replace(scored_text, detector=detector), "text", [])
    for shown in ("\n".join(explanation.format_lines()), explanation.render_html().decode()):
        assert "The tfidf method has a model of its own, so it gives window scores only." in shown
        assert f"{scored_text.window_scores[1]:+.3f}" in shown
        assert "Baseline" not in shown


def test_every_feature_has_distinct_description():
    settings = ColumnSettings(STORED_FAMILIES, FeatureSettings((1e-5, 0.1), (0.25,)))
    names = settings.get_column_names(EXTRACTION.encoder)
    assert len(set(map(describe_feature, names))) == len(names)
    assert describe_feature("L3H7.edges@0.025") == "Edges with a weight of 0.025 or more"
