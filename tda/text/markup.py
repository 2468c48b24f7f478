"""Removal of HTML, Markdown and front matter: the rules that clean-up version 3 added.

Every pattern takes linear time: its quantifiers are possessive or bounded, and a failed match ends at the next opening
delimiter. Patterns start with a literal where possible, and substring tests skip the passes that cannot match.
Block-level markup becomes a newline, so that later passes still find line starts.
"""

import re
from collections.abc import Iterator

from tda.text.edits import EditedText, Replacement

# ASCII markup has an inline marker, "[^", "](", "][" or "~~", or starts a line with spaces, digits and a line marker.
INLINE_MARKERS = "<\\`*_"
LINE_MARKERS = "-=+>#[.)|:"

_INLINE_TAG_NAMES = """
    a abbr acronym b bdi bdo big cite code data del dfn em font i ins kbd label mark nobr q s samp small span strike
    strong sub sup time tt u var wbr
"""
_BOOLEAN_ATTRIBUTE_NAMES = """
    allowfullscreen amp async autofocus autoplay checked compact contenteditable controls defer disabled download
    hidden itemscope loop multiple muted nomodule noshade novalidate nowrap open readonly required reversed scoped
    selected
"""
_INLINE_TAGS = frozenset(_INLINE_TAG_NAMES.split())
_BOOLEAN_ATTRIBUTES = frozenset(_BOOLEAN_ATTRIBUTE_NAMES.split())
HTML_TOKEN = re.compile(
    r"""<(?:
        (?P<slash>/?)(?P<name>[A-Za-z][A-Za-z0-9:._-]*+)
        (?P<attributes>(?:
            (?:\s++[@:]?|(?<=["']))[A-Za-z_][\w:.-]*+(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s<>"']*+))?+
        )*+)\s*+/?>
        |(?P<comment>!--)
        |!\[CDATA\[
        |!(?i:doctype)[^<>]*+>|!\[(?:if|endif)[^<>]*+>|\?[A-Za-z][^<>]*+(?<=\?)>
    )""",
    re.VERBOSE,
)
# The end of each construct whose content is not displayed. HTML allows a page to omit </head>.
_TERMINATORS = {
    "!--": re.compile("-->"),
    "head": re.compile(r"<(?:/head\s*+>|body(?:\s[^<>]*+)?>)", re.IGNORECASE),
    **{name: re.compile(rf"</{name}\s*+>", re.IGNORECASE) for name in ("script", "style", "svg", "noscript")},
}
_NEXT_TAG = re.compile(r"\s*+<")
_CDATA_END = re.compile(r"\]\]>")

# The first entry must follow the delimiter directly and have a one-word key. Otherwise "---" is a horizontal rule.
_FRONT_MATTER = re.compile(
    r"""(?:[\s\ufeff]*+(?:
        ---[ \t\r]*+\n(?:\#[^\n]*+\n)*+[\w"'$.-]++[ ]*+:(?=\s)[^\n]*+\n
        (?:(?:[ \t\r\#\]}]|-(?=\s)|[\w"'$./-]++(?:[ ][\w"'-]++){0,2}+[ ]*+:)[^\n]*+\n|\n)*+
        (?:---|\.\.\.)
        |\+\+\+[ \t\r]*+\n(?:\#[^\n]*+\n|[ \t\r]*+\n)*+[ \t]*+(?:\[|[\w"'.-]++[ \t]*+=)[^\n]*+\n
        (?:(?!\+\+\+)[^\n]*+\n)*+
        \+\+\+
    )[ \t\r]*+(?:\n|\Z))++""",
    re.VERBOSE,
)

_ESCAPE = re.compile(
    r"""\\(?:
        (?P<formula>\((?=[^\n()]{0,80}?(?:[\^_={]|\\[A-Za-z]))(?:[^\\\n]|\\[^()\n]){1,200}+\\\))
        |(?P<newline>(?:r\\)?n(?:(?:\\r)?\\n)++|r\\n|n(?![a-z])|(?<=[.,!?]\\)n)
        |\\*+(?P<punctuation>(?=[!-/:-@\[\]-`{-~]|[ ]?\n))?
    )""",
    re.VERBOSE,
)
_LINK = re.compile(
    r"""\[(?P<text>(?:[^\[\]]++|\[[^\[\]]*+\])*+)\]
    (?:\((?P<target>(?:[^()\s]++|\([^()\s]*+\))*+)(?:[ ]++(?:"[^"\n]*+"|'[^'\n]*+'))?[ ]*+\)|\[[\w -]*+\])""",
    re.VERBOSE,
)
_LINK_DEFINITION = re.compile(
    r"""\n[ ]*+\[[^\[\]\n]++\]:[ ]++(?=[^\s/.\#]*+[/.\#][\w/])\S++
    (?:[ ]++(?:"[^"\n]*+"|'[^'\n]*+'|\([^()\n]*+\)))?[ ]*+(?=\n|\Z)""",
    re.VERBOSE,
)
_FOOTNOTE = re.compile(r"\[\^\w++\](?::(?= ))?")
AUTOLINK = re.compile(r"<(?P<text>https?://[^\s<>]++)>")
# A backtick after a letter is an apostrophe, and one or two before a word may open a TeX quotation.
_INLINE_CODE = re.compile(
    r"""`(?<![A-Za-z0-9`]`)(?P<extra>`{0,2}+)
    (?P<text>[^`\n]++)`(?P=extra)(?!`)""",
    re.VERBOSE,
)
_CODE_FENCE = re.compile(
    r"""(?:`(?<!``)``++|~(?<!~~)~~++)[ ]*+[\w+\#.-]*+(?:[ ]*+\{[^{}\n]*+\}|[ ]++\w++="[^"\n]*+")?[ ]*+(?=\n|\Z)""",
    re.VERBOSE,
)
_ASTERISKS = re.compile(r"\*\**+")
_EMPHASIZED_LETTERS = re.compile(r"[A-Za-z]{2,}+\*")
# Runs inside an identifier and TeX subscripts do not match.
_UNDERSCORES = re.compile(r"_(?<!\w_)_*+(?![{\\])|_(?<!__)_*+(?![\w{\\])")
_TILDES = re.compile(r"~~++")
_TABLE_RULE = re.compile(r"\n[ >]*+(?=[-: ]*+\|)(?=[|: ]*+-)[-|:+ ]++(?=\n|\Z)")
_TABLE_BODY = re.compile(r"(?:\n[^|\n]*+\|[^\n]*+)*+")
_TABLE_ROW = re.compile(r"\n[ >]*+\|[^|\n]*+\|[^\n]*+")
_HEADING = re.compile(r"\n[ >]*+#{1,6}+ [^\n]*+")
_LINE_PREFIX = re.compile(
    r"""\n[ >]*+[-=*+][-=*+ ]*+(?=\n|\Z)  # horizontal rule or setext underline
    |\n(?:[ ]*+(?:
        >(?![=\d])|\#{2,6}+|[\u2022\u2023\u2043\u25aa\u25cf\u25e6]
        |(?:\#|-++|[*+]|\[[ xX]\])(?=[ \n]|\Z)|\d{1,3}+[.)](?=[ \n])
    ))++""",
    re.VERBOSE,
)


def remove_html(document: EditedText, pre_replacement: str) -> None:
    """Remove tags, comments, declarations and elements that are not displayed. `pre` tags become `pre_replacement`."""
    if "<" in document.text:
        has_cdata = "<![CDATA[" in document.text
        document.replace_spans(_find_html(document.text, pre_replacement))
        if has_cdata:
            document.replace_matches(_CDATA_END, "")


def remove_escapes(document: EditedText) -> None:
    """Remove backslash escapes, and decode literal newline escape sequences. TeX formulas are kept."""
    if "\\" in document.text:
        document.replace_matches(_ESCAPE, _decode_escape)


def remove_front_matter(document: EditedText) -> None:
    """Remove YAML or TOML front matter from the start of `document`."""
    if match := _FRONT_MATTER.match(document.text):
        document.replace_spans([(0, match.end(), "")])


def remove_unbounded_markup(document: EditedText, pre_replacement: str) -> None:
    """Remove the markup that can be longer than a window's slice of a document: HTML, front matter and link targets."""
    remove_html(document, pre_replacement)
    remove_front_matter(document)
    _remove_links(document)


def remove_markdown(document: EditedText) -> None:
    """Remove Markdown syntax. Whitespace in `document` must already be folded to spaces and newlines."""
    # Line patterns start with a newline, which the regex engine finds faster than a line anchor.
    document.replace_spans([(0, 0, "\n")])
    if "`" in document.text:
        document.replace_spans(_find_code_delimiters(document.text))
    if "`" in document.text or "~" in document.text:
        document.replace_matches(_CODE_FENCE, "")
        document.replace_matches(_TILDES, "")
    if "[" in document.text:
        document.replace_matches(_FOOTNOTE, "")
        document.replace_matches(_LINK_DEFINITION, "")
        _remove_links(document)
    if "<" in document.text:
        document.replace_spans(span for match in AUTOLINK.finditer(document.text) for span in _get_delimiters(match))
    if "*" in document.text:
        document.replace_spans(_find_emphasis_asterisks(document.text))
    if "_" in document.text:
        document.replace_matches(_UNDERSCORES, "")
    if "|" in document.text:
        document.replace_spans(_find_tables(document.text))
        document.replace_matches(_TABLE_ROW, lambda row: row[0].replace("|", " "))
    if "#" in document.text:
        document.replace_matches(_HEADING, _replace_closing_hashes)
    document.replace_matches(_LINE_PREFIX, "\n")


def _find_html(text: str, pre_replacement: str) -> Iterator[Replacement]:
    unterminated: set[str] = set()  # a failed search for a terminator is not repeated
    index = 0
    while match := HTML_TOKEN.search(text, index):
        index = match.end()
        attributes = match["attributes"]
        if attributes and "=" not in attributes and not _BOOLEAN_ATTRIBUTES.issuperset(attributes.lower().split()):
            continue  # as in "a<b and c>d"
        name = (match["name"] or match["comment"] or "").lower()
        is_start_tag = not match["slash"] and not match[0].endswith("/>")
        is_mentioned_in_prose = name == "head" and not _NEXT_TAG.match(text, index)
        if name in _TERMINATORS and name not in unterminated and is_start_tag and not is_mentioned_in_prose:
            if terminator := _TERMINATORS[name].search(text, index):
                index = terminator.end()
            else:
                unterminated.add(name)
        is_inline = name in _INLINE_TAGS or name in ("!--", "")
        yield match.start(), index, "" if is_inline else pre_replacement if name == "pre" else "\n"


def _decode_escape(match: re.Match[str]) -> str:
    if match["formula"]:
        return match[0]
    if match["newline"]:
        return "\n"
    return "\\" if match["punctuation"] is None else ""


def _get_delimiters(match: re.Match[str], prefix_length: int = 0) -> tuple[Replacement, Replacement]:
    """Return deletions for all of `match` except its `text` group, and for `prefix_length` characters before it."""
    return (match.start() - prefix_length, match.start("text"), ""), (match.end("text"), match.end(), "")


def _remove_links(document: EditedText) -> None:
    for _ in range(2):  # a link's text may be an image
        if "[" in document.text and ("](" in document.text or "][" in document.text):
            document.replace_spans(_find_link_delimiters(document.text))


def _find_link_delimiters(text: str) -> Iterator[Replacement]:
    for match in _LINK.finditer(text):
        previous, target = text[match.start() - 1 : match.start()], match["target"]
        is_subscript = previous.isalnum() and not any(character in (target or "") for character in "/.#")
        is_citation = target is None and match["text"].isdigit()
        if not is_subscript and not is_citation:
            yield from _get_delimiters(match, prefix_length=int(previous == "!"))


def _find_code_delimiters(text: str) -> Iterator[Replacement]:
    index = 0
    while match := _INLINE_CODE.search(text, index):
        code = match["text"]
        precedes_word = text[match.end() : match.end() + 1].isalnum()
        is_tex_quotation = "''" in code if match["extra"] else "' " in code and precedes_word
        is_double_quotation = len(match["extra"]) == 1 and " " in code
        if is_tex_quotation or is_double_quotation or (code[-1] == " " and code[0] != " "):
            index = match.end("text")
        else:
            index = match.end()
            yield from _get_delimiters(match)


def _find_emphasis_asterisks(text: str) -> Iterator[Replacement]:
    """Find asterisk runs that are not operators. They need no closing run, since a text may be truncated."""
    is_open = False
    for match in _ASTERISKS.finditer(text):
        start, end = match.span()
        before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
        if before.isspace() and after.isspace():
            if end - start == 1 or (end - start == 2 and text[end + 1 : end + 2].isdigit()):
                continue
        elif before.isalnum() and after.isalnum() and (before + after).isascii():
            if not is_open and not _EMPHASIZED_LETTERS.match(text, end):
                continue
            is_open = not is_open
        else:
            is_open = after.isalnum() and not before.isalnum()
        yield start, end, ""


def _find_tables(text: str) -> Iterator[Replacement]:
    """Replace each table's delimiter row and the pipes of its other rows with spaces."""
    index = 0
    while rule := _TABLE_RULE.search(text, index):
        start = max(text.rfind("\n", index, rule.start()), index)
        body = _TABLE_BODY.match(text, rule.end())
        index = body.end() if body else rule.end()
        table = text[start : rule.start()] + "\n".ljust(len(rule[0])) + text[rule.end() : index]
        yield start, index, table.replace("|", " ")


def _replace_closing_hashes(heading: re.Match[str]) -> str:
    content = heading[0].rstrip(" ").rstrip("#")
    return content.ljust(len(heading[0])) if content.endswith(" ") else heading[0]
