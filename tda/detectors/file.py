"""Save and load detectors. A stored detector is a directory with `detector.json` and the safetensors file it names."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.numpy
import xxhash

from tda.detectors.calibration import Calibration
from tda.detectors.detector import Detector, TrainingDataHashes
from tda.detectors.human_ranges import HumanRanges
from tda.detectors.methods.registry import DETECTOR_CLASSES, load_detector_class
from tda.detectors.tensors import Tensors, add_prefix, select_prefix
from tda.encoder.settings import ExtractionConfig
from tda.errors import TdaError, UsageError
from tda.io.storage import NotFound, Storage, get_storage, is_s3, join_uri, resolve_uri

FORMAT_VERSION = 1
MANIFEST_NAME = "detector.json"
SHIPPED_NAMES = ("default", "thorough", "fast")
SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")
# The `weights_hash` of each detector that an earlier release shipped under a name.
SUPERSEDED_HASHES = {
    "default": (
        "ed6784192b395e5c1f3604db26753e78",
        "d5f3a4ba22db238c85d094d1d9623376",
        "d6c07b9443d4159691659b8cd97a475f",
    ),
    "thorough": (
        "54beedc0f7e060a130c17cf71c71beb2",
        "fa7adbd5a7310bf194e66f8dd2f9d685",
        "e0e9db66833b5bbf06777a29241ae1be",
    ),
    "fast": ("a96027fa8aa74d4b7faf5a140d9df2e3", "5fa46c9326da67cb1345c4e4541472cf"),
}

_ModelLocation = str | os.PathLike[str] | None
_FORMAT = "tda-detector"
_WEIGHTS_NAME_PATTERN = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_SHARED_DIRECTORY = "shared"
_SHARED_PREFIXES = ("model.classifier.", "model.ngram_weights", "seen.")
_DETECTOR_HINT = f"Name one that ships with tda ({', '.join(SHIPPED_NAMES)}), train one with `tda train`"


def check_destination(uri: str | os.PathLike[str], endpoint: str | None = None) -> None:
    """Raise `UsageError` if `save_detector` would reject `uri`. Call it before long-running work."""
    directory = resolve_uri(uri)
    _find_existing_weights(get_storage(directory, endpoint), directory)


def save_detector(
    detector: Detector, uri: str | os.PathLike[str], endpoint: str | None = None, *, share_weights: bool = False
) -> None:
    """Write `detector` to the directory `uri`. A detector there is replaced atomically, and other files are kept.

    With `share_weights`, the large tensors go to the sibling directory `shared`, where equal ones are stored once.
    """
    directory = resolve_uri(uri)
    storage = get_storage(directory, endpoint)
    previous_name = _find_existing_weights(storage, directory)
    calibration = detector.calibration
    sections = {
        "model": detector.to_tensors(),
        "seen": detector.seen.to_tensors(),
        "calibration": calibration.to_tensors() if calibration else {},
        "human": detector.human_ranges.to_tensors() if detector.human_ranges else {},
    }
    tensors = {
        key: array
        for section, named_tensors in sections.items()
        for key, array in add_prefix(named_tensors, f"{section}.").items()
    }
    # Weights files are named by content, so the old detector stays valid until the manifest is replaced.
    shared_names = []
    for prefix in _SHARED_PREFIXES if share_weights else ():
        if shared := {key: tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}:
            shared_names.append(_write_weights(storage, _get_shared_directory(directory), shared))
    name = _write_weights(storage, directory, tensors)
    manifest = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "weights": name,
        **({"shared_weights": shared_names} if shared_names else {}),
        "calibration": calibration.to_json() if calibration else None,
        **detector.get_settings(),
    }
    storage.write(join_uri(directory, MANIFEST_NAME), f"{json.dumps(manifest, indent=1)}\n".encode())
    if previous_name and previous_name != name:
        storage.delete_files([join_uri(directory, previous_name)])


def get_shipped_name(name_or_uri: str | os.PathLike[str] | None) -> str | None:
    """Return the name of the shipped detector that `name_or_uri` selects, or None if it is a path."""
    if name_or_uri is None:
        return SHIPPED_NAMES[0]
    # A user's own detector may be in a directory of the same name.
    return str(name_or_uri) if name_or_uri in SHIPPED_NAMES and not Path(name_or_uri, MANIFEST_NAME).exists() else None


def load_detector(
    name_or_uri: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
    *,
    encoder: str | os.PathLike[str] | None = None,
    language_model: str | os.PathLike[str] | None = None,
    external_classifier: str | os.PathLike[str] | None = None,
) -> Detector:
    """Load a shipped detector by name, or the one in a local or s3:// directory. None is the shipped `default`.

    Its models are loaded when it first scores a text. `encoder`, `language_model` and `external_classifier` are the
    current names or directories of the models that it was trained with.
    """
    shipped_name = get_shipped_name(name_or_uri)
    directory = resolve_uri(SHIPPED_DIRECTORY / shipped_name if shipped_name else name_or_uri or "").removesuffix(
        f"/{MANIFEST_NAME}"
    )
    storage = get_storage(directory, endpoint)
    locations = {"language_model": language_model, "external_classifier": external_classifier}
    try:
        return _deserialize_detector(*_read_files(storage, directory), directory, encoder, locations)
    except _DetectorNotFound:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise TdaError(f"the detector in {directory} is damaged: {cause}. Copy or train it again.") from error


class _DetectorNotFound(UsageError):
    """The path has no manifest that tda wrote."""


def _read_files(storage: Storage, directory: str) -> tuple[dict[str, Any], Tensors]:
    manifest = _read_manifest(storage, directory)
    while True:
        try:
            weights, _ = storage.read(join_uri(directory, manifest["weights"]))
            break
        except NotFound:
            # A writer may have replaced the detector between the two reads.
            previous_manifest, manifest = manifest, _read_manifest(storage, directory)
            if manifest == previous_manifest:
                raise ValueError(f"its {manifest['weights']} is missing") from None
    tensors = _parse_weights(weights, manifest["weights"])
    for name in manifest.get("shared_weights", ()):
        uri = join_uri(_get_shared_directory(directory), name)
        try:
            tensors |= _parse_weights(storage.read(uri)[0], name)
        except NotFound:
            raise ValueError(f"{uri} is missing") from None
    return manifest, tensors


def _get_shared_directory(directory: str) -> str:
    return join_uri(directory.rpartition("/")[0], _SHARED_DIRECTORY)


def _write_weights(storage: Storage, directory: str, tensors: Tensors) -> str:
    """Write `tensors` to a file that is named after its content, and return that name."""
    # safetensors ignores strides, so it needs contiguous copies.
    weights = safetensors.numpy.save({key: array.copy() for key, array in tensors.items()})
    name = _compute_weights_name(weights)
    storage.write(join_uri(directory, name), weights)
    return name


def _parse_weights(weights: bytes, name: str) -> Tensors:
    if _compute_weights_name(weights) != name:
        raise ValueError(f"its {name} does not match its checksum")
    return safetensors.numpy.load(weights)


def _read_manifest(storage: Storage, directory: str) -> dict[str, Any]:
    try:
        content, _ = storage.read(join_uri(directory, MANIFEST_NAME))
    except NotFound:
        raise _DetectorNotFound(
            f"{directory} is not a detector: it has no {MANIFEST_NAME}. {_DETECTOR_HINT}, or check the path."
        ) from None
    try:
        manifest = json.loads(content)
    except ValueError:
        raise ValueError(f"its {MANIFEST_NAME} is not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise _DetectorNotFound(
            f"{directory} is not a detector: its {MANIFEST_NAME} is not tda's. {_DETECTOR_HINT}, or check the path."
        )
    if manifest["format_version"] > FORMAT_VERSION:
        raise TdaError(
            f"{directory} has format {manifest['format_version']}; this tda reads up to {FORMAT_VERSION}. Upgrade tda."
        )
    if not all(map(_WEIGHTS_NAME_PATTERN.fullmatch, [manifest["weights"], *manifest.get("shared_weights", ())])):
        raise ValueError(f"its {MANIFEST_NAME} does not name a weights file")
    return manifest


def _deserialize_detector(
    manifest: dict[str, Any],
    tensors: Tensors,
    directory: str,
    encoder: _ModelLocation,
    locations: dict[str, _ModelLocation],
) -> Detector:
    def get_section(name: str) -> Tensors:
        return select_prefix(tensors, f"{name}.")

    if manifest["method"] not in DETECTOR_CLASSES:
        raise TdaError(
            f"{directory} uses the method {manifest['method']!r}, which this version does not support. Upgrade tda."
        )
    extraction = ExtractionConfig.from_json(manifest["extraction"])
    new_locations: dict[str, Any] = {
        name: os.fspath(locations[name] or stored) for name, stored in extraction.columns.model_locations.items()
    }
    extraction = replace(extraction, columns=replace(extraction.columns, **new_locations))
    if extraction.find_missing_columns(manifest["columns"]):
        raise ValueError("it reads columns that its extraction settings do not produce")
    calibration = manifest["calibration"]
    return load_detector_class(manifest["method"]).from_tensors(
        get_section("model"),
        extraction=extraction,
        columns=tuple(manifest["columns"]),
        min_tokens=int(manifest["min_tokens"]),
        content_types=tuple(manifest["kinds"]) if "kinds" in manifest else None,
        encoder_override=os.fspath(encoder) if encoder else None,
        seen=TrainingDataHashes.from_tensors(get_section("seen")),
        human_ranges=HumanRanges.from_tensors(get_section("human")) if get_section("human") else None,
        calibration=Calibration.from_stored(calibration, get_section("calibration")) if calibration else None,
    )


def _find_existing_weights(storage: Storage, directory: str) -> str | None:
    """Return the weights file name of the detector in `directory`, or None if it has no detector."""
    if not is_s3(directory) and Path(directory).is_file():
        raise UsageError(f"{directory} is a file, and a detector is a directory. Choose another path.")
    with suppress(NotFound):
        content, _ = storage.read(join_uri(directory, MANIFEST_NAME))
        # Not parsed, so that a detector with a truncated manifest can be replaced too.
        if f'"{_FORMAT}"'.encode() not in content:
            raise UsageError(
                f"{join_uri(directory, MANIFEST_NAME)} is not a tda detector manifest. Remove it, or "
                "choose another path."
            )
        match = _WEIGHTS_NAME_PATTERN.search(content.decode(errors="replace"))
        return match[0] if match else None
    return None


def _compute_weights_name(weights: bytes) -> str:
    return f"weights-{xxhash.xxh3_64_hexdigest(weights)}.safetensors"
