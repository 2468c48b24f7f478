"""Pipeline jobs that generate text, either unprompted or from the first sentence of a passage."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa

from tda.corpus.clean import CLEANING_VERSION, get_drop_reason, is_passage, split_passages
from tda.corpus.generate.sampling import SamplingSettings
from tda.corpus.prose import extract_prose
from tda.errors import UsageError
from tda.io.storage.directories import open_local_directory
from tda.pipeline.job import Job, JobModel
from tda.pipeline.state.fingerprint import Settings
from tda.text.sentences import iter_sentences

if TYPE_CHECKING:
    from tda.corpus.generate.generator import TextGenerator

# These reasons are stored in output shards, so their text must not change.
NO_PASSAGE = "texts that are no clean passage of five sentences: run `tda corpus clean` first"
LONG_PROMPT = "passages whose first sentence is too long for the model"
ALTERED_PROMPT = "passages whose first sentence the model did not leave as it was"

_TYPICAL_PROMPT_TOKENS = 48
_OutputRow = dict[str, str | None]


@dataclass(frozen=True)
class SamplingJob(Job):
    """Generate one unprompted text per input row, seeded by the row's text. `endpoint` is for a model in s3://."""

    kind = "texts"
    columns: ClassVar[tuple[str, ...]] = ("text",)
    large_shard_rows = 1024

    generator: str
    sampling: SamplingSettings
    chat_template: bool = True
    endpoint: str | None = None

    @property
    def requested_settings(self) -> Settings:
        return {"generator": self.generator, "sampling": self.sampling.to_json(), "chat_template": self.chat_template}

    @property
    def supports_split_placement(self) -> bool:
        return False

    @property
    def max_in_process_bytes(self) -> int:
        return 4096  # each short input row costs a whole generated text

    def estimate_window_count(self, text: str) -> int:
        return 1

    def load_model(self, stored_settings: Settings | None, threads: int) -> JobModel:
        return _GenerationModel(self, threads, stored_settings["generator_weights"] if stored_settings else None)

    def get_sort_key(self, text: str) -> int:
        """Return a key by which texts are sorted, so that texts of similar cost share a batch."""
        return 0

    def generate_rows(self, generator: TextGenerator, texts: Sequence[str]) -> list[_OutputRow]:
        """Return a row for each text with the job's `columns`, and a `reason` if generation failed."""
        generated_texts = generator.sample_texts(texts, self.sampling, len(texts))
        return [
            {"text": text, "reason": None if text.strip() else "the model wrote nothing"} for text in generated_texts
        ]


@dataclass(frozen=True)
class ContinuationJob(SamplingJob):
    """Continue each passage's first sentence.

    The output `text` is the `prompt` and four generated sentences, cleaned. The whole `passage` seeds the sampling.
    """

    columns: ClassVar[tuple[str, ...]] = ("text", "prompt", "passage")

    @property
    def requested_settings(self) -> Settings:
        return super().requested_settings | {"cleaning": CLEANING_VERSION}

    def get_sort_key(self, text: str) -> int:
        return len(_extract_prompt(text))

    def generate_rows(self, generator: TextGenerator, texts: Sequence[str]) -> list[_OutputRow]:
        if not generator.can_fit_prompt(".", self.sampling):
            raise UsageError(
                f"--max-new-tokens {self.sampling.max_new_tokens} exceeds the context of {self.generator}. "
                "Pass a smaller value."
            )
        rows: list[_OutputRow] = []
        prompts = {}
        for index, text in enumerate(texts):
            prompt = _extract_prompt(text)
            reason = (
                NO_PASSAGE if not prompt else None if generator.can_fit_prompt(prompt, self.sampling) else LONG_PROMPT
            )
            rows.append({"passage": text, "prompt": prompt, "reason": reason})
            if not reason:
                prompts[index] = prompt
        keys = [texts[index] for index in prompts]
        generated_texts = generator.continue_texts(
            list(prompts.values()), self.sampling, len(texts), None, keys, _has_complete_passage
        )
        for (index, prompt), generated_text in zip(prompts.items(), generated_texts, strict=True):
            text = next(iter(split_passages(extract_prose(generated_text, Counter()))), "")
            reason = get_drop_reason(text, machine=True) or (None if text.startswith(prompt) else ALTERED_PROMPT)
            rows[index] |= {"reason": reason} if reason else {"text": text}
        return rows


def _extract_prompt(passage: str) -> str:
    """Return the first sentence of `passage`, or "" if it is not a cleaned passage."""
    return next(iter_sentences(passage)) if is_passage(passage) else ""


def _has_complete_passage(text: str) -> bool:
    """Return whether a sixth sentence has started.

    An unclosed quotation may still merge sentences, so it defers this.
    """
    prose = extract_prose(f"{text}.", Counter())
    return len(candidates := split_passages(prose)) > 1 and (candidates[0].count('"') % 2 == 0 or len(candidates) > 2)


class _GenerationModel:
    """Adapt a `TextGenerator` to the pipeline's model interface."""

    cpu_step = None

    def __init__(self, job: SamplingJob, threads: int, stored_hash: str | None) -> None:
        from tda.corpus.generate.generator import TextGenerator
        from tda.encoder.batches import CorePool
        from tda.encoder.device import get_device_name

        with open_local_directory(job.generator, job.endpoint) as name:
            self._generator, self._job = TextGenerator(name, job.chat_template, stored_hash=stored_hash), job
        self._core_pool = CorePool(1 if self._generator.device.type == "cuda" else threads)
        self.settings = job.requested_settings | {"generator_weights": self._generator.weights_hash}
        self.device = get_device_name(self._generator.device)

    def process_texts(self, texts: Sequence[str], on_progress: Callable[[float], None]) -> pa.Table:
        job, threads = self._job, self._core_pool.thread_count
        max_batch_size = self._generator.get_max_batch_size(_TYPICAL_PROMPT_TOKENS + job.sampling.max_new_tokens)
        batch_size = -(-len(texts) // (threads * -(-len(texts) // (threads * max_batch_size))))
        ordered = sorted(texts, key=job.get_sort_key, reverse=True)
        batches = (ordered[start : start + batch_size] for start in range(0, len(texts), batch_size))
        rows: list[_OutputRow] = []
        for batch_rows in self._core_pool.run_tasks(
            partial(job.generate_rows, self._generator, batch) for batch in batches
        ):
            rows += (row | {"status": "empty" if row["reason"] else "ok"} for row in batch_rows)
            on_progress(len(rows) / len(texts))
        by_text = dict(zip(ordered, rows, strict=True))
        schema = pa.schema([(name, pa.string()) for name in ("status", "reason", *job.columns)])
        return pa.Table.from_pylist([by_text[text] for text in texts], schema)
