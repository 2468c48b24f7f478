"""File names that are skipped in a directory or an archive, each with its reason."""

import re
from collections import Counter
from dataclasses import dataclass, field

from tda.io.readers.formats import parse_file_name

_MARKER = re.compile(
    r"_SUCCESS|_FAILURE|_(common_)?metadata|_(started|committed)_\d+|.*_\$folder\$"
    r"|dataset_(infos?|dict)\.json|(wet|wat|warc|segment|robotstxt|non200responses|cc-index(-table)?)\.paths(\.gz)?"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"
)
_CHECKSUM = re.compile(r"(.*\.(crc|md5|sha\d*)(sums?)?|(md5|sha\d+)sums?(\.txt)?|checksums?(\.txt)?)", re.IGNORECASE)
_README = re.compile(r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst|html|pdf))?", re.IGNORECASE)
_UNFINISHED = re.compile(r".*\.(tmp|temp|part|partial|crdownload|inprogress|_copying_)", re.IGNORECASE)
_WORK_DIRECTORIES = frozenset(("_temporary", "_delta_log", "_spark_metadata", "__MACOSX", "lost+found"))
UNKNOWN_TYPE = "unknown kind"
_NAMED_MEMBERS_PER_REASON = 5


@dataclass
class SkippedMembers:
    """The skipped members of one archive. `counts` is by reason, and `reasons` has the first few URIs of each."""

    counts: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)

    def add_member(self, uri: str, reason: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _NAMED_MEMBERS_PER_REASON:
            self.reasons[uri] = reason


def is_hidden(name: str) -> bool:
    return name in _WORK_DIRECTORIES or name.startswith((".", "~$"))


def get_metadata_reason(name: str) -> str | None:
    """Return the reason to skip a file even if the user names it."""
    return "marker" if _MARKER.fullmatch(name) else "checksum" if _CHECKSUM.fullmatch(name) else None


def get_file_type_reason(name: str, reader_version: int) -> str | None:
    """Return the reason to skip a file unless the user names it."""
    if _UNFINISHED.fullmatch(name):
        return "unfinished"
    if _README.fullmatch(name):
        return "readme or licence"
    parsed = parse_file_name(name)
    return None if parsed.compressed or parsed.can_be_data(reader_version) else f"{UNKNOWN_TYPE} (.{parsed.extension})"
