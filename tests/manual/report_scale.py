"""Time and memory of `tda report` with two `--by` keys, on a scan of synthetic scores.

python -m tests.manual.report_scale DIR [ROWS [HOSTS]]    builds the scan in DIR unless it is there
"""

import resource
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tests.manual.soak import measure_command
from tests.support.datasets.synthetic_scans import ScanOutputBuilder, make_score_rows

SHARD_ROWS = 4096


def build_scan(directory, row_count, host_count):
    """Hosts follow Zipf's law and are shuffled across shards. Every URL is distinct, and dates span ten years."""
    rng, scan = np.random.default_rng(0), ScanOutputBuilder(directory, keep=("url", "date"))
    for start in range(0, row_count, SHARD_ROWS):
        size = min(SHARD_ROWS, row_count - start)
        hosts = (host_count ** rng.random(size)).astype(int)
        scores = np.where(rng.random(size) < hosts % 10 / 20, rng.normal(6, 3, size), rng.uniform(-3, 1, size))
        host_numbers, page_numbers = (pa.array(array).cast(pa.string()) for array in (hosts, start + np.arange(size)))
        urls = pc.binary_join_element_wise("https://www.site", host_numbers, ".com/news/article-", page_numbers, "")
        dates = pa.array(1_450_000_000 + rng.integers(315_000_000, size=size), pa.timestamp("s")).cast(pa.string())
        scan.add_shard(make_score_rows(f"/dump/{start}.parquet", scores, url=urls, date=dates))
    scan.finish_run()


def measure_report(directory, row_count=10_000_000, host_count=200_000):
    if not Path(directory).exists():
        build_scan(directory, int(row_count), int(host_count))
    seconds, peak = measure_command("report", directory, "--by", "url:domain", "--by", "date:month")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU seconds, {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    measure_report(*sys.argv[1:])
