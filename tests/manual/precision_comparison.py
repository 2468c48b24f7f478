"""Compare the scores, verdicts and CPU time of a detector's precisions, on one thread.

    python tests/manual/precision_comparison.py TEXTS.jsonl [PRECISION ...]

The precisions take turns on each batch of texts, so that other load on the machine affects them equally.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from tda import load_detector
from tda.encoder.memory import configure_huge_pages

BATCH_TEXT_COUNT = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("precisions", nargs="*", default=["float32", "bfloat16", "int8"], help="the reference first")
    parser.add_argument("--detector")
    parser.add_argument("--fpr", type=float, default=0.01)
    args = parser.parse_args()
    configure_huge_pages()
    texts = [json.loads(line)["text"] for line in args.texts.read_bytes().splitlines()]
    detector = load_detector(args.detector)
    readers = {name: detector.load_reader(detector.extraction.windows, None, name, 1) for name in args.precisions}
    steps = {name: detector.make_scoring_steps(reader, args.fpr) for name, reader in readers.items()}
    seconds, tables = dict.fromkeys(readers, 0.0), {name: [] for name in readers}
    for name, reader in readers.items():
        reader.run_steps(steps[name], texts[:12])  # loads the kernels
    for start in range(0, len(texts), BATCH_TEXT_COUNT):
        for name, reader in readers.items():
            start_time = time.process_time()
            tables[name].append(reader.run_steps(steps[name], texts[start : start + BATCH_TEXT_COUNT]))
            seconds[name] += time.process_time() - start_time
    results = {name: pa.concat_tables(parts) for name, parts in tables.items()}
    reference = results[args.precisions[0]]
    for name, table in results.items():
        differences = table["score"].drop_null().to_numpy() - reference["score"].drop_null().to_numpy()
        flags, reference_flags = (result["flagged"].drop_null().to_numpy() for result in (table, reference))
        print(
            f"{name}: {1000 * seconds[name] / len(texts):.1f} ms per text; score difference: mean "
            f"{differences.mean():.3f}, standard deviation {differences.std():.3f}, maximum "
            f"{np.abs(differences).max():.3f}; {flags.sum()} of {len(flags)} flagged, "
            f"{(flags != reference_flags).sum()} verdicts changed"
        )


if __name__ == "__main__":
    main()
