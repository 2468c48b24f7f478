"""HTML files, WARC responses, and navigation in WET pages."""

import gzip
import json

import brotli
import pytest

from tda.io.rows import SourceError
from tests.support.datasets.sample_files import MENU, build_html, build_warc_record, build_warc_response

TEXT = "The café by the river opens at nine."
PAGE = build_html(TEXT).encode()


def test_declared_charset_determines_encoding(read_rows):
    content = build_html(TEXT, '<meta charset="iso-8859-1">').encode("cp1252")
    assert read_rows("a.html", content)[0].text == read_rows("a.warc", build_warc_response(content))[0].text == TEXT
    response = build_warc_response(
        build_html(TEXT).encode("cp1252"), headers=["Content-Type: text/html; charset=cp1252"]
    )
    assert read_rows("a.warc", response)[0].text == TEXT


def test_main_content_keeps_headings_and_lists(read_rows):
    items = ["Sleep at regular hours every night", "Walk for half an hour"]
    content = f"<article><h2>Advice</h2><p>{TEXT}</p><ul><li>{items[0]}<ul><li>{items[1]}</ul></ul></article>"
    content += '<ul><li><a href="/">Home</a><li><a href="/about">About</a></ul>'
    assert read_rows("a.html", content)[0].text.split() == " ".join(["Advice", TEXT, *items]).split()


def test_nested_lists_are_measured_at_only_two_levels(read_rows, monkeypatch):
    measured = []
    monkeypatch.setattr(
        "tda.io.readers.documents.html._count_characters", lambda text: measured.append(text) or len(text)
    )
    assert read_rows("a.html", "<ul><li>word" * 200)[0].text.count("word") == 200
    assert len(measured) == 2


def test_html_over_size_or_depth_limit_is_invalid(read_rows):
    assert "nested more than 512" in read_rows("a.html", "<div>a" * 100_000)[0].reason
    assert "larger than 16 MB" in read_rows("a.html.gz", gzip.compress(b" " * (17 << 20), 1))[0].reason


@pytest.mark.parametrize(
    ("body", "header"),
    [
        (gzip.compress(PAGE), "Content-Encoding: gzip"),
        (brotli.compress(PAGE), "Content-Encoding: br"),
        (b"%x\r\n%s\r\n0\r\n\r\n" % (len(PAGE), PAGE), "Transfer-Encoding: chunked"),
        (PAGE, "Content-Encoding: gzip"),
    ],
    ids=["gzip", "brotli", "chunked", "already decoded"],
)
def test_http_encodings_are_decoded(read_rows, body, header):
    assert read_rows("a.warc", build_warc_response(body, headers=[header]))[0].text == TEXT


def test_response_over_decompressed_size_limit_is_invalid(read_rows):
    response = build_warc_response(brotli.compress(b" " * (40 << 20), quality=1), headers=["Content-Encoding: br"])
    assert "larger than 16 MB" in read_rows("a.warc", response)[0].reason


def test_warc_yields_one_row_per_http_response(read_rows):
    records = [
        build_warc_record("warcinfo", "about"),
        build_warc_record("request", "GET / HTTP/1.1\r\n\r\n"),
        build_warc_record("response", "A 192.0.2.1", url="dns:example.org"),
        build_warc_response(PAGE, "404 Not Found"),
        build_warc_response(b"\x89PNG", headers=["Content-Type: image/png"]),
        build_warc_response(b"caf\xe9 au lait"),
        build_warc_response(b"\x1f\x8b\x08 damaged", headers=["Content-Encoding: gzip"]),
        build_warc_record("response", "", url="http://example.org/"),
        build_warc_response("cut in é".encode()[:-1], headers=["Content-Type: text/plain"]),
        build_warc_record("metadata", "fetchTimeMs: 1"),
    ]
    rows = read_rows("a.warc", b"".join(records), keep=("url",))
    assert [row.status for row in rows] == ["invalid"] * 5 + ["ok"]
    assert [row.reason for row in rows[:2]] == ["the HTTP status is 404", "the content type is image/png"]
    assert (rows[0].values, rows[-1].text) == (("https://example.org/",), "cut in ")


def test_warc_with_only_metadata_raises(read_rows):
    with pytest.raises(SourceError, match="Use the crawl's WARC or WET files"):
        read_rows("a.warc.wat", build_warc_record("warcinfo", "about") + build_warc_record("metadata", "{}"))


def test_wet_navigation_is_removed_on_read_and_kept_on_split(read_rows, split_content):
    article = [TEXT, "A heading", "A line without final punctuation that is long enough to be prose", '"Yes."']
    page = "\n".join([*MENU, *article, *MENU])
    content = build_warc_record("conversion", page)
    assert read_rows("a.wet", content)[0].text == "\n".join(article)
    assert read_rows("a.wet", content, reader_version=1)[0].text == page
    assert json.loads(split_content("a.wet", content)[0])["text"] == page
