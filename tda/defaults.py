"""Substitute defaults for omitted options."""


def get_or_default[Value](value: Value | None, default: Value) -> Value:
    """Return `value`, or `default` if it is None. Unlike `or`, this keeps 0 and empty tuples."""
    return default if value is None else value
