"""Train the graph network on stored nodes, with early stopping and checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tda.detectors.data.splits import DatasetSplit
from tda.detectors.data.texts import TokenizedTexts
from tda.detectors.detector import Detector
from tda.detectors.methods.checkpoint import TrainingCheckpoint
from tda.detectors.methods.fitting import FitResult
from tda.detectors.methods.gcn.detector import HISTORY_COLUMNS, GcnDetector
from tda.detectors.methods.gcn.network import GcnNetwork
from tda.detectors.methods.gcn.store import NodeStore
from tda.detectors.methods.loop import TrainingTask, run_training_loop
from tda.detectors.methods.settings import GcnSettings
from tda.detectors.methods.text_data import BaselineData, TokenizedInputs
from tda.detectors.scores import compute_document_scores
from tda.encoder.device import select_device
from tda.errors import TdaError
from tda.evaluation.labels import Split
from tda.evaluation.metrics import compute_log_loss
from tda.evaluation.splits import GCN_SPLIT_FRACTIONS
from tda.text.windows import Windows

LEARNING_RATE = 0.005
WINDOWS_PER_STEP = 64
PATIENCE = 10  # epochs without a lower validation loss


@dataclass(frozen=True, eq=False, kw_only=True)
class GcnInputs(TokenizedInputs[GcnSettings]):
    """Passages, and a `store` with their nodes."""

    store: NodeStore


class GcnData(BaselineData):
    """Passages whose token states are extracted once, and reused for any seed and settings."""

    split_fractions = GCN_SPLIT_FRACTIONS
    window_splitter_class = GcnDetector.window_splitter_class

    @contextmanager
    def open_inputs(self, dataset_split: DatasetSplit, seed: int) -> Iterator[GcnInputs]:
        with (
            super().open_inputs(dataset_split, seed) as inputs,
            self._source.open_node_store(GcnDetector.method) as self._store,
        ):
            yield GcnInputs(store=self._store, **vars(inputs))

    def score_test_split(self, detector: Detector, dataset_split: DatasetSplit) -> tuple[Windows, np.ndarray]:
        texts = self._select_texts(dataset_split, Split.TEST)
        return texts.windows, score_stored_nodes(detector, self._store, texts)


def fit_gcn(inputs: GcnInputs) -> FitResult:
    """Return the detector of the epoch with the lowest validation loss."""
    extraction = inputs.store.extraction

    def fit_model(checkpoint: TrainingCheckpoint) -> tuple[GcnDetector, str]:
        task = _GcnTrainingTask(inputs)
        run_training_loop(task, checkpoint, inputs.on_step)
        history, best_epoch = task.history, _find_best_epoch(task.history)
        detector = GcnDetector(
            weights={name: tensor.numpy() for name, tensor in task.best_weights.items()},
            uses_attention_edges=task.uses_attention_edges,
            history=np.array(history, np.float32),
            extraction=extraction,
            **inputs.detector_fields,
        )
        return detector, f"epoch {best_epoch + 1} of {len(history)}: accuracy {history[best_epoch][-1]:.3f}"

    result = inputs.load_or_fit(GcnDetector.method, inputs.settings.to_json(), fit_model, extraction)
    assert isinstance(result.detector, GcnDetector)
    return replace(result, curves=result.detector.curves)


def score_stored_nodes(detector: Detector, store: NodeStore, texts: TokenizedTexts) -> np.ndarray:
    """Return the window scores of `texts` from their nodes in `store`, without running the encoder."""
    assert isinstance(detector, GcnDetector)
    return detector.build_network(select_device()).compute_log_odds(store.get_windows(texts.tokens))


class _GcnTrainingTask(TrainingTask):
    """A step is one epoch. `history` has the HISTORY_COLUMNS of each."""

    model: GcnNetwork

    def __init__(self, inputs: GcnInputs) -> None:
        super().__init__(inputs.seed)
        self._inputs, self.uses_attention_edges = inputs, inputs.settings.edges == "attention"
        self.history: list[list[float]] = []
        self.best_weights: dict[str, Tensor] = {}

    def create_model(self) -> tuple[nn.Module, Optimizer]:
        network = GcnNetwork(self._inputs.store.extraction.encoder.width, self.uses_attention_edges)
        return network.to(select_device()), torch.optim.Adam(network.parameters(), LEARNING_RATE)

    def get_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"history": self.history}, self.best_weights

    def set_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.step, self.history, self.best_weights = len(values["history"]), values["history"], tensors

    def is_finished(self) -> bool:
        return self.step >= min(self._inputs.settings.epochs, _find_best_epoch(self.history) + 1 + PATIENCE)

    def run_step(self) -> str:
        train, validation = self._inputs.train, self._inputs.validation
        train_scores = self._train_epoch(train)
        validation_scores = self.model.eval().compute_log_odds(self._inputs.store.get_windows(validation.tokens))
        metrics = [*_evaluate_scores(train_scores, train), *_evaluate_scores(validation_scores, validation)]
        if not np.isfinite(metrics).all():
            raise TdaError("training the network diverged. Pass another --seed.")
        self.history.append(metrics)
        if _find_best_epoch(self.history) == self.step:
            self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        self.step += 1
        return f"epoch {self.step}, loss {metrics[0]:.3f}, on validation {metrics[2]:.3f}"

    def _train_epoch(self, texts: TokenizedTexts) -> np.ndarray:
        """Train for one epoch, and return each window's log-odds at its training step."""
        network, optimiser = self.model.train(), self.optimiser
        windows, device = self._inputs.store.get_windows(texts.tokens), select_device()
        labels = torch.tensor(texts.window_labels, dtype=torch.long, device=device)
        window_weights = torch.tensor(texts.windows.token_fractions, dtype=torch.float32, device=device)
        scores = torch.empty(len(windows), device=device)
        for step_indices in torch.randperm(len(windows)).split(WINDOWS_PER_STEP):
            for batch_indices in (step_indices[batch] for batch in network.split_batches(len(step_indices))):
                logits = network([windows[index] for index in batch_indices.tolist()])
                losses = torch.nn.functional.cross_entropy(logits, labels[batch_indices], reduction="none")
                (losses @ window_weights[batch_indices] / window_weights[step_indices].sum()).backward()
                scores[batch_indices] = (logits[:, 1] - logits[:, 0]).detach()
            optimiser.step()
            optimiser.zero_grad()
        return scores.cpu().numpy()


def _evaluate_scores(window_scores: np.ndarray, texts: TokenizedTexts) -> tuple[float, float]:
    """Return the document-level cross-entropy and accuracy."""
    scores = compute_document_scores(texts.windows, window_scores)
    return compute_log_loss(scores, texts.machine), float(((scores > 0) == texts.machine).mean())


def _find_best_epoch(history: list[list[float]]) -> int:
    return int(np.argmin([epoch[HISTORY_COLUMNS.index("validation_loss")] for epoch in history] or [0]))
