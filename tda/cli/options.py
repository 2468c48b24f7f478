"""The click options that commands share. `argument_types` has the dataclasses that receive their values."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tda.cli.config_file import load_settings_file
from tda.cli.store_options import STORE_OPTIONS
from tda.corpus.generate.sampling import DEFAULT_GENERATOR
from tda.encoder.device import use_device
from tda.encoder.settings import (
    DEFAULT_ENCODER,
    DEFAULT_LANGUAGE_MODEL,
    INT8,
    PRECISIONS,
    ROBERTA_DETECTOR,
    STORED_FAMILIES,
)

Decorator = Callable[[Any], Any]


class CommaSeparated(click.ParamType):
    """A comma-separated list, converted to a tuple of `item_type`."""

    name = "list"

    def __init__(self, item_type: click.ParamType) -> None:
        self._item_type = item_type

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        items = filter(None, map(str.strip, value.split(","))) if isinstance(value, str) else value
        return tuple(self._item_type.convert(item, param, ctx) for item in items)


class _FractionType(click.ParamType):
    """A float with an error message for percentages. The code that uses the value checks its range."""

    name = "fraction"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return float(value)
        except ValueError:
            self.fail(f"{value!r} is not a fraction. Pass a number between 0 and 1, such as 0.05 for 5%.", param, ctx)


FRACTION = _FractionType()


def _parse_gpu_range(_context: click.Context, _parameter: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    if match := re.fullmatch(r"(\d+)(?::(\d+))?", value):
        min_gpus, max_gpus = int(match[1]), int(match[2] or match[1])
        if min_gpus <= max_gpus:
            return max(min_gpus, min(max_gpus, 1)), max_gpus
    raise click.BadParameter(f"expected a count such as 2, or a range such as 1:8; got {value!r}.")


def _use_device(context: click.Context, _parameter: click.Parameter, name: str | None) -> None:
    if name is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise click.BadParameter(f"expected cpu, cuda or a numbered GPU such as cuda:1; got {name!r}.")
    context.with_resource(use_device(name))


def resolve_model_paths(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
    """Make a model directory, or each in a tuple, absolute: workers and later runs have other working directories."""
    if isinstance(value, tuple):
        return tuple(resolve_model_paths(_context, _parameter, name) for name in value)
    return str(Path(value).resolve()) if value and Path(value).is_dir() else value


def require_values(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Return `values` without duplicates, and reject an empty list."""
    if not values:
        raise click.BadParameter("the list is empty. Pass at least one value.")
    return tuple(dict.fromkeys(values))


def _merge_lists(_context: click.Context, _parameter: click.Parameter, lists: tuple[tuple[str, ...], ...]) -> Any:
    return tuple(dict.fromkeys(name for names in lists for name in names))


def _check_not_file(_context: click.Context, _parameter: click.Parameter, path: str | None) -> str | None:
    if path and os.path.isfile(path):  # noqa: PTH113 (Path raises on long names)
        raise click.BadParameter(f"{path} is a file. Pass a directory.")
    return path


def _check_not_directory(_context: click.Context, _parameter: click.Parameter, path: str | None) -> str | None:
    if path and os.path.isdir(path):  # noqa: PTH112
        raise click.BadParameter(f"{path} is a directory. Pass a file path.")
    return path


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies `decorators`. --help lists the options in the same order."""

    def apply_options(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_options


def add_key(name: str) -> Decorator:
    description = f"Column that contains the {name}. [default: {name}]"
    return click.option(f"--{name}-key", default=name, metavar="KEY", help=description)


def add_out(metavar: str, description: str, required: bool = True) -> Decorator:
    """Add --out. `metavar` selects the check: FILE for a file, DIR or DETECTOR for a directory, PATH for either."""
    check = {"FILE": _check_not_directory, "DIR": _check_not_file, "DETECTOR": _check_not_file, "PATH": None}[metavar]
    return click.option("--out", required=required, callback=check, metavar=metavar, help=description)


def add_work(description: str) -> Decorator:
    return click.option("--work", callback=_check_not_file, metavar="DIR", help=description)


def add_json(description: str) -> Decorator:
    return click.option("--json", "as_json", is_flag=True, help=description)


def add_override(flag: str, value_type: click.ParamType, description: str, default: float) -> Decorator:
    """Add a numeric option that is None if omitted. `default` is only displayed; a settings class applies it."""
    metavar = "N" if isinstance(default, int) else "X"
    return click.option(flag, type=value_type, metavar=metavar, help=f"{description} [default: {default:g}]")


def add_integer(flag: str, minimum: int, description: str, default: int) -> Decorator:
    return click.option(
        flag, type=click.IntRange(minimum), default=default, metavar="N", help=f"{description} [default: {default}]"
    )


def add_detector(default: str = "default") -> Decorator:
    description = "Detector: default, thorough, fast, or a directory from `tda train` or `tda calibrate`."
    return click.option("--detector", metavar="DETECTOR", help=f"{description} [default: {default}]")


def add_fpr(default: str) -> Decorator:
    description = f"False-positive rate: the fraction of human texts that may be flagged. [default: {default}]"
    return click.option("--fpr", type=FRACTION, metavar="RATE", help=description)


def add_cpus(description: str) -> Decorator:
    return click.option("--cpus", type=click.IntRange(1), metavar="N", help=description)


def add_encoder(description: str) -> Decorator:
    return click.option("--encoder", callback=resolve_model_paths, metavar="NAME", help=description)


def add_language_model(description: str) -> Decorator:
    return click.option("--language-model", callback=resolve_model_paths, metavar="NAME", help=description)


def add_external_classifier(description: str) -> Decorator:
    return click.option("--external-classifier", callback=resolve_model_paths, metavar="NAME", help=description)


def add_baselines(epochs_help: str = "Maximum epochs for finetune. [default: 2]") -> Decorator:
    return combine_options(
        click.option(
            "--learning-rates",
            type=CommaSeparated(click.FLOAT),
            metavar="R,...",
            help="Learning rates to try for finetune [default: 5e-5], or a single rate for default and thorough.",
        ),
        click.option("--epochs", type=click.IntRange(1), metavar="N", help=epochs_help),
        click.option(
            "--slor-passes",
            type=click.IntRange(0),
            metavar="N",
            help="Masked forward passes per window for slor; 0 computes the exact score. [default: 8]",
        ),
    )


INPUTS = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
GENERATOR = click.option(
    "--model",
    default=DEFAULT_GENERATOR,
    callback=resolve_model_paths,
    metavar="NAME",
    help=f"Causal language model that generates the texts: a Hub name or a directory. [default: {DEFAULT_GENERATOR}]",
)
STORES = combine_options(*STORE_OPTIONS)
LINES = click.option("--lines", is_flag=True, help="Read each line of a text file as one document.")
ENCODING = click.option(
    "--encoding", metavar="NAME", help="Encoding of text files without a byte-order mark. [default: utf-8]"
)
RECORDS_KEY = click.option("--records-key", metavar="KEY", help="Key of the list of records in a JSON document.")
ADDRESS = click.option(
    "--address",
    metavar="ADDRESS",
    help="Ray cluster to connect to, or local for embedded Ray. [default: RAY_ADDRESS, else this machine]",
)
LABELLED_INPUTS = combine_options(
    click.argument("inputs", nargs=-1, metavar="[INPUT]..."),
    click.option("--human", multiple=True, metavar="INPUT", help="Input with only human texts. Repeatable."),
    click.option("--machine", multiple=True, metavar="INPUT", help="Input with only machine texts. Repeatable."),
)
LISTING = combine_options(
    click.option("--include", multiple=True, metavar="GLOB", help="Read only the files that match. Repeatable."),
    click.option("--exclude", multiple=True, metavar="GLOB", help="Skip the files that match. Repeatable."),
    STORES,
)
READING = combine_options(add_key("text"), add_key("id"), LINES, ENCODING, RECORDS_KEY, LISTING)
LABELLED_READING = combine_options(READING, *map(add_key, ("label", "group", "split", "generator", "domain")))
TABLE_OUT = add_out("FILE", "Output file: .jsonl, .jsonl.gz or .parquet.")
KEEP = click.option(
    "--keep",
    multiple=True,
    type=CommaSeparated(click.STRING),
    callback=_merge_lists,
    metavar="KEY,...",
    help="Input columns to copy to the output, in addition to those that it already keeps.",
)
INCREMENTAL = combine_options(
    KEEP,
    click.option(
        "--sample",
        type=FRACTION,
        default=1.0,
        metavar="FRACTION",
        help="Process a deterministic sample of the rows, such as 0.01.",
    ),
    click.option("--prune", is_flag=True, help="Delete the stored rows of matching input files that no longer exist."),
    click.option("--dry-run", is_flag=True, help="List the new and changed files, and write nothing."),
)


def _add_inference(precisions: tuple[str, ...]) -> Decorator:
    return combine_options(
        click.option(
            "--max-windows", type=click.IntRange(0), metavar="N", help="Maximum windows per document; 0 means no limit."
        ),
        click.option(
            "--precision",
            type=click.Choice(precisions),
            help="Numeric precision of the models. [default: selected for the hardware]",
        ),
    )


EXTRACTION = combine_options(
    add_encoder(f"BERT-family encoder: a Hub name or a directory. [default: {DEFAULT_ENCODER}]"),
    _add_inference(PRECISIONS),
    click.option("--window-tokens", type=int, metavar="N", help="Tokens per window, up to 512. [default: 128]"),
    click.option(
        "--families",
        type=CommaSeparated(click.Choice(STORED_FAMILIES, case_sensitive=False)),
        metavar="NAME,...",
        help=f"Feature families: any of {', '.join(STORED_FAMILIES)}. [default: the first three]",
    ),
    click.option("--depth", type=int, metavar="N", help="Run only the encoder's first N layers. [default: all]"),
    add_language_model(
        "Causal language model for the likelihood features: a Hub name or a directory. "
        f"[default: {DEFAULT_LANGUAGE_MODEL}]"
    ),
    add_external_classifier(
        "Add a sequence classifier's score as the family external: a Hub name or a directory. "
        f"[default for that family: {ROBERTA_DETECTOR}]"
    ),
    click.option(
        "--hidden-layers",
        type=CommaSeparated(click.INT),
        metavar="N,...",
        help="Layer indices for the hidden features. [default: -1, the last layer]",
    ),
    click.option(
        "--thresholds",
        type=CommaSeparated(click.FLOAT),
        metavar="T,...",
        help="Attention thresholds for the graph features.",
    ),
    click.option(
        "--pattern-thresholds",
        type=CommaSeparated(click.FLOAT),
        metavar="T,...",
        help="Also compute pattern distances on attention maps binarized at these thresholds.",
    ),
    click.option(
        "--engine",
        type=click.Choice(["fast", "reference"]),
        default="fast",
        help="Feature implementation. reference uses ripser and networkx: the same values, but slower.",
    ),
)
MODEL_PATHS = combine_options(
    add_encoder("New location of the detector's encoder, if it has moved."),
    add_language_model("New location of the detector's causal language model, if it has moved."),
    add_external_classifier("New location of the detector's external classifier, if it has moved."),
)
DETECTOR_MODELS = combine_options(MODEL_PATHS, _add_inference((*PRECISIONS, INT8)))
DEVICE = click.option(
    "--device",
    expose_value=False,
    callback=_use_device,
    metavar="DEVICE",
    help="Device of the models: cpu, cuda or cuda:N. [default: a GPU if torch can use it, else cpu]",
)
SETTINGS_FILE = click.option(
    "--settings",
    is_eager=True,
    expose_value=False,
    callback=load_settings_file,
    metavar="FILE",
    help="TOML file of option defaults, such as keep = ['url'].",
)
RESOURCES = combine_options(
    ADDRESS,
    click.option(
        "--gpus", callback=_parse_gpu_range, metavar="N|MIN:MAX", help="Number of GPUs to use. [default: all]"
    ),
    click.option(
        "--gpu-wait",
        "wait_seconds",
        type=click.FloatRange(0, min_open=True),
        default=900,
        metavar="SECONDS",
        help="Timeout for GPUs or CPU cores to become available. [default: 900]",
    ),
    add_cpus("Number of CPU cores to use. [default: all]"),
    click.option(
        "--placement",
        type=click.Choice(["split", "fused"]),
        help="Do the CPU work in separate workers (split) or beside the model (fused). [default: split with a GPU]",
    ),
    click.option("--shard-rows", type=click.IntRange(1), metavar="N", help="Maximum rows per shard."),
    SETTINGS_FILE,
)
