"""Parse URLs, strip their credentials, and classify IP addresses."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

# A secret can have any name, so a parameter is kept only if it is a short page number or a language tag.
_SAFE_PARAMETER = re.compile(
    r"(p|page|paged|id|(page|post|article|story|news)[_-]?id)=\d{1,10}|(lang|language|locale|hl)=[a-z]{2}([_-][a-z]{2})?",
    re.ASCII | re.IGNORECASE,
)
_PATH_PARAMETER = re.compile(r";([^/;=]*=[^/;]*)")
_NAT64 = ip_network("64:ff9b::/96")


def parse_http_url(text: str, base: URL | None = None) -> URL | None:
    """Parse `text` relative to `base`, without its fragment. Return None unless it is an http(s) URL with a host."""
    try:
        url = base.join(URL(text.strip())) if base else URL(text.strip())
        valid = url.scheme in ("http", "https") and url.host and url.port and " " not in url.host
    except ValueError:
        return None
    return url.with_fragment(None) if valid else None


def strip_credentials(url: URL) -> str:
    """Return `url` without its user, its password and every parameter that is not known to be safe."""
    path = _PATH_PARAMETER.sub(lambda match: match[0] if _SAFE_PARAMETER.fullmatch(match[1]) else "", url.raw_path)
    query = "&".join(filter(_SAFE_PARAMETER.fullmatch, url.raw_query_string.split("&")))
    return f"{url.origin()}{path}{'?' if query else ''}{query}"


def has_private_parameters(url: URL) -> bool:
    """Return whether `strip_credentials` removes a parameter, in which case other URLs can have the same result."""
    return strip_credentials(url) != f"{url.origin()}{url.raw_path_qs}"


def is_public_address(text: str) -> bool:
    """Return whether the IP address `text` is public.

    An IPv6 address that embeds an IPv4 address is classified by it.
    """
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.is_site_local:
            return False
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not address.is_multicast
