"""Generate base-model text by unrestricted sampling, which only one public source has."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple

import orjson

from tda.corpus.generate.generator import TextGenerator
from tda.corpus.generate.sampling import SamplingSettings
from tda.detectors.data.rows import compute_key
from tda.encoder.device import select_device, select_precision
from tda.io.storage import get_storage

BATCH_SIZE = 128
_PROMPT_WORD_COUNT = 4
_NEW_TOKEN_COUNT = 160


class SampleSet(NamedTuple):
    """`batch_count` batches of texts that `model` samples at `temperature` from its whole vocabulary."""

    model: str
    temperature: float
    batch_count: int

    @property
    def generator(self) -> str:
        decoding = "pure" if self.temperature == 1 else f"temperature {self.temperature:g}"
        return f"{self.model.rpartition('/')[2]}, {decoding}"


SAMPLE_SETS = (
    SampleSet("openai-community/gpt2", 1.0, 10),
    SampleSet("EleutherAI/pythia-160m", 1.0, 4),
    SampleSet("distilbert/distilgpt2", 1.0, 3),
    SampleSet("HuggingFaceTB/SmolLM2-135M", 1.0, 2),
)


@lru_cache(maxsize=1)
def load_generator(model: str, use_chat_template: bool) -> TextGenerator:
    """Load `model` in the hardware's fastest precision. Consecutive calls for one model share it."""
    return TextGenerator(model, use_chat_template, select_precision(select_device()))


def generate_samples(
    human_rows: Sequence[dict[str, str]],
    directory: Path,
    on_step: Callable[[str], None],
    sample_sets: Sequence[SampleSet] = SAMPLE_SETS,
) -> Iterator[dict[str, str]]:
    """Yield labelled rows that continue the first words of `human_rows`, each with its prompt's group and domain.

    Every batch is cached in `directory`.
    """
    rows_by_prompt = {" ".join(row["text"].split()[:_PROMPT_WORD_COUNT]): row for row in human_rows}
    for sample_set in sample_sets:
        name = sample_set.generator
        prompts = sorted(filter(None, rows_by_prompt), key=lambda prompt: compute_key(f"{name} {prompt}"))
        sampling = SamplingSettings(sample_set.temperature, 0, 1, _NEW_TOKEN_COUNT, _NEW_TOKEN_COUNT)
        for index, batch in enumerate(islice(batched(prompts, BATCH_SIZE, strict=False), sample_set.batch_count)):
            path = directory / f"{name.replace(', ', '-').replace(' ', '-')}-{index}.json"
            if not path.exists():
                on_step(f"Generating with {name}: batch {index + 1} of {sample_set.batch_count}")
                generator = load_generator(sample_set.model, use_chat_template=False)
                texts = generator.continue_texts(batch, sampling, BATCH_SIZE)
                rows = [
                    {"id": f"{path.stem}-{row_index}", "text": text, "label": "machine", "generator": name}
                    | {key: rows_by_prompt[prompt][key] for key in ("domain", "group")}
                    for row_index, (prompt, text) in enumerate(zip(batch, texts, strict=True))
                ]
                get_storage(str(path)).write(str(path), orjson.dumps(rows))
            yield from orjson.loads(path.read_bytes())
