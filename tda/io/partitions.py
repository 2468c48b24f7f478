"""Column values that Spark, Hive and pyarrow store in directory names, such as `label=human`."""

from urllib.parse import unquote

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def parse_partitions(uri: str) -> dict[str, str | None]:
    """Return the partition values of the directories above the file at `uri`."""
    directories = (directory.partition("=") for directory in uri.split("/")[:-1] if "=" in directory)
    return {name: None if value == _NULL_VALUE else unquote(value) for name, _, value in directories}
