"""The `tda benchmark` command."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import click

from tda.cli import options
from tda.cli.command import TypedCommand
from tda.cli.console import print_stdout
from tda.encoder.settings import DEFAULT_ENCODER
from tda.errors import TdaError

if TYPE_CHECKING:
    from tda.studies.benchmark.results import BenchmarkResult
    from tda.studies.benchmark.sample import BenchmarkSample

_STAGE_BENCHMARKS = ("features", "barcodes", "repetitive", "encoder", "reading")
_COMMAND_BENCHMARKS = ("extract", "scan", "start")
# The throughput benchmarks run last, because their Ray instance lives until the process exits.
_BENCHMARKS = ("device", *_STAGE_BENCHMARKS, *_COMMAND_BENCHMARKS, "throughput", "transfer")


@dataclass(frozen=True)
class BenchmarkArgs:
    file: str | None
    only: tuple[str, ...]
    texts: int
    rows: int
    text_key: str
    lines: bool
    encoder: str | None
    as_json: bool


@click.command(cls=TypedCommand)
@click.argument("file", required=False, metavar="[FILE]")
@click.option("--only", multiple=True, type=click.Choice(_BENCHMARKS), help="Run only this benchmark. Repeatable.")
@options.add_integer("--texts", 1, "Number of texts for the stage benchmarks.", 8)
@options.add_integer("--rows", 1, "Number of rows for extract and scan.", 512)
@options.add_key("text")
@options.LINES
@options.add_encoder(f"Encoder for all benchmarks except scan, start and device. [default: {DEFAULT_ENCODER}]")
@options.add_json("Print one JSON object per line.")
def benchmark(args: BenchmarkArgs) -> None:
    """Benchmark tda against the libraries that it replaces.

    Times are per 128 tokens. The texts come from FILE, or else about 100 come from Python's documentation. A full run
    takes about ten minutes on 2 cores, and downloads the RoBERTa detector. With the extra `benchmark`, barcodes are
    also compared with GUDHI. `--only device` checks a GPU's results against the CPU's, and needs no download.

    \b
    Example:
      tda benchmark --only device
      tda benchmark news.jsonl --only features --only scan
    """
    from tda.io.rows import ReadSettings
    from tda.studies.benchmark.sample import BenchmarkSample

    read_settings = ReadSettings(text_key=args.text_key, lines=args.lines)
    sample = BenchmarkSample(args.file, read_settings, args.texts, args.rows, args.encoder or DEFAULT_ENCODER)
    for name in _BENCHMARKS:
        if name in (args.only or _BENCHMARKS):
            for result in _run_benchmark(name, sample):
                print_stdout(json.dumps(asdict(result)) if args.as_json else str(result))
                if getattr(result, "equal", None) is False:
                    raise TdaError("tda and the reference returned different values, so the comparison is invalid.")


def _run_benchmark(name: str, sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Run the benchmark `name`, and import only its module."""
    if name in _STAGE_BENCHMARKS:
        from tda.studies.benchmark.stages import (
            measure_barcodes,
            measure_encoder,
            measure_features,
            measure_reading,
            measure_repetitive,
        )

        stage_functions = (measure_features, measure_barcodes, measure_repetitive, measure_encoder, measure_reading)
        return stage_functions[_STAGE_BENCHMARKS.index(name)](sample)
    if name in _COMMAND_BENCHMARKS:
        from tda.studies.benchmark.commands import measure_extract, measure_scan, measure_start

        return (measure_extract, measure_scan, measure_start)[_COMMAND_BENCHMARKS.index(name)](sample)
    if name == "device":
        from tda.studies.benchmark.device_check import check_device

        return check_device(sample)
    from tda.studies.benchmark.throughput import measure_throughput, measure_transfer

    return measure_throughput(sample) if name == "throughput" else measure_transfer(sample)
