"""Load a study's inputs and split them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tda.detectors.data.texts import LabelledTextTokenizer
from tda.errors import UsageError
from tda.pipeline.options import InputSettings
from tda.studies.attention.samples import (
    PURE,
    SampleFilter,
    StudySample,
    generate_study_samples,
    read_samples,
    subsample_texts,
)
from tda.studies.attention.settings import FIRST_WINDOW, SplitSizes
from tda.studies.attention.splits import StudySplits, split_samples, truncate_to_first_window
from tda.studies.workspace import StudyWorkspace


@dataclass(frozen=True)
class StudyData:
    """A study's inputs and their splits.

    `test_inputs` hold labelled texts. `model` generates the machine texts if the inputs have none. Texts are truncated
    with the tokenizer of `encoder`.
    """

    workspace: StudyWorkspace
    inputs_by_label: Mapping[str | None, Sequence[str]]
    test_inputs: Sequence[str]
    input_settings: InputSettings
    sample_filter: SampleFilter
    model: str
    encoder: str
    sizes: SplitSizes

    @cached_property
    def text_tokenizer(self) -> LabelledTextTokenizer:
        return LabelledTextTokenizer(self.encoder, FIRST_WINDOW)

    @cached_property
    def _samples(self) -> list[StudySample]:
        rows = read_samples(self.inputs_by_label, self.input_settings, self.sample_filter, self.workspace)
        samples = truncate_to_first_window(subsample_texts(rows, sum(self.sizes)), self.text_tokenizer)
        if all(sample.is_machine for sample in samples):
            raise UsageError("the inputs have no human text. Pass --human, or set --label-key.")
        return samples

    @cached_property
    def splits(self) -> StudySplits:
        test = self._read_test_samples()
        splits = split_samples(
            self.ensure_machine_texts([PURE], sum(self.sizes) - self.sizes.test * bool(test)), self.sizes, test
        )
        self.workspace.on_step(f"Texts: {splits}.")
        if len(splits.train) < 2 * self.sizes.train:
            self.workspace.on_step(
                "The splits are smaller than --sizes: too few human and machine texts have similar lengths."
            )
        return splits

    def ensure_machine_texts(self, decodings: Iterable[str], required_count: int) -> list[StudySample]:
        """Return the input samples. If all are human, add `required_count` from `model` for each of `decodings`."""
        if any(sample.is_machine for sample in self._samples):
            return self._samples
        count = min(required_count, len(self._samples))
        return self._samples + [
            sample for decoding in decodings for sample in self.generate_samples(self.model, decoding, count)
        ]

    def read_machine_texts(self, inputs: Sequence[str], max_count: int) -> list[StudySample]:
        """Return a subsample of the rows of `inputs` that are not labelled human."""
        samples = read_samples({None: inputs}, self.input_settings, SampleFilter(), self.workspace, "machine")
        return truncate_to_first_window(
            subsample_texts((sample for sample in samples if sample.is_machine), max_count), self.text_tokenizer
        )

    def generate_samples(
        self, model: str, decoding: str, required_count: int, is_unseen: bool = False
    ) -> list[StudySample]:
        """Return truncated samples of `model`. With `is_unseen`, the model gets a separate seed."""
        return truncate_to_first_window(
            generate_study_samples(self.workspace, model, decoding, required_count, is_unseen), self.text_tokenizer
        )

    def _read_test_samples(self) -> list[StudySample]:
        samples = list(read_samples({None: self.test_inputs}, self.input_settings, SampleFilter(), self.workspace))
        if self.test_inputs and len({sample.is_machine for sample in samples}) < 2:
            raise UsageError("--test needs texts labelled human and texts labelled machine. It may be repeated.")
        return truncate_to_first_window(samples, self.text_tokenizer)
