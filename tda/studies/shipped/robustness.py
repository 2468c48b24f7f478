"""Measure whether verdicts survive changes of formatting, a leading prompt, another precision and the early exit."""

import html
import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from itertools import compress, cycle, pairwise

import numpy as np

from tda.detectors.calibration import DEFAULT_FPR
from tda.detectors.detector import Detector
from tda.encoder.base_extractor import WindowFeatureExtractor
from tda.encoder.window_steps import WindowResults

_FRONT_MATTER = '---\ntitle: "Draft 3"\ndate: 2024-05-02\ntags: [notes, draft]\n---\n\n<!-- check the ending -->\n\n'
_SHORT_PROMPT = (
    "User: hey can you write something on this for me? i need it by tonight, nothing too fancy. thanks\n\nAssistant: "
)
_LONG_PROMPT_WORD_COUNT = 100


def _replace_cyclically(pattern: str, *replacements: str) -> Callable[[str], str]:
    def transform_text(text: str) -> str:
        replacement_cycle = cycle(replacements)
        return re.sub(pattern, lambda match: next(replacement_cycle).format(match[0]), text)

    return transform_text


def _wrap_in_html(text: str) -> str:
    paragraphs = "\n".join(f'<p class="body-text">\n{html.escape(part)}\n</p>' for part in text.split("\n\n"))
    return f'<html><head><title>Post</title></head><body><div id="content">{paragraphs}</div></body></html>'


def _add_markdown(text: str) -> str:
    """Make a list item, with two bold words, of each line that starts with two words."""
    return re.sub(r"(?m)^([A-Za-z]+ [A-Za-z]+)(?= )", r"- **\1**", text)


CHANGES: dict[str, Callable[[str], str]] = {
    "HTML": _wrap_in_html,
    "Markdown": _add_markdown,
    "front matter": lambda text: _FRONT_MATTER + text,
    "whitespace": _replace_cyclically(r" +", " ", "  ", "\u00a0", " ", "\t"),
    "quotes": lambda text: text.translate(str.maketrans("\"'\u201c\u201d\u2018\u2019", "\u201d\u2019\"\"''")),
    "zero-width characters": _replace_cyclically(r"[a-z]", "{}\u200b", "{}", "{}", "{}\u00ad", "{}", "{}\u200d", "{}"),
    "look-alike letters": lambda text: text.translate(str.maketrans("aeopc", "\u0430\u0435\u043e\u0440\u0441")),
}


def flag_texts(detector: Detector, reader: WindowFeatureExtractor, texts: Sequence[str]) -> np.ndarray:
    """Return bool [texts]: whether each is flagged at the default rate, with the models of `reader`."""
    flagged = reader.run_steps(detector.make_scoring_steps(reader, DEFAULT_FPR), texts)["flagged"]
    return flagged.fill_null(False).to_numpy(zero_copy_only=False)


def count_format_flips(detector: Detector, reader: WindowFeatureExtractor, texts: Sequence[str]) -> dict[str, int]:
    """Return the number of verdicts that each of `CHANGES` flips. Texts whose windows stay equal are not scored."""

    def split_passages(variants: Sequence[str]) -> list[Sequence[str]]:
        windows, _ = reader.splitter.split_texts(variants, detector.extraction.windows.max_windows)
        return [windows.passages[start:stop] for start, stop in pairwise(windows.offsets)]

    flip_counts, original_passages = {}, split_passages(texts)
    for name, change_text in CHANGES.items():
        comparisons = zip(texts, original_passages, split_passages(list(map(change_text, texts))), strict=True)
        affected = [text for text, before, after in comparisons if before != after]
        flags = (flag_texts(detector, reader, variants) for variants in (affected, list(map(change_text, affected))))
        flip_counts[name] = int(np.not_equal(*flags).sum())
    return flip_counts


def count_flags_after_prompts(
    detector: Detector, reader: WindowFeatureExtractor, machine_texts: Sequence[str], human_texts: Sequence[str]
) -> dict[str, int]:
    """Return how many `machine_texts` are flagged alone, after a chat prompt, and after 100 words of `human_texts`."""
    prefixes = (" ".join(text.split()[:_LONG_PROMPT_WORD_COUNT]) for text in cycle(human_texts))
    variants = {
        "no prompt": machine_texts,
        "short prompt": [_SHORT_PROMPT + text for text in machine_texts],
        "long prompt": [f"{next(prefixes)}\n\n{text}" for text in machine_texts],
    }
    return {name: int(flag_texts(detector, reader, texts).sum()) for name, texts in variants.items()}


def count_early_exit_losses(detector: Detector, texts: Sequence[str]) -> dict[str, int]:
    """Return how many `texts` exit early, and how many of those would otherwise be flagged or have a span."""
    reader = detector.load_reader(detector.extraction.windows, None)
    steps = detector.make_scoring_steps(reader, DEFAULT_FPR)
    has_exited = _find_exited_documents(reader.run_steps(replace(steps, build_result=copy), texts))
    full = reader.run_steps(replace(steps, early_exit=None), list(compress(texts, has_exited)))
    return {
        "texts": len(texts),
        "exited": len(full),
        "lost_flags": sum(full["flagged"].to_pylist()),
        "lost_spans": sum(map(bool, full["spans"].to_pylist())),
    }


def _find_exited_documents(results: WindowResults) -> np.ndarray:
    return np.diff(results.drop_skipped_windows().windows.offsets) < np.diff(results.windows.offsets)
