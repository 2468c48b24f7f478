import shutil
import subprocess

import pytest

from tda.errors import TdaError, UsageError
from tda.workflows.scan.alerts import ALERT_STATUS


def test_incomplete_scan_is_retried_but_usage_error_and_alert_are_not(service):
    final = [int(status) for status in service["RestartPreventExitStatus"].split()]
    assert service["Restart"] == "on-failure"
    assert {UsageError.exit_status, ALERT_STATUS} <= set(final)
    assert TdaError.exit_status not in final


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_units(repository, service, tmp_path):
    names = ["tda-scan.service", "tda-scan.timer"]
    program = service["ExecStart"].split()[0]
    for name in names:
        # systemd requires the program to exist.
        unit = (repository / "infra/systemd" / name).read_text().replace(program, shutil.which("true"))
        (tmp_path / name).write_text(unit)

    check = ["systemd-analyze", "verify", *(tmp_path / name for name in names)]
    result = subprocess.run(check, capture_output=True, text=True, check=False)

    assert result.returncode == 0, result.stderr
    assert "tda-scan" not in result.stdout + result.stderr
