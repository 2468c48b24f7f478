"""Character encodings by their WHATWG labels."""

import webencodings

from tda.errors import UsageError
from tda.io.readers.records import normalize_name

# Normalized labels also match Python's codec names, such as latin-1 and utf_16_le.
_NAMES = {
    normalize_name(label): name
    for label, name in webencodings.LABELS.items()
    if name not in ("replacement", "x-user-defined")
} | {"utf8sig": "utf-8", "cp932": "shift_jis", "cp936": "gbk", "cp949": "euc-kr", "macroman": "macintosh"}


def get_encoding_name(label: str) -> str | None:
    """Return the canonical name, such as `windows-1252` for `cp1252`, or None for an unknown label."""
    return _NAMES.get(normalize_name(label))


def require_encoding_name(label: str) -> str:
    if name := get_encoding_name(label):
        return name
    raise UsageError(f"unknown --encoding {label!r}. Use a name such as utf-8, cp1252, utf-16le, shift_jis or gbk.")
