"""Format numbers and user-supplied text for the console and for pages."""

_MISSING_VALUE = "\N{EN DASH}"


def escape_unprintable(text: str) -> str:
    """Escape unprintable characters. File and column names can contain line breaks or terminal control codes."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def format_rate(fraction: float) -> str:
    """Format a configured `fraction`, such as a false-positive rate, as a percentage without trailing zeros."""
    return f"{fraction * 100:.6f}".rstrip("0").rstrip(".") + "%"


def format_percent(fraction: float | None) -> str:
    """Format a measured `fraction` as a percentage. Only exact 0 and 1 are shown as 0% and 100%."""
    if fraction is None:
        return _MISSING_VALUE
    if fraction in (0, 1):
        return format_rate(fraction)
    if fraction < 0.00005:
        return "<0.01%"
    if fraction >= 0.9995:
        return ">99.9%"
    return f"{fraction:.2%}" if fraction < 0.01 else f"{fraction:.1%}"


def format_count(number: int | None, noun: str = "") -> str:
    """Format `number` with thousands separators, followed by `noun` in the singular or plural."""
    return _MISSING_VALUE if number is None else f"{number:,} {noun}{'s' * bool(noun and number != 1)}".rstrip()


def format_decimal(value: float | None, decimals: int = 3) -> str:
    return _MISSING_VALUE if value is None else f"{value:.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def format_name(text: str, max_length: int = 120) -> str:
    """Escape `text` and elide its middle if it is longer than `max_length`."""
    return (
        escape_unprintable(text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-max_length // 2 :]}")
        or "(none)"
    )


def format_timestamp(timestamp: str) -> str:
    """Format the ISO `timestamp` of a run summary, which is in UTC, to the minute."""
    return timestamp[:16].replace("T", " ")
