"""Continue human texts with small models, so that every genre in the corpus has machine text too."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tda.corpus.generate.sampling import SamplingSettings
from tda.detectors.data.rows import compute_key, compute_text_keys
from tda.detectors.methods.ensemble.texts import clean_training_text
from tda.io.storage import get_storage
from tda.studies.shipped.corpus import MIN_WORD_COUNT, get_column
from tda.studies.shipped.samples import load_generator
from tda.studies.shipped.sources import SourceRow

SOURCE = "continuations"
BATCH_SIZE = 256
_PROMPT_WORD_COUNT = 10
_NEW_TOKEN_COUNT = 160


class ContinuationSet(NamedTuple):
    """`batch_count` batches of texts that `model` samples from its `top_k` likeliest tokens."""

    model: str
    temperature: float
    top_k: int
    repetition_penalty: float
    batch_count: int

    @property
    def generator(self) -> str:
        settings = f"temperature {self.temperature:g}, top-k {self.top_k}, penalty {self.repetition_penalty:g}"
        return f"{self.model.rpartition('/')[2]}, {settings}"

    @property
    def family(self) -> str:
        return "chat" if self.model.endswith("Instruct") else "base"


CONTINUATION_SETS = (
    ContinuationSet("HuggingFaceTB/SmolLM2-135M", 0.7, 40, 1, 3),
    ContinuationSet("HuggingFaceTB/SmolLM2-135M", 1, 50, 1, 3),
    ContinuationSet("HuggingFaceTB/SmolLM2-135M", 1, 1, 1, 1),
    ContinuationSet("HuggingFaceTB/SmolLM2-135M", 1, 50, 1.2, 1),
    ContinuationSet("HuggingFaceTB/SmolLM2-135M", 1, 1, 1.2, 1),
    ContinuationSet("HuggingFaceTB/SmolLM2-135M-Instruct", 0.7, 40, 1, 4),
    ContinuationSet("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 50, 1, 3),
    ContinuationSet("HuggingFaceTB/SmolLM2-135M-Instruct", 0.7, 40, 1.2, 1),
    ContinuationSet("HuggingFaceTB/SmolLM2-360M-Instruct", 0.8, 40, 1, 4),
)


def generate_continuations(
    corpus: pa.Table,
    directory: Path,
    on_step: Callable[[str], None],
    continuation_sets: Sequence[ContinuationSet] = CONTINUATION_SETS,
) -> pa.Table:
    """Return machine rows in the schema of `corpus`, each with the domain, group and split of its human prompt.

    Every batch is cached in `directory`, by its settings and prompts.
    """
    rows = []
    for continuation_set, name, human_rows in iter_prompt_batches(corpus, continuation_sets):
        prompts, model = list(map(get_prompt, human_rows)), continuation_set.model
        sampling = SamplingSettings(
            continuation_set.temperature,
            continuation_set.top_k,
            min_new_tokens=_NEW_TOKEN_COUNT,
            max_new_tokens=_NEW_TOKEN_COUNT,
            repetition_penalty=continuation_set.repetition_penalty,
        )
        path = directory / f"{name}-{compute_key(repr(prompts)):016x}.json"
        if not path.exists():
            on_step(f"Generating {name}")
            generator = load_generator(model, use_chat_template=continuation_set.family == "chat")
            get_storage(str(path)).write(
                str(path), orjson.dumps(generator.continue_texts(prompts, sampling, BATCH_SIZE))
            )
        fields = {"label": "machine", "file": SOURCE, "source": SOURCE, "edit": ""}
        fields |= {"generator": continuation_set.generator, "family": continuation_set.family}
        for index, (row, prompt, text) in enumerate(
            zip(human_rows, prompts, orjson.loads(path.read_bytes()), strict=True)
        ):
            clean_text = clean_training_text(text[len(prompt) :])
            if clean_text.count(" ") >= MIN_WORD_COUNT:
                rows.append(row | fields | {"id": f"{name}-{index}", "text": text, "clean_text": clean_text})
    for row, text_key in zip(rows, compute_text_keys(row["text"] for row in rows), strict=True):
        row["text_key"] = text_key
    return pa.Table.from_pylist(rows, corpus.schema)


def iter_prompt_batches(
    corpus: pa.Table, continuation_sets: Sequence[ContinuationSet]
) -> Iterator[tuple[ContinuationSet, str, tuple[SourceRow, ...]]]:
    """Yield each batch's set, name and human rows. A domain contributes by the square root of its size."""
    humans = corpus.filter((pc.field("label") == "human") & (pc.field("split") != "test"))
    names = get_column(humans, "source") + "/" + get_column(humans, "domain")
    _, domains, sizes = np.unique(names, return_inverse=True, return_counts=True)
    order = np.argsort(get_column(humans, "text_key") * np.sqrt(sizes[domains]))
    row_count = BATCH_SIZE * sum(continuation_set.batch_count for continuation_set in continuation_sets)
    selected = humans.take(np.random.default_rng(0).permutation(order[:row_count]))
    batches = batched(selected.to_pylist(), BATCH_SIZE, strict=False)
    for continuation_set in continuation_sets:
        stem = continuation_set.generator.replace(", ", "-").replace(" ", "-")
        for index, rows in enumerate(islice(batches, continuation_set.batch_count)):
            yield continuation_set, f"{stem}-{index}", rows


def get_prompt(row: SourceRow) -> str:
    return " ".join(row["clean_text"].split(" ")[:_PROMPT_WORD_COUNT])
