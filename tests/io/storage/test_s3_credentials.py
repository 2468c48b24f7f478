"""Which credentials each store receives."""

import json
import re
import sys
from contextlib import suppress

import click
import pytest
from botocore.credentials import CredentialResolver, Credentials
from botocore.exceptions import CredentialRetrievalError

from tda.errors import UsageError
from tda.io.storage import StorageError
from tda.io.storage.s3 import S3Storage
from tda.io.storage.s3.connection import is_aws_endpoint
from tests.support.cli_runner import parse_command_line
from tests.support.s3.faulty_proxy import build_error_response, start_faulty_proxy

SESSION_TOKEN = "session-token-for-tests"


@pytest.fixture
def input_store(s3):
    with start_faulty_proxy(s3) as proxy:
        yield proxy


@pytest.fixture
def output_store(faulty_s3):
    return faulty_s3


@pytest.fixture
def endpoint_flags(input_store, output_store):
    return "--input-endpoint", input_store.endpoint, "--output-endpoint", output_store.endpoint


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def send_requests(*flags):
    """Send one request to the input store and one to the output store, as `tda scan FLAGS` configures them."""
    options = parse_command_line("scan", "in", "--out", "out", *flags)
    for side in ("endpoint", "output_endpoint"):
        with suppress(StorageError):
            S3Storage(options[side]).stat("s3://tda-test/missing")


def get_credentials_sent(store):
    """Return the set of (access key ID, session token) in the requests that `store` received."""
    return {
        (match and match[1], request.headers.get("X-Amz-Security-Token"))
        for request in store.requests
        for match in [re.search(r"Credential=([^/]+)", request.headers.get("Authorization", ""))]
    }


def format_profile(name, settings=""):
    return f"[profile {name}]\naws_access_key_id={name}-key\naws_secret_access_key=secret\n{settings}\n"


def test_output_session_token_is_not_sent_to_other_input_endpoint(
    input_store, output_store, endpoint_flags, monkeypatch
):
    monkeypatch.setenv("AWS_SESSION_TOKEN", SESSION_TOKEN)
    send_requests(*endpoint_flags)
    assert get_credentials_sent(input_store) == {(None, None)}
    assert get_credentials_sent(output_store) == {("tda-test-access-key", SESSION_TOKEN)}

    input_store.deny_requests(2)
    with pytest.raises(StorageError, match=r"temporary credentials.*--input-profile"):
        S3Storage(parse_command_line("scan", "in", "--out", "out", *endpoint_flags[:2])["endpoint"]).read(
            f"{input_store.uri}/a"
        )
    assert get_credentials_sent(input_store) == {(None, None)}


@pytest.mark.parametrize("source", ["option", "variable"])
def test_input_on_output_store_receives_session_token(input_store, monkeypatch, source):
    monkeypatch.setenv("AWS_SESSION_TOKEN", SESSION_TOKEN)
    flags = ["--input-endpoint", input_store.endpoint]
    if source == "option":
        flags += ["--output-endpoint", f"{input_store.endpoint}/"]
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{input_store.endpoint}/")
    send_requests(*flags)
    assert get_credentials_sent(input_store) == {("tda-test-access-key", SESSION_TOKEN)}


def test_session_token_is_withheld_if_output_has_profile(input_store, config_file, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", SESSION_TOKEN)
    config_file.write_text(format_profile("target"))
    url = input_store.endpoint
    send_requests("--input-endpoint", url, "--output-endpoint", url, "--output-profile", "target")
    assert get_credentials_sent(input_store) == {(None, None), ("target-key", None)}


def test_long_term_keys_sign_requests_to_both_stores(input_store, output_store, endpoint_flags):
    send_requests(*endpoint_flags)
    assert get_credentials_sent(input_store) == get_credentials_sent(output_store) == {("tda-test-access-key", None)}


@pytest.mark.parametrize("method", ["iam-role", "container-role"])
def test_machine_role_is_sent_to_neither_endpoint(input_store, output_store, endpoint_flags, monkeypatch, method):
    role = Credentials("role-key", "role-secret", SESSION_TOKEN, method)
    monkeypatch.setattr(CredentialResolver, "load_credentials", lambda _: role)
    send_requests(*endpoint_flags)
    assert get_credentials_sent(input_store) == get_credentials_sent(output_store) == {(None, None)}


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("s3.amazonaws.com", True),
        ("s3-fips.dualstack.us-gov-west-1.amazonaws.com", True),
        ("s3.cn-north-1.amazonaws.com.cn", True),
        ("bucket.vpce-1a2b-5e6f.s3.us-east-1.vpce.amazonaws.com", True),
        ("ec2-203-0-113-1.compute-1.amazonaws.com", False),
        ("s3-1234.us-east-1.elb.amazonaws.com", False),
        ("s3.amazonaws.com.example.com", False),
    ],
)
def test_is_aws_endpoint_accepts_only_s3_hosts(host, expected):
    assert is_aws_endpoint(f"https://{host}") == expected


def test_stores_use_separate_profiles(input_store, output_store, endpoint_flags, config_file):
    config_file.write_text(format_profile("source", "aws_session_token=source-token") + format_profile("target"))
    send_requests(*endpoint_flags, "--input-profile", "source", "--output-profile", "target")
    assert get_credentials_sent(input_store) == {("source-key", "source-token")}
    assert get_credentials_sent(output_store) == {("target-key", None)}


@pytest.mark.parametrize("template", ["endpoint_url={}", "services=own\n[services own]\ns3=\n  endpoint_url={}"])
def test_profile_endpoint_overrides_environment(
    input_store, output_store, config_file, monkeypatch, tmp_path, template
):
    config_file.write_text(format_profile("source", template.format(input_store.endpoint)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", output_store.endpoint)
    (tmp_path / "scan.toml").write_text('input-profile = "source"\nrequester-pays = false')
    send_requests("--settings", tmp_path / "scan.toml")
    assert get_credentials_sent(input_store) == {("source-key", None)}
    assert get_credentials_sent(output_store) == {("tda-test-access-key", None)}


def test_input_can_be_unsigned_while_output_is_signed(input_store, output_store, endpoint_flags):
    input_store.deny_requests()
    send_requests(*endpoint_flags, "--input-unsigned")
    assert get_credentials_sent(input_store) == {(None, None)}
    assert get_credentials_sent(output_store) == {("tda-test-access-key", None)}


def test_profile_and_unsigned_are_mutually_exclusive():
    with pytest.raises(click.UsageError, match="--output-profile and --output-unsigned"):
        send_requests("--output-profile", "target", "--output-unsigned")


def test_unknown_profile_raises_usage_error(endpoint_flags):
    with pytest.raises(UsageError, match='profile "absent"'):
        send_requests(*endpoint_flags, "--input-profile", "absent")


@pytest.mark.parametrize("enabled", [True, False])
def test_requester_pays_header_is_sent_only_if_enabled(faulty_s3, enabled):
    flags = ["--input-endpoint", faulty_s3.endpoint, *["--requester-pays"] * enabled]
    storage = S3Storage(parse_command_line("scan", "in", "--out", "out", *flags)["endpoint"])
    storage.write(f"{faulty_s3.uri}/a", b"content")
    [file] = storage.list_files(faulty_s3.uri)
    assert storage.open(storage.stat(file.uri)).read() == b"content"
    storage.delete_files([file.uri])
    payers = {request.headers.get("x-amz-request-payer") for request in faulty_s3.requests}
    assert payers == {"requester" if enabled else None}


@pytest.mark.parametrize("first_result", [None, CredentialRetrievalError(provider="role", error_msg="timeout")])
def test_failed_credential_lookup_is_retried(faulty_s3, monkeypatch, first_result):
    results, load_credentials = [first_result], CredentialResolver.load_credentials

    def load_after_one_failure(resolver):
        if not results:
            return load_credentials(resolver)
        if error := results.pop():
            raise error
        return None

    monkeypatch.setattr(CredentialResolver, "load_credentials", load_after_one_failure)
    faulty_s3.intercept = lambda request: "Authorization" not in request.headers and build_error_response(403, "Denied")
    assert S3Storage(faulty_s3.endpoint).read(faulty_s3.put("a", b"content"))[0] == b"content"


@pytest.mark.parametrize("function", ["sys.exit", "print"])
def test_error_omits_credential_process_output(faulty_s3, config_file, monkeypatch, function):
    command = json.dumps(f"import sys; {function}('hunter2')")
    config_file.write_text(f"[default]\ncredential_process={sys.executable} -S -c {command}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("TDA_S3_RETRY_SECONDS", "0")
    with pytest.raises(StorageError, match="cannot load the AWS configuration or credentials") as error:
        S3Storage(faulty_s3.endpoint).read(f"{faulty_s3.uri}/a")
    assert "hunter2" not in str(error.value)
    assert faulty_s3.requests == []


def test_server_message_omits_credentials_and_control_characters(faulty_s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", SESSION_TOKEN)
    message = f"No kms:Decrypt for tda-test-access-key\nwith\u202e {SESSION_TOKEN}"
    faulty_s3.intercept = lambda _: build_error_response(403, "AccessDenied", message)
    with pytest.raises(StorageError, match=re.escape("No kms:Decrypt for *** with ***")):
        S3Storage(faulty_s3.endpoint).read(f"{faulty_s3.uri}/a")
