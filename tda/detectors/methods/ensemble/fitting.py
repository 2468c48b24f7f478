"""The training data and the fit function of the `fast`, `default` and `thorough` methods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tda.detectors.data.rows import RowMetadata
from tda.detectors.data.splits import DatasetSplit
from tda.detectors.data.texts import read_labelled_files
from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.ensemble.detector import EnsembleDetector
from tda.detectors.methods.ensemble.texts import TrainingTexts, assign_classes, clean_training_text, cluster_generators
from tda.detectors.methods.ensemble.trainer import EnsembleTrainer, RecipeSettings, load_window_splitter
from tda.detectors.methods.experts.generator_families import group_generators
from tda.detectors.methods.fitting import FitInputs, FitResult
from tda.detectors.methods.settings import LIKELIHOOD_SIGNALS, EnsembleSettings
from tda.detectors.methods.text_data import TextData, TextSource
from tda.encoder.device import select_device, select_precision
from tda.errors import UsageError
from tda.evaluation.labels import Split


@dataclass(frozen=True, eq=False, kw_only=True)
class EnsembleInputs(FitInputs):
    """`texts` has the cleaned text of each of `rows`, and the two arrays of indices select from both."""

    rows: RowMetadata
    texts: np.ndarray
    train_indices: np.ndarray
    validation_indices: np.ndarray
    signals: tuple[str, ...]
    recipe: RecipeSettings
    cache: StageCache
    on_step: Callable[[str], None]


class EnsembleData(TextData[EnsembleInputs]):
    """The cleaned start of each text. The signals of any further models in `source` extend `settings.signals`."""

    def __init__(self, source: TextSource, settings: EnsembleSettings) -> None:
        if {"cls", "heads"}.intersection(source.columns.families):
            raise UsageError(
                "this method fine-tunes the encoder and reads its last layer, so it takes neither of the families cls "
                "and heads. To use those, run `tda extract` and train on its output."
            )
        super().__init__(source)
        precision = source.precision or select_precision(select_device())
        learning_rate = settings.learning_rates[0] if settings.learning_rates else None
        self._recipe = RecipeSettings(
            source.encoder, precision, source.windows, source.columns, learning_rate, settings.epochs
        )
        extra_signals: tuple[str, ...] = LIKELIHOOD_SIGNALS if source.columns.language_model else ()
        extra_signals += ("external",) if source.columns.external_classifier else ()
        self._signals = tuple(dict.fromkeys((*settings.signals, *extra_signals)))
        self.rows, self._texts = self._read_texts()

    @contextmanager
    def open_inputs(self, dataset_split: DatasetSplit, seed: int) -> Iterator[EnsembleInputs]:
        yield EnsembleInputs(
            scope=dataset_split.scope,
            seen=dataset_split.get_training_hashes(),
            seed=seed,
            rows=self.rows,
            texts=self._texts,
            train_indices=dataset_split.get_row_indices(Split.TRAIN),
            validation_indices=dataset_split.get_row_indices(Split.VALIDATION),
            signals=self._signals,
            recipe=self._recipe,
            cache=self._source.get_cache(EnsembleDetector.method),
            on_step=self._source.on_step,
        )

    def _read_texts(self) -> tuple[RowMetadata, np.ndarray]:
        source, splitter = self._source, load_window_splitter(self._recipe, self._signals)
        row_sets: list[RowMetadata] = []
        texts: list[str] = []
        for rows, raw_texts, _ in read_labelled_files(source.open_files(), splitter, source.windows.max_windows):
            row_sets.append(rows)
            texts += map(clean_training_text, raw_texts)
            source.on_step(f"read {len(texts):,} texts")
        sorted_rows, order = RowMetadata.merge_in_content_order(row_sets)
        return sorted_rows, np.array(texts, object)[order]


def fit_ensemble(inputs: EnsembleInputs) -> FitResult:
    """Cluster the generators into families, and fit a detector with one expert for each."""
    rows, train_indices = inputs.rows, inputs.train_indices
    families = cluster_generators(
        inputs.texts[train_indices].tolist(),
        rows.machine[train_indices],
        rows.generators[train_indices],
        rows.domains[train_indices],
    )
    classes = assign_classes(rows.machine, rows.generators, families)
    train, validation = (
        TrainingTexts(inputs.texts[indices].tolist(), classes[indices], rows.domains[indices])
        for indices in (train_indices, inputs.validation_indices)
    )
    trainer = EnsembleTrainer(train, validation, replace(inputs.recipe, seed=inputs.seed), inputs.cache, inputs.on_step)
    return FitResult(trainer.fit_detector(inputs.signals, **inputs.detector_fields), experts=group_generators(families))
