"""Removal of menus and link lists from the plain text of a web page."""

import re
from itertools import groupby

_MIN_MENU_LINES = 3
_MIN_PROSE_CHARACTERS = 60
_SENTENCE_END = re.compile(r"""[.!?\u3002\uff01\uff1f\u0964\u061f]["'\u201d\u2019\u00bb)]*(\[\d+\])*\Z""")


def remove_navigation(text: str) -> str:
    """Remove each run of three or more short lines that end no sentence. Shorter runs, such as headings, stay."""
    kept: list[str] = []
    for is_prose, group in groupby(text.split("\n"), _is_prose):
        lines = list(group)
        if is_prose or sum(1 for line in lines if line.strip()) < _MIN_MENU_LINES:
            kept += lines
    return "\n".join(kept)


def _is_prose(line: str) -> bool:
    line = line.strip()
    return len(line) >= _MIN_PROSE_CHARACTERS or _SENTENCE_END.search(line) is not None
