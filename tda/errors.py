"""User-facing errors. Each message names the cause and, where there is one, the fix."""


class TdaError(Exception):
    """The operation failed or is incomplete."""

    exit_status = 1


class UsageError(TdaError, ValueError):
    """The arguments or inputs are invalid."""

    exit_status = 2
