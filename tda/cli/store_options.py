"""The options that locate and authenticate S3 stores. Commands receive them as `endpoint` and `output_endpoint`."""

from dataclasses import dataclass

import click

from tda.io.storage.endpoint import EndpointSettings, is_same_url


@dataclass(frozen=True)
class StoreArgs:
    """Values of `STORE_OPTIONS`. `endpoint` and `output_endpoint` already encode the other fields."""

    endpoint: str | None
    output_endpoint: str | None
    input_profile: str | None
    output_profile: str | None
    input_unsigned: bool
    output_unsigned: bool
    requester_pays: bool


def _build_settings(context: click.Context, side: str, url: str | None, withhold_token: bool = False) -> str | None:
    profile, unsigned = context.params.get(f"{side}_profile"), bool(context.params.get(f"{side}_unsigned"))
    if profile and unsigned:
        raise click.UsageError(f"--{side}-profile and --{side}-unsigned exclude each other. Pass one of them.")
    return EndpointSettings(
        url, profile, unsigned, bool(context.params.get("requester_pays")), withhold_token
    ).to_string()


def _encode_input_endpoint(context: click.Context, _parameter: click.Parameter, url: str | None) -> str | None:
    """Return the encoded input endpoint. Also encode `output_endpoint`, since every other store option is now set."""
    output_url = context.params.get("output_endpoint")
    context.params["output_endpoint"] = _build_settings(context, "output", output_url)
    output_uses_default_chain = not (context.params.get("output_profile") or context.params.get("output_unsigned"))
    shares_credentials = output_uses_default_chain and is_same_url(url, output_url)
    return _build_settings(context, "input", url, withhold_token=bool(url) and not shares_credentials)


# Click parses eager options first, so their values are available to the callback of --input-endpoint.
STORE_OPTIONS = (
    click.option(
        "--input-endpoint",
        "endpoint",
        callback=_encode_input_endpoint,
        metavar="URL",
        help="S3 endpoint of the input texts, if not AWS.",
    ),
    click.option(
        "--output-endpoint",
        is_eager=True,
        metavar="URL",
        help="S3 endpoint of tda's outputs, including scans and detectors that it reads back, if not AWS.",
    ),
    *(
        click.option(f"--{side}-profile", is_eager=True, metavar="NAME", help=f"AWS profile for the {side} store.")
        for side in ("input", "output")
    ),
    *(
        click.option(f"--{side}-unsigned", is_eager=True, is_flag=True, help=f"Access the {side} store anonymously.")
        for side in ("input", "output")
    ),
    click.option("--requester-pays", is_eager=True, is_flag=True, help="Accept the charges of requester-pays buckets."),
)
