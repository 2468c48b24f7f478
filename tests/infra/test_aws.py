import copy
import json
from importlib.metadata import distribution

import botocore.session
import jsonschema
import pytest
from botocore.validate import ParamValidator


@pytest.fixture
def key_statement(repository):
    return json.loads((repository / "infra/aws/kms-key-statement.json").read_text())


def test_cluster_file_matches_ray_schema(aws_cluster):
    schema = json.loads(distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    assert list(jsonschema.validators.validator_for(schema)(schema).iter_errors(aws_cluster)) == []
    assert aws_cluster["head_node_type"] in aws_cluster["available_node_types"]


def test_node_configs_are_valid_ec2_requests(aws_cluster):
    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in aws_cluster["available_node_types"].values():
        report = ParamValidator().validate({**node["node_config"], "MinCount": 1, "MaxCount": 1}, request)
        assert report.generate_report() == ""
        assert node["node_config"]["InstanceType"] in request.members["InstanceType"].enum


def test_cluster_requires_token_and_binds_job_server_to_loopback(aws_cluster):
    assert aws_cluster["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in aws_cluster["head_start_ray_commands"][-1].split()


def test_ray_does_not_create_its_default_security_group(aws_cluster, monkeypatch):
    """That group allows SSH from 0.0.0.0/0, and `provider.security_group` can only add rules to it."""
    from ray.autoscaler._private.aws import config

    monkeypatch.setattr(config, "_upsert_security_groups", lambda *_: pytest.fail("Ray would create its group"))
    assert config._configure_security_group(copy.deepcopy(aws_cluster)) == aws_cluster


def test_policies_name_exactly_node_roles(aws_cluster, bucket_policy, key_statement):
    nodes = aws_cluster["available_node_types"].values()
    profiles = {node["node_config"]["IamInstanceProfile"]["Name"] for node in nodes}
    for statement in [*bucket_policy["Statement"], key_statement]:
        if statement["Effect"] == "Allow":
            assert {arn.partition(":role/")[2] for arn in statement["Principal"]["AWS"]} == profiles


def test_kms_key_is_usable_only_through_s3_in_cluster_region(aws_cluster, key_statement):
    service = f"s3.{aws_cluster['provider']['region']}.amazonaws.com"
    assert set(key_statement["Action"]) == {"kms:Decrypt", "kms:GenerateDataKey"}
    assert key_statement["Condition"] == {"StringEquals": {"kms:ViaService": service}}
