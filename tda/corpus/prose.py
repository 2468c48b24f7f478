"""Extract an article's prose as one line of ASCII, without markup, tables, headings or reference lists."""

import html
import re
from collections import Counter

from anyascii import anyascii
from lxml import etree

from tda.text.sentences import iter_sentences

TABLES = "tables"
FRAGMENTS = "headings, list items and other pieces that are no sentence"
REFERENCE_LISTS = "entries in lists of references"

_HIDDEN_TAGS = ("table", "script", "style", "title")
_BLOCK_TAGS = (
    *("p", "div", "br", "hr", "li", "ul", "ol", "dl", "dt", "dd", "tr", "td", "th", "blockquote", "pre", "figure"),
    *("figcaption", "section", "article", "header", "footer", "nav", "body", "html", *(f"h{n}" for n in range(1, 7))),
)
_INLINE_TAGS = ("a", "b", "i", "u", "em", "strong", "span", "sup", "sub", "img", "code", "small", "font", "iframe")
_TAGS = "|".join((*_HIDDEN_TAGS, *_BLOCK_TAGS, *_INLINE_TAGS))
# Match known tags only: prose can contain angle brackets, as in "a<b and c>d".
_HTML = re.compile(rf"<(?:/?(?:{_TAGS})\s*/?>|(?:{_TAGS})\s+[\w-]+\s*=|!--)", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w{1,31};")
_ROW = r"(?=(?:[^|\n]*+\|){2}|\t*+(?:[^\t\n]++\t++){2}[^\t\n]).*+\n?"
_TABLE = re.compile(rf"(?:^{_ROW}){{2,}}|^\|.*\|$", re.MULTILINE)
_LINE_BREAK = re.compile(r"(?<!\n)\r?\n(?![ \t\r]*\n)")
_ANSI_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")
_NUMBERS = r"\d{1,3}(?:[,-] ?\d{1,3}){0,20}"
_CITATION_MARK = re.compile(
    rf"([.!?])(?:(?:\[{_NUMBERS}\]){{1,20}}|(?<=[a-z)]{{2}}[.!?]){_NUMBERS}(?= +[A-Z]| *$))", re.MULTILINE
)
_CITATION = re.compile(r"\b(?:19|20)\d\d\b|https?:|www\.|doi[:.]|et al")
_MARKDOWN_HEADING = re.compile(r"^#{1,6} .*", re.MULTILINE)
_MAX_HEADING_LENGTH = 55
_WRAPPED_LINE_FRACTION = 0.25  # of lines that start in lower case
_SHORT_LINE = re.compile(rf"^ *+[^\n]{{1,{_MAX_HEADING_LENGTH}}}+(?=\n *+[^a-z])", re.MULTILINE)
_BLOCK_SEPARATOR = re.compile(r"\n *+\n|(?:^|  )(?:[-*] |\d\d?[.)] (?=[A-Z]))", re.MULTILINE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_FORMATTING_ARTIFACT = re.compile(r"\*\*| (?:(?=[,.;:!?)](?: |$))|(?<=\( ))")
_REFERENCES = re.compile(r"#* ?(?:references|sources) ?:?", re.IGNORECASE)
_SENTENCE = re.compile(r"""[^A-Za-z]*+[A-Za-z].*[.!?]["')\]]*""")


def extract_prose(text: str, dropped: Counter[str]) -> str:
    """Return the complete sentences of `text`, joined by single spaces. Count removed content in `dropped`."""
    kept_sentences, in_references = [], False
    for block in _split_blocks(text, dropped):
        if in_references and _CITATION.search(block):
            dropped[REFERENCE_LISTS] += 1
            continue
        in_references = bool(_REFERENCES.fullmatch(block))
        for sentence in iter_sentences(block):
            if _SENTENCE.fullmatch(sentence) and not _MARKDOWN_HEADING.match(block):
                kept_sentences.append(sentence)
            else:
                dropped[FRAGMENTS] += 1
    return " ".join(kept_sentences)


def _split_blocks(text: str, dropped: Counter[str]) -> list[str]:
    """Split `text` into paragraphs, headings and list items, each on one line."""
    if _HTML.search(text):
        parser = etree.HTMLParser(target=_HtmlTextCollector(dropped, "</table" in text.lower()), huge_tree=True)
        parser.feed(text.replace("\0", " "))
        text = parser.close()
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), text)
    text = "\n".join(text.splitlines())
    if "|" in text or "\t" in text:
        text, table_count = _TABLE.subn("\n\n", text)
        dropped.update([TABLES] * table_count)
    text = _ANSI_COLOR_CODE.sub("", text)
    if not text.isascii():
        text = _NON_ASCII.sub(lambda match: anyascii(match[0]), text)
    text = _CITATION_MARK.sub(r"\1", _CONTROL_CHARACTER.sub(" ", text))
    starts_lowercase = [line.lstrip()[0].islower() for line in text.split("\n") if line.strip()]
    text = _MARKDOWN_HEADING.sub("\n\\g<0>\n", text)
    if sum(starts_lowercase) <= _WRAPPED_LINE_FRACTION * len(
        starts_lowercase
    ):  # in hard-wrapped text, a short line is not a heading
        text = _SHORT_LINE.sub("\\g<0>\n", text)
    return [
        _FORMATTING_ARTIFACT.sub("", " ".join(words))
        for block in _BLOCK_SEPARATOR.split(text)
        if (words := block.split())
    ]


class _HtmlTextCollector:
    """An lxml parser target that collects visible text. A <table> tag hides its content only if `closes_tables`."""

    def __init__(self, dropped: Counter[str], closes_tables: bool) -> None:
        self._fragments: list[str] = []
        self._dropped, self._hidden_depth = dropped, 0
        self._hidden_tags = {*_HIDDEN_TAGS} - (set() if closes_tables else {"table"})

    def start(self, tag: str, _attributes: object) -> None:
        if tag == "table" and tag in self._hidden_tags and not self._hidden_depth:
            self._dropped[TABLES] += 1
        self._handle_tag(tag, 1)

    def end(self, tag: str) -> None:
        self._handle_tag(tag, -1)

    def data(self, data: str) -> None:
        if not self._hidden_depth:
            self._fragments.append(data)

    def close(self) -> str:
        return _LINE_BREAK.sub(" ", "".join(self._fragments))

    def _handle_tag(self, tag: str, depth_change: int) -> None:
        self._hidden_depth += depth_change * (tag in self._hidden_tags)
        if tag in _BLOCK_TAGS or tag in self._hidden_tags:
            self._fragments.append("\n\n")
