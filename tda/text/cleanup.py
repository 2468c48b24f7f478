"""Normalize every text before tokenization, so that formatting cannot change a verdict.

Any change to the output needs a new `CLEANUP_VERSION`. Stored outputs and detectors keep the version that they were
created with. Version 2 adds the loose homoglyphs and the blank Braille cell. Version 3 removes markup. Version 4
also removes tags and decodes entities whose names have homoglyphs. Version 5 removes code and displayed formulas.
`batch_cleanup` skips these rules for texts that need only `PLAIN_FOLDS`, so a new rule may need a pattern there.
"""

import html
import html.entities
import re
import unicodedata
from collections.abc import Callable
from functools import cache

import xxhash

from tda.text import markup
from tda.text.characters import find_special_characters
from tda.text.content import code_removal
from tda.text.edits import EditedText
from tda.text.homoglyphs import fold_all_homoglyphs, fold_homoglyphs, fold_loose_homoglyphs
from tda.text.versions import CLEANUP_VERSION

MARKUP_CLEANUP_VERSION = 3  # the first version that removes markup
LAST_VERSION_WITH_CODE = 4  # later versions remove code from prose
_MAX_HASHED_CHARACTERS = 100_000

_PUNCTUATION = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032\u2035\u2039\u203a\u02b9\u02bb\u02bc\u00b4`", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033\u2036\u00ab\u00bb\u301d\u301e\u301f", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
}
# Controls, format characters and surrogates are found by category. These are invisible too.
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|[A-Za-z][A-Za-z0-9]{1,31};)")
_WORD = re.compile(r"\S{1,256}")  # normalising takes quadratic time in a run of accents
# Each pattern starts with a literal, which the regex engine finds much faster than an alternation.
_REPEATED_RUNS = ((re.compile("''"), '"'), (re.compile("---*+"), "-"), (re.compile("   *+"), " "))
_EXTRA_SPACE = re.compile(
    r" (?=[,.;:!?)\]%](?:\W|\Z)|n't\b|' ?(?:s|t|m|d|ll|re|ve)\b(?!'))"
    r"|(?<=[(\[]) |(?<=[a-z]-) (?=[a-z])|(?<= ') (?=(?:s|t|m|d|ll|re|ve)\b)"
)
_MISSING_SPACE = re.compile(r"(?<=[a-z]{2})[.,;:!?](?=[A-Za-z])")

# Markup rules need line breaks and backticks, so these are folded after them.
_MARKUP_FOLDS = {**dict.fromkeys("\n\r\x85\u2028\u2029", "\n"), "`": "`", "\u2800": " "}


class CleanText(EditedText):
    """`text` is the cleaned form of `original`; `get_original_span` maps its indices to the original."""

    def __init__(self, original: str, version: int = CLEANUP_VERSION) -> None:
        super().__init__(original)
        if version >= MARKUP_CLEANUP_VERSION:
            self._remove_markup(version)
        else:
            self._fold_characters(_fold_character)
            self._decode_entities(_fold_character)
        if not self.text.isascii():
            if not unicodedata.is_normalized("NFC", self.text):
                self.replace_matches(_WORD, lambda word: unicodedata.normalize("NFC", word[0]))
            self.text = fold_homoglyphs(self.text)
            if version >= 2:
                self.text = fold_loose_homoglyphs(self.text).replace("\u2800", " ")
        for pattern, replacement in _REPEATED_RUNS:
            self.replace_matches(pattern, replacement)
        if self.text.startswith(" "):
            self._passes.append([(0, 0, 0, 1)])
        self.text = self.text.strip(" ")

    def _remove_markup(self, version: int) -> None:
        if "\r" in self.text:
            self.text = self.text.replace("\r\n", " \n")
        self._fold_characters(_fold_for_markup)
        self._remove_html(version)
        escaped = self.text
        self._decode_entities(_fold_for_markup)
        markup.remove_escapes(self)
        if self.text != escaped:  # an escaped text must give the same result as the unescaped one
            self._remove_html(version)
        markup.remove_front_matter(self)
        may_have_code = version > LAST_VERSION_WITH_CODE and code_removal.remove_code_blocks(self)
        self.text = self.text.replace(code_removal.PRE_TAG_PLACEHOLDER, "\n")
        markup.remove_markdown(self)
        if may_have_code:
            code_removal.remove_code_lines(self)
        self.text = self.text.replace("\n", " ").replace("`", "'")

    def _remove_html(self, version: int) -> None:
        if version >= 4 and not self.text.isascii() and ("<" in self.text or "&" in self.text):
            # Other words are folded after the markup is removed, because its letters must not count as Latin text.
            folded = fold_all_homoglyphs(self.text)
            for pattern in (markup.HTML_TOKEN, markup.AUTOLINK, _ENTITY) if folded != self.text else ():
                self.replace_spans((*match.span(), match[0]) for match in pattern.finditer(folded))
        markup.remove_html(self, code_removal.PRE_TAG_PLACEHOLDER if version > LAST_VERSION_WITH_CODE else "\n")

    def _fold_characters(self, fold: Callable[[str], str]) -> None:
        resized = []
        # Sorted, so that the pattern below repeats and is compiled once.
        for character in sorted(filter(_needs_folding, find_special_characters(self.text))):
            if len(fold(character)) == 1:
                self.text = self.text.replace(character, fold(character))
            else:
                resized.append(re.escape(character))
        if resized:
            self.replace_matches(re.compile(f"[{''.join(resized)}]"), lambda match: fold(match[0]))

    def _decode_entities(self, fold: Callable[[str], str]) -> None:
        if "&" in self.text:
            self.replace_matches(_ENTITY, lambda match: "".join(map(fold, _decode_entity(match))))


def normalize_spacing(passage: str) -> str:
    """Normalize the spaces around punctuation in a cleaned `passage`, for tokenizers that keep spaces, unlike BERT."""
    return _MISSING_SPACE.sub(r"\g<0> ", _EXTRA_SPACE.sub("", passage))


def hash_text(text: str) -> str:
    """Return a hash of the first 100,000 characters of `text`, after clean-up version 1."""
    return xxhash.xxh3_128_hexdigest(CleanText(text[:_MAX_HASHED_CHARACTERS], version=1).text.encode())


@cache
def _needs_folding(character: str) -> bool:
    return _fold_character(character) != character or character in _MARKUP_FOLDS


@cache
def _fold_character(character: str) -> str:
    if character in _PUNCTUATION:
        return _PUNCTUATION[character]
    if character.isspace():
        return " "
    if unicodedata.category(character) in ("Cc", "Cf", "Cs") or _INVISIBLE.match(character):
        return ""
    normalized = unicodedata.normalize("NFKC", character)
    return normalized if normalized == character else "".join(map(_fold_character, normalized))


def _fold_for_markup(character: str) -> str:
    return _MARKUP_FOLDS.get(character) or _fold_character(character)


def _decode_entity(match: re.Match[str]) -> str:
    name = match[1]
    return html.unescape(f"&{name}") if name.startswith("#") else html.entities.html5.get(name, f"&{name}")


# The common characters that fold to one character other than an inline marker, and the ellipsis. None is a homoglyph
# or a combining mark.
PLAIN_FOLDS = {
    character: folded
    for character in (*map(chr, range(256)), *_PUNCTUATION, "\u20ac")
    if len(folded := _fold_for_markup(character)) == 1 and folded not in markup.INLINE_MARKERS
} | {"\u2026": "..."}
