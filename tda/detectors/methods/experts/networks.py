"""Fit one view's standardiser and network, in passes over a matrix that may be larger than memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from tda.detectors.data.examples import LabelledWindows
from tda.detectors.data.matrix import ROUNDING_TOLERANCE, Matrix, find_variable_columns, open_matrix, split_row_range
from tda.detectors.data.rows import encode_names
from tda.detectors.methods.experts.detector import (
    CONSTANT_VARIANCE,
    LengthStandardiser,
    ReluNetwork,
    compute_knot_weights,
)

_KNOT_FRACTIONS = np.array([1 / 7, 2 / 7, 4 / 7, 1])  # of the longest window
_VARIANCE_FLOOR = 0.05  # of a column's variance over all lengths

_HIDDEN_UNIT_COUNT = 64
_BATCH_SIZE = 256
_SHUFFLED_ROWS = 8192
_MIN_STEP_COUNT = 400
_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 1.0
_INPUT_DROPOUT, _UNIT_DROPOUT = 0.2, 0.3
_WIDE_COLUMN_COUNT = 100  # narrower views have too little redundancy for input dropout
_PRIOR_FLOOR = 0.1


@dataclass(frozen=True)
class TrainingTargets:
    """For each window: its class (0 for human, or 1 + its family), its weight, and its domain's class log-priors.

    The loss adds the log-priors to the outputs, so a network gains little from identifying the domain.
    """

    classes: Tensor
    weights: Tensor
    priors: Tensor

    @classmethod
    def from_examples(cls, examples: LabelledWindows, families: Mapping[str, int]) -> Self:
        """Build the targets of `examples`. A generator that is not in `families` belongs to the first family."""
        classes = np.array([1 + families.get(name, 0) for name in examples.generators]) * examples.machine
        domains = encode_names(examples.domains)
        # A window's weight is its tokens; the total weight of a (domain, label) is the square root of its tokens.
        strata = 2 * domains + examples.machine
        weights = examples.tokens / np.sqrt(np.bincount(strata, examples.tokens))[strata]
        totals = np.zeros((domains.max() + 1, max(families.values()) + 2))
        np.add.at(totals, (domains, classes), weights)
        priors = np.log(totals / totals.sum(axis=1, keepdims=True) + _PRIOR_FLOOR)[domains]
        return cls(torch.tensor(classes), torch.tensor(weights / weights.mean()).float(), torch.tensor(priors).float())

    def compute_loss(self, log_odds: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the weighted cross-entropy of `log_odds` [rows, families], each against human text."""
        logits = nn.functional.pad(log_odds, (1, 0)) + self.priors[rows]
        return (nn.functional.cross_entropy(logits, self.classes[rows], reduction="none") * self.weights[rows]).mean()


def fit_standardiser(examples: LabelledWindows, columns: Sequence[str]) -> LengthStandardiser:
    """Fit the mean and variance of `columns` as functions of window length."""
    knots = (_KNOT_FRACTIONS * examples.tokens.max()).astype(np.float32)
    knot_weights = compute_knot_weights(knots, examples.tokens)
    zeros = np.zeros((len(knots), len(columns)))
    sums = sum(
        (knot_weights[rows].T @ block.astype(np.float64) for rows, block in examples.iter_blocks(columns)), zeros
    )
    overall_mean = sums.sum(axis=0) / len(examples)
    # One pseudo-observation of the overall mean at each knot regularises lengths that have no examples.
    mean = np.linalg.solve(
        knot_weights.T.astype(np.float64) @ knot_weights + np.eye(len(knots)), sums + overall_mean
    ).astype(np.float32)
    squares = sum(
        (
            knot_weights[rows].T @ np.square(block - knot_weights[rows] @ mean)
            for rows, block in examples.iter_blocks(columns)
        ),
        zeros,
    )
    pooled_variance = squares.sum(axis=0) / len(examples)
    variance = (squares + pooled_variance) / (knot_weights.sum(axis=0)[:, None] + 1) + _VARIANCE_FLOOR * pooled_variance
    is_variable = find_variable_columns(overall_mean, np.sqrt(pooled_variance), 10 * ROUNDING_TOLERANCE)
    return LengthStandardiser(knots, mean, np.where(is_variable, variance, CONSTANT_VARIANCE).astype(np.float32))


def fit_network(
    examples: LabelledWindows,
    columns: Sequence[str],
    targets: TrainingTargets,
    epochs: int,
    seed: int,
    memory_bytes: int,
) -> tuple[LengthStandardiser, ReluNetwork]:
    """Fit a standardiser and a network that predict `targets` from `columns`."""
    standardiser = fit_standardiser(examples, columns)
    step_count = max(epochs * len(examples) // _BATCH_SIZE, _MIN_STEP_COUNT * epochs // 8)
    with open_matrix(len(examples), len(columns), memory_bytes) as matrix, _run_seeded_on_one_thread(seed):
        for rows, block in examples.iter_blocks(columns):
            matrix[rows] = standardiser(block, examples.tokens[rows])
        hidden_layer, output_layer = (
            nn.Linear(len(columns), _HIDDEN_UNIT_COUNT),
            nn.Linear(_HIDDEN_UNIT_COUNT, targets.priors.shape[1] - 1),
        )
        model = nn.Sequential(hidden_layer, nn.ReLU(), nn.Dropout(_UNIT_DROPOUT), output_layer)
        # Drawing a new mask for every batch would take longer than the step itself.
        masks = nn.functional.dropout(
            torch.ones(4 * _BATCH_SIZE, len(columns)), _INPUT_DROPOUT * (len(columns) > _WIDE_COLUMN_COUNT)
        )
        learning_rate = _LEARNING_RATE * (1 if len(columns) > _WIDE_COLUMN_COUNT else 5)
        optimiser = torch.optim.AdamW(
            model.parameters(), weight_decay=_WEIGHT_DECAY * _LEARNING_RATE / learning_rate, fused=True
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, total_steps=step_count)
        for row_indices, batch in islice(_iter_batches(matrix), step_count):
            mask_offset = int(torch.randint(3 * _BATCH_SIZE, ()))
            optimiser.zero_grad()
            targets.compute_loss(
                model(batch.mul_(masks[mask_offset : mask_offset + len(batch)])), row_indices
            ).backward()
            optimiser.step()
            schedule.step()
    parameters = (hidden_layer.weight.T, hidden_layer.bias, output_layer.weight.T, output_layer.bias)
    return standardiser, ReluNetwork(*(parameter.detach().contiguous().numpy() for parameter in parameters))


@contextmanager
def _run_seeded_on_one_thread(seed: int) -> Iterator[None]:
    """Seed torch and limit it to one thread. Steps this small gain little from threads, which contend under load."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(thread_count)


def _iter_batches(matrix: Matrix) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield row indices and their values indefinitely. Rows are in hash order, so each block is a random sample."""
    row_count = matrix.shape[0]
    blocks = split_row_range(0, row_count, -(-row_count // -(-row_count // _SHUFFLED_ROWS)))
    while True:
        for block_index in torch.randperm(len(blocks)).tolist():
            block = torch.from_numpy(np.require(matrix[blocks[block_index]], requirements="W"))
            for row_indices in torch.randperm(len(block)).tensor_split(-(-len(block) // _BATCH_SIZE)):
                yield blocks[block_index].start + row_indices, block.index_select(0, row_indices)
