"""The connection settings of an S3 store, and their encoding as one string."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlencode

from tda.errors import UsageError

INVALID_ENDPOINT_MESSAGE = "the S3 endpoint or region is not valid. An endpoint is like https://host:9000."
_FLAG_NAMES = ("unsigned", "requester_pays", "withhold_token")


@dataclass(frozen=True)
class EndpointSettings:
    """The parsed `endpoint` argument: a URL, with the other fields as its fragment (`https://host#profile=name`).

    `url` is None for the default endpoint. `withhold_token` marks a store that is not the output's, and so must not
    receive a session token from the default credential chain. Settings name credentials and never contain them.
    """

    url: str | None = None
    profile: str | None = None
    unsigned: bool = False
    requester_pays: bool = False
    withhold_token: bool = False

    @classmethod
    def from_string(cls, endpoint: str | None) -> EndpointSettings:
        url, _, fragment = (endpoint or "").partition("#")
        values = dict(parse_qsl(fragment, keep_blank_values=True))
        flags: dict[str, Any] = {name: values.pop(name, "0") == "1" for name in _FLAG_NAMES}
        profile = values.pop("profile", None)
        if values:
            raise UsageError(INVALID_ENDPOINT_MESSAGE)
        return cls(url or None, profile, **flags)

    def to_string(self) -> str | None:
        values = {name: "1" for name in _FLAG_NAMES if getattr(self, name)}
        if self.profile:
            values["profile"] = self.profile
        return f"{self.url or ''}#{urlencode(values)}" if values else self.url


def is_same_url(first: str | None, second: str | None) -> bool:
    return (first or "").rstrip("/").lower() == (second or "").rstrip("/").lower()
