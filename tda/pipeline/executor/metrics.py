"""Export a run's throughput and failure counts as Ray metrics, named `ray_tda_*`."""

import string
from collections.abc import Mapping
from urllib.parse import quote

from ray.util.metrics import Counter, Gauge

from tda.pipeline.state.store import OutputDirectory

_COUNTER_DESCRIPTIONS = {
    "rows": "Rows written to shards.",
    "shards": "Shards written.",
    "shard_retries": "Shard attempts that failed and were retried.",
    "failures": "Files that could not be read, and shards that failed permanently.",
}


class RunMetrics:
    def __init__(self, output: OutputDirectory) -> None:
        # Ray raises on a label that is not ASCII.
        tags = {"output": quote(output.uri, string.punctuation, errors="surrogateescape"), "kind": output.kind}
        self._counters = {
            name: Counter(f"tda_{name}", description, tuple(tags)).set_default_tags(tags)
            for name, description in _COUNTER_DESCRIPTIONS.items()
        }
        self._rate = Gauge("tda_rows_per_second", "Mean rate of this run.", tuple(tags)).set_default_tags(tags)

    def record(self, increments: Mapping[str, int], rate: float) -> None:
        for name, increment in increments.items():
            if increment:
                self._counters[name].inc(increment)
        self._rate.set(rate)
