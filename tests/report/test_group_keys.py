import pyarrow as pa
import pytest

from tda.errors import UsageError
from tda.report.scan.group_keys import GroupKey, resolve_group_keys

URLS = {
    "https://WWW.Example.co.uk:8080/a/b?c=d": ("www.example.co.uk", "example.co.uk"),
    "http://user:p@ss@news.example.com./": ("news.example.com", "example.com"),
    " example.org/http://other.net ": ("example.org", "example.org"),
    "//cdn.example.org?next=a@b.net": ("cdn.example.org", "example.org"),
    "https://alice.github.io#top": ("alice.github.io", "alice.github.io"),
    "https://www.пример.рф/": ("www.пример.рф", "пример.рф"),
    "http://192.0.2.1/x": ("192.0.2.1", "192.0.2.1"),
    "http://[2001:db8::1]:80/": ("[2001:db8::1]", "[2001:db8::1]"),
    "http://intranet/": ("intranet", "intranet"),
    "file:///tmp/a.txt": ("", ""),
    "intranet:8080/a": ("intranet", "intranet"),
    "N/A": ("", ""),
    "docs/a.html": ("", ""),
    "unknown": ("", ""),
    "not a URL": ("", ""),
    None: ("", ""),
}
DATES = {
    "2024-03-05T23:30:00-08:00": "2024-03-05",
    "2024-03-05 10:00:00": "2024-03-05",
    "2024/3/5 10:00": "2024-03-05",
    "20240305": "2024-03-05",
    "20240305120000": "2024-03-05",
    "Tue, 5 Mar 2024 10:00:00 GMT": "2024-03-05",
    "1709640000": "2024-03-05",
    "1709640000.5": "2024-03-05",
    "1709640000000": "2024-03-05",
    "1709640000000000000": "2024-03-05",
    "2024-03": "2024-03",
    "2024": "2024",
    "2024.0": "2024",
    "2024.03.05": "",
    "2024-02-30": "",
    "0001-01-01": "",
    "03/05/2024": "",
    "12345": "",
    None: "",
}
SETTINGS = {"input": {"keep": ["URL", "score", "dc:year"], "text_key": "text"}}
COLUMNS = ["id", "score", "windows", "URL", "input_score", "dc:year"]


def derive_names(part, values):
    return GroupKey("column", part).derive_names(pa.array(values, pa.string())).to_pylist()


def test_derive_host_and_registered_domain():
    hosts, domains = (derive_names(part, list(URLS)) for part in ("host", "domain"))
    assert dict(zip(URLS, zip(hosts, domains, strict=True), strict=True)) == URLS


@pytest.mark.parametrize(("part", "length"), [("day", 10), ("month", 7), ("year", 4)])
def test_derive_period_alone_and_among_other_formats(part, length):
    expected = [day[:length] if len(day) >= length else "" for day in DATES.values()]
    assert derive_names(part, list(DATES)) == expected
    assert [derive_names(part, [value])[0] for value in DATES] == expected


def test_resolve_keys_ignores_case_and_duplicates_and_prefers_whole_column_name():
    assert resolve_group_keys(["url:Host", "URL:host", "score", "dc:year", "dc:year:month"], COLUMNS, SETTINGS) == [
        GroupKey("URL", "host"),
        GroupKey("input_score"),
        GroupKey("dc:year"),
        GroupKey("dc:year", "month"),
    ]


@pytest.mark.parametrize(
    ("key", "message"), [("url:week", "Valid parts: host, domain"), ("windows", "it kept: URL"), ("text:host", "text")]
)
def test_resolve_keys_rejects_invalid_key(key, message):
    with pytest.raises(UsageError, match=message):
        resolve_group_keys([key], COLUMNS, SETTINGS)
