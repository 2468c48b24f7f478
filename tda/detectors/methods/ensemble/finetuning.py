"""Fine-tune the first layers of an encoder to classify each window and each token. Training is resumable."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from transformers import AutoModel

from tda.detectors.methods.checkpoint import TrainingCheckpoint
from tda.detectors.methods.ensemble.crops import HUMAN_CLASS, CropBatch, CropSampler
from tda.detectors.methods.ensemble.detector import DELTA_PREFIX
from tda.detectors.methods.loop import TrainingTask, run_training_loop
from tda.detectors.tensors import Tensors, add_prefix, select_prefix
from tda.encoder.batches import CorePool
from tda.encoder.device import select_device
from tda.encoder.models.deltas import apply_deltas, compute_deltas
from tda.encoder.models.hub import from_pretrained
from tda.errors import TdaError

BATCH_TOKENS = 768  # keeps a layer's activations in a CPU core's cache
_WARMUP_FRACTION = 0.03
_WEIGHT_DECAY = 0.01
_TOKEN_LOSS_WEIGHT = 0.5
_FAMILY_LOSS_WEIGHT = 0.5
_MINING_INTERVAL_STEPS = 100


class UpdateRule(NamedTuple):
    """The optimiser, and the number of batches whose gradients it receives in one step.

    Muon updates only matrices, so it suits a classifier whose biases and normalisations are already trained.
    """

    optimiser: Literal["adamw", "muon"] = "adamw"
    batch_count: int = 4

    @property
    def step_tokens(self) -> int:
        return self.batch_count * BATCH_TOKENS


DEFAULT_UPDATE_RULE = UpdateRule()


@dataclass(frozen=True)
class FineTuningSettings:
    """Train the first `depth` layers of `encoder` for `step_count` steps."""

    encoder: str
    depth: int
    step_count: int
    learning_rate: float
    precision: str
    seed: int
    update_rule: UpdateRule = DEFAULT_UPDATE_RULE


class TokenClassifier(nn.Module):
    """An encoder with frozen word embeddings and two linear heads.

    `window_head` reads the mean state and gives a logit for each class. `token_head` gives each token's log-odds of
    machine text.
    """

    def __init__(self, encoder: str, depth: int, class_count: int) -> None:
        super().__init__()
        # The fused attention kernel's backward pass is slower on a CPU than the plain one.
        options = {"dtype": torch.float32, "attn_implementation": "eager", "num_hidden_layers": depth}
        self.encoder = from_pretrained(AutoModel, encoder, **options)
        self.encoder.pooler = None
        self.encoder.get_input_embeddings().requires_grad_(False)
        self.window_head = nn.Linear(self.encoder.config.hidden_size, class_count)
        self.token_head = nn.Linear(self.encoder.config.hidden_size, 1)
        self._base_weights = {
            name: weight.detach().clone() for name, weight in self.encoder.named_parameters() if weight.requires_grad
        }

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 logits [windows, classes] and [windows, tokens] for `ids` without padding."""
        states = self.encoder(input_ids=ids).last_hidden_state.float()
        return self.window_head(states.mean(1)), self.token_head(states)[..., 0]

    def export_tensors(self) -> Tensors:
        """Return the heads, and the encoder's changes from its pretrained weights under `DELTA_PREFIX`."""
        heads = {name: weight for name, weight in self.named_parameters() if not name.startswith("encoder.")}
        deltas = compute_deltas(self.encoder, self._base_weights)
        return {name: weight.detach().cpu().numpy() for name, weight in heads.items()} | add_prefix(
            deltas, DELTA_PREFIX
        )

    def import_tensors(self, tensors: Tensors) -> None:
        """Load the result of `export_tensors` into a new classifier."""
        apply_deltas(self.encoder, select_prefix(tensors, DELTA_PREFIX))
        self.load_state_dict({name: torch.tensor(tensors[name]) for name in tensors if "_head." in name}, strict=False)


def compute_loss(window_logits: Tensor, token_logits: Tensor, token_classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean loss of a batch of crops, and each crop's predicted probability of machine text."""
    is_machine = (token_classes != HUMAN_CLASS).float()
    # A crop that is half machine text counts as machine text, so that a human prompt does not hide the reply.
    targets = (2 * is_machine.mean(1)).clamp(max=1)
    log_odds = window_logits[:, 1:].logsumexp(1) - window_logits[:, HUMAN_CLASS]
    families = (token_classes.amax(1) - 1).clamp(min=0)
    family_losses = functional.cross_entropy(window_logits[:, 1:], families, reduction="none")
    loss = (
        functional.binary_cross_entropy_with_logits(log_odds, targets)
        + _FAMILY_LOSS_WEIGHT * (family_losses * targets).mean()
        + _TOKEN_LOSS_WEIGHT * functional.binary_cross_entropy_with_logits(token_logits[:, 1:-1], is_machine)
    )
    return loss, log_odds.detach().sigmoid()


def fine_tune_encoder(
    sampler: CropSampler,
    class_count: int,
    initial_difficulty: np.ndarray,
    settings: FineTuningSettings,
    checkpoint: TrainingCheckpoint,
    on_step: Callable[[str], None],
    initial_tensors: Tensors | None = None,
) -> Tensors:
    """Train a `TokenClassifier` and return its exported tensors. `on_step` receives progress messages.

    Human documents are oversampled by their difficulty, which starts at `initial_difficulty` and follows the model's
    own false positives. A step's crops depend on the seed and the step index alone, so a resumed run ends the same.
    """
    task = _FineTuningTask(sampler, class_count, initial_difficulty, settings, initial_tensors)
    run_training_loop(task, checkpoint, on_step)
    return task.model.export_tensors()


class _FineTuningTask(TrainingTask):
    """`_mining` has each document's `latest` difficulty, and the one that is `applied` to the sampler."""

    model: TokenClassifier

    def __init__(
        self,
        sampler: CropSampler,
        class_count: int,
        initial_difficulty: np.ndarray,
        settings: FineTuningSettings,
        initial_tensors: Tensors | None,
    ) -> None:
        super().__init__(settings.seed)
        self._sampler, self._class_count = sampler, class_count
        self._settings, self._initial_tensors = settings, initial_tensors
        self._mining = {name: torch.tensor(initial_difficulty, dtype=torch.float32) for name in ("latest", "applied")}
        self._device = select_device()
        self._batch_count = settings.update_rule.batch_count
        self._pool = CorePool(1 if self._device.type == "cuda" else min(torch.get_num_threads(), self._batch_count))

    def create_model(self) -> tuple[nn.Module, Optimizer]:
        model = TokenClassifier(self._settings.encoder, self._settings.depth, self._class_count)
        if self._initial_tensors:
            model.import_tensors(self._initial_tensors)
        # Evaluation mode disables dropout, whose random masks are slow on a CPU. The crops are random instead.
        model.to(self._device).eval()
        parameters = _list_trained_parameters(model)
        if self._settings.update_rule.optimiser == "muon":
            for parameter in parameters:
                parameter.requires_grad_(parameter.ndim == 2)
            matrices = _list_trained_parameters(model)
            return model, torch.optim.Muon(matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
        return model, torch.optim.AdamW(parameters, betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True)

    def get_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"step": self.step}, self._mining

    def set_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.step, self._mining = values["step"], tensors
        self._sampler.set_difficulty(tensors["applied"].numpy())

    def is_finished(self) -> bool:
        return self.step >= self._settings.step_count

    def run_step(self) -> str:
        settings, mining, working_model = self._settings, self._mining, self._working_model
        if self.step % _MINING_INTERVAL_STEPS == 0:
            self._sampler.set_difficulty(mining["applied"].copy_(mining["latest"]).numpy())
        random = np.random.default_rng([self.seed, self.step])
        batches = [self._sampler.sample_batch(random, BATCH_TOKENS) for _ in range(self._batch_count)]
        tasks = (
            partial(_compute_gradients, working_model, batch, self._batch_count, self._device) for batch in batches
        )
        gradients, losses, probabilities = zip(*self._pool.run_tasks(tasks), strict=True)
        parameters = _list_trained_parameters(self.model)
        for parameter, first, *others in zip(parameters, *gradients, strict=True):
            parameter.grad = sum(others, first).float().contiguous()
        self.step += 1
        if not np.isfinite(loss := torch.stack(losses).mean().item()):
            raise TdaError(
                f"fine-tuning diverged at step {self.step}. Pass --learning-rates below {settings.learning_rate:g}."
            )
        progress = self.step / (settings.step_count + 1)
        self.apply_gradients(settings.learning_rate * min(progress / _WARMUP_FRACTION, 1 - progress))
        for working_parameter, parameter in zip(_list_trained_parameters(working_model), parameters, strict=True):
            working_parameter.data.copy_(parameter.data)
        documents = torch.from_numpy(np.concatenate([batch.documents for batch in batches]))
        unspliced, difficulty = documents[documents >= 0], torch.cat(probabilities).cpu()[documents >= 0]
        mining["latest"][unspliced] = (mining["latest"][unspliced] + difficulty) / 2
        return f"fine-tuning step {self.step:,} of {settings.step_count:,}, loss {loss:.3f}"

    @cached_property
    def _working_model(self) -> TokenClassifier:
        """A copy in the chosen precision for the passes, which is faster than autocast. Updates stay in float32."""
        model = copy.deepcopy(self.model)
        model.encoder.to(getattr(torch, self._settings.precision))
        return model


def _compute_gradients(
    model: TokenClassifier, batch: CropBatch, batch_count: int, device: torch.device
) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
    """Return the gradients of `batch` over `batch_count`, its loss, and each crop's probability of machine text."""
    window_logits, token_logits = model(torch.from_numpy(batch.ids).to(device))
    loss, probabilities = compute_loss(window_logits, token_logits, torch.from_numpy(batch.token_classes).to(device))
    return torch.autograd.grad(loss / batch_count, _list_trained_parameters(model)), loss.detach(), probabilities


def _list_trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
