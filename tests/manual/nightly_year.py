"""Simulate a year of nightly scans with 20 kills, check the rows, and compare the costs of nights 30 and 365.

Run `python -m tests.manual.nightly_year`. The job is a stub and runs in process, so the costs are the pipeline's own.
"""

import argparse
import random
import tempfile
from statistics import mean

import pytest

from tests.support.nightly_simulation import NightlySimulation
from tests.support.pipeline_harness import prefer_in_process

_EARLY_NIGHT, _LAST_NIGHT, _KILL_COUNT = 30, 365, 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500, help="rows added to each of two files every night")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    # The compared weeks, and the night before each, have no kill.
    nights = [*range(2, _EARLY_NIGHT - 7), *range(_EARLY_NIGHT + 1, _LAST_NIGHT - 7)]
    kill_nights = random.Random(args.seed).sample(nights, _KILL_COUNT)
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as monkeypatch:
        prefer_in_process(monkeypatch)
        simulation = NightlySimulation(root, args.rows, shard_rows=512, seed=args.seed)
        costs = simulation.run_nights(_LAST_NIGHT, kill_nights)
    print(f"The rows are as expected after {_LAST_NIGHT} nights and {simulation.kill_count} kills.")
    for label, night_count in (("night", 1), ("mean of the week to night", 7)):
        print(f"{label} {_EARLY_NIGHT} and {_LAST_NIGHT}:")
        for name in ("cpu_seconds", "requests", "bytes_written"):
            early, late = (
                mean(costs[last - age][name] for age in range(night_count)) for last in (_EARLY_NIGHT, _LAST_NIGHT)
            )
            print(f"  {name}: {early:,.3f} and {late:,.3f}, ratio {late / early:.2f}")
    early, late = (
        (costs[last]["stored_bytes"] - costs[last - 7]["stored_bytes"]) / 7 for last in (_EARLY_NIGHT, _LAST_NIGHT)
    )
    print(f"stored bytes added per night in those weeks: {early:,.0f} and {late:,.0f}, ratio {late / early:.2f}")


if __name__ == "__main__":
    main()
