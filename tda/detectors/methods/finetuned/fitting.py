"""Fine-tune a whole encoder, with a linear schedule for each learning rate, early stopping and checkpoints."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import AutoModelForSequenceClassification

from tda.detectors.methods.checkpoint import TrainingCheckpoint
from tda.detectors.methods.finetuned.detector import FineTunedDetector, classify_windows
from tda.detectors.methods.fitting import FitResult
from tda.detectors.methods.loop import TrainingTask, run_training_loop
from tda.detectors.methods.settings import BaselineSettings
from tda.detectors.methods.text_data import TokenizedInputs
from tda.detectors.scores import compute_document_scores
from tda.encoder.batches import BATCH_WINDOWS, iter_batches
from tda.encoder.device import select_device
from tda.encoder.models.bert import build_model_inputs
from tda.encoder.models.hub import from_pretrained
from tda.errors import TdaError

WINDOWS_PER_STEP = 16
_WEIGHT_DECAY = 0.01


def fit_finetuned(inputs: TokenizedInputs[BaselineSettings]) -> FitResult:
    """Train at each learning rate, and return the detector of the best epoch on validation."""

    def fit_model(checkpoint: TrainingCheckpoint) -> tuple[FineTunedDetector, str]:
        task = _LearningRateSearch(inputs)
        run_training_loop(task, checkpoint, inputs.on_step)
        if not task.best_weights:
            raise TdaError("fine-tuning diverged at every learning rate. Pass smaller --learning-rates, such as 5e-5.")
        weights = {name: tensor.numpy() for name, tensor in task.best_weights.items()}
        detector = FineTunedDetector(weights=weights, extraction=inputs.tokenizer.extraction, **inputs.detector_fields)
        return detector, task.best_setting

    hyperparameters = {"learning_rates": inputs.settings.learning_rates, "epochs": inputs.settings.epochs}
    return inputs.load_or_fit(FineTunedDetector.method, hyperparameters, fit_model)


class _LearningRateSearch(TrainingTask):
    """Runs one trial for each learning rate. `step` counts from the trial's start. Accuracies are on validation."""

    def __init__(self, inputs: TokenizedInputs[BaselineSettings]) -> None:
        super().__init__(inputs.seed)
        self._train, self._validation, self._extraction = inputs.train, inputs.validation, inputs.tokenizer.extraction
        self._labels, self._window_weights = inputs.train.window_labels, inputs.train.windows.token_fractions
        self._learning_rates, self._device = inputs.settings.learning_rates, select_device()
        self._steps_per_epoch = -(-len(inputs.train.ids) // WINDOWS_PER_STEP)
        self._step_count = inputs.settings.epochs * self._steps_per_epoch
        self._trial, self._trial_accuracy, self._best_accuracy = 0, -1.0, -1.0
        self.best_setting = ""
        self.best_weights: dict[str, Tensor] = {}

    def create_model(self) -> tuple[nn.Module, Optimizer]:
        options = {"num_labels": 1, "dtype": torch.float32, "ignore_mismatched_sizes": True}
        model = from_pretrained(AutoModelForSequenceClassification, self._extraction.encoder.name, **options)
        model.to(self._device)
        return model, torch.optim.AdamW(model.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)

    def get_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        values = {
            "trial": self._trial,
            "step": self.step,
            "trial_accuracy": self._trial_accuracy,
            "best_accuracy": self._best_accuracy,
            "best_setting": self.best_setting,
        }
        return values, self.best_weights

    def set_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._trial, self.step, self._trial_accuracy = values["trial"], values["step"], values["trial_accuracy"]
        self._best_accuracy, self.best_setting = values["best_accuracy"], values["best_setting"]
        self.best_weights = tensors

    def get_step_seed(self) -> int:
        return int(np.random.default_rng([self.seed, *divmod(self.step, self._steps_per_epoch)]).integers(2**63))

    def is_finished(self) -> bool:
        return self._trial >= len(self._learning_rates)

    def run_step(self) -> str:
        if self.step == 0 and self._trial:
            self.reset_model()
        learning_rate = self._learning_rates[self._trial]
        loss = self._compute_gradients()
        self.apply_gradients(learning_rate * (1 - self.step / self._step_count))
        self.step += 1
        message = f"learning rate {learning_rate:g}, step {self.step:,} of {self._step_count:,}, loss {loss:.3f}"
        stops_early = not np.isfinite(loss) or (
            self.step % self._steps_per_epoch == 0 and not self._validate_epoch(learning_rate)
        )
        if stops_early or self.step == self._step_count:
            self._trial, self.step, self._trial_accuracy = self._trial + 1, 0, -1
        return message

    def _compute_gradients(self) -> float:
        """Accumulate the gradients of this step's windows, and return their loss."""
        train, (epoch, step_in_epoch) = self._train, divmod(self.step, self._steps_per_epoch)
        order = np.random.default_rng([self.seed, epoch]).permutation(len(train.ids))
        step_indices = order[step_in_epoch * WINDOWS_PER_STEP : (step_in_epoch + 1) * WINDOWS_PER_STEP]
        self.model.train()
        total_loss = 0.0
        for batch in iter_batches(train.windows.tokens[step_indices], BATCH_WINDOWS[self._device.type]):
            batch_indices = step_indices[batch]
            with torch.autocast(self._device.type, torch.bfloat16, self._extraction.precision == "bfloat16"):
                logits = self.model(
                    **build_model_inputs(train.ids[batch_indices], train.windows.tokens[batch_indices], self._device)
                ).logits
            labels, weights = (
                torch.tensor(array, dtype=torch.float32, device=self._device)
                for array in (
                    self._labels[batch_indices],
                    self._window_weights[batch_indices] / self._window_weights[step_indices].sum(),
                )
            )
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits[:, 0].float(), labels, weights, reduction="sum"
            )
            loss.backward()
            total_loss += loss.item()
        return total_loss

    def _validate_epoch(self, learning_rate: float) -> bool:
        """Return whether this epoch is the trial's best on validation. Keep its weights if it is the best overall."""
        validation = self._validation
        self.model.eval()
        scores = np.empty(len(validation.ids), np.float32)
        for batch in iter_batches(validation.windows.tokens, BATCH_WINDOWS[self._device.type]):
            scores[batch] = classify_windows(self.model, validation.tokens.select_windows(batch))
        accuracy = float(((compute_document_scores(validation.windows, scores) > 0) == validation.machine).mean())
        if not np.isfinite(scores).all() or accuracy <= self._trial_accuracy:
            return False
        self._trial_accuracy = accuracy
        if accuracy > self._best_accuracy:
            self._best_accuracy = accuracy
            self.best_setting = (
                f"learning rate {learning_rate:g}, epoch {self.step // self._steps_per_epoch}: accuracy {accuracy:.3f}"
            )
            self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        return True
