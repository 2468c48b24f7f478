from tda.cli.tables import print_calibration, print_report, print_training
from tda.detectors.training import calibrate, train
from tests.support.datasets.synthetic_features import make_detector, make_rows, write_extraction

NAMES = ["[bold]gpt[/]:smile:", "\x1b]0;title\x07\u202e", "a-long-name-" * 9]


def test_tables_fit_80_columns_and_escape_names(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = make_rows(300, generator=lambda index: NAMES[index % 3], domain=lambda index: NAMES[index % 2])
    result = train([write_extraction(tmp_path, rows)])
    print_training(result)
    print_report(result.report)
    output = capsys.readouterr().out
    assert all(len(line) <= 80 and line.isprintable() for line in output.split("\n"))
    assert NAMES[0] in output
    assert r"\x1b]0;title\x07\u202e" in output
    assert "…" not in output
    assert f"{result.report.overall.estimates['auroc'].value:.3f}" in output
    assert "not calibrated" in output
    assert "Excluded: 210, because they are in the detector's training data." in output


def test_calibration_reports_excluded_rows(tmp_path, capsys):
    print_calibration(calibrate(make_detector(), [write_extraction(tmp_path, make_rows(398))]))
    output = " ".join(capsys.readouterr().out.split())
    assert "199 human texts, which support false-positive rates down to 0.005." in output
    assert "Excluded: 199, because their label means machine" in output
