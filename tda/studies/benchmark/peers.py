"""Baseline programs that do the work of a tda command. Each imports only what it needs.

`python -m tda.studies.benchmark.peers [each-core] NAME [ENCODER]` reads JSON pairs of a text and its token count from
standard input. It prints its work time in seconds after loading, and the number of tokens that it read.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing import get_context
from multiprocessing.synchronize import Barrier

_Program = Callable[[Sequence[str], Sequence[int]], int]
_LOAD_TIMEOUT_SECONDS = 300


@cache
def _load_roberta() -> _Program:
    from tda.studies.roberta import RobertaDetector

    detector = RobertaDetector(fastest=True)
    return lambda texts, token_counts: sum(batch.token_count for batch in detector.score(texts, token_counts))


def _load_python_api() -> _Program:
    import tda

    detector = tda.load_detector()
    detector.score("It loads its encoder at the first text, and its kernels at the first that is long enough. " * 2)

    def score_texts(texts: Sequence[str], token_counts: Sequence[int]) -> int:
        detector.score(texts)
        return sum(token_counts)

    return score_texts


@cache
def _load_libraries(encoder: str) -> _Program:
    import torch
    from transformers import AutoModel, AutoTokenizer

    from tda.encoder.models.hub import from_pretrained
    from tda.features.attention import from_attention

    tokenizer = from_pretrained(AutoTokenizer, encoder)
    model = from_pretrained(AutoModel, encoder, attn_implementation="eager", dtype=torch.float32)

    @torch.inference_mode()
    def extract_features(text: str, token_count: int) -> int:
        inputs = tokenizer(text, truncation=True, max_length=token_count, return_tensors="pt")
        maps = torch.cat(model(**inputs, output_attentions=True).attentions, dim=1)[0]
        from_attention(maps, inputs.tokens(), engine="reference")
        return maps.shape[-1]

    return lambda texts, token_counts: sum(map(extract_features, texts, token_counts, strict=True))


def _load_per_core(name: str, *arguments: str) -> _Program:
    """Load the program `name` in one process per core, each with one thread and an equal part of the texts."""
    import joblib

    core_count, context = joblib.cpu_count(), get_context("spawn")
    loaded = context.Barrier(core_count + 1)
    pool = context.Pool(core_count, _initialize_worker, (name, arguments, loaded))
    loaded.wait(_LOAD_TIMEOUT_SECONDS)

    def run_partitions(texts: Sequence[str], token_counts: Sequence[int]) -> int:
        partitions = [
            (name, arguments, texts[core::core_count], token_counts[core::core_count]) for core in range(core_count)
        ]
        with pool:
            return sum(pool.starmap(_run_program, partitions, chunksize=1))

    return run_partitions


def _initialize_worker(name: str, arguments: Sequence[str], loaded: Barrier) -> None:
    import torch

    torch.set_num_threads(1)
    _run_program(name, arguments, ["The first text loads the model and the libraries."], [8])
    loaded.wait()


def _run_program(name: str, arguments: Sequence[str], texts: Sequence[str], token_counts: Sequence[int]) -> int:
    return _LOADERS[name](*arguments)(texts, token_counts)


_LOADERS: dict[str, Callable[..., _Program]] = {
    "roberta": _load_roberta,
    "python": _load_python_api,
    "libraries": _load_libraries,
    "each-core": _load_per_core,
}


def main(name: str, *arguments: str) -> None:
    texts, token_counts = zip(*json.load(sys.stdin.buffer), strict=True)
    program = _LOADERS[name](*arguments)
    start = time.perf_counter()
    tokens_read = program(texts, token_counts)
    print(json.dumps([time.perf_counter() - start, tokens_read]))


if __name__ == "__main__":
    main(*sys.argv[1:])
