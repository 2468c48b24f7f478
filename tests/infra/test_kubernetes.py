import copy
import gzip
import os
from pathlib import Path

import jsonschema
import pytest
import yaml


def add_unknown_field_checks(schema):
    """Make `schema` reject unknown fields, which Kubernetes silently drops and plain JSON Schema accepts."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for child in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(child, dict):
            add_unknown_field_checks(child)
    return schema


@pytest.fixture(scope="module")
def rayjob_schema(repository):
    default_path = repository.parent / "shared/schemas/kuberay-1.7.0-rayjobs.yaml.gz"
    if not (path := Path(os.environ.get("TDA_TEST_RAYJOB_CRD", default_path))).exists():
        pytest.skip("set TDA_TEST_RAYJOB_CRD to a gzip of KubeRay's RayJob definition")
    definition = yaml.load(gzip.decompress(path.read_bytes()), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    [version] = [version for version in definition["spec"]["versions"] if version["name"] == "v1"]
    return add_unknown_field_checks(version["schema"]["openAPIV3Schema"])


@pytest.fixture(scope="module")
def kustomization(repository):
    return yaml.safe_load((repository / "infra/kubernetes/kustomization.yaml").read_text())


@pytest.fixture(scope="module")
def manifests(repository, kustomization):
    files = [(repository / "infra/kubernetes" / name).read_text() for name in kustomization["resources"]]
    return {(item["kind"], item["metadata"]["name"]): item for file in files for item in yaml.safe_load_all(file)}


@pytest.fixture(scope="module")
def cronjob_pod(manifests):
    return manifests["CronJob", "tda-nightly"]["spec"]["jobTemplate"]["spec"]["template"]


def test_rayjob_matches_kuberay_schema_and_misspelt_field_fails(rayjob, rayjob_schema):
    jsonschema.Draft4Validator(rayjob_schema).validate(rayjob)
    misspelt = copy.deepcopy(rayjob)
    misspelt["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplica"] = 1
    with pytest.raises(jsonschema.ValidationError, match="maxReplica"):
        jsonschema.Draft4Validator(rayjob_schema).validate(misspelt)


def test_cronjob_pod_is_valid_pod_template(cronjob_pod, rayjob_schema):
    pod_schema = rayjob_schema["properties"]["spec"]["properties"]["submitterPodTemplate"]
    assert list(jsonschema.Draft4Validator(pod_schema).iter_errors(cronjob_pod)) == []


def test_cluster_requires_token_and_runs_pinned_ray(rayjob, repository):
    cluster = rayjob["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in (repository / "constraints.txt").read_text().splitlines()


def test_pods_use_one_image_and_ray_pods_have_s3_service_account(rayjob, manifests, cronjob_pod):
    cluster = rayjob["spec"]["rayClusterSpec"]
    pods = [group["template"]["spec"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]]
    [account] = {pod["serviceAccountName"] for pod in pods}

    assert len({container["image"] for pod in [*pods, cronjob_pod["spec"]] for container in pod["containers"]}) == 1
    assert "eks.amazonaws.com/role-arn" in manifests["ServiceAccount", account]["metadata"]["annotations"]


def test_cronjob_runs_mounted_files_and_forbids_overlap(manifests, kustomization, cronjob_pod):
    [config_map] = kustomization["configMapGenerator"]
    [container] = cronjob_pod["spec"]["containers"]
    [mount] = container["volumeMounts"]

    assert manifests["CronJob", "tda-nightly"]["spec"]["concurrencyPolicy"] == "Forbid"
    assert cronjob_pod["spec"]["volumes"] == [{"name": mount["name"], "configMap": {"name": config_map["name"]}}]
    assert set(container["command"][1:]) == {f"{mount['mountPath']}/{name}" for name in config_map["files"]}


def test_cronjob_is_retried_only_after_eviction(manifests, cronjob_pod):
    job = manifests["CronJob", "tda-nightly"]["spec"]["jobTemplate"]["spec"]
    [rule] = job["podFailurePolicy"]["rules"]
    assert job["backoffLimit"] == 0
    assert rule == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    assert cronjob_pod["spec"]["restartPolicy"] == "Never"


def test_cronjob_role_is_limited_to_its_rayjob(manifests, cronjob_pod, rayjob):
    binding = manifests["RoleBinding", "tda-schedule"]
    rules = manifests["Role", binding["roleRef"]["name"]]["rules"]
    names = {verb: rule.get("resourceNames") for rule in rules for verb in rule["verbs"]}

    assert binding["subjects"] == [{"kind": "ServiceAccount", "name": cronjob_pod["spec"]["serviceAccountName"]}]
    assert {resource for rule in rules for resource in rule["resources"]} == {"rayjobs"}
    assert names == {"create": None} | {
        verb: [rayjob["metadata"]["name"]] for verb in ("get", "list", "watch", "patch", "delete")
    }


def test_network_policy_rules_match_kubernetes_schema(manifests, rayjob_schema):
    cluster = rayjob_schema["properties"]["spec"]["properties"]["rayClusterSpec"]
    rules_schema = cluster["properties"]["networkPolicy"]["properties"]["head"]["properties"]["ingressRules"]
    rules = manifests["NetworkPolicy", "tda-scan"]["spec"]["ingress"]
    assert list(jsonschema.Draft4Validator(rules_schema).iter_errors(rules)) == []


def test_ray_pods_accept_only_ray_pods_and_job_server_clients(manifests, rayjob):
    policy, cluster = manifests["NetworkPolicy", "tda-scan"]["spec"], rayjob["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        assert policy["podSelector"]["matchLabels"].items() <= group["template"]["metadata"]["labels"].items()

    internal_rule, job_server_rule = policy["ingress"]
    assert internal_rule == {"from": [{"podSelector": policy["podSelector"]}]}
    assert job_server_rule["ports"] == [{"protocol": "TCP", "port": 8265}]
    assert [peer["podSelector"]["matchLabels"] for peer in job_server_rule["from"]] == [
        {"batch.kubernetes.io/job-name": rayjob["metadata"]["name"]},
        {"app.kubernetes.io/component": "kuberay-operator"},
    ]
