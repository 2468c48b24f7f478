"""Save the state of a training run periodically, so that the same command can resume it."""

import json
import time
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tda.io.storage import NotFound, get_storage, join_uri
from tda.io.storage.directories import stage_directory

CHECKPOINT_SECONDS = 300
_FILE_NAME = "checkpoint.safetensors"


class TrainingCheckpoint:
    """One file in `directory` with the model, the optimiser, a JSON `trainer_state` and `extra_tensors`.

    `extra_tensors` are the trainer's, such as the best weights so far.
    """

    def __init__(self, directory: str, endpoint: str | None) -> None:
        self._directory, self._endpoint = directory, endpoint
        self._storage, self._uri = get_storage(directory, endpoint), join_uri(directory, _FILE_NAME)
        self._last_save_time = time.monotonic()

    def save_if_due(
        self, model: nn.Module, optimiser: Optimizer, trainer_state: dict[str, Any], extra_tensors: dict[str, Tensor]
    ) -> None:
        """Write the checkpoint if more than `CHECKPOINT_SECONDS` have passed since the last write."""
        if time.monotonic() - self._last_save_time <= CHECKPOINT_SECONDS:
            return
        sections: dict[str, dict[str, Any]] = {"model": dict(model.named_parameters()), "best": extra_tensors}
        sections |= {str(index): state for index, state in optimiser.state_dict()["state"].items()}
        tensors = {
            f"{section}/{name}": tensor.contiguous()
            for section, named_tensors in sections.items()
            for name, tensor in named_tensors.items()
        }
        tensors["place/json"] = torch.tensor(list(json.dumps(trainer_state).encode()), dtype=torch.uint8)
        with stage_directory(self._directory, self._endpoint) as local_directory:
            safetensors.torch.save_file(tensors, join_uri(local_directory, _FILE_NAME))
        self._last_save_time = time.monotonic()

    def restore_state(self, model: nn.Module, optimiser: Optimizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Restore `model` and `optimiser`, and return the trainer state and extra tensors: empty if none were saved."""
        sections: dict[str, dict[str, Tensor]] = {}
        with suppress(NotFound):
            for key, tensor in safetensors.torch.load(self._storage.read(self._uri)[0]).items():
                section, _, name = key.partition("/")
                sections.setdefault(section, {})[name] = tensor
        if not sections:
            return {}, {}
        trainer_state, extra_tensors = (
            json.loads(bytes(sections.pop("place")["json"].tolist())),
            sections.pop("best", {}),
        )
        model.load_state_dict(sections.pop("model"), strict=False)  # tied weights are saved once
        state = {int(index): named_tensors for index, named_tensors in sections.items()}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return trainer_state, extra_tensors

    def delete_file(self) -> None:
        self._storage.delete_files([self._uri])
