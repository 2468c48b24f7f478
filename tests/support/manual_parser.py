"""Extract the code examples from README.md and docs/."""

import re
import shlex
from pathlib import Path, PurePosixPath
from string import Template
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


class ShellCall(NamedTuple):
    """One invocation of `tda`: its arguments, and the file redirected to its standard input."""

    words: list[str]
    stdin_path: str | None = None


def _parse_page(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def list_blocks(page, *languages):
    return [token.content for token in _parse_page(page) if token.type == "fence" and token.info in languages]


def find_block(page, language, fragment):
    """Return the first `language` code block of `page` that contains `fragment`."""
    matches = [content for content in list_blocks(page, language) if fragment in content]
    assert matches, f"{page} has no {language} block with {fragment!r}"
    return matches[0]


def run_python(page, fragment, **variables):
    """Run the page's Python block that contains `fragment`, and return its variables."""
    exec(find_block(page, "python", fragment), variables)
    return variables


def list_inline_code(page):
    """Return the inline code spans in the sentences and tables of `page`."""
    return [
        child.content for token in _parse_page(page) for child in token.children or () if child.type == "code_inline"
    ]


def parse_calls(script):
    """Return each invocation of `tda` in `script`: direct, as a job script, or through `ray job submit`."""
    variables, calls = {}, []
    for line in script.replace("\\\n", " ").splitlines():
        if not re.match(r"\w+=|\s*(\S*tda|ray job|python) ", line):
            continue
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        words = words[: words.index("|")] if "|" in words else words
        if len(words) == 1 and "=" in words[0]:
            variables.update([words[0].split("=", 1)])
            continue
        if words[:3] == ["ray", "job", "submit"]:
            words = words[words.index("--") + 1 :]
        if words[:1] == ["python"] and (ROOT / "jobs" / PurePosixPath(words[1]).name).is_file():
            words = ["tda", PurePosixPath(words[1]).stem, *words[2:]]
        if words and PurePosixPath(words[0]).name == "tda":
            calls.append(ShellCall(words[1:-2], words[-1]) if words[-2:-1] == ["<"] else ShellCall(words[1:]))
    return calls
