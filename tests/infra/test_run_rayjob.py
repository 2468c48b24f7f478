"""Test run-rayjob.sh against a fake kubectl that returns one scripted response per `get`."""

import os
import subprocess

import pytest

from tda.errors import UsageError
from tda.workflows.scan.alerts import ALERT_STATUS

KUBECTL = """#!/bin/sh
echo "$1" >> calls
case $1 in
    get)
        response=$(sed -n "$(grep -c get calls)p" responses)
        [ "$response" != error ] && printf %b "$response" ;;
    "$FAILING_VERB") exit 1 ;;
esac
"""
ABSENT = ""
NEW = "RayJob/////"
RUNNING = "RayJob/Running/RUNNING///Job is currently running."
ENDING = "RayJob/Running/SUCCEEDED///Job finished successfully."
SUCCEEDED = "RayJob/Complete/SUCCEEDED///Job finished successfully."
MESSAGE = "Job entrypoint command failed with exit code {}, last available logs:"
EXITED = f"RayJob/Failed/FAILED/AppFailed//{MESSAGE}"
FAILED_WITH_RUNNING_SUBMITTER = f"RayJob/Running/FAILED///{MESSAGE}"
FAILED = EXITED.format(1) + r"\ncannot read /Complete/SUCCEEDED/failed with exit code 3.jsonl"
NEVER_STARTED = "RayJob/Failed//PreRunningDeadlineExceeded//The RayJob has passed the preRunningDeadlineSeconds."
ATTEMPT = ["delete", "create", "get"]


@pytest.fixture
def run_script(repository, tmp_path):
    for name, text in [("kubectl", KUBECTL), ("sleep", "#!/bin/sh\n")]:
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(responses, failing_verb=""):
        (tmp_path / "responses").write_text("\n".join(responses) + "\n")
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "FAILING_VERB": failing_verb}
        command = ["bash", repository / "infra/kubernetes/run-rayjob.sh", "rayjob.yaml"]
        status = subprocess.run(command, cwd=tmp_path, env=environment, check=False, timeout=60).returncode
        return status, (tmp_path / "calls").read_text().split()

    return run


@pytest.mark.parametrize("polls", [[], [RUNNING]])
def test_unreported_alert_is_propagated(run_script, polls):
    assert run_script([*polls, EXITED.format(3)]) == (ALERT_STATUS, ["get"] * (len(polls) + 1) + ["label"])


def test_rayjob_with_alert_is_deleted_if_labelling_fails(run_script):
    assert run_script([EXITED.format(3)], failing_verb="label") == (ALERT_STATUS, ["get", "label", "delete"])


def test_reported_alert_is_not_repeated(run_script):
    reported = f"RayJob/Failed/FAILED/AppFailed/passed-on/{MESSAGE.format(3)}"
    assert run_script([reported, SUCCEEDED]) == (0, ["get", *ATTEMPT])


def test_script_waits_for_scan_despite_api_errors(run_script):
    responses = [ABSENT, NEW, RUNNING, "error", "error", RUNNING, SUCCEEDED]
    assert run_script(responses) == (0, ["get", "delete", "create"] + ["get"] * 6)


def test_running_scan_is_not_replaced_until_it_ends(run_script):
    responses = [NEW, RUNNING, "error", ENDING, SUCCEEDED, SUCCEEDED]
    assert run_script(responses) == (0, ["get"] * 5 + ["delete", "create", "get"])


@pytest.mark.parametrize("final_state", [EXITED, FAILED_WITH_RUNNING_SUBMITTER])
@pytest.mark.parametrize(("status", "extra_calls"), [(ALERT_STATUS, ["label"]), (UsageError.exit_status, [])])
def test_alert_or_usage_error_is_propagated_without_retry(run_script, rayjob, final_state, status, extra_calls):
    assert run_script([ABSENT, final_state.format(status), SUCCEEDED]) == (status, ["get", *ATTEMPT, *extra_calls])
    assert rayjob["spec"]["backoffLimit"] == 0


@pytest.mark.parametrize(("last", "status"), [(SUCCEEDED, 0), (FAILED, 1), (EXITED.format(2), 2)])
def test_incomplete_or_killed_scan_gets_three_attempts(run_script, last, status):
    assert run_script([ABSENT, NEVER_STARTED, FAILED_WITH_RUNNING_SUBMITTER.format(137), last, SUCCEEDED]) == (
        status,
        ["get", *ATTEMPT * 3],
    )


@pytest.mark.parametrize(
    "final_state",
    ["RayJob/Failed/RUNNING/DeadlineExceeded/", "RayJob/Complete/STOPPED//", "RayJob/ValidationFailed///", ABSENT],
)
def test_other_terminal_states_fail_without_retry(run_script, final_state):
    assert run_script([SUCCEEDED, RUNNING, final_state]) == (1, ["get", "delete", "create", "get", "get"])


def test_nothing_is_deleted_while_previous_state_is_unknown(run_script):
    assert run_script(["error"] * 100) == (1, ["get"] * 20)


def test_create_conflict_is_failure(run_script):
    assert run_script([ABSENT, SUCCEEDED], failing_verb="create") == (1, ["get", "delete", "create"])
