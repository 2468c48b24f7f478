"""The metadata of the Hugging Face `datasets` library: class names, splits and the list of data files."""

import json
import re
from typing import Any

import pyarrow as pa

from tda.io.readers.records import SourceError
from tda.io.storage import NotFound, Storage, get_storage, join_uri

STATE_FILE_NAME = "state.json"
STATE_FILE_START = re.compile(rb'\s*\{\s*"_data_files"')
_MAX_METADATA_BYTES = 16 << 20
_LIST_TYPES = ("Sequence", "List", "LargeList")

# The names of a ClassLabel by the digits of their index, or for a struct, the ClassNames of its fields.
type ClassNames = dict[bytes, str] | dict[str, ClassNames]


def parse_class_names(schema: pa.Schema, uri: str) -> ClassNames:
    """Return the names of every ClassLabel column in the schema's metadata."""
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        return _parse_feature((metadata.get("info") or {}).get("features"))
    except AttributeError, TypeError, ValueError:
        raise SourceError(f"the Hugging Face metadata of {uri} is damaged. Fetch or write it again.") from None


def _parse_feature(feature: Any) -> ClassNames:
    if isinstance(feature, list):
        return _parse_feature(feature[0]) if feature else {}
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") == "ClassLabel":
        return {b"%d" % index: str(name) for index, name in enumerate(feature.get("names") or ())}
    if feature.get("_type") in _LIST_TYPES:
        return _parse_feature(feature.get("feature"))
    return {name: names for name, child in feature.items() if (names := _parse_feature(child))}


def decode_class_labels(value: Any, class_names: Any) -> Any:
    """Replace each class index in a record by its name. An index without a name, such as -1, becomes None."""
    if isinstance(value, list):
        return [decode_class_labels(item, class_names) for item in value]
    if isinstance(value, dict):
        return value | {key: decode_class_labels(value[key], class_names[key]) for key in value.keys() & class_names}
    # pandas stores an integer column with missing values as floats.
    return class_names.get(value.removesuffix(b".0")) if isinstance(value, bytes) else value


def list_data_files(directory: str, storage: Storage) -> frozenset[str] | None:
    """Return the current data files of a `save_to_disk` directory, or None for any other directory."""
    try:
        state = _read_metadata(join_uri(directory, STATE_FILE_NAME), storage)
        return frozenset(join_uri(directory, entry["filename"]) for entry in state["_data_files"])
    except KeyError, TypeError:
        return None


def get_split_name(uri: str, endpoint: str | None) -> str | None:
    """Return the split of a data file that `DatasetDict.save_to_disk` wrote, which is its directory's name."""
    parent, _, name = uri.rpartition("/")[0].rpartition("/")
    if parent == "s3:/":
        return None
    splits = _read_metadata(join_uri(parent, "dataset_dict.json"), get_storage(uri, endpoint)).get("splits")
    return name if isinstance(splits, list) and name in splits else None


def _read_metadata(uri: str, storage: Storage) -> dict[str, Any]:
    """Return an empty dictionary if the file is missing or is not a small JSON object."""
    try:
        metadata = json.loads(storage.read(uri)[0]) if storage.stat(uri).size <= _MAX_METADATA_BYTES else None
    except NotFound, ValueError, RecursionError:
        return {}
    return metadata if isinstance(metadata, dict) else {}
