"""Time each command and Python entry point on a small and a large input, and print a Markdown table.

python -m tests.manual.command_timings FILE [--only REGEX] [--scale FACTOR] [--cpu-time]

FILE is JSON Lines in gzip, with `text`, `label`, and at least 2,000 texts of each class. Commands that start with
`tda` run in their own process. The others run in this process, after one untimed call that loads them. The
detector is `fast` unless a row names another, and `tiny` models have random weights. `tda benchmark` times the real
models, and `reader_benchmark` the file formats. A first run includes the compilation of kernels.
"""

import argparse
import gzip
import io
import json
import os
import random
import re
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cache, partial
from itertools import batched, cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import tda
from tda.cli import main
from tda.encoder.settings import EncoderIdentity
from tests.manual.report_scale import build_scan
from tests.manual.soak import measure_command
from tests.support import tiny_models
from tests.support.datasets.sample_files import build_html
from tests.support.datasets.synthetic_features import EXTRACTION, make_rows, write_extraction

FILE_ROWS = 1000
FACTOR_COUNT = 256
LETTERS = str.maketrans("0123456789", "abcdefghij")  # n-gram models do not distinguish digits
FAST = ("--detector", "fast")
GROUP_OPTIONS = ("--by", "url:domain", "--by", "date:month")


class Sizes(NamedTuple):
    small: int
    large: int
    unit: str = "rows"


class TimingInputs:
    """Inputs by size. Each is built in the working directory on first use, outside the timed call."""

    def __init__(self, path):
        with gzip.open(path) as stream:
            self._rows = list(map(json.loads, stream))
        random.Random(0).shuffle(self._rows)

    def get_rows(self, count, label=None):
        """Return `count` rows. A prefix makes repeated texts and their scores distinct."""
        rows = islice(cycle(row for row in self._rows if label in (None, row["label"])), count)
        return [
            {"id": str(index), "text": f"{str(index).translate(LETTERS)}: {row['text']}", "label": row["label"]}
            for index, row in enumerate(rows)
        ]

    def get_texts(self, count):
        return [row["text"] for row in self.get_rows(count)]

    def write_corpus(self, count, label=None):
        def write(directory):
            for index, rows in enumerate(batched(self.get_rows(count, label), FILE_ROWS, strict=False)):
                write_json_lines(directory / f"{index}.jsonl", rows)

        return build_once(f"corpus-{count}-{label}", write)

    def write_document(self, word_count):
        words = " ".join(self.get_texts(word_count // 10)).split(" ")[:word_count]
        (path := Path(f"document-{word_count}.txt")).write_text(" ".join(words))
        return path

    def write_pages(self, count):
        def write(directory):
            for index, text in enumerate(self.get_texts(count)):
                (directory / f"{index}.html").write_text(build_html(text))

        return build_once(f"pages-{count}", write)

    def write_scan(self, count):
        corpus = self.write_corpus(count)
        return build_once(f"scan-{count}", lambda path: measure_command("scan", corpus, "--out", path, *FAST))


def build_once(name, build):
    if not (directory := Path(name).absolute()).exists():
        directory.mkdir()
        build(directory)
    return directory


def write_json_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_synthetic_scan(count):
    return build_once(f"synthetic-{count}", lambda path: build_scan(path, count, max(count // 50, 1)))


def write_passages(count, first_seed=0):
    rows = ({"text": tiny_models.make_article(first_seed + index)} for index in range(count))
    return build_once(f"passages-{count}-{first_seed}", lambda path: write_json_lines(path / "passages.jsonl", rows))


def write_features(count):
    """Write 9,072 correlated columns with unequal factor weights, which converge as slowly as real features."""

    def write(directory):
        extraction = replace(EXTRACTION, encoder=EncoderIdentity("made-up", "0123456789abcdef", 12, 12, 768))
        rng, width = np.random.default_rng(0), len(extraction.columns.get_column_names(extraction.encoder))
        loadings = (rng.normal(size=(FACTOR_COUNT, width)) / np.arange(1, FACTOR_COUNT + 1)[:, None]).astype("f4")
        for seed, indices in enumerate(batched(range(count), FILE_ROWS, strict=False)):
            factors = rng.standard_normal((len(indices), FACTOR_COUNT), "f4")
            factors[1::2] += 0.15
            values = factors @ loadings + rng.random((len(indices), width), "f4") / 10
            rows = zip(make_rows(len(indices), seed), values[:, None], strict=True)
            write_extraction(directory, [row | {"values": window} for row, window in rows], FILE_ROWS, extraction)
            (directory / "features" / "f000000.parquet").rename(directory / "features" / f"{seed}.parquet")

    return build_once(f"features-{count}", write)


def create_output_path(suffix=""):
    return Path(tempfile.mkdtemp(dir=Path.cwd()), f"output{suffix}")


def prepare_process(*arguments, out=None):
    """Return a function that runs `tda ARGUMENTS`. `out` is the suffix of a new --out, or None for no such option."""
    return lambda: measure_command(*arguments, *_get_output_option(out))


def prepare_command(*arguments, out=""):
    """Return a function like that of `prepare_process`, which runs the command in this process."""

    def run_command():
        assert not main(list(map(str, (*arguments, *_get_output_option(out)))), standalone_mode=False), arguments

    return run_command


def _get_output_option(suffix):
    return () if suffix is None else ("--out", create_output_path(suffix))


def list_process_cases(inputs):
    corpus, scan, document, run = inputs.write_corpus, inputs.write_scan, inputs.write_document, prepare_process
    words, rows, scores = Sizes(200, 5000, "words"), Sizes(100, 5000), Sizes(1000, 200_000)

    def export_scores(name, count):
        return run("export", write_synthetic_scan(count), "--format", name, out=f".{name}")

    return [
        ("`tda score`, `default`", words, lambda n: run("score", "--file", document(n))),
        ("`tda explain`, `default`", words, lambda n: run("explain", "--file", document(n), out=".html")),
        ("`tda scan`", rows, lambda n: run("scan", corpus(n), *FAST, out="")),
        ("`tda scan`, no new rows", rows, lambda n: run("scan", corpus(n), "--out", scan(n))),
        ("`tda explain --scan`", rows, lambda n: run("explain", "--scan", scan(n), "--id", n - 1, out=".html")),
        ("`tda filter`", rows, lambda n: run("filter", scan(n), out="")),
        ("`tda export`, Dolma", rows, lambda n: run("export", scan(n), "--format", "dolma", out="")),
        ("`tda export`, CSV", scores, partial(export_scores, "csv")),
        ("`tda export`, JSON Lines", scores, partial(export_scores, "jsonl")),
        ("`tda export`, Parquet", scores, partial(export_scores, "parquet")),
        ("`tda report`, two `--by` keys", scores, lambda n: run("report", write_synthetic_scan(n), *GROUP_OPTIONS)),
        ("`tda compact`", scores, lambda n: run("compact", write_synthetic_scan(n))),
        ("`tda calibrate`", Sizes(500, 5000), lambda n: run("calibrate", corpus(n, "human"), *FAST, out="")),
        ("`tda evaluate`", rows, lambda n: run("evaluate", corpus(n), *FAST, out="")),
        ("`tda train --method fast`", Sizes(500, 3000), lambda n: run("train", corpus(n), "--method=fast", out="")),
        ("`tda train`, 9,072 stored features", Sizes(200, 2000), lambda n: run("train", write_features(n), out="")),
        (
            "`tda corpus scrape`, saved pages",
            Sizes(10, 200, "pages"),
            lambda n: run("corpus", "scrape", inputs.write_pages(n), out=".jsonl"),
        ),
        ("`tda corpus clean`", rows, lambda n: run("corpus", "clean", corpus(n), out=".jsonl")),
        ("`tda corpus stats`", rows, lambda n: run("corpus", "stats", corpus(n))),
    ]


def list_in_process_cases(inputs):
    import datasets
    import pandas as pd
    from datatrove.data import Document

    from tda.integrations.datatrove import MachineTextFilter

    texts, run, load_detector, rows = inputs.get_texts, prepare_command, cache(tda.load_detector), Sizes(1, 2000)
    encoder = tiny_models.save_encoder(Path("encoder").absolute(), layers=1, heads=1)
    encoder_options = ("--encoder", encoder, "--max-windows", "1")
    model_options = ("--model", tiny_models.save_word_model(Path("generator").absolute()))
    scorer, text_filter = tda.BatchScorer("fast"), MachineTextFilter("fast")
    features = tda.TopologicalFeatures(encoder=encoder, max_windows=1).fit([])

    def filter_documents(count):
        documents = [Document(text, str(index)) for index, text in enumerate(texts(count))]
        return lambda: list(text_filter.run(documents))

    def map_dataset(count):
        return partial(datasets.Dataset.from_dict({"text": texts(count)}).map, scorer, batched=True)

    def compute_features(head_count):
        maps = np.random.default_rng(0).dirichlet(np.full(128, 0.05), (head_count, 128)).astype(np.float32)
        return partial(tda.features.from_attention, maps)

    return [
        ("`extract`, tiny", Sizes(10, 500), lambda n: run("extract", inputs.write_corpus(n), *encoder_options)),
        ("`flow`, tiny", Sizes(100, 500), lambda n: run("flow", inputs.write_corpus(n), *encoder_options)),
        (
            "`corpus generate`, tiny",
            Sizes(10, 200),
            lambda n: run("corpus", "generate", write_passages(n), *model_options, out=".jsonl"),
        ),
        (
            "`corpus finetune`, tiny",
            Sizes(100, 500),
            lambda n: run(
                "corpus", "finetune", write_passages(n), "--apart-from", write_passages(10, -10), *model_options
            ),
        ),
        ("`Detector.score`, `default`", Sizes(1, 50), lambda n: partial(load_detector().score, texts(n))),
        ("`Detector.score`", rows, lambda n: partial(load_detector("fast").score, texts(n))),
        ("`BatchScorer`, pyarrow", rows, lambda n: partial(scorer, pa.table({"text": texts(n)}))),
        ("`BatchScorer`, pandas", rows, lambda n: partial(scorer, pd.DataFrame({"text": texts(n)}))),
        ("`BatchScorer`, datasets", rows, map_dataset),
        ("`MachineTextFilter`", rows, filter_documents),
        ("`read_scores`", Sizes(1000, 200_000), lambda n: partial(read_score_table, write_synthetic_scan(n))),
        ("`TopologicalFeatures`, tiny", Sizes(1, 1000), lambda n: partial(features.transform, texts(n))),
        ("`from_attention`", Sizes(1, 1440, "heads"), compute_features),
    ]


def read_score_table(directory):
    tda.read_scores(directory).to_table()


def get_cpu_time():
    return time.process_time() + sum(os.times()[2:4])


def print_timings(cases, options, is_in_process):
    get_time = get_cpu_time if options.cpu_time else time.perf_counter
    for name, sizes, prepare in cases:
        if not re.search(options.only, name):
            continue
        cells = [name]
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if is_in_process:
                prepare(sizes.small)()
            for count in (sizes.small, round(sizes.large * options.scale)):
                run_case = prepare(count)
                start = get_time()
                result = run_case()
                cells += [f"{count:,} {sizes.unit}".removesuffix("s" * (count == 1)), f"{get_time() - start:.2f} s"]
        cells.append("" if is_in_process else f"{result[1] / 1e9:.2f} GB")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--only", default="", metavar="REGEX", help="Time only the rows whose names match.")
    parser.add_argument("--scale", type=float, default=1, metavar="FACTOR", help="Multiply the large sizes.")
    parser.add_argument("--cpu-time", action="store_true", help="Print CPU time, for a machine that is not idle.")
    options = parser.parse_args()
    timing_inputs = TimingInputs(options.file)
    print("| entry point | small input | time | large input | time | peak memory |", "| --- " * 6 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        print_timings(list_process_cases(timing_inputs), options, is_in_process=False)
        print_timings(list_in_process_cases(timing_inputs), options, is_in_process=True)
