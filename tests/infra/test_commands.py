"""Parse every command in infra/ and docs/clusters.md with the real command-line parser."""

import re
import shlex
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

import pytest

from tda.cli import main

OUTPUT_ACTIONS = {"s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"}


def parse_command(words, repository):
    """Return the command name and option values of `tda NAME ...` or `python .../jobs/NAME.py ...`."""
    program, name, *arguments = words
    if program == "python":
        script = PurePosixPath(name).relative_to("/opt/tda")
        assert (repository / script).is_file()
        name = script.stem
    else:
        assert PurePosixPath(program).name == "tda"
    arguments = [word.replace("/etc/tda/", f"{repository}/infra/systemd/") for word in arguments]
    return name, main.commands[name].make_context(name, arguments).params


@pytest.fixture(params=["kubernetes", "systemd"])
def nightly_command(request, rayjob, service, repository):
    command = {"kubernetes": rayjob["spec"]["entrypoint"], "systemd": service["ExecStart"]}[request.param]
    return parse_command(shlex.split(command), repository)


def get_allowed_actions(policy, uri):
    arn = uri.replace("s3://", "arn:aws:s3:::")
    statements = [statement for statement in policy["Statement"] if fnmatchcase(arn, statement["Resource"])]
    return {action for statement in statements for action in statement["Action"]}


def test_bucket_policy_grants_nightly_scan_minimal_permissions(nightly_command, bucket_policy):
    name, options = nightly_command
    [source] = options["inputs"]
    bucket = "/".join(source.split("/")[:3])

    assert name == "scan"
    assert get_allowed_actions(bucket_policy, bucket) == {"s3:ListBucket"}
    assert get_allowed_actions(bucket_policy, f"{source.rstrip('/')}/file") == {"s3:GetObject"}
    assert get_allowed_actions(bucket_policy, f"{options['out']}/file") == OUTPUT_ACTIONS
    assert get_allowed_actions(bucket_policy, f"{bucket}/other/file") == set()


@pytest.mark.parametrize("directory", ["ours", "ours.features"])
def test_bucket_policy_allows_training_to_store_detector_and_features(bucket_policy, directory):
    assert get_allowed_actions(bucket_policy, f"s3://example-bucket/detectors/{directory}/file") == OUTPUT_ACTIONS


def test_rayjob_cluster_can_scale_to_requested_gpus(rayjob):
    cluster = rayjob["spec"]["rayClusterSpec"]
    max_gpus = int(re.search(r"--gpus (?:\d+:)?(\d+)", rayjob["spec"]["entrypoint"])[1])
    gpus = 0
    for group in cluster["workerGroupSpecs"]:
        [container] = group["template"]["spec"]["containers"]
        gpus += group["maxReplicas"] * int(container["resources"]["limits"].get("nvidia.com/gpu", 0))

    assert cluster["enableInTreeAutoscaling"]
    assert gpus == max_gpus


def test_documented_jobs_parse(repository):
    manual = (repository / "docs/clusters.md").read_text().replace("\\\n", "")
    jobs = re.findall(r"^ray job submit .*-- +(python .+)$", manual, re.MULTILINE)
    assert {parse_command(shlex.split(job), repository)[0] for job in jobs} == {"flow", "scan"}


def test_documented_ray_start_commands_parse_and_keep_job_server_on_loopback(repository):
    from ray.scripts.scripts import start

    lines = re.findall(r"^ray start (.+)$", (repository / "docs/clusters.md").read_text(), re.MULTILINE)
    head, worker = (start.make_context("start", shlex.split(line)).params for line in lines)
    assert (head["head"], head["dashboard_host"]) == (True, "127.0.0.1")
    assert worker["address"] == f"{head['node_ip_address']}:{head['port']}"
    assert head["disable_usage_stats"]


def test_templates_label_exactly_their_gpu_groups(aws_cluster, rayjob):
    from tda.pipeline.executor.ray_executor import GPU_NODE_LABEL

    node_types = aws_cluster["available_node_types"]
    groups = {group["groupName"]: group for group in rayjob["spec"]["rayClusterSpec"]["workerGroupSpecs"]}
    for template in (node_types, groups):
        labels = {name: group["labels"] for name, group in template.items() if "labels" in group}
        assert labels == {"gpu": {GPU_NODE_LABEL: "true"}}


def test_documented_crontab_parses(repository):
    [line] = re.findall(r"```crontab\n(.+?)```", (repository / "docs/clusters.md").read_text(), re.DOTALL)
    name, options = parse_command(line.split()[5:], repository)
    assert (name, options["address"], options["out"]) == ("scan", "127.0.0.1:6379", "s3://example-bucket/scans/nightly")


def test_documented_settings_file_parses(repository, tmp_path):
    [settings] = re.findall(r"```toml\n(.+?)```", (repository / "docs/clusters.md").read_text(), re.DOTALL)
    (tmp_path / "scan.toml").write_text(settings)
    _, options = parse_command(["tda", "scan", "--settings", str(tmp_path / "scan.toml")], repository)
    assert (options["out"], options["max_windows"]) == ("s3://example-bucket/scans/nightly", 2)
