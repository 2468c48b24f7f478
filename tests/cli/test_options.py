import subprocess
import sys
from dataclasses import dataclass

import click
import pytest

import tda
from tda.cli.command import TypedCommand
from tda.cli.progress import format_progress
from tda.pipeline.progress import RunProgress
from tda.report.text import escape_unprintable
from tests.support.cli_runner import parse_command_line


def test_cli_import_defers_heavy_dependencies():
    code = "import sys, tda.cli; print(sorted({'torch', 'ray', 'numpy', 'pyarrow', 'boto3'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.extended
def test_python_api_imports_without_ray_boto3_or_ripser():
    blocked = "import sys, tda; sys.modules.update(ray=None, boto3=None, ripser=None)"
    code = f"{blocked}; tda.load_detector, tda.TopologicalFeatures; print(len(tda.features.from_attention([[[1.0]]])))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "58\n"


def test_dir_lists_python_api():
    assert {"TopologicalFeatures", "load_detector"} <= set(dir(tda))


@pytest.mark.parametrize(("flags", "unmatched"), [([], "seed"), (["--seed", "--depth"], "depth")])
def test_typed_command_rejects_mismatch_between_options_and_fields(flags, unmatched):
    @dataclass(frozen=True)
    class ExampleArgs:
        seed: int

    def run_example(args: ExampleArgs):
        pass

    with pytest.raises(TypeError, match=f"ExampleArgs differ in: {unmatched}$"):
        TypedCommand("example", run_example, params=[click.Option([flag]) for flag in flags])


def test_command_line_overrides_settings_file(tmp_path):
    settings = tmp_path / "tda.toml"
    settings.write_text(
        'gpus = 2\nthresholds = [0.1, 0.2]\nout = "all"\n'
        '[scan]\ninputs = "in"\nout = "scan"\nkeep = ["a", "b"]\nprune = true',
        "utf-8-sig",
    )
    scan = parse_command_line("scan", "--settings", settings, "--gpus", "1:8")
    assert [scan[name] for name in ("inputs", "out", "keep", "prune", "gpus")] == [
        ("in",),
        "scan",
        ("a", "b"),
        True,
        (1, 8),
    ]
    extract = parse_command_line("extract", "x", "--settings", settings)
    assert (extract["out"], extract["thresholds"], extract["gpus"]) == ("all", (0.1, 0.2), (2, 2))


def test_settings_file_applies_to_subcommands_and_scan_readers(tmp_path):
    settings = tmp_path / "tda.toml"
    settings.write_text(
        'output_endpoint = "http://127.0.0.1:9000"\ntemperature = 0.5\ntop-k = 1\n'
        "[corpus]\ntop-k = 2\nseed = 2\n[corpus.generate]\nseed = 3\nchat-template = false"
    )
    generate = parse_command_line("corpus", "generate", "in", "--out", "out", "--settings", settings)
    assert [generate[name] for name in ("temperature", "top_k", "seed", "chat_template")] == [0.5, 2, 3, False]
    study = parse_command_line("study", "gcn", "in", "--out", "out", "--settings", settings)
    assert [study[name] for name in ("temperature", "top_k", "seed")] == [0.5, 1, None]
    for name in ("report", "score", "explain"):
        assert parse_command_line(name, "x", "--settings", settings)["output_endpoint"] == "http://127.0.0.1:9000"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max-window = 1", '"max-window" in .* is not an option. Valid options: .*max-windows'),
        ("[scan]\nseed = 1", r'"seed" in \[scan\] of'),
        ("[scam]\nout = 'x'", r"\[scam\] in .* is not a command. Valid commands: scan"),
        ("[scan.keep]\nout = 'x'", r"\[scan.keep\] in .* is not a command"),
        ("[generate]\nseed = 1", "Valid commands: .*corpus.generate"),
        ("out =", "is not TOML.*line 1|is not TOML.*end of document"),
        ("gpus = '3:1'", "such as 1:8"),
        ("fpr = '5%'", "such as 0.05"),
    ],
)
def test_invalid_settings_file_is_rejected(tmp_path, content, message):
    (tmp_path / "tda.toml").write_text(content)
    with pytest.raises(click.BadParameter, match=message):
        parse_command_line("scan", "in", "--out", "out", "--settings", tmp_path / "tda.toml")


def test_format_progress_includes_rows_rate_and_remaining_time():
    assert format_progress(RunProgress("working", 1500, 0.25, 30)) == "1,500 rows (25%), 50.0 rows/s, 0:01:30 left"


def test_control_codes_are_escaped():
    assert escape_unprintable("caf\u00e9\x1b[2J\n") == "caf\u00e9\\x1b[2J\\n"
