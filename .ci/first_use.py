"""A first use of an installed tda that has no extras, in the current directory. `.ci/install` runs it."""

import gzip
import importlib
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow.parquet as pq

import tda

OPTIONAL = {
    "conllu",
    "datatrove",
    "deltalake",
    "docx",
    "gudhi",
    "nltk",
    "openpyxl",
    "protego",
    "pypdfium2",
    "trafilatura",
    "w3lib",
    "yake",
}


def run_tda(*arguments, status=0):
    process = subprocess.run([Path(sys.executable).with_name("tda"), *arguments], capture_output=True, text=True)
    output = process.stdout + process.stderr
    assert process.returncode == status, output
    return output


assert Path(tda.__file__).is_relative_to(sys.prefix)

paragraphs = [" ".join(part.split()) for part in topics["objects"].split("\n\n") if len(part) > 500]
Path("dump.jsonl.gz").write_bytes(gzip.compress("".join(f"{json.dumps({'text': p})}\n" for p in paragraphs).encode()))
print(run_tda("scan", "dump.jsonl.gz", "--out", "scan"))
scores = pq.read_table("scan/scores")
assert len(scores) == len(paragraphs) > scores["p_value"].null_count
assert Path("scan/report.html").stat().st_size

run_tda("explain", paragraphs[0], "--out", "explanation.html")
assert Path("explanation.html").stat().st_size
assert tda.load_detector("thorough").calibration
assert "pip install '.[corpus]'" in run_tda("corpus", "stats", "dump.jsonl.gz", status=2)

for module in pkgutil.walk_packages(tda.__path__, "tda."):
    try:
        if module.name != "tda.__main__":
            importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
