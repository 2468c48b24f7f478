"""Small inputs run in process, and give the same output as on Ray."""

import subprocess
import sys

import pytest

from tda.io.storage import StoredFile
from tda.pipeline.executor.selection import is_small_input, should_use_ray
from tda.pipeline.options import ResourceSettings
from tests.support import prose
from tests.support.pipeline_harness import PipelineHarness, encode_texts, make_texts
from tests.support.scan_harness import SimulatedKill, simulate_kill

_RUN_WITHOUT_RAY = """
import sys
sys.modules.update(dict.fromkeys(["ray", "torch"]))
from tda.cli import main
for command in ("scan a.jsonl --detector fast --out s", "filter s --out out", "export s --format dolma --out b"):
    assert not main(command.split(), standalone_mode=False)
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"cpus": 4, "gpus": (0, 0), "placement": "fused"}, False),
        ({"address": "local"}, True),
        ({"address": "auto"}, True),
        ({"gpus": (1, 2)}, True),
        ({"placement": "split"}, True),
    ],
)
def test_small_input_uses_ray_only_on_request(options, expected, monkeypatch):
    assert should_use_ray(ResourceSettings(**options), prefers_in_process=True) == expected
    assert should_use_ray(ResourceSettings(**options), prefers_in_process=False)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert should_use_ray(ResourceSettings(**options), prefers_in_process=True)


def test_input_size_accounts_for_compression_and_file_count():
    assert is_small_input([StoredFile("/a.jsonl", 1000, "")], max_bytes=1000)
    assert not is_small_input([StoredFile("/a.jsonl.gz", 1000, "")], max_bytes=1000)
    assert not is_small_input([StoredFile("/a.txt", 1, "")] * 1001)


def test_small_scan_filter_and_export_need_neither_ray_nor_torch(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(encode_texts([prose.HUMAN, prose.MACHINE]))
    subprocess.run([sys.executable, "-c", _RUN_WITHOUT_RAY], cwd=tmp_path, check=True)
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.glob("out/*/a.jsonl")) == 2


def test_run_after_a_killed_run_uses_ray(tmp_path, monkeypatch):
    harness = PipelineHarness(tmp_path, tmp_path / "logs")
    harness.write_input("a.jsonl", make_texts("a", 3))
    monkeypatch.setattr("tda.pipeline.executor.selection.connect_ray", simulate_kill)
    stages = []
    with pytest.raises(SimulatedKill):
        harness.run(on_progress=lambda progress: simulate_kill(stages.append(progress.stage)))
    with pytest.raises(SimulatedKill):
        harness.run(on_progress=lambda progress: stages.append(progress.stage))
    assert stages == ["loading the model", "starting Ray"]
