"""A study's output directory. It caches the pipeline's result for each text, so studies share work and resume."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from tda.corpus.generate.jobs import SamplingJob
from tda.corpus.generate.sampling import SamplingSettings
from tda.detectors.data.matrix import Matrix
from tda.detectors.data.rows import compute_text_keys
from tda.detectors.dataset import FeatureDataset, FeatureSource
from tda.detectors.methods.cache import StageCache
from tda.encoder.models.hub import add_model_file_versions
from tda.encoder.settings import ExtractionConfig
from tda.errors import TdaError
from tda.io.rows import ReadSettings
from tda.io.storage import Storage, get_storage, join_uri
from tda.io.writing import encode_json_line
from tda.pipeline.job import Job
from tda.pipeline.options import InputSettings
from tda.pipeline.run import plan_run
from tda.pipeline.state.fingerprint import hash_json
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.text.cleanup import hash_text
from tda.workflows.extract.job import ExtractJob
from tda.workflows.train.labelled import JobRunner

_ABSENT = -1


class FeatureLookup:
    """Looks up features by text in an extraction that has one window per text."""

    def __init__(self, output: OutputDirectory) -> None:
        self._dataset = FeatureDataset([FeatureSource(output.uri, endpoint=output.endpoint)])
        self.extraction: ExtractionConfig = self._dataset.extraction

    def load_matrix(self, texts: Sequence[str], columns: Sequence[str]) -> np.ndarray:
        """Return the features as float32 [texts, columns]."""
        matrix = np.empty((len(texts), len(columns)), np.float32)
        self.fill_matrix(matrix, texts, columns)
        return matrix

    def fill_matrix(self, matrix: Matrix, texts: Sequence[str], columns: Sequence[str]) -> None:
        """Write the `columns` of each of `texts` into the corresponding row of `matrix`."""
        index_by_key = {key: index for index, key in enumerate(self._dataset.rows.text_keys.tolist())}
        rows_by_index = defaultdict(list)
        for row, key in enumerate(compute_text_keys(texts).tolist()):
            rows_by_index[index_by_key.get(key, _ABSENT)].append(row)
        if _ABSENT in rows_by_index:
            text = texts[rows_by_index[_ABSENT][0]]
            raise TdaError(f"the text {text[:60]!r} has no tokens for this encoder. Remove it from the inputs.")
        mask = np.isin(np.arange(len(self._dataset.rows.text_keys)), list(rows_by_index))
        for stored_indices, _, values in self._dataset.iter_features(columns, mask):
            for offset, stored_index in enumerate(stored_indices.tolist()):
                for row in rows_by_index[stored_index]:
                    matrix[row : row + 1] = values[offset : offset + 1]


@dataclass(frozen=True)
class StudyWorkspace:
    """`on_step` is called for each step outside the pipeline, and `on_progress` repeatedly during a long step."""

    uri: str
    endpoint: str | None
    run: JobRunner
    on_step: Callable[[str], None]
    on_progress: Callable[[str], None]

    @property
    def storage(self) -> Storage:
        return get_storage(self.uri, self.endpoint)

    @property
    def model_cache(self) -> StageCache:
        return StageCache(join_uri(self.uri, "work", "models"), self.endpoint)

    def extract_features(self, job: ExtractJob, texts: Iterable[str]) -> FeatureLookup:
        return FeatureLookup(self.process_texts(job, job.encoder, texts))

    def generate_samples(self, generator: str, sampling: SamplingSettings, count: int) -> list[str]:
        """Return the first `count` samples of `generator`. Some may be empty."""
        return [
            row["text"] for row in self.generate_rows(SamplingJob(generator, sampling), list(map(str, range(count))))
        ]

    def generate_rows(self, job: SamplingJob, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Run `job`, and return its output row for each of `texts`."""
        output = self.process_texts(job, job.generator, texts)
        rows = {row["id"]: row for table in map(output.read_shard, output.list_shards()) for row in table.to_pylist()}
        return [rows[hash_text(text)] for text in texts]

    def process_texts(self, job: Job, model: str, texts: Iterable[str]) -> OutputDirectory:
        """Run `job` if needed. Return an output that includes a row for each of `texts`, with its hash as the id."""
        directory = join_uri(
            self.uri,
            "work",
            f"{job.kind}-{hash_json(add_model_file_versions(job.requested_settings, model, self.endpoint))[:8]}",
        )
        state_file = StateFile(OutputDirectory(join_uri(directory, "made"), job.kind, self.endpoint))
        files = self._ensure_input_files(
            {hash_text(text): text for text in texts}, join_uri(directory, "given"), state_file
        )
        inputs = InputSettings(tuple(files), ReadSettings(labelled=job.kind == ExtractJob.kind), endpoint=self.endpoint)
        needs_run = plan_run(job, inputs, state_file).files_to_read or not state_file.is_last_run_complete()
        if needs_run and not self.run(job, inputs, state_file).complete:
            raise TdaError("some of the study's texts could not be processed. Run the same command again.")
        return state_file.output

    def _ensure_input_files(self, texts_by_id: dict[str, str], directory: str, state_file: StateFile) -> list[str]:
        """Return input files in `directory` that cover `texts_by_id`, and write one for the texts that none has.

        A file that another study left unfinished is skipped, unless all of its texts are requested.
        """
        files, missing = [], texts_by_id.copy()
        for stored in self.storage.list_files(directory):
            if stored.uri.endswith(".jsonl"):
                ids = {orjson.loads(line)["id"] for line in self.storage.read(stored.uri)[0].splitlines()}
                source = state_file.state.sources.get(stored.uri)
                if ids & texts_by_id.keys() and ((source and source.version) or ids <= texts_by_id.keys()):
                    files.append(stored.uri)
                    missing = {text_id: text for text_id, text in missing.items() if text_id not in ids}
        if missing:
            files.append(join_uri(directory, f"{hash_json(list(missing))[:16]}.jsonl"))
            lines = (encode_json_line({"id": text_id, "text": text}) for text_id, text in missing.items())
            self.storage.write(files[-1], b"".join(lines))
        return files
