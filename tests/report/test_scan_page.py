import json
import re
from html import unescape

import numpy as np
import pytest
from click.testing import CliRunner

from tda.cli.commands.report import report, report_scan
from tda.detectors.file import load_detector
from tda.io.listing.inputs import list_inputs
from tda.io.storage.local import LocalStorage
from tda.pipeline.state.tracker import RunFailure
from tda.report.scan import groups
from tda.report.scan.charts import build_distribution_chart, build_run_chart
from tda.report.scan.history import MAX_RUNS_SHOWN, RunHistoryEntry
from tda.report.text import format_percent
from tda.workflows.scan.score_index import ScoreHistogram
from tests.support.datasets.synthetic_features import make_detector
from tests.support.datasets.synthetic_scans import ScanOutputBuilder, make_score_rows

UNSAFE_TEXT = "<img src=x onerror=alert(1)>\x1b[2J\u202e{{7*7}}"
ESCAPED_TEXT = r"<img src=x onerror=alert(1)>\x1b[2J\u202e{{7*7}}"
HUMAN = np.linspace(-3, 0.9, 90)


def run_command(*arguments, status=0):
    result = CliRunner().invoke(report, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def render_report(directory, *options):
    assert run_command(directory, *options) == f"Report: {directory}/report.html\n"
    return (directory / "report.html").read_text()


def extract_text(markup):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def extract_table_rows(page, section):
    """Return the text of each row of the table in `section`, except the header."""
    section_html = page.partition(f'id="{section}"')[2].partition("</section>")[0]
    return [extract_text(row) for row in re.findall(r"<tr.*?</tr>", section_html, re.DOTALL) if 'scope="row"' in row]


def extract_group_counts(page, section):
    """Return the name and the three counts of each row of the group table in `section`."""
    return [re.match(r".*?( [\d,]+){3}(?= )", row)[0] for row in extract_table_rows(page, section)]


def extract_notice_ids(page):
    return re.findall(r'<aside class="notice[^"]*" id="(\w+)"', page)


@pytest.fixture
def scan(tmp_path):
    """Two runs: 90 human texts, then the same texts with 30 machine texts and 5 short ones."""
    builder = ScanOutputBuilder(tmp_path / "scan", keep=("site",))
    builder.add_shard(make_score_rows("/dump/a.jsonl", HUMAN, site=["old"] * 90)).finish_run()
    scores = [*HUMAN, *np.arange(2, 32), *[np.nan] * 5]
    rows = make_score_rows(
        "/dump/b.jsonl", scores, [f"b{n}" for n in range(125)], site=["old"] * 100 + ["new"] * 24 + [None]
    )
    return builder.add_shard(rows.slice(0, 110)).add_shard(rows.slice(110)).finish_run(fail_above=0.2)


def test_report_values_match_rows(scan, tmp_path):
    page = render_report(tmp_path / "scan", "--by", "Site")
    estimate = scan.file.read_last_summary()["estimate"]
    point, low, high = map(format_percent, (estimate["point"], *estimate["machine_share"]))
    assert estimate["point"] == pytest.approx(30 / 210, abs=0.02)
    assert f"An estimated {point} of the scored documents" in page
    assert f"95% interval: {low} to {high}" in page
    assert extract_table_rows(page, "flags") == ["This corpus 14.3%", "Human calibration texts, at most 1.0%"]
    assert extract_group_counts(page, "sources") == ["b.jsonl 125 120 30", "a.jsonl 90 90 0"]
    assert extract_group_counts(page, "key-1") == ["new 24 20 20", "old 190 190 10", "(none) 1 0 0"]
    assert extract_table_rows(page, "runs") == [
        f"2026-03-02 02:41 alert 125 25.0% 14.3% {point}",
        "2026-03-01 02:41 90 0% 0% 0%",
    ]
    assert extract_table_rows(page, "statuses") == ["Scored ok 210 97.7%", "Too short to score too_short 5 2.3%"]
    assert (
        extract_table_rows(page, "scores")[1].replace("\N{MINUS SIGN}", "-") == "Human calibration texts -2.8 -1.0 0.8"
    )
    assert extract_table_rows(page, "documents") == [
        f"b{n} flagged b.jsonl , row {n} {n - 88}.00 0.0010" for n in range(119, 99, -1)
    ]
    assert extract_notice_ids(page) == ["alert"]


@pytest.fixture
def crawl(tmp_path):
    """`spam.com` is 30% machine text from February. 3 of the 300 one-page sites are false positives."""
    rng = np.random.default_rng(0)
    pages = [(f"https://site{index}.org/", "2024-01-05", 3 if index < 3 else -1) for index in range(300)]
    pages.append(("https://site0.org/undated", "1970-01-01", -1))
    for month in (1, 2, 4):
        for index, score in enumerate(rng.uniform(-3, 1, 200)):
            date, is_machine = f"2024-0{month}-1{index % 10}T08:00:00Z", month > 1 and index < 60
            pages.append((f"https://{'ab'[index % 2]}.spam.com/{month}/{index}", date, 6 if is_machine else score))
            pages.append((f"https://news.co.uk/{month}/{index}", date, score))
    urls, dates, scores = zip(*pages, strict=True)
    rows, builder = (
        make_score_rows("/d/a", scores, url=urls, date=dates),
        ScanOutputBuilder(tmp_path, keep=("url", "date")),
    )
    return builder.add_shard(rows.slice(0, 700)).add_shard(rows.slice(700)).finish_run()


def test_json_has_one_table_per_key_and_small_groups_do_not_rank_first(crawl, tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_BATCH_BYTES", 1)
    result = json.loads(run_command(tmp_path, "--by", "url:domain", "--by", "date:month", "--json"))
    assert not (tmp_path / "report.html").exists()
    assert [table["by"] for table in result["tables"]] == ["url:domain", "date:month", "source"]
    assert result["total"]["point"] == crawl.file.read_last_summary()["estimate"]["point"]
    for table in result["tables"]:
        for key in ("rows", "scored", "flagged"):
            assert sum(group[key] for group in table["groups"]) == result["total"][key]
    domains, months, sources = ({group["name"]: group for group in table["groups"]} for table in result["tables"])
    assert (len(domains), next(iter(domains)), list(sources)) == (302, "spam.com", ["/d/a"])
    assert domains["spam.com"]["low"] < 120 / 600 < domains["spam.com"]["high"] < domains["site1.org"]["point"]
    assert [name for name, group in domains.items() if group["adjusted_low"] > 0.05] == ["spam.com"]
    assert list(months) == ["1970-01", "2024-01", "2024-02", "2024-04"]
    assert [months[name]["point"] for name in list(months)[1:]] == pytest.approx([0, 0.15, 0.15], abs=0.025)


def test_browser_page_opens_with_estimate_trend_and_worst_sites(browser, crawl, tmp_path):
    run_command(tmp_path, "--by", "url:host", "--by", "date:month")
    browser.open_page(tmp_path / "report.html", width=360)
    assert (browser.pop_errors(), browser.has_horizontal_overflow()) == ([], False)
    assert browser.get_properties("section", "id")[:3] == ["estimate", "time-1", "key-1"]
    assert set(browser.get_properties("#key-1 th bdi", "textContent")[:2]) == {"a.spam.com", "b.spam.com"}
    assert browser.get_properties("section:has(.bar):not(:has(.scale))", "id") == []
    positions = re.findall(r'<circle class="estimate" cx="([\d.]+)%', (tmp_path / "report.html").read_text())
    january, february, april = map(float, positions)  # the outlier of 1970 is omitted
    assert april - february == pytest.approx(2 * (february - january), abs=0.1)


def test_json_of_uncalibrated_scan_has_counts_without_estimates(tmp_path):
    scan = ScanOutputBuilder(tmp_path, make_detector(), keep=("site",))
    scan.add_shard(make_score_rows("/d/a", [1, np.nan, 2], site=["x", "x", None])).finish_run()
    site_groups = json.loads(run_command(tmp_path, "--json", "--by", "site"))["tables"][0]["groups"]
    assert [(group["name"], group["scored"], group["flagged"], group["point"]) for group in site_groups] == [
        ("x", 1, None, None),
        (None, 1, None, None),
    ]


def test_scores_that_fit_neither_reference_give_a_notice(tmp_path):
    scan = ScanOutputBuilder(tmp_path).add_shard(make_score_rows("/d/a", np.full(500, 2.2))).finish_run()
    assert not scan.file.read_last_summary()["estimate"]["fits_references"]
    assert "misfit" in extract_notice_ids(render_report(tmp_path))


def test_bar_heights_match_fractions():
    chart = build_distribution_chart(
        ScoreHistogram.from_scores(np.array([0, 0, 0, 4.0])), ScoreHistogram.from_scores(np.array([4.0])), None
    )
    bars = {css_class: re.findall(r"M(\S+),100 \S+,(\S+) (\S+),", path) for css_class, path in chart.shapes}
    assert [(100 - float(top)) / 100 * chart.y.high for _, top, _ in bars["corpus"]] == pytest.approx([0.75, 0.25])
    assert bars["flagged"] == bars["corpus"][1:]
    assert float(bars["flagged"][0][0]) - 1 < chart.x.to_percent(4) < float(bars["flagged"][0][2]) + 1


def test_trend_marks_runs_that_added_rows():
    runs = [
        RunHistoryEntry(f"2026-03-0{n + 1}T02:00", 0, 0.01, 0.1, 9, fraction, n == 2, None)
        for n, fraction in enumerate([0.1, None, 0.4])
    ]
    assert [dot[:3] for dot in build_run_chart(runs).dots] == [("added", 16.67, 75), ("alert", 83.33, 0)]


def test_unreferenced_rows_of_unfinished_run_are_ignored(tmp_path):
    scan = (
        ScanOutputBuilder(tmp_path)
        .add_shard(make_score_rows("/d/old", [50, 60]), make_score_rows("/d/kept", [2, -1]))
        .finish_run()
    )
    report_scan(scan.output)
    scan.add_shard(make_score_rows("/d/unlisted", [70]))
    del scan.state.sources["/d/old"], scan.state.sources["/d/unlisted"]
    scan.file.save_state()
    page = render_report(tmp_path)
    assert [row.split()[0] for row in extract_table_rows(page, "documents")] == ["/d/kept#0", "/d/kept#1"]
    assert extract_table_rows(page, "scores")[0].endswith(" 2.0")
    assert extract_notice_ids(page) == ["unfinished"]


def test_cached_report_reads_only_new_files_and_gives_same_page(tmp_path, monkeypatch):
    scan = ScanOutputBuilder(tmp_path)
    for number in range(24):
        scan.add_shard(make_score_rows(f"/d/{number}", [number / 8]))
    report_scan(scan.finish_run().output)
    read, original = [], LocalStorage.read
    monkeypatch.setattr(LocalStorage, "read", lambda self, uri: read.append(uri) or original(self, uri))
    scan.add_shard(make_score_rows("/d/new", [-2])).finish_run()
    assert sum("/scores/" in uri for uri in read) == 1  # for the summary's estimate
    report_scan(scan.output)
    assert sum("/scores/" in uri for uri in read) == 1 + 20  # the new shard, and those of the top documents
    assert {uri for uri in read if "/runs/" in uri} == {scan.output.get_summary_uri(scan.state.run_id)}
    from_the_cache = (tmp_path / "report.html").read_text()
    for cache in (tmp_path / "state/report.cache", tmp_path / "state/scores.cache"):
        cache.write_bytes(cache.read_bytes()[:-9])
    assert render_report(tmp_path) == from_the_cache


def test_drift_of_last_run_is_reported_in_large_scan(tmp_path):
    scan = ScanOutputBuilder(tmp_path).add_shard(make_score_rows("/d/a", np.tile(HUMAN, 50))).finish_run()
    assert extract_notice_ids(render_report(tmp_path)) == []
    scan.add_shard(make_score_rows("/d/b", np.tile(HUMAN, 3) + 2.5)).finish_run()
    assert "The last run's rows have drifted" in extract_text(render_report(tmp_path))


@pytest.mark.parametrize("common", [0, 200])
def test_high_cardinality_column_keeps_exact_counts_of_frequent_values(tmp_path, monkeypatch, common):
    monkeypatch.setattr(groups, "MAX_COUNTED_VALUES", 10)
    monkeypatch.setattr(groups, "_BATCH_BYTES", 1)
    urls = ["home" if number % 5 == 0 and common else f"page{number}" for number in range(1000)]
    rows, scan = make_score_rows("/d/a", np.tile([5, -1], 500), url=urls), ScanOutputBuilder(tmp_path, keep=("url",))
    for start in range(0, 1000, 199):
        scan.add_shard(rows.slice(start, 199))
    scan.finish_run()
    expected = ["home 200 200 100", "All others 800 800 400"]
    assert extract_group_counts(render_report(tmp_path, "--by", "url"), "key-1") == (
        expected if common else ["All others 1,000 1,000 500"]
    )


def test_page_stays_small_with_many_sources_and_runs(scan, tmp_path):
    scan.add_shard(*(make_score_rows(f"/dump/{number}.jsonl", [-1, -2]) for number in range(1000))).finish_run()
    summary = json.loads(min(tmp_path.glob("scan/runs/*/summary.json")).read_text())
    del summary["added"], summary["alert"]
    for number in range(2 * MAX_RUNS_SHOWN):
        (directory := tmp_path / f"scan/runs/2025{number:04}").mkdir()
        (directory / "summary.json").write_text(json.dumps(summary))
    page = render_report(tmp_path / "scan")
    assert "The top 12 of 1,002" in page
    assert extract_group_counts(page, "sources")[-1] == "All others 1,980 1,980 0"
    assert f"The last {MAX_RUNS_SHOWN} runs" in page
    assert len(page) < 40_000


def test_single_document_files_are_grouped_by_directory(tmp_path):
    files = (make_score_rows(f"s3://bucket/{'ab'[n % 2]}/{n}.txt", [5 * (n % 2)]) for n in range(14))
    ScanOutputBuilder(tmp_path).add_shard(*files).finish_run()
    assert extract_group_counts(render_report(tmp_path), "sources") == ["b/ 7 7 7", "a/ 7 7 0"]


@pytest.mark.parametrize(
    ("detector", "scores", "expected"),
    [
        (make_detector(), [np.inf, 1, -np.inf], "3 documents scored, with no verdicts"),
        (None, [np.nan], "No document has a score"),
        (None, [], "The scan contains no rows"),
        (None, [0], "No clear evidence of machine text"),
    ],
)
def test_sparse_scan_shows_explanatory_headline(tmp_path, detector, scores, expected):
    scan = ScanOutputBuilder(tmp_path, detector)
    if scores:
        scan.add_shard(make_score_rows("/a", scores))
    scan.finish_run().finish_run()
    assert expected in render_report(tmp_path)


@pytest.mark.parametrize("scores", [[], [np.nan], [0]])
def test_sparse_scan_can_be_grouped_as_json_and_page(tmp_path, scores):
    builder = ScanOutputBuilder(tmp_path / "scan", keep=("date",))
    if scores:
        builder.add_shard(make_score_rows("/a", scores, date=["2024-03-05"]))
    builder.finish_run()
    data = json.loads(run_command(tmp_path / "scan", "--by", "date:month", "--json"))
    assert [group["name"] for group in data["tables"][0]["groups"]] == ["2024-03"] * len(scores)
    assert "Trend by month" in render_report(tmp_path / "scan", "--by", "date:month")


def test_invalid_options_are_rejected(scan, tmp_path):
    directory = tmp_path / "scan"
    assert "it kept: site" in run_command(directory, "--by", "url", status=2)
    assert "is the text column" in run_command(directory, "--by", "text", status=2)
    assert "finds no month in any value" in run_command(directory, "--by", "site:month", status=2)
    assert "Pass --out" in run_command(directory, "--json", "--excerpts", status=2)
    assert "ends in .html" in run_command(directory, "--out", directory / "state/scores.jsonl", status=2)
    assert "holds no scan and no evaluation" in run_command(tmp_path, status=2)


def test_report_failure_is_printed_and_does_not_fail_scan(scan, tmp_path, capsys):
    shard = min(tmp_path.glob("scan/scores/*"))
    shard.write_bytes(b"rot")
    (tmp_path / "scan/state/scores.cache").unlink()
    assert scan.finish_run().file.read_last_summary()["estimate"] is None
    report_scan(scan.output)
    assert f"the report was not written: {shard} is damaged" in capsys.readouterr().err
    shard.unlink()
    assert f"{shard} no longer exists" in run_command(tmp_path / "scan", status=1)


def test_report_is_not_listed_as_input(scan, tmp_path):
    report_scan(scan.output)
    (tmp_path / "page.html").write_text("text")
    assert [file.uri for file in list_inputs([tmp_path], include=["*.html"]).files] == [f"{tmp_path}/page.html"]


def test_report_of_scan_on_s3(s3, monkeypatch):
    monkeypatch.setattr("tda.workflows.scan.live_rows._MAX_SINGLE_READ_BYTES", 6000)
    scan = ScanOutputBuilder(s3.uri, endpoint=s3.endpoint).add_shard(make_score_rows("/d/a", [3])).finish_run()
    report_scan(scan.add_shard(make_score_rows("/d/b", np.linspace(-3, 4, 500))).finish_run().output)
    page = s3.get("report.html").decode()
    assert extract_table_rows(page, "documents")[0] == "/d/b#499 flagged 4.00 0.0010"
    assert len(extract_table_rows(page, "runs")) == 2


def test_browser_page_escapes_user_text_and_shows_excerpts_only_on_request(browser, tmp_path):
    text = f"</mark><script>alert(1)</script> {'Secret words. ' * 100}"
    source, directory = tmp_path / f"{UNSAFE_TEXT}.jsonl", tmp_path / f"scan {UNSAFE_TEXT}"
    source.write_text(
        "".join(f"{json.dumps({'text': row_text, UNSAFE_TEXT: ''})}\n" for row_text in (text, "Changed."))
    )
    scan = ScanOutputBuilder(directory, load_detector(), keep=(UNSAFE_TEXT,)).finish_run()
    rows = make_score_rows(
        str(source), [9, 8], [UNSAFE_TEXT, "w" * 5000], [text, text], **{UNSAFE_TEXT: [UNSAFE_TEXT, "w" * 5000]}
    )
    scan.add_shard(rows).finish_run().finish_run([RunFailure(UNSAFE_TEXT, UNSAFE_TEXT, (3, 4))])
    assert "\x1b" not in run_command(directory)
    assert "Secret" not in (directory / "report.html").read_text()

    run_command(directory, "--excerpts", "--by", UNSAFE_TEXT, "--out", tmp_path / "quoted.html")
    browser.open_page(tmp_path / "quoted.html", width=375, theme="dark")
    assert (browser.pop_errors(), browser.pop_requests(), browser.has_horizontal_overflow()) == ([], [], False)
    assert browser.get_properties("img, script", "tagName") == []
    assert browser.get_properties("mark", "textContent") == [text[:400], text[800:1200]]
    assert "changed or deleted" in browser.get_properties(".excerpt", "textContent")[1]
    for selector in (".id", "#key-1 th bdi", "#sources th bdi", "#failures li", "footer"):
        assert ESCAPED_TEXT in browser.get_properties(selector, "textContent")[0]
    assert "Machine text" in browser.get_properties("#estimate dt", "textContent")
