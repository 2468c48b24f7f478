import json
import subprocess
import sys

import pytest

from tda.cli import main
from tests.support.prose import HUMAN

_ENTRY_POINT = """
import atexit, os, sys, threading
from tda.cli import run_executable

class Sentinel:
    def __del__(self, write=os.write):
        write(1, b"teardown")

sentinel = Sentinel()
sys.stdout.reconfigure(write_through=False)
atexit.register(lambda: print("exit handler:", *sys.modules))
threading.Thread(target=lambda: threading.main_thread().join() or print("thread finished")).start()
sys.exit(run_executable())
"""


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize(("arguments", "status"), [(["--version"], 0), (["scan"], 2)])
def test_exit_keeps_status_threads_and_handlers_and_skips_teardown(arguments, status):
    result = run_python(_ENTRY_POINT, *arguments)
    assert result.returncode == status
    assert result.stdout.count("exit handler:") == result.stdout.count("thread finished\nexit handler:") == 1
    assert not result.stdout.endswith("teardown")


def test_main_keeps_the_exit_status_and_buffered_file_of_its_caller(tmp_path):
    program = (
        f"from tda.cli import main\nlog = open({str(tmp_path / 'log')!r}, 'w')\n"
        "try: main()\nexcept SystemExit: log.write('finished'); raise SystemExit(7)"
    )
    assert run_python(program, "--version").returncode == 7
    assert (tmp_path / "log").read_text() == "finished"


@pytest.mark.extended
def test_small_scan_imports_only_what_it_uses(tmp_path):
    (path := tmp_path / "texts.jsonl").write_text(json.dumps({"text": HUMAN}))
    result = run_python(_ENTRY_POINT, "scan", path, "--out", tmp_path / "scan", "--detector", "fast")
    assert "1 rows: 1 ok" in result.stdout, result.stderr
    modules = set(result.stdout.partition("exit handler:")[2].split())
    assert "tda.report.scan.page" in modules
    assert not modules & {"pandas", "ray", "rich", "scipy.special", "tda.cli.commands.train", "torch"}


def test_pandas_can_be_imported_after_pyarrow_skipped_it():
    result = run_python(
        "import sys, pyarrow; from tda.cli.process import disable_pandas_in_pyarrow\n"
        "disable_pandas_in_pyarrow(); table = pyarrow.table({'a': [1, 2]})\n"
        "print('pandas' in sys.modules, table.to_pandas()['a'].sum())"
    )
    assert result.stdout == "False 3\n", result.stderr


def test_lazy_command_keys_match_command_names():
    assert [command.name for command in main.commands.values()] == list(main.commands)


@pytest.mark.extended
def test_explanation_of_the_fast_detector_imports_no_torch(tmp_path):
    result = run_python(_ENTRY_POINT, "explain", HUMAN, "--out", tmp_path / "page.html", "--detector", "fast")
    assert result.returncode == 0, result.stderr
    assert "torch" not in result.stdout.partition("exit handler:")[2].split()
