"""Format result tables as Markdown that is also readable in a terminal."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tda.report.text import escape_unprintable

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def to_markdown(self) -> str:
        """Return the title, the aligned table and the note as Markdown, with all text escaped."""
        lines = [list(map(_escape_markdown, line)) for line in (self.header, *self.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        grid = ("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)
        return (
            "\n\n".join(
                filter(None, (f"## {_escape_markdown(self.title)}", "\n".join(grid), _escape_markdown(self.note)))
            )
            + "\n"
        )


def format_drop_counts(dropped: Counter[str]) -> str:
    """Return `dropped` as a Markdown table followed by a blank line, or "" if it is empty."""
    rows = [[reason, f"{count:,}"] for reason, count in dropped.most_common()]
    return f"{Table('Dropped', ['What', 'Count'], rows).to_markdown()}\n" if rows else ""


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", escape_unprintable(text))
