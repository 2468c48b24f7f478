"""Run py3langid's model, with the results of its `rank` method.

Its file takes 0.7 seconds to decompress, so the arrays are cached and memory-mapped. The library walks the model's
automaton in Python, which a Numba kernel does here.
"""

import math
import unicodedata
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs
import pyarrow as pa
import xxhash
from py3langid.langid import MODEL_DIR, MODEL_FILE, LanguageIdentifier

from tda.features.cpu.jit import as_int, kernel
from tda.io.storage import StorageError, get_storage

_CACHE_FORMAT_VERSION = 1  # increment it after a change to `_build_arrays` or `_EXCLUDED_LABELS`
# Detectors store language codes. These variants are left out of the model, so that a text gets the code of the
# standard language ("zh" for "yue", "en" for "pcm").
_EXCLUDED_LABELS = frozenset(
    "an ary arz crh ext gcf gcr gom grc hbo lij ltg pcm sdh uzs vec wa wuu yue".split()  # noqa: SIM905
)


class LanguageIdModel:
    """A naive Bayes classifier of byte n-grams. A language with two scripts occurs twice in `labels`."""

    def __init__(self, arrays: pa.RecordBatch) -> None:
        def get_array(name: str) -> np.ndarray:
            return arrays[name].values.to_numpy()

        self.labels: list[str] = arrays["labels"].values.to_pylist()
        self._weights, self._priors = get_array("weights").reshape(-1, len(self.labels)), get_array("priors")
        self._automaton = get_array("transitions"), get_array("transition_rows"), get_array("state_features")
        self._repeated_labels = [
            (first_index, index)
            for index, label in enumerate(self.labels)
            if (first_index := self.labels.index(label)) != index
        ]

    def compute_probabilities(self, text: str) -> np.ndarray:
        """Return the float64 probability of each of `labels`. A repeated label gets 0 after its first occurrence."""
        data = unicodedata.normalize("NFC", text.lower() if text.isupper() else text).encode()
        features, counts = np.empty(len(data), np.int64), np.zeros(len(data), np.float32)
        if feature_count := _count_features(np.frombuffer(data, np.uint8), *self._automaton, features, counts):
            scores = np.log1p(counts[:feature_count]) @ self._weights[features[:feature_count]] + self._priors
            scores *= 1 / math.sqrt(len(data))
            probabilities = np.exp(scores - scores.max())
        else:
            probabilities = np.ones(len(self.labels), np.float32)
        probabilities /= probabilities.sum()
        for first_index, index in self._repeated_labels:
            probabilities[first_index] += probabilities[index]
            probabilities[index] = 0
        return probabilities.astype(np.float64)


@cache
def get_model() -> LanguageIdModel:
    try:
        cache_directory = platformdirs.user_cache_path("tda")
    except RuntimeError:  # the user has no home directory, as in a container that runs with an arbitrary user id
        return LanguageIdModel(_build_arrays())
    return load_model(cache_directory)


def load_model(cache_directory: Path) -> LanguageIdModel:
    """Return the model from `cache_directory`, which need not exist or be writable."""
    model_hash = xxhash.xxh3_64_hexdigest((MODEL_DIR / MODEL_FILE).read_bytes())
    path = str(cache_directory.absolute() / f"languages-{_CACHE_FORMAT_VERSION}-{model_hash}.arrow")
    with suppress(OSError, pa.ArrowInvalid):  # missing or truncated
        return LanguageIdModel(pa.ipc.open_file(pa.memory_map(path)).get_batch(0))
    arrays, sink = _build_arrays(), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, arrays.schema) as writer:
        writer.write(arrays)
    with suppress(StorageError):
        get_storage(path).write(path, sink.getvalue())
    return LanguageIdModel(arrays)


def _build_arrays() -> pa.RecordBatch:
    """Return one row, with a list column for each array of the model."""
    model = LanguageIdentifier.from_model_file(MODEL_FILE)
    model.set_languages([label for label in model.labels if label not in _EXCLUDED_LABELS])
    arrays = {
        "labels": model.nb_classes,
        "weights": np.ascontiguousarray(model.nb_ptc, np.float32).ravel(),  # float16 is slow to multiply
        "priors": model.nb_pc,
        "transitions": np.asarray(model.tk_nextmove),
        "transition_rows": np.asarray(model.tk_row),
        "state_features": np.array(model.tk_output, np.int32),
    }
    return pa.record_batch(
        {name: pa.ListArray.from_arrays([0, len(values)], pa.array(values)) for name, values in arrays.items()}
    )


@kernel
def _count_features(
    data: np.ndarray,
    transitions: np.ndarray,
    transition_rows: np.ndarray,
    state_features: np.ndarray,
    features: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Write the distinct features of `data` in order of occurrence, and add to their `counts`. Return their number.

    The search for duplicates takes quadratic time, so `data` must be short.
    """
    state = feature_count = as_int(0)
    for byte in data:
        state = as_int(transitions[as_int(transition_rows[state]) << 8 | byte])
        if state_features[state] >= 0:
            features[feature_count], index = state_features[state], 0
            while features[index] != features[feature_count]:
                index += 1
            counts[index] += 1
            feature_count += index == feature_count
    return feature_count
