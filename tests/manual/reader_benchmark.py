"""Rate and peak memory of each reader, at a usual size and at ten times that.

python -m tests.manual.reader_benchmark [SCALE]    SCALE multiplies every size, and is 1 by default
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
from deltalake import write_deltalake

from tests.support.datasets.sample_files import TABLE_BUILDERS, build_docx, build_html, build_pdf, build_tar, build_zip
from tests.support.prose import HUMAN

TEXT_WORDS = 350
DISTINCT_TEXTS = 1000
DELTA_FILE_ROWS = 1000
# A new process for each measurement. VmHWM is reset by exec, whereas ru_maxrss would include the parent's memory.
MEASURE = """
import json, re, sys, time
from pathlib import Path
from tda.io.listing.inputs import list_inputs
from tda.io.rows import ReadSettings, RowReader
def read(path):
    settings = ReadSettings(records_key="data" if path.endswith("wrapped.json") else None)
    lengths = (len(row.text) for file in list_inputs([path]).files for row in RowReader(file, settings))
    row_count = character_count = 0
    for length in lengths:
        row_count, character_count = row_count + 1, character_count + length
    return row_count, character_count
read(sys.argv[1])
start = time.perf_counter()
counts = read(sys.argv[2])
seconds = time.perf_counter() - start
print(json.dumps([*counts, seconds, int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])]))
"""


def join_texts(records):
    return "\n".join(record["text"] for record in records)


def build_members(records):
    return {f"{record['id']}.txt": record["text"].encode() for record in records}


# By file name, the builder and the usual number of texts. A document has a paragraph or a page for each text.
CASES = {
    **{
        name: (TABLE_BUILDERS[name], 5000) for name in ("a.jsonl", "a.arrow", "a.feather", "wrapped.json", "chat.jsonl")
    },
    **{name: (TABLE_BUILDERS[name], 1000) for name in ("a.xlsx", "a.warc.wet.gz", "a.warc.gz")},
    "texts.zip": (lambda records: build_zip(build_members(records)), 2000),
    "texts.tar.gz": (lambda records: gzip.compress(build_tar(build_members(records)), 1), 2000),
    "a.html": (lambda records: build_html(join_texts(records)).encode(), 50),
    "a.pdf": (lambda records: build_pdf(*(record["text"] for record in records)), 50),
    "a.docx": (lambda records: build_docx(join_texts(records)), 50),
    "delta": (None, 5000),
}


def write_input(path, build, texts, text_count):
    records = [{"id": str(index), "text": f"{index} {texts[index % len(texts)]}"} for index in range(text_count)]
    path.parent.mkdir(exist_ok=True)
    if build:
        path.write_bytes(build(records))
    else:
        for start in range(0, text_count, DELTA_FILE_ROWS):
            write_deltalake(path, pa.Table.from_pylist(records[start : start + DELTA_FILE_ROWS]), mode="append")
    return path


def run_benchmark(directory, scale):
    generator, words = random.Random(0), HUMAN.split()
    texts = [" ".join(generator.choices(words, k=TEXT_WORDS)) + "." for _ in range(DISTINCT_TEXTS)]
    for name, (build, usual_count) in CASES.items():
        # Reading this first keeps the reader's imports out of the time.
        warmup_path = write_input(directory / "warmup" / name, build, texts, 1)
        for factor in (1, 10):
            text_count = max(round(usual_count * scale), 1) * factor
            path = write_input(directory / str(factor) / name, build, texts, text_count)
            output = subprocess.check_output([sys.executable, "-c", MEASURE, warmup_path, path])
            row_count, character_count, seconds, peak_kilobytes = json.loads(output)
            print(
                f"{name}, {text_count:,} texts: {row_count / seconds:,.0f} rows/s, "
                f"{character_count / seconds / 1e6:.1f} million characters/s, {peak_kilobytes / 1024:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run_benchmark(Path(temporary), float(sys.argv[1]) if sys.argv[1:] else 1)
