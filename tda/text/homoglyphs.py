"""Replace homoglyphs: letters of other scripts that resemble Latin ones, a common way to evade a detector.

The tables are part of the versioned clean-up: stored detectors depend on them.
"""

import re

from tda.text.characters import find_special_characters

_HOMOGLYPHS = {
    "A": "\u0410\u0391",
    "B": "\u0412\u0392",
    "C": "\u0421",
    "E": "\u0415\u0395",
    "H": "\u041d\u0397",
    "I": "\u0406\u0399\u04c0",
    "J": "\u0408\u037f",
    "K": "\u041a\u039a",
    "M": "\u041c\u039c",
    "N": "\u039d",
    "O": "\u041e\u039f\u0555",
    "P": "\u0420\u03a1",
    "Q": "\u051a",
    "S": "\u0405",
    "T": "\u0422\u03a4",
    "W": "\u051c",
    "X": "\u0425\u03a7",
    "Y": "\u0423\u04ae\u03a5",
    "Z": "\u0396",
    "a": "\u0430\u03b1\u0251",
    "c": "\u0441",
    "d": "\u0501",
    "e": "\u0435",
    "g": "\u0261\u0581",
    "h": "\u04bb\u0570",
    "i": "\u0456\u03b9",
    "j": "\u0458\u03f3",
    "l": "\u04cf",
    "n": "\u0578",
    "o": "\u043e\u03bf\u0585",
    "p": "\u0440\u03c1",
    "q": "\u051b",
    "s": "\u0455",
    "u": "\u03c5\u057d",
    "v": "\u03bd\u0475",
    "w": "\u051d",
    "x": "\u0445",
    "y": "\u0443\u04af",
}
_TO_LATIN = {ord(glyph): letter for letter, glyphs in _HOMOGLYPHS.items() for glyph in glyphs}
_HOMOGLYPH_CHARACTERS = "".join(_HOMOGLYPHS.values())
_HOMOGLYPH_SET = frozenset(_HOMOGLYPH_CHARACTERS)
_LATIN = re.compile("[A-Za-z]")
_UNAMBIGUOUS_NON_LATIN = re.compile(f"(?![{_HOMOGLYPH_CHARACTERS}])[\u0370-\u058f]")  # Greek, Cyrillic and Armenian
# These resemble Latin letters only within a Latin word. NFKC has already replaced the lunate sigmas.
_LOOSE_HOMOGLYPHS = {
    "C": "\u03a3\u13df",
    "D": "\u13a0",
    "F": "\u03dc",
    "G": "\u050c\u13c0",
    "L": "\u13de\u053c",
    "R": "\u13a1",
    "U": "\u054d",
    "V": "\u0474\u13d9",
    "b": "\u044c\u042c\u0432",
    "c": "\u03c2\u1d04",
    "e": "\u03b5\u0454\u04bd",
    "h": "\u043d",
    "i": "\u0131\u0269",
    "j": "\u0237",
    "k": "\u043a\u03ba\u0138",
    "l": "\u01c0",
    "m": "\u043c",
    "n": "\u043f\u03b7",
    "o": "\u03c3\u1d0f",
    "q": "\u0566",
    "r": "\u0433",
    "s": "\ua731",
    "t": "\u0442\u03c4",
    "u": "\u0438\u1d1c",
    "v": "\u1d20",
    "w": "\u0448\u03c9\u0461\u1d21",
    "x": "\u03c7",
    "y": "\u03b3",
    "z": "\u1d22",
}
_ALL_TO_LATIN = _TO_LATIN | {ord(glyph): letter for letter, glyphs in _LOOSE_HOMOGLYPHS.items() for glyph in glyphs}
_LOOSE_HOMOGLYPH_SET = frozenset("".join(_LOOSE_HOMOGLYPHS.values()))
_TURKISH = re.compile("[\u011f\u015f]")  # in Turkish, the dotless i is not a homoglyph
_NON_ASCII_WORD = re.compile(r"(?<![^\W\d_])[A-Za-z]*+[^\W\d_]++")


def fold_homoglyphs(text: str) -> str:
    """Replace the homoglyphs in the Latin words of `text`, preserving its length.

    A word with an unambiguous Greek, Cyrillic or Armenian letter is unchanged. So is a word of only homoglyphs, unless
    the text is mostly Latin.
    """
    if _HOMOGLYPH_SET.isdisjoint(find_special_characters(text)):
        return text
    non_latin_count = len(_UNAMBIGUOUS_NON_LATIN.findall(text))
    if not non_latin_count:
        return text.translate(_TO_LATIN)
    is_mainly_latin = len(_LATIN.findall(text)) > non_latin_count

    def fold_word(match: re.Match[str]) -> str:
        word = match[0]
        is_latin_word = (is_mainly_latin or _LATIN.search(word)) and not _UNAMBIGUOUS_NON_LATIN.search(word)
        return word.translate(_TO_LATIN) if is_latin_word else word

    return _NON_ASCII_WORD.sub(fold_word, text)


def fold_loose_homoglyphs(text: str) -> str:
    """Replace strict and loose homoglyphs in each word that has a Latin letter, preserving the length of `text`."""
    if _LOOSE_HOMOGLYPH_SET.isdisjoint(find_special_characters(text)) or _TURKISH.search(text):
        return text
    return _NON_ASCII_WORD.sub(
        lambda word: word[0].translate(_ALL_TO_LATIN) if _LATIN.search(word[0]) else word[0], text
    )


def fold_all_homoglyphs(text: str) -> str:
    """Return `text` with Latin letters for its strict and loose homoglyphs, at the same indices."""
    return text if text.isascii() else fold_loose_homoglyphs(fold_homoglyphs(text))
