"""The descriptions of content types. Unlike their detection, this module does not import Numba."""

import re

UNKNOWN_LANGUAGE = "unknown"

_LANGUAGES = """
    af:Afrikaans am:Amharic ar:Arabic bg:Bulgarian bn:Bengali ca:Catalan cs:Czech cy:Welsh da:Danish de:German
    el:Greek en:English es:Spanish et:Estonian fa:Persian fi:Finnish fr:French he:Hebrew hi:Hindi hr:Croatian
    hu:Hungarian id:Indonesian it:Italian ja:Japanese ko:Korean la:Latin lt:Lithuanian lv:Latvian mr:Marathi ms:Malay
    nl:Dutch no:Norwegian pl:Polish pt:Portuguese ro:Romanian ru:Russian sk:Slovak sl:Slovenian sr:Serbian sv:Swedish
    sw:Swahili ta:Tamil te:Telugu th:Thai tl:Tagalog tr:Turkish uk:Ukrainian ur:Urdu vi:Vietnamese zh:Chinese
"""
_DESCRIPTIONS = {
    "code": "code",
    "table": "a table or list of values",
    "repetition": "repeated boilerplate",
    UNKNOWN_LANGUAGE: "text in no single known language",
    **{code: f"{name} text" for code, name in re.findall(r"(\w+):(\w+)", _LANGUAGES)},
}


def describe_content_type(content_type: str) -> str:
    """Return a description of `content_type` for the `reason` column."""
    return _DESCRIPTIONS.get(content_type, f'text in the language "{content_type}"')
