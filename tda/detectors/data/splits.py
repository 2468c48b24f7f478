"""Divide rows into train, validation and test splits."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tda.detectors.assessment import check_classes
from tda.detectors.data.rows import RowMetadata, encode_names
from tda.detectors.detector import TrainingDataHashes
from tda.detectors.scope import DetectorScope, select_content_types
from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.evaluation.splits import SPLIT_FRACTIONS, assign_splits

MIN_TOKENS = 32
SPLITS = (Split.TRAIN, Split.VALIDATION, Split.TEST)


@dataclass(frozen=True)
class SplitSize:
    human: int
    machine: int


class DatasetSplit:
    """Assigns rows to splits that each have both classes and share no group or text. `notes` are for the user."""

    def __init__(
        self, rows: RowMetadata, scope: DetectorScope, seed: int, fractions: dict[Split, float] = SPLIT_FRACTIONS
    ) -> None:
        self._rows, self.scope = rows, scope
        min_tokens = scope.min_tokens
        self._keys = rows.compute_keys(min_tokens)
        self._scorable = rows.is_scorable(scope)
        self._usable = self._scorable & rows.labelled
        self._input_splits = rows.parse_splits() * rows.is_example
        unknown = self._usable & (self._input_splits == Split.NONE) & (rows.splits != "")
        if unknown.any():
            raise UsageError(
                f"unknown split {min(rows.splits[unknown])[:60]!r}. Name the splits train, validation (or val, dev) "
                "and test, or pass --split-key '' to split the rows automatically."
            )
        self._clusters = rows.compute_clusters(min_tokens)
        generators = encode_names(rows.generators)
        strata = encode_names(rows.domains) * (generators.max() + 1) + generators
        machine, human = rows.machine & self._usable, rows.human & self._usable
        self._splits = assign_splits(self._clusters, self._input_splits, machine, human, strata, seed, fractions)
        self._check_class("human", human)
        self._check_class("machine", machine)
        self.notes = self._build_notes(min_tokens)

    @classmethod
    def from_rows(cls, rows: RowMetadata, seed: int, fractions: dict[Split, float] = SPLIT_FRACTIONS) -> Self:
        """Split `rows` with a scope derived from them. Short training texts lower the scope's `min_tokens`."""
        lengths = rows.tokens[rows.is_example]
        min_tokens = min(MIN_TOKENS, int(np.median(lengths)) // 2) if len(lengths) else 1
        check_classes(rows, min_tokens)
        content_types = (
            rows.content_types[rows.has_min_tokens(min_tokens) & class_mask]
            for class_mask in (rows.human, rows.machine)
        )
        return cls(rows, DetectorScope(min_tokens, select_content_types(*content_types)), seed, fractions)

    def get_row_indices(self, split: Split) -> np.ndarray:
        """Return the indices of the labelled, scorable rows of `split`."""
        return np.flatnonzero(self._usable & (self._splits == split))

    def get_sizes(self) -> dict[str, SplitSize]:
        classes = {split.name.lower(): self._rows.machine[self.get_row_indices(split)] for split in SPLITS}
        return {name: SplitSize(int((~machine).sum()), int(machine.sum())) for name, machine in classes.items()}

    def _get_text_keys(self, split: Split) -> np.ndarray:
        """Return the text keys of `split`, including too-short texts, which would otherwise all count as test rows."""
        return np.unique(self._keys[self._rows.is_example & (self._splits == split)])

    def get_training_hashes(self) -> TrainingDataHashes:
        groups = self._rows.group_keys[self._usable & np.isin(self._splits, (Split.TRAIN, Split.VALIDATION))]
        return TrainingDataHashes(
            self._get_text_keys(Split.TRAIN), self._get_text_keys(Split.VALIDATION), np.unique(groups[groups != 0])
        )

    def _check_class(self, name: str, class_mask: np.ndarray) -> None:
        for split in SPLITS:
            if (class_mask & (self._splits == split)).any():
                continue
            if (class_mask & (self._splits == Split.NONE)).any():
                cause = (
                    "groups or duplicate texts cross the given splits, and rows that would leak are excluded. "
                    "Ignore the split column with --split-key '', or pass --group-key '' if groups may span splits"
                )
            elif (self._input_splits == split).any() or (self._input_splits[class_mask] > Split.TRAIN).all():
                cause = "the split column assigns it none. Put both classes in each split, or pass --split-key ''"
            else:
                is_unassigned = class_mask & ~np.isin(self._clusters, self._clusters[self._input_splits > Split.TRAIN])
                cause = (
                    f"the {is_unassigned.sum():,} {name} texts that can be assigned to a split form only "
                    f"{len(np.unique(self._clusters[is_unassigned]))} separate groups, and a group never spans splits. "
                    "Add texts, or use finer groups"
                )
            raise UsageError(f"the {split.name.lower()} split has no {name} text: {cause}.")

    def _build_notes(self, min_tokens: int) -> tuple[str, ...]:
        rows, usable, input_splits = self._rows, self._usable, self._input_splits
        conflicting_keys = np.intersect1d(rows.text_keys[usable & rows.human], rows.text_keys[usable & rows.machine])
        long_enough = rows.has_min_tokens(min_tokens)
        counts = {
            f"Rows excluded for having no text, or fewer than {min_tokens} tokens": (~long_enough).sum(),
            "Rows excluded because their language or content type is too rare in one class": (
                long_enough & ~self._scorable
            ).sum(),
            "Rows excluded for having no label": (self._scorable & ~usable).sum(),
            "Groups or duplicate texts cross the given splits. Train and validation rows excluded to prevent leakage": (
                usable & (self._splits == Split.NONE)
            ).sum(),
            "Rows with no split value, assigned to their group's split or to train": (
                (usable & (input_splits == Split.NONE)).sum() * input_splits.any()
            ),
            "Texts that are labelled both human and machine": len(conflicting_keys),
        }
        notes = [f"{description}: {count:,}." for description, count in counts.items() if count]
        if input_splits.any():
            missing_splits = [
                split.name.lower() for split in (Split.VALIDATION, Split.TEST) if not (input_splits == split).any()
            ]
            notes += [
                f"The split column has no {name} split, so one was sampled from train." for name in missing_splits
            ]
        return tuple(notes)
