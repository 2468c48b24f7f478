import base64
import gzip
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tda.cli.commands.corpus.scrape import scrape
from tda.corpus.scrape import fetcher
from tda.corpus.scrape.urls import is_public_address, parse_http_url, strip_credentials
from tda.io.listing.inputs import list_inputs
from tests.support.prose import HUMAN, MACHINE

HTML = {"Content-Type": "text/html"}


def make_html_page(name, charset="utf-8"):
    return f"""<!DOCTYPE html><html><head><meta charset="{charset}"><title>Beans</title>
    <meta name="author" content="Ada Example"><meta property="article:published_time" content="2021-03-04T10:00:00Z">
    <meta property="article:section" content="Gardens"><link rel="canonical" href="https://example.org/{name}"></head>
    <body><nav><a href="/">Home</a> <a href="/shop">Shop</a></nav><article><h1>Beans</h1>
    <p>{HUMAN}</p><table><tr><th>Crop</th></tr><tr><td>Nine potatoes in a cell</td></tr></table>
    <p>A naïve note
    on <b>{name}</b>. {MACHINE}</p></article>
    <div id="comments"><p>First! What a lovely piece this is, thank you so much for writing it.</p></div>
    <footer>All rights reserved</footer></body></html>""".encode(charset)


def get_expected_text(name):
    return f"{HUMAN}\n\nA naïve note on {name}. {MACHINE}"


class Handler(BaseHTTPRequestHandler):
    """A route is a status, headers and a body, or a function of the handler. Any other path is an article."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        route = self.server.routes.get(self.path, (200, HTML, make_html_page(self.path.partition("?")[0][1:])))
        with suppress(ConnectionError):
            route(self) if callable(route) else self.send_reply(*route)

    def send_reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def start_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.routes, server.requests = {"/robots.txt": (404,)}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site():
    with start_server() as server:
        yield server


@pytest.fixture
def other_site():
    with start_server() as server:
        yield server


def get_requested_paths(site):
    return [path for path, _ in site.requests]


def make_redirect(target):
    return 302, {"Location": target}


def run_command(*arguments):
    return CliRunner().invoke(scrape, ["--delay", "0", *map(str, arguments)], catch_exceptions=False)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_scrape(directory, site, paths, *options):
    """Scrape `paths`. Return the command's result, the articles, and the reason for each failed page."""
    (directory / "urls.txt").write_text("\n".join(site.url + path if path[0] == "/" else path for path in paths))
    result = run_command(directory / "urls.txt", "--out", directory / "out.jsonl", *options)
    failures = read_json_lines(directory / "out.jsonl.work/failures.log")
    return (
        result,
        read_json_lines(directory / "out.jsonl"),
        {row["page"].removeprefix(site.url): row["reason"] for row in failures},
    )


def test_article_has_paragraphs_and_metadata(tmp_path, site):
    site.routes |= {"/old": make_redirect("/a"), "/a": (200, HTML, make_html_page("a", "windows-1252"))}
    result, rows, failed = run_scrape(tmp_path, site, ["# a comment", "/old", "/old#top", "/a"])
    metadata = {"title": "Beans", "authors": "Ada Example", "date": "2021-03-04", "category": "Gardens"}
    link = f"{site.url}/a"
    assert rows == [
        {"id": f"{site.url}/old", "text": get_expected_text("a"), "label": "human", "group": link, "link": link}
        | metadata
    ]
    assert (result.exit_code, failed) == (0, {"/a": "same text as an earlier page"})
    assert get_requested_paths(site) == ["/robots.txt", "/old", "/a", "/a"]
    assert all(headers["User-Agent"].startswith("tda/") for _, headers in site.requests)
    assert [file.uri for file in list_inputs([tmp_path]).files] == [f"{tmp_path}/out.jsonl", f"{tmp_path}/urls.txt"]


def test_robots_rules_apply_at_every_redirect(tmp_path, site, other_site):
    rules = b"\xef\xbb\xbfUser-agent: tda\nDisallow: /no\nAllow: /no/yes\n\nUser-agent: *\nDisallow: /\n"
    site.routes |= {"/robots.txt": make_redirect("/rules"), "/rules": (200, {}, rules)}
    site.routes |= {"/in": make_redirect("/no/b"), "/away": make_redirect(f"{other_site.url}/c")}
    other_site.routes["/robots.txt"] = (200, {}, b"User-agent: *\nDisallow: /c")
    result, rows, failed = run_scrape(tmp_path, site, ["/no/a", "/no/yes", "/in", "/away"])
    assert failed == dict.fromkeys(["/no/a", "/in", "/away"], "disallowed by robots.txt")
    assert (result.exit_code, [row["text"] for row in rows]) == (0, [get_expected_text("no/yes")])
    assert (get_requested_paths(site), get_requested_paths(other_site)) == (
        ["/robots.txt", "/rules", "/no/yes", "/in", "/away"],
        ["/robots.txt"],
    )


@pytest.mark.parametrize("robots", [(503,), lambda handler: None], ids=["server error", "hang-up"])
def test_unreachable_robots_disallow_everything(tmp_path, site, robots):
    site.routes["/robots.txt"] = robots
    result, _, failed = run_scrape(tmp_path, site, ["/a", "/b"])
    assert (result.exit_code, failed) == (1, dict.fromkeys(["/a", "/b"], "robots.txt unreachable"))
    assert set(get_requested_paths(site)) == {"/robots.txt"}
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(("delay", "crawl_delay", "wait"), [(7, 2, 7), (2, 40, 40)])
def test_requests_wait_for_longer_delay(tmp_path, site, monkeypatch, delay, crawl_delay, wait):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(fetcher.asyncio, "sleep", sleep)
    monkeypatch.setattr(fetcher, "time", type("Stopped", (), {"monotonic": staticmethod(lambda: 0.0)}))
    site.routes["/robots.txt"] = (200, {}, f"User-agent: *\nCrawl-delay: {crawl_delay}".encode())
    site.routes["/b"] = (429, {"Retry-After": "90"})
    run_scrape(tmp_path, site, ["/a", "/b", "/c"], "--delay", delay)
    assert list(filter(None, waits)) == [wait, wait, 90]


def test_hosts_are_fetched_concurrently(tmp_path, site):
    barrier = threading.Barrier(2, timeout=20)
    site.routes["/meet"] = lambda handler: handler.send_reply(200, HTML, make_html_page(f"host{barrier.wait()}"))
    _, rows, _ = run_scrape(tmp_path, site, ["/meet", f"http://localhost:{site.server_port}/meet"])
    assert {row["text"] for row in rows} == {get_expected_text("host0"), get_expected_text("host1")}


def test_second_run_retries_only_transient_failures(tmp_path, site):
    site.routes |= {
        "/gone": (404,),
        "/pdf": (200, {"Content-Type": "application/pdf"}, b"%PDF"),
        "/menu": (200, HTML, b"<html><body><nav><a href='/'>Home</a></nav></body></html>"),
        "/loop": make_redirect("/loop"),
        "/file": make_redirect(f"file://{tmp_path}/urls.txt"),
    }
    permanent = {"/gone": "not found", "/pdf": "not HTML", "/menu": "no article text"}
    permanent |= dict.fromkeys(["/loop", "/file"], "bad redirect")
    failing_routes = {"/down": (500,), "/cut": (200, HTML | {"Content-Length": "99999"}, make_html_page("cut"))}
    failing_routes |= {
        "/half": (200, HTML | {"Content-Encoding": "gzip"}, gzip.compress(make_html_page("half"))[:-100])
    }
    failing_routes |= {"/later": (202, HTML), "/part": (206, HTML, make_html_page("part")[:-500]), "/busy": (429,)}
    site.routes |= failing_routes
    paths = ["/a", *permanent, *failing_routes, "/spared"]
    result, rows, failed = run_scrape(tmp_path, site, paths)
    transient = {"/down": "server error", "/cut": "connection failed", "/half": "connection failed"}
    transient |= {"/later": "server error", "/part": "server error", "/busy": "rate limited", "/spared": "rate limited"}
    assert (result.exit_code, len(rows), failed) == (1, 1, permanent | transient)
    assert "  rate limited: 2 (to retry)\n" in result.stdout
    assert "/spared" not in get_requested_paths(site)

    site.routes, site.requests = {"/robots.txt": (403,)}, []
    result, rows, failed = run_scrape(tmp_path, site, paths)
    assert (result.exit_code, failed, get_requested_paths(site)) == (0, permanent, ["/robots.txt", *transient])
    assert [row["text"] for row in rows] == [get_expected_text(path[1:]) for path in ("/a", *transient)]


def test_size_is_limited_after_decompression(tmp_path, site):
    compressed = gzip.compress(make_html_page("a") + b" " * 200_000)
    site.routes["/a"] = (200, HTML | {"Content-Encoding": "gzip"}, compressed)
    assert len(compressed) < 5000
    result, _, failed = run_scrape(tmp_path, site, ["/a"], "--max-bytes", 5000)
    assert (result.exit_code, failed) == (1, {"/a": "too large"})
    assert run_scrape(tmp_path, site, ["/a"])[1][0]["text"] == get_expected_text("a")


def test_stalled_response_times_out(tmp_path, site):
    def wait_for_disconnect(handler):
        handler.send_reply(200, HTML, b"<html>")
        handler.rfile.read()

    site.routes["/endless"] = wait_for_disconnect
    result, _, _ = run_scrape(tmp_path, site, ["/endless"], "--timeout", 0.3)
    assert result.exit_code == 1
    assert "timed out" in (tmp_path / "out.jsonl.work/failures.log").read_text()


def test_public_host_cannot_redirect_to_private_host(tmp_path, site, other_site, monkeypatch):
    original_request = fetcher.send_request

    async def mark_response_public(url, *rest):
        return replace(await original_request(url, *rest), public=url.port == site.server_port)

    monkeypatch.setattr(fetcher, "send_request", mark_response_public)
    site.routes["/number"] = make_redirect(f"{other_site.url}/a")
    site.routes["/name"] = make_redirect(f"http://localhost:{other_site.server_port}/a")
    _, rows, failed = run_scrape(tmp_path, site, ["/number", "/name", f"{other_site.url}/listed"])
    assert failed == dict.fromkeys(["/number", "/name"], "redirect to a private address")
    assert (get_requested_paths(other_site), rows[0]["text"]) == (
        ["/robots.txt", "/listed"],
        get_expected_text("listed"),
    )


def test_is_public_address_accepts_only_global_unicast():
    private = "127.0.0.1 10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1%lo fd00::1 fec0::1"
    wrapped = "::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    public = ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]
    assert list(filter(is_public_address, [*private.split(), *wrapped.split(), *public])) == public


def test_credentials_are_sent_only_to_their_origin(tmp_path, site, other_site):
    site.routes |= {
        "/in": make_redirect(f"{site.url}/a"),
        "/away": make_redirect(f"{other_site.url}/b"),
        "/shut": (401,),
    }
    authenticated_url = site.url.replace("//", "//ada:hunter2@")
    paths = [
        f"{authenticated_url}/in",
        f"{authenticated_url}/away",
        f"{authenticated_url}/shut",
        "/c?p=1&access_token=hunter2",
        "ada:hunter2@host/d",
    ]
    result, rows, failed = run_scrape(tmp_path, site, paths)
    assert [row["link"] for row in rows] == [f"{site.url}/a", f"{other_site.url}/b", f"{site.url}/c?p=1"]
    assert failed == {"/shut": "access denied", f"{tmp_path}/urls.txt#4": "not an http(s) URL"}
    assert dict(site.requests)["/a"]["Authorization"] == f"Basic {base64.b64encode(b'ada:hunter2').decode()}"
    assert not any(headers["Authorization"] for _, headers in other_site.requests)
    file_contents = [path.read_text() for path in tmp_path.rglob("*") if path.is_file() and path.name != "urls.txt"]
    assert "hunter2" not in "".join([result.output, *file_contents])

    (tmp_path / "bare.csv").write_text(f"{authenticated_url}/a,one\n{authenticated_url}/b,two\n")
    result = run_command(tmp_path / "bare.csv", "--out", tmp_path / "out.jsonl")
    assert (result.exit_code, "has no header" in result.output, "hunter2" in result.output) == (2, True, False)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("?rlkey=abc&resourcekey=0-abc&code=123456&X-Amz-Signature=3&q=a%20b#part", ""),
        ("?p=17&invite=abc&page=2&lang=pt-BR", "?p=17&page=2&lang=pt-BR"),
        ("?id=1BxiMVs0XRA5nFMd&page=12345678901234567890&lang=hunter2", ""),
        ("?hunter2&hunter2=&p=1;key=hunter2", ""),
        (";jsessionid=1/b;ticket=hunter2;page=3/c;d", "/b;page=3/c;d"),
    ],
)
def test_strip_credentials_keeps_only_safe_parameters(suffix, expected):
    assert strip_credentials(parse_http_url(f"HTTPS://Example.org/a{suffix}")) == f"https://example.org/a{expected}"


def test_pages_differing_only_in_stripped_parameter_stay_distinct(tmp_path, site):
    site.routes |= {f"/view?share=hunter{number}": (200, HTML, make_html_page(f"n{number}")) for number in (1, 2)}
    site.routes["/view?share=hunter3"] = (403,)
    result, rows, _ = run_scrape(tmp_path, site, [f"/view?share=hunter{number}" for number in (1, 2, 3)])
    expected = [f"{site.url}/view", f"{site.url}/view#2"]
    assert [row["id"] for row in rows] == [row["group"] for row in rows] == expected
    assert [row["listed_at"] for row in read_json_lines(tmp_path / "out.jsonl.work/failures.log")] == [
        f"{tmp_path}/urls.txt#2"
    ]
    file_contents = [path.read_text() for path in tmp_path.rglob("*") if path.is_file() and path.name != "urls.txt"]
    assert "hunter" not in "".join([result.output, *file_contents])


def test_urls_are_read_from_table_column(tmp_path, site):
    table, out = tmp_path / "pages.csv", tmp_path / "out.parquet"
    table.write_text(f"Note;Address\r\nfirst;{site.url}/a\r\nnone;\r\n", "utf-8-sig")
    result = run_command(table, "--out", out)
    assert (result.exit_code, "--url-key" in result.output) == (2, True)
    assert run_command(table, "--out", out, "--url-key", "address").exit_code == 0
    assert pq.read_table(out)["text"].to_pylist() == [get_expected_text("a")]


def test_saved_html_files_are_extracted(tmp_path):
    (tmp_path / "a_files").mkdir()
    saved = {
        "a.html": make_html_page("a"),
        "b.HTM": make_html_page("b", "utf-16"),
        "c.html.gz": gzip.compress(make_html_page("c")),
        "d": make_html_page("d"),
    }
    for name, content in (saved | {"a_files/frame.html": make_html_page("advert"), "logo.png": b"\x89PNG"}).items():
        (tmp_path / name).write_bytes(content)
    out = tmp_path / "out.jsonl"
    assert run_command(tmp_path, "--out", out).exit_code == 0
    assert [(row["id"], row["text"], row["link"]) for row in read_json_lines(out)] == [
        (f"{tmp_path}/{name}", get_expected_text(name[0]), f"https://example.org/{name[0]}") for name in saved
    ]
    (tmp_path / "a.html").write_bytes(make_html_page("changed"))
    assert "Pages reused from earlier runs: 3" in run_command(tmp_path, "--out", out).stdout
    assert read_json_lines(out)[0]["text"] == get_expected_text("changed")


def test_inputs_and_work_directory_on_s3(s3, site):
    s3.put("urls.txt", f"{site.url}/a".encode())
    s3.put("saved.html", make_html_page("b"))
    endpoints = ("--input-endpoint", s3.endpoint, "--output-endpoint", s3.endpoint)
    for _ in range(2):
        assert run_command(s3.uri, "--out", f"{s3.uri}/out.jsonl", *endpoints).exit_code == 0
    assert [json.loads(line)["text"] for line in s3.get("out.jsonl").splitlines()] == [
        get_expected_text("b"),
        get_expected_text("a"),
    ]
    assert get_requested_paths(site) == ["/robots.txt", "/a"]


def test_encoding_option_applies_to_page_without_declared_charset(tmp_path):
    (tmp_path / "a.html").write_bytes(make_html_page("a", "cp1252").replace(b'<meta charset="cp1252">', b""))
    for options in ([], ["--encoding", "cp1252"]):
        run_command(tmp_path / "a.html", "--out", tmp_path / "out.jsonl", *options)
    assert [row["text"] for row in read_json_lines(tmp_path / "out.jsonl")] == [get_expected_text("a")]


def test_encoding_and_records_key_apply_to_url_list(tmp_path, site):
    document = {name: [{"url": f"{site.url}/{name}", "title": "café"}] for name in "ab"}
    (tmp_path / "urls.json").write_text(json.dumps(document, ensure_ascii=False), "cp1252")
    run_command(tmp_path / "urls.json", "--out", tmp_path / "out.jsonl", "--encoding", "cp1252", "--records-key", "b")
    assert [row["text"] for row in read_json_lines(tmp_path / "out.jsonl")] == [get_expected_text("b")]
