"""Resolve the output path of a command's HTML page."""

from contextlib import suppress

from tda.errors import UsageError

_GENERATOR_TAG = b'<meta name="generator" content="tda">'


def resolve_page_uri(out: str | None, default: str, endpoint: str | None) -> str:
    """Return the URI of `out`, or else of `default`. A file at `default` may be overwritten only if tda wrote it."""
    from tda.io.storage import NotFound, get_storage, resolve_uri

    uri = resolve_uri(default if out is None else out)
    if not uri.lower().endswith((".html", ".htm")):
        raise UsageError(f"cannot write a page to {uri}. Pass an --out that ends in .html.")
    with suppress(NotFound):
        if out is None and _GENERATOR_TAG not in get_storage(uri, endpoint).read(uri)[0]:
            raise UsageError(f"tda did not write {uri}. Move it, or pass another --out.")
    return uri
