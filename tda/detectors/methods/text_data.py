"""The training data of the methods that read texts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from tda.detectors.data.examples import open_spans
from tda.detectors.data.splits import DatasetSplit
from tda.detectors.data.texts import LabelledFiles, LabelledTextTokenizer, TokenizedTexts
from tda.detectors.dataset import FeatureDataset, FeatureSource
from tda.detectors.detector import Detector
from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.checkpoint import TrainingCheckpoint
from tda.detectors.methods.fitting import FitInputs, FitResult, TrainingData
from tda.detectors.methods.gcn.store import NodeStore
from tda.encoder.models.hub import add_model_file_versions
from tda.encoder.settings import ColumnSettings, ExtractionConfig, WindowSettings
from tda.errors import TdaError
from tda.evaluation.labels import Split
from tda.text.windows import Windows, WindowSplitter

_MEMORY_BYTES = 1 << 30


class TextSource(Protocol):
    """Labelled text files, the settings with which to read them, and the pipeline jobs that run on them."""

    encoder: str
    precision: str | None
    windows: WindowSettings
    columns: ColumnSettings

    def on_step(self, message: str, /) -> None:
        """Report progress."""

    def open_files(self) -> LabelledFiles:
        """List and check the files."""

    def get_cache(self, subdirectory_prefix: str | None = None) -> StageCache:
        """Return a cache in the work directory, or in a subdirectory that is specific to these files."""

    def extract_outputs(self, detector: Detector) -> list[FeatureSource]:
        """Run the model of `detector` on the texts that it was not fitted on."""

    def open_node_store(self, subdirectory_prefix: str) -> AbstractContextManager[NodeStore]:
        """Extract the token states of every passage, and return a context manager for their store."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizedInputs[Settings](FitInputs):
    """Texts in the windows of `tokenizer`, and a method's `settings`. `on_step` receives progress messages."""

    train: TokenizedTexts
    validation: TokenizedTexts
    tokenizer: LabelledTextTokenizer
    settings: Settings
    cache: StageCache
    on_step: Callable[[str], None]

    def load_or_fit(
        self,
        name: str,
        hyperparameters: Mapping[str, Any],
        fit: Callable[[TrainingCheckpoint], tuple[Detector, str]],
        extraction: ExtractionConfig | None = None,
    ) -> FitResult:
        """Return the result of `fit`, a detector and its best setting, cached by these inputs and `hyperparameters`.

        The encoder is identified by the versions of its files, or by `extraction` if that has a hash of its weights.
        """
        key: object = {
            "extraction": (extraction or self.tokenizer.extraction).to_json(),
            "scope": self.scope.to_json(),
            "seed": self.seed,
            **hyperparameters,
        }
        if extraction is None:
            key = add_model_file_versions(key, self.tokenizer.extraction.encoder.name)
        texts = self.train.get_hash_inputs("fitted") | self.validation.get_hash_inputs("tuned")

        def fit_and_hash(checkpoint: TrainingCheckpoint) -> tuple[Detector, str]:
            detector, setting = fit(checkpoint)
            return detector.with_model_hash(), setting

        detector, setting = self.cache.load_or_fit(name, key, self.seen.to_tensors() | texts, fit_and_hash)
        return FitResult(detector, setting=setting)


class TextData[Inputs: FitInputs](TrainingData[Inputs]):
    """Texts in the driver's memory. The held-out ones are scored by the pipeline, as a scan would score them."""

    def __init__(self, source: TextSource) -> None:
        self._source = source
        self._outputs: FeatureDataset | None = None

    def fit_output_scale(self, detector: Detector, dataset_split: DatasetSplit) -> Detector:
        if not detector.has_output_scale:
            return detector
        row_indices = dataset_split.get_row_indices(Split.VALIDATION)
        windows, outputs = self._load_outputs(detector, row_indices)
        is_machine = np.repeat(self.rows.machine[row_indices], np.diff(windows.offsets))
        return detector.fit_output_scale(outputs[:, 0], is_machine, windows.token_fractions)

    def score_test_split(self, detector: Detector, dataset_split: DatasetSplit) -> tuple[Windows, np.ndarray]:
        windows, outputs = self._load_outputs(detector, dataset_split.get_row_indices(Split.TEST))
        return windows, detector.score_stored_values(outputs)

    def read_span_evidence(self) -> np.ndarray:
        assert self._outputs
        return self._outputs.read_span_evidence()

    def _load_outputs(self, detector: Detector, row_indices: np.ndarray) -> tuple[Windows, np.ndarray]:
        """Return the windows of the rows at `row_indices`, and their float32 [windows, stored_columns] outputs."""
        if self._outputs is None:
            self._outputs = FeatureDataset(self._source.extract_outputs(detector))
            if not self._outputs.rows.has_same_examples(self.rows):
                raise TdaError("the texts changed while the detector was being trained. Run this again.")
        with open_spans(self._outputs, detector.stored_columns, [row_indices], _MEMORY_BYTES) as (matrix, [span]):
            return span.windows, matrix[span.start : span.stop]


class BaselineData(TextData[TokenizedInputs[Any]]):
    """Texts that are tokenised into windows."""

    window_splitter_class: ClassVar[type[WindowSplitter]] = WindowSplitter

    def __init__(self, source: TextSource, settings: object) -> None:
        super().__init__(source)
        self._settings = settings
        self._tokenizer = LabelledTextTokenizer(
            source.encoder, source.windows, source.precision, self.window_splitter_class
        )
        self.rows, self._texts = self._tokenizer.read_files(source.open_files())

    @contextmanager
    def open_inputs(self, dataset_split: DatasetSplit, seed: int) -> Iterator[TokenizedInputs[Any]]:
        yield TokenizedInputs(
            scope=dataset_split.scope,
            seen=dataset_split.get_training_hashes(),
            seed=seed,
            train=self._select_texts(dataset_split, Split.TRAIN),
            validation=self._select_texts(dataset_split, Split.VALIDATION),
            tokenizer=self._tokenizer,
            settings=self._settings,
            cache=self._source.get_cache(),
            on_step=self._source.on_step,
        )

    def _select_texts(self, dataset_split: DatasetSplit, split: Split) -> TokenizedTexts:
        return self._texts.select_documents(dataset_split.get_row_indices(split))
