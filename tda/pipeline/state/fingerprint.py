"""Hash and compare the settings that determine an output's values."""

import json
from collections.abc import Iterator
from typing import Any

import xxhash

from tda.errors import UsageError

Settings = dict[str, Any]

# These settings only locate the weights, which are hashed separately.
_MODEL_NAME_PATHS = (
    ("extraction", "encoder", "name"),
    ("extraction", "columns", "language_model"),
    ("extraction", "columns", "external_classifier"),
)
_READER_VERSION_PATH = ("input", "reader_version")  # never changes within an output
_SETTING_LABELS = {
    "weights": "the encoder's weights",
    "language_weights": "the language model's weights",
    "external_weights": "the external classifier's weights",
    "model_weights": "the detector's own model",
    "detector": "the detector's weights",
    "tokens": "--window-tokens",
    "cleanup": "the version of the text clean-up",
}
_DEFAULT_FIX = "Use the stored settings, or pass a new directory as --out."
_DERIVED_KEYS = {"layers", "heads", "width", "labelled"}


def hash_json(value: object) -> str:
    """Return the 128-bit hexadecimal hash of the JSON form of `value`, with sorted keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def compute_fingerprint(settings: Settings) -> str:
    """Hash `settings`, excluding model names and the reader version."""
    omitted = (*_MODEL_NAME_PATHS, _READER_VERSION_PATH)
    return hash_json(sorted((path, value) for path, value in _flatten_settings(settings) if path not in omitted))


def list_earlier_fingerprints(settings: Settings) -> list[str]:
    """Return the fingerprints that the output may have had before it gained kept columns, which are appended."""
    keep = settings["input"].get("keep", ())
    return [
        compute_fingerprint(settings | {"input": settings["input"] | {"keep": keep[:count]}})
        for count in range(len(keep))
    ]


def has_model_name_changed(stored: Settings, requested: Settings) -> bool:
    """Return whether a model name in `requested` differs from `stored`, so that its weights must be verified."""
    stored_values, requested_values = dict(_flatten_settings(stored)), dict(_flatten_settings(requested))
    return any(
        path in requested_values and stored_values.get(path) != requested_values[path] for path in _MODEL_NAME_PATHS
    )


def check_settings_match(stored: Settings, requested: Settings, output_uri: str, fix: str = _DEFAULT_FIX) -> None:
    """Raise UsageError, ending with `fix`, if `requested` differs from `stored`. Keys that it omits are ignored."""
    stored_values = dict(_flatten_settings(stored))
    changes = {
        path[-1]: (stored_values.get(path), value)
        for path, value in _flatten_settings(requested)
        if path not in _MODEL_NAME_PATHS and path[-1] not in _DERIVED_KEYS and stored_values.get(path) != value
    }
    if changes:
        differences = "; ".join(
            f"{_SETTING_LABELS.get(name, '--' + name.replace('_', '-'))} (stored: {_format_value(old)}, "
            f"requested: {_format_value(new)})"
            for name, (old, new) in changes.items()
        )
        fix += " Without --detector, a scan uses the output's own copy." if "detector" in changes else ""
        raise UsageError(f"{output_uri} was created with different settings: {differences}. {fix}")


def _flatten_settings(settings: Settings, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, (*path, name))
        else:
            yield (*path, name), list(value) if isinstance(value, tuple) else value


def _format_value(value: object) -> str:
    return (",".join(map(str, value)) or "none") if isinstance(value, list) else str(value) or "''"
