"""Removal of code and displayed formulas from prose: the rules that clean-up version 5 added.

Content decides what is code. Fences and `pre` tags only divide a text into blocks, and are not paired, so an enclosing
or unclosed one changes nothing. Whitespace must already be folded to spaces and newlines. All rules take linear time.
"""

import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

from tda.text.edits import EditedText, Replacement
from tda.text.homoglyphs import fold_all_homoglyphs

PRE_TAG_PLACEHOLDER = "\f"  # whitespace that a folded text cannot contain

_MIN_PROSE_WORDS = 32  # a text with fewer keeps its code, so that it is reported as code and not as too short
_MIN_OPERATOR_COUNT = 2
_MAX_CHARACTERS_PER_OPERATOR = 750
_MIN_SOURCE_FILE_LINES = 4
_MIN_BLOCK_CODE_FRACTION = 0.15
_MAX_PROSE_TO_CODE_RATIO = 0.5
_MAX_DECLARED_PROSE_FRACTION = 0.5
_MIN_TEXT_CODE_FRACTION = 0.1
_MIN_PHRASE_FRACTION = 0.3

_BLOCK_DELIMITER = re.compile(
    rf"{PRE_TAG_PLACEHOLDER}|^[ >]*+(?:```++|~~~~?+)[ ]*+[\w+#.-]*+(?![^\n`~]*+[`~])", re.MULTILINE
)
# Every alternative of these two patterns starts with a literal, which the regex engine finds much faster.
_COMMENT = re.compile(
    r"""
    "\"\".*?(?:"{3}|\Z)|'''.*?(?:'''|\Z)
    |/(?<!\S/)(?:\*.*?(?:\*/|\Z)|/[^\n]*+)
    |\#\[=*+\[.*?(?:\]=*+\]|\Z)|\#(?<!\S\#)\#*+(?![a-z\d])[^\n]*+
    |\n[ ]*+(?:--[ ]|[%;])[^\n]*+""",
    re.DOTALL | re.VERBOSE,
)
_SYNTAX = re.compile(
    r"""\{|\}|=(?<!==)(?!==)|\);|::|":[ ]
    |_(?<=[^\W_]_)[^\W_]|\((?<=\w\()(?!s\))|\[(?<=\w\[)\D|-(?<=[ ]-)-?[a-z]  # identifier, call, subscript or option
    |\\[A-Za-z]|\$(?<!.\$)\$|\[(?<!.\[)\Z  # TeX command, or the start of a displayed formula""",
    re.VERBOSE,
)
_JSON = re.compile(r'[\s\[]*+\{\s*+".*[\]}]\s*+', re.DOTALL)  # its strings may hold paragraphs
_URL = re.compile(r"https?://[^\s)]*+")
_LINE = re.compile(r"\S[^\n]*+")
_IMPORT = re.compile(r"from [\w.]++ import |import [\w.]++(?: as \w++)?;?\Z|#include\b")
# The first line of YAML, Perl, SQL or TeX, which may consist mostly of prose.
_DECLARATION = re.compile(r"(?:- ++)?[a-z_$][\w.-]*+:(?: |\Z)|[a-z]++ ++[\w:.]++;|(?:SELECT|CREATE|ALTER) |\\[a-z]")
_SENTENCE = re.compile(r"[-*+>\d.) ]*+[A-Z][a-z']*+[*,:]*+ (?!=).*[.:!?][*\")]*+")
# Unless a sentence ends in them, these are code even if they consist mostly of words, as in a string literal.
_STATEMENT = re.compile(r"[a-z\"'].*[\"'][,;)\]} ]*+|[\w.]++ ?[=(].*|\"[^\"]*+\": .*")
_STRING_OR_COMMENT = re.compile(r"""\"[^"]*+"?|(?<!\w)'[^']*+'?| (?:#|//).*""")
_SENTENCE_END = re.compile(r"[a-z][.!?](?: [A-Z]|\Z)")
_PHRASE = re.compile(r"(?<!\S)(?:[\"(*`]*+[^\W\d_]++(?:['-][^\W\d_]++)*+[,.;:!?\")*`]*+(?: |\Z)){5,}+")
_WORD = re.compile(r"[^\W\d_]\S*+")


class _LineType(Enum):
    PROSE = auto()
    CODE = auto()
    OTHER = auto()


def has_operators(text: str) -> bool:
    """Return whether `text` has enough of "=" and "{" to be searched for code outside fences, which is slow."""
    if "=" not in text and "{" not in text:
        return False
    return text.count("=") + text.count("{") >= _MIN_OPERATOR_COUNT + len(text) // _MAX_CHARACTERS_PER_OPERATOR


def remove_code_blocks(document: EditedText) -> bool:
    """Remove the blocks of source code, with their comments. This must precede the removal of Markdown.

    Return False, and remove nothing, if `document` has no sign of code, is a source file or has too little prose.
    """
    text = document.text
    has_delimiters = PRE_TAG_PLACEHOLDER in text or _contains(text, "```") or _contains(text, "~~~")
    if not (has_delimiters or ("\n" in text and has_operators(text))):
        return False
    text = fold_all_homoglyphs(text)
    delimiters = _BLOCK_DELIMITER.finditer(text) if has_delimiters else ()
    boundaries = [0, *(index for match in delimiters for index in match.span()), len(text)]
    replacements: list[Replacement] = []
    kept_lines: list[str] = []
    for start, end in zip(boundaries[::2], boundaries[1::2], strict=True):
        block = text[start:end]
        lines = _LINE.findall(_COMMENT.sub("", f"\n{block}"))
        if not (_is_source_code(lines, is_text_start=not kept_lines) or _JSON.fullmatch(block)):
            kept_lines += lines
        elif start == 0 and len(lines) >= _MIN_SOURCE_FILE_LINES:  # any fences are in its comments or strings
            return False
        else:
            replacements.append((start, end, "\n"))
    if not _has_enough_prose(kept_lines):
        return False
    document.replace_spans(replacements)
    return True


def remove_code_lines(document: EditedText) -> None:
    """Remove the remaining lines of code and formulas, unless they are a small fraction of `document`."""
    if has_operators(document.text):
        replacements = list(_find_code_runs(fold_all_homoglyphs(document.text)))
        if sum(end - start for start, end, _ in replacements) >= _MIN_TEXT_CODE_FRACTION * len(document.text):
            document.replace_spans(replacements)


def _contains(text: str, substring: str) -> bool:
    return substring[-1] in text and substring in text  # a search for one character is much faster


def _classify_line(line: str) -> _LineType:
    line = " ".join(_URL.sub("", line).split())
    if _IMPORT.match(line):
        return _LineType.CODE
    if _SENTENCE.fullmatch(line):
        return _LineType.PROSE
    has_syntax = _SYNTAX.search(line)
    is_statement = (
        has_syntax and _STATEMENT.fullmatch(line) and not _SENTENCE_END.search(_STRING_OR_COMMENT.sub('""', line))
    )
    if not is_statement and sum(map(len, _PHRASE.findall(line))) > _MIN_PHRASE_FRACTION * len(line):
        return _LineType.PROSE
    return _LineType.CODE if has_syntax else _LineType.OTHER


def _has_enough_prose(lines: list[str]) -> bool:
    words = (word for line in lines if _classify_line(line) is _LineType.PROSE for word in _WORD.finditer(line))
    return len(list(islice(words, _MIN_PROSE_WORDS))) == _MIN_PROSE_WORDS


def _is_source_code(lines: list[str], is_text_start: bool) -> bool:
    """Return whether `lines` start with a declaration, or have much code, little prose and no prose at their start.

    Unless `is_text_start`, a declaration does not suffice for `lines` that are mostly prose.
    """
    if not lines:
        return False
    has_declaration = _DECLARATION.match(lines[0])
    if not has_declaration and _classify_line(lines[0]) is _LineType.PROSE:
        return False
    sizes: Counter[_LineType] = Counter()
    for line in lines:
        sizes[_classify_line(line)] += len(line)
    code_size, prose_size = sizes[_LineType.CODE], sizes[_LineType.PROSE]
    if has_declaration:
        return code_size > 0 and (is_text_start or prose_size < _MAX_DECLARED_PROSE_FRACTION * sizes.total())
    return code_size > _MIN_BLOCK_CODE_FRACTION * sizes.total() and prose_size < _MAX_PROSE_TO_CODE_RATIO * code_size


def _find_code_runs(text: str) -> Iterator[Replacement]:
    """Yield deletions for the runs of lines that start with code, have no prose, and end with code or punctuation."""
    run_end = None
    for line in _LINE.finditer(text):
        line_type = _classify_line(line[0])
        if line_type is _LineType.PROSE:
            run_end = None
        elif line_type is _LineType.CODE or (run_end and not any(map(str.isalnum, line[0]))):
            yield run_end or line.start(), line.end(), ""
            run_end = line.end()
