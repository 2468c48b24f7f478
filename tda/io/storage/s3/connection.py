"""Creating a boto3 client, and choosing the credentials that its endpoint may receive."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore import exceptions as boto_errors
from botocore.config import Config

from tda.errors import UsageError
from tda.io.storage.base import StorageError
from tda.io.storage.endpoint import INVALID_ENDPOINT_MESSAGE, EndpointSettings, is_same_url
from tda.io.storage.s3.retries import RetryPolicy

MAX_CONNECTIONS = 32
_MACHINE_ROLE_METHODS = ("iam-role", "container-role")
_AWS_S3_HOST = re.compile(
    r"(bucket\.vpce-[a-z0-9-]+\.)?s3(-fips|-accelerate)?(\.dualstack)?([.-][a-z]{2}(-[a-z]+)+-\d+)?(\.vpce)?"
    r"\.amazonaws\.com(\.cn)?"
)

type UnsignedReason = Literal["requested", "no_credentials", "token_withheld"]


@dataclass(frozen=True)
class S3Connection:
    """A boto3 client that makes one attempt per call. It has either `credentials` or an `unsigned_reason`."""

    client: Any
    credentials: Any
    unsigned_reason: UnsignedReason | None

    @property
    def host(self) -> str:
        return urlsplit(self.client.meta.endpoint_url).netloc.rpartition("@")[2]

    def mask_credentials(self, text: str) -> str:
        if not self.credentials:
            return text
        with suppress(boto_errors.BotoCoreError, boto_errors.ClientError):
            frozen = self.credentials.get_frozen_credentials()
            for value in filter(None, (frozen.token, frozen.secret_key, frozen.access_key)):
                text = text.replace(value, "***")
            return text
        return ""


class S3Connector:
    """Creates connections for one store. The user's AWS variables and config file override tda's defaults."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._settings = settings
        self._core_session = botocore.session.Session(profile=settings.profile)
        try:
            self._aws_config = self._core_session.get_scoped_config()
        except boto_errors.BotoCoreError as error:
            if settings.profile and isinstance(error, boto_errors.ProfileNotFound):
                raise UsageError(
                    f'the AWS profile "{settings.profile}" does not exist on this machine. Check its name and ~/.aws.'
                ) from None
            raise StorageError(describe_configuration_error(error)) from None
        self.policy = RetryPolicy.from_config(self._aws_config)
        self._url, region = settings.url, None
        if settings.profile:
            # In boto3, AWS_ENDPOINT_URL overrides the profile, which would send its credentials to the other store.
            services = self._core_session.full_config.get("services", {}).get(self._aws_config.get("services"), {})
            self._url = self._url or services.get("s3", {}).get("endpoint_url") or self._aws_config.get("endpoint_url")
            region = self._aws_config.get("region")
        self._session = boto3.Session(botocore_session=self._core_session, region_name=region)

    def open_connection(self) -> S3Connection:
        """Look up credentials and create a client. Raises botocore's error if the lookup fails."""
        if self._settings.unsigned:
            return self._create_connection(None, "requested")
        if (credentials := self.find_credentials()) is None:
            return self._create_connection(None, "no_credentials")
        if credentials.get_frozen_credentials().token and not self._can_send_token(credentials.method):
            return self._create_connection(None, "token_withheld")
        return self._create_connection(credentials, None)

    def find_credentials(self) -> Any:
        """Return the credentials or None. None is not cached: an instance metadata timeout gives it too."""
        try:
            return self._session.get_credentials()
        except ValueError as error:  # a credential process printed something other than JSON
            raise StorageError(describe_configuration_error(error)) from None

    def _can_send_token(self, credential_method: str) -> bool:
        """A request carries the session token itself, whereas a secret key only signs it."""
        url = self._settings.url
        if not url or self._settings.profile:
            return True
        if not self._settings.withhold_token and credential_method not in _MACHINE_ROLE_METHODS:
            return True
        return is_aws_endpoint(url) or is_same_url(url, self._create_client(None, signed=False).meta.endpoint_url)

    def _create_connection(self, credentials: Any, unsigned_reason: UnsignedReason | None) -> S3Connection:
        client = self._create_client(self._url, signed=credentials is not None)
        client.meta.events.register("provide-client-params.s3", _move_accept_encoding_to_context)
        client.meta.events.register_last("request-created", _add_accept_encoding_header)
        return S3Connection(client, credentials, unsigned_reason)

    def _create_client(self, url: str | None, signed: bool) -> Any:
        config = Config(
            signature_version=None if signed else UNSIGNED,
            retries={"mode": self._get_setting("retry_mode", "standard"), "total_max_attempts": 1},
            connect_timeout=min(self.policy.timeout_seconds, 10),
            read_timeout=self.policy.timeout_seconds,
            max_pool_connections=MAX_CONNECTIONS,
            request_checksum_calculation=self._get_setting("request_checksum_calculation", "when_required"),
            response_checksum_validation=self._get_setting("response_checksum_validation", "when_required"),
        )
        try:
            return self._session.client("s3", endpoint_url=url, config=config)
        except ValueError:
            raise UsageError(INVALID_ENDPOINT_MESSAGE) from None

    def _get_setting(self, name: str, default: str) -> str:
        return os.environ.get(f"AWS_{name.upper()}") or self._aws_config.get(name) or default


def is_aws_endpoint(url: str) -> bool:
    """Match S3's own host names only: customers' servers have names under amazonaws.com too."""
    with suppress(ValueError):
        return bool(_AWS_S3_HOST.fullmatch(urlsplit(url).hostname or ""))
    return False


def describe_configuration_error(error: Exception) -> str:
    """Name only the type of `error`, since its text can hold a credential process's output."""
    return (
        f"cannot load the AWS configuration or credentials ({type(error).__name__}). "
        "Check AWS_PROFILE, the other AWS_ variables and ~/.aws."
    )


def _move_accept_encoding_to_context(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """Let calls pass `AcceptEncoding`, which is no parameter of the S3 API."""
    context["accept_encoding"] = params.pop("AcceptEncoding", None)


def _add_accept_encoding_header(request: Any, **_: Any) -> None:
    """Runs after signing: GCS rewrites this header in transit, so the signature must not cover it."""
    if encoding := request.context.get("accept_encoding"):
        request.headers["Accept-Encoding"] = encoding
