"""Find the few characters of a text that the clean-up rules may change."""

_PLAIN_BYTES = bytes(range(0x20, 0x7F)).replace(b"`", b"")


def find_special_characters(text: str) -> set[str]:
    """Return the characters of `text` that are backticks or not printable ASCII. This is faster than `set(text)`."""
    remainder = text.encode(errors="surrogatepass").translate(None, _PLAIN_BYTES)
    return set(remainder.decode(errors="surrogatepass"))
