"""Read SentEval task files, and treebanks in CoNLL-U or bracketed format."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.extras import require_modules
from tda.io.readers.records import is_unicode
from tda.io.readers.source import InputSource
from tda.io.storage import StoredFile, get_storage

_SPLIT_BY_CODE = {"tr": Split.TRAIN, "va": Split.VALIDATION, "te": Split.TEST}
_TASK_ROW = re.compile(r'\s*"?(?:tr|va|te)"? *([\t,;|])', re.IGNORECASE)
_DEPENDENCY_ROW = re.compile(r"1(\t[^\t]*){9}")
_TREE_START = re.compile(r"\s*\(\s*(\(|[A-Z]+\b)")
_QUOTED_CELL = re.compile(r'(?:^|\t)"(?! )(?:[^"]|"")*+"(?:\t|$)')
_BRACKET = re.compile(r"[()]")
_BLANK = ' \t\r\n,;|"\ufeff'
_HEAD_LINES = 200


class ProbingExample(NamedTuple):
    sentence: str
    label: str
    split: Split


class ProbingFile(NamedTuple):
    """A file's content, in one of the three fields: a task's examples, CoNLL-U sentences, or NLTK trees."""

    examples: list[ProbingExample]
    dependencies: list[Any]
    trees: list[Any]


def read_probing_file(file: StoredFile, endpoint: str | None) -> ProbingFile:
    """Parse `file`, detecting its format from the content."""
    with get_storage(file.uri, endpoint).open(file) as stream, closing(InputSource(file, stream)) as source:
        lines: list[str] = []
        for line in source.iter_lines():
            if line is None:
                raise UsageError(f"line {len(lines) + 1:,} of {file.uri} is too long. Put one sentence on each line.")
            lines.append(line.rstrip("\r\n"))
    if not all(map(is_unicode, lines)) or any("\0" in line for line in lines[:_HEAD_LINES]):
        raise UsageError(f"{file.uri} is not UTF-8. Save it as UTF-8.")
    for index, line in enumerate(lines[:_HEAD_LINES]):
        if match := _TASK_ROW.match(line):
            return ProbingFile(_parse_examples(lines, index, match[1], file.uri), [], [])
        if _DEPENDENCY_ROW.fullmatch(line):
            return ProbingFile([], _parse_dependencies(lines[index:], file.uri), [])
        if _TREE_START.match(line):
            return ProbingFile([], [], list(_parse_trees("\n".join(lines[index:]), file.uri)))
    raise UsageError(
        f"{file.uri} is not a SentEval task (rows of tr, va or te, a label and a sentence), CoNLL-U file or file of "
        "bracketed trees. Skip it with --exclude."
    )


def _parse_examples(lines: list[str], first_index: int, separator: str, uri: str) -> list[ProbingExample]:
    rows = {
        line_number: _parse_cells(line, separator)
        for line_number, line in enumerate(lines[first_index:], first_index + 1)
        if line.strip(_BLANK)
    }
    field_count = len(rows[first_index + 1])
    for line_number, cells in rows.items():
        if len(cells) < 3 or cells[0].lower() not in _SPLIT_BY_CODE or not cells[1]:
            raise UsageError(
                f"line {line_number:,} of {uri} is not tr, va or te, then a label, then a sentence. Fix it."
            )
        if len(cells) != field_count:
            raise UsageError(
                f"line {line_number:,} of {uri} has {len(cells)} fields, and line {first_index + 1:,} has "
                f"{field_count}. "
                f"Quote any sentence that contains {separator!r}."
            )
    space_counts = [sum(cell.count(" ") for cell in column) for column in zip(*rows.values(), strict=True)]
    if max(space_counts) > space_counts[-1]:
        raise UsageError(f"the sentences of {uri} are not in its last column, as in SentEval. Move them there.")
    return [ProbingExample(cells[-1], cells[1].upper(), _SPLIT_BY_CODE[cells[0].lower()]) for cells in rows.values()]


def _parse_cells(line: str, separator: str) -> list[str]:
    # SentEval's own files are not quoted, and a sentence there may start with a quotation mark and a space.
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and not _QUOTED_CELL.search(line) else csv.QUOTE_MINIMAL
    cells = [
        cell.strip() for cell in next(csv.reader([line], delimiter=separator, quoting=quoting, skipinitialspace=True))
    ]
    while not cells[-1]:
        cells.pop()
    return cells


def _parse_dependencies(lines: list[str], uri: str) -> list[Any]:
    require_modules("reading a treebank", "conllu")
    import conllu

    try:
        return [
            sentence.filter(id=lambda id: isinstance(id, int))
            for sentence in conllu.parse_incr(io.StringIO("\n".join(lines)))
        ]
    except conllu.exceptions.ParseException as error:
        raise UsageError(f"{uri} is not valid CoNLL-U: {str(error).rstrip('.')}. Fix the file.") from error


def _parse_trees(text: str, uri: str) -> Iterator[Any]:
    require_modules("reading a treebank", "nltk")
    from nltk.tree import Tree

    depth = start = 0
    for bracket in _BRACKET.finditer(text):
        start = start if depth else bracket.start()
        depth += 1 if bracket[0] == "(" else -1
        if depth < 0:
            break
        if not depth:
            yield Tree.fromstring(text[start : bracket.end()], remove_empty_top_bracketing=True)
    if depth:
        raise UsageError(f"the brackets of the tree that starts {text[start : start + 60]!r} in {uri} do not match.")
