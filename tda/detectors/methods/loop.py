"""The resumable training loop of every torch model that takes long to train."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tda.detectors.data.rows import compute_key
from tda.detectors.methods.checkpoint import TrainingCheckpoint

_MAX_GRADIENT_NORM = 1.0


class TrainingTask(ABC):
    """A model, its optimiser and the step that trains them. `step` is the number of finished steps.

    A step may depend only on the model, the optimiser, the result of `get_state` and torch's seeded generator. Then a
    resumed run ends with the same weights as an uninterrupted one.
    """

    model: nn.Module
    optimiser: Optimizer

    def __init__(self, seed: int) -> None:
        self.seed, self.step = seed, 0

    @abstractmethod
    def create_model(self) -> tuple[nn.Module, Optimizer]:
        """Return the initial model and its optimiser."""

    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def run_step(self) -> str:
        """Train for one step, advance `step` and return a progress message."""

    def get_step_seed(self) -> int:
        """Return the seed of torch's generator for the next step."""
        return compute_key(f"{self.seed} {self.step}")

    def get_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the JSON values and the tensors that a checkpoint needs besides the model and the optimiser."""
        return {"step": self.step}, {}

    def set_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Restore the result of `get_state`."""
        self.step = values["step"]

    def reset_model(self) -> None:
        """Replace the model and the optimiser with new ones, whose random weights depend only on `seed`."""
        with torch.random.fork_rng():
            torch.manual_seed(self.seed)
            self.model, self.optimiser = self.create_model()

    def apply_gradients(self, learning_rate: float) -> None:
        """Clip the gradients, update the weights at `learning_rate` and clear the gradients."""
        nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
        self.optimiser.param_groups[0]["lr"] = learning_rate
        self.optimiser.step()
        self.optimiser.zero_grad()


def run_training_loop(task: TrainingTask, checkpoint: TrainingCheckpoint, on_step: Callable[[str], None]) -> None:
    """Run `task` to its end, from `checkpoint` if one was saved. `on_step` receives each step's message."""
    task.reset_model()
    values, tensors = checkpoint.restore_state(task.model, task.optimiser)
    if values:
        task.set_state(values, tensors)
    with torch.random.fork_rng():
        while not task.is_finished():
            torch.manual_seed(task.get_step_seed())
            message = task.run_step()
            checkpoint.save_if_due(task.model, task.optimiser, *task.get_state())
            on_step(message)
