"""Resolve `--by` keys, and derive hosts, registered domains and periods from kept columns, without network access."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tda.errors import UsageError
from tda.pipeline.state.fingerprint import Settings

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList

_HOST_PATTERN = (
    r"^(?:(?:[a-z][a-z0-9+.-]*:)?//)?(?:[^/\\?#]*@)?(?P<host>\[[0-9a-f:.]+\]|[^/\\?#:@\s]+)(?::\d+)?(?:[/\\?#]|$)"
)
# A first component without a dot, a scheme or a port is a placeholder or a relative path: "N/A", "docs/a.html".
_NON_URL_PATTERN = r"^[^/.:]+(?:/|$)"
_MAX_CACHED_HOSTS = 1 << 19
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_HTTP_DATE_PATTERN = r"^(?:[A-Za-z]+, )?(?P<day>\d\d?) (?P<month>[A-Za-z]{3})[a-z]* (?P<year>\d{4})\b"
# Seconds, milliseconds, microseconds or nanoseconds since 1973. 8 or 14 digits are a date without separators.
_UNIX_TIME_PATTERN = r"^(\d{9,10}|\d{12,13}|\d{15,16}|\d{18,19})(\.\d+)?$"
# A column of years with missing values often has floats, such as 2024.0.
_DATE_PATTERN = re.compile(r"([12]\d{3})(?:[-/](\d\d?)(?:[-/](\d\d?)(?:\D|$)|$)|(\d\d)(\d\d)|(?:\.0)?$)", re.ASCII)
_PERIOD_LENGTHS = {"day": len("YYYY-MM-DD"), "month": len("YYYY-MM"), "year": len("YYYY")}


@dataclass(frozen=True)
class GroupKey:
    """A kept `column`, and the name of the `part` to derive from its values, if any."""

    column: str
    part: str | None = None

    @property
    def label(self) -> str:
        return f"{self.column}:{self.part}" if self.part else self.column

    @property
    def is_chronological(self) -> bool:
        return self.part in _PERIOD_LENGTHS

    def derive_names(self, values: pa.StringArray) -> pa.StringArray:
        """Return the group name of each of `values`. It is "" if the value is null or lacks the part."""
        values = values.fill_null("")
        return _DERIVATIONS[self.part](pc.ascii_trim_whitespace(values)).fill_null("") if self.part else values


def resolve_group_keys(keys: Sequence[str], column_names: list[str], settings: Settings | None) -> list[GroupKey]:
    """Parse each `COLUMN` or `COLUMN:PART` in `keys`, given the `column_names` and `settings` of the scan."""
    kept_keys = settings["input"]["keep"] if settings else []
    # A scan without rows has no shard, and therefore no `column_names`.
    kept_columns = column_names[-len(kept_keys) :] if kept_keys and column_names else kept_keys
    # A kept column has the prefix `input_` if its name is also that of a result column.
    columns_by_name = {name.lower().removeprefix("input_"): name for name in kept_columns}
    columns_by_name |= {name.lower(): name for name in kept_columns}

    def resolve_key(key: str) -> GroupKey:
        name, separator, part = key.rpartition(":")
        if key.lower() in columns_by_name or not separator:
            name, part = key, ""
        if settings and name.lower() == settings["input"]["text_key"].lower():
            raise UsageError(f'"{name}" is the text column. Pass another kept column to --by, or use --excerpts.')
        if name.lower() not in columns_by_name:
            available = f"it kept: {', '.join(kept_columns)}" if kept_columns else "it kept none"
            raise UsageError(
                f'the scan has no kept column "{name}"; {available}. A scan keeps the columns named in its --keep.'
            )
        if part and part.lower() not in _DERIVATIONS:
            raise UsageError(f'--by {key} has the unknown part "{part}". Valid parts: {", ".join(_DERIVATIONS)}.')
        return GroupKey(columns_by_name[name.lower()], part.lower() or None)

    return list(dict.fromkeys(map(resolve_key, keys)))


def _extract_hosts(urls: pa.StringArray, convert_host: Callable[[str], str] | None = None) -> pa.StringArray:
    # The regular expression is slow, so it runs only on the distinct prefixes before the third slash.
    prefixes = pc.binary_join(pc.list_slice(pc.split_pattern(urls, "/", max_splits=3), 0, 3), "/").dictionary_encode()
    hosts = pc.struct_field(pc.extract_regex(pc.utf8_lower(prefixes.dictionary), _HOST_PATTERN), "host")
    hosts = pc.if_else(
        pc.match_substring_regex(prefixes.dictionary, _NON_URL_PATTERN), None, pc.ascii_rtrim(hosts, ".")
    )
    return (_map_distinct_values(convert_host, hosts) if convert_host else hosts).take(prefixes.indices)


@lru_cache(_MAX_CACHED_HOSTS)
def _get_registered_domain(host: str) -> str:
    """Return the public suffix of `host` and the label before it. Return `host` for an IP address or a bare suffix."""
    is_address = host.startswith("[") or host.rpartition(".")[2].isdecimal()
    return host if is_address else _load_suffix_list().privatesuffix(host) or host


@cache
def _load_suffix_list() -> PublicSuffixList:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList()


def _extract_periods(values: pa.StringArray, length: int) -> pa.StringArray:
    """Return the first `length` characters of each date in ISO 8601, or null if the date is not that precise."""

    def parse_period(prefix: str) -> str | None:
        if not (match := _DATE_PATTERN.match(prefix)):
            return None
        fields = [int(field) for field in match.groups() if field]
        try:
            period = date(*[*fields, 1, 1][:3]).isoformat()[: 1 + 3 * len(fields)]
        except ValueError:
            return None
        return period[:length] if len(period) >= length else None

    has_iso_prefix = pc.match_substring_regex(values, r"^\d{4}-|^$")
    if has_iso_prefix.false_count:
        values = pc.coalesce(_convert_unix_times(values), _convert_http_dates(values), values)
    return _map_distinct_values(parse_period, pc.utf8_slice_codeunits(values, 0, _PERIOD_LENGTHS["day"]))


def _convert_unix_times(values: pa.StringArray) -> pa.StringArray:
    """Return the UTC date of each Unix time in `values`, and null for other values."""
    is_time = pc.match_substring_regex(values, _UNIX_TIME_PATTERN)
    times = pc.if_else(is_time, values, "0").cast(pa.float64()).to_numpy()
    seconds = times / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], times, side="right")
    days = pa.array((seconds // 86400).astype(np.int32), pa.date32())
    return pc.if_else(is_time, days.cast(pa.string()), None)


def _convert_http_dates(values: pa.StringArray) -> pa.StringArray:
    """Return the date of each value like `Tue, 5 Mar 2024 10:00:00 GMT`, and null for other values."""
    matches = pc.extract_regex(values, _HTTP_DATE_PATTERN)
    day, month_name, year = (pc.struct_field(matches, name) for name in ("day", "month", "year"))
    month = pc.add(pc.index_in(pc.ascii_lower(month_name), pa.array(_MONTH_NAMES)), 1)
    return pc.binary_join_element_wise(year, month.cast(pa.string()), day, "-")


def _map_distinct_values(function: Callable[[str], str | None], values: pa.StringArray) -> pa.StringArray:
    encoded = values.dictionary_encode()
    return pa.array(map(function, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


_DERIVATIONS: dict[str, Callable[[pa.StringArray], pa.StringArray]] = {
    "host": _extract_hosts,
    "domain": partial(_extract_hosts, convert_host=_get_registered_domain),
    **{part: partial(_extract_periods, length=length) for part, length in _PERIOD_LENGTHS.items()},
}
