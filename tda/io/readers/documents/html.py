"""The main content of HTML pages."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import webencodings
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from tda.io.readers.encodings import get_encoding_name
from tda.io.readers.records import InvalidRecord, Record
from tda.io.readers.source import InputSource

MAX_HTML_BYTES = 16 << 20
HTML_TOO_LARGE = f"the HTML is larger than {MAX_HTML_BYTES >> 20} MB"
# Parsing and extraction take time proportional to the element count times the depth of block elements.
_MAX_DEPTH = 512
_BLOCK_TAG = re.compile(
    r"<(/?)(?:address|article|aside|blockquote|center|details|div|dl|fieldset|figure|footer|header|main|menu|nav|ol"
    r"|pre|section|table|ul)[\s>/]",
    re.IGNORECASE,
)
_DECLARED_CHARSET = re.compile(rb"""<(?:meta\s[^<>]*?charset|\?xml\s[^<>]*?encoding)\s*=\s*["']?([\w:.-]+)""", re.I)
_DECLARATION_BYTES = 8192


def read_html(source: InputSource) -> Iterator[Record]:
    content = source.content.read(MAX_HTML_BYTES + 1)
    if len(content) > MAX_HTML_BYTES:
        yield InvalidRecord(HTML_TOO_LARGE)
        return
    source.require_complete()
    source.encoding = webencodings.decode(content[:3], get_declared_encoding(content) or source.options.encoding)[1]
    try:
        markup, _ = webencodings.decode(content, source.encoding, "strict")
    except UnicodeDecodeError:
        yield source.report_undecodable()
    else:
        yield extract_main_content(markup)
    source.require_decodable()


def get_declared_encoding(content: bytes) -> str | None:
    """Return the encoding that a `<meta>` element or an XML declaration states."""
    match = _DECLARED_CHARSET.search(content, 0, _DECLARATION_BYTES)
    name = match and get_encoding_name(match[1].decode())
    # A declaration that is readable as ASCII is not in UTF-16.
    return "utf-8" if name and name.startswith("utf-16") else name


def extract_main_content(markup: str) -> Record:
    """Return a record with the page's text, without navigation, headers, footers and scripts."""
    depths = accumulate(
        _BLOCK_TAG.findall(markup), lambda depth, slash: max(depth + (-1 if slash else 1), 0), initial=0
    )
    if max(depths) > _MAX_DEPTH:
        return InvalidRecord(f"the HTML is nested more than {_MAX_DEPTH} block elements deep")
    tree = HTMLTree.parse(markup)
    _convert_prose_lists(tree)
    return {"text": extract_plain_text(tree, main_content=True, list_bullets=False, alt_texts=False)}


def _convert_prose_lists(tree: Any) -> None:
    """Turn each `<ul>` that is not mostly links into an `<ol>`. Resiliparse drops every `<ul>` near the root."""
    # Deeper lists are not near the root, and measuring each level would take quadratic time.
    for element in list(tree.document.query_selector_all("ul:not(ul ul ul)")):
        link_length = sum(_count_characters(link.text) for link in element.query_selector_all("a"))
        if 2 * link_length < _count_characters(element.text):
            replacement = tree.create_element("ol")
            for name in element.attrs:
                replacement.setattr(name, element.getattr(name) or "")
            replacement.append(*element.child_nodes)
            element.replace_with(replacement)


def _count_characters(text: str) -> int:
    return sum(map(len, text.split()))
