"""Store the result of each training stage under a hash of its inputs, so that the same command resumes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.numpy

from tda.detectors.detector import Detector
from tda.detectors.file import load_detector, save_detector
from tda.detectors.methods.checkpoint import TrainingCheckpoint
from tda.detectors.tensors import Tensors, compute_content_hash
from tda.io.storage import NotFound, get_storage, join_uri

_DETECTOR_HASH_LENGTH = 8


@dataclass(frozen=True)
class StageCache:
    """A local or s3:// `directory` of tensors and detectors, and of the checkpoints of unfinished ones."""

    directory: str
    endpoint: str | None = None

    def get_uri(self, stage: str, settings: object, inputs: Tensors, hash_length: int = 16) -> str:
        """Return the location of the files of `stage` for these `settings` and `inputs`."""
        return join_uri(self.directory, f"{stage}-{compute_content_hash(settings, inputs)[:hash_length]}")

    def load_or_compute(self, uri: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the tensors at `uri`. If absent, call `compute` and store them."""
        storage, file_uri = get_storage(uri, self.endpoint), f"{uri}.safetensors"
        with suppress(NotFound):
            return safetensors.numpy.load(storage.read(file_uri)[0])
        tensors = {name: np.ascontiguousarray(array) for name, array in compute().items()}
        storage.write(file_uri, safetensors.numpy.save(tensors))
        return tensors

    def load_or_train(self, uri: str, train: Callable[[TrainingCheckpoint], Tensors]) -> Tensors:
        """Like `load_or_compute`, with a checkpoint that is deleted once the result is stored."""
        checkpoint = TrainingCheckpoint(uri, self.endpoint)
        tensors = self.load_or_compute(uri, partial(train, checkpoint))
        checkpoint.delete_file()
        return tensors

    def load_or_fit(
        self, stage: str, settings: object, inputs: Tensors, fit: Callable[[TrainingCheckpoint], tuple[Detector, str]]
    ) -> tuple[Detector, str]:
        """Like `load_or_train`, for a detector and the description of its best setting."""
        uri = self.get_uri(stage, settings, inputs, _DETECTOR_HASH_LENGTH)
        storage, setting_uri = get_storage(uri, self.endpoint), join_uri(uri, "setting.note")
        checkpoint = TrainingCheckpoint(uri, self.endpoint)
        try:
            setting = storage.read(setting_uri)[0].decode()
        except NotFound:
            setting = None
        if setting is None:
            detector, setting = fit(checkpoint)
            save_detector(detector, uri, self.endpoint)
            storage.write(setting_uri, setting.encode())
        else:
            detector = load_detector(uri, self.endpoint)
        checkpoint.delete_file()
        return detector, setting
