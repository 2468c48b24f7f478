"""The typed values of the shared options, and their conversion to the settings of the lower layers.

A command's `Args` class inherits from the class of each group that it uses. `TypedCommand` checks that they match.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tda.cli.store_options import StoreArgs
from tda.defaults import get_or_default
from tda.errors import UsageError

if TYPE_CHECKING:
    from tda.corpus.documents import Document
    from tda.detectors.methods.settings import BaselineSettings
    from tda.io.rows import ReadSettings
    from tda.pipeline.options import InputSettings, ResourceSettings
    from tda.pipeline.state.store import OutputDirectory
    from tda.workflows.extract.job import ExtractOptions


@dataclass(frozen=True)
class ListingArgs(StoreArgs):
    """Values of `INPUTS` and `LISTING`."""

    inputs: tuple[str, ...]
    include: tuple[str, ...]
    exclude: tuple[str, ...]

    def build_read_settings(self) -> ReadSettings:
        from tda.io.rows import ReadSettings

        return ReadSettings()

    def build_inputs(self, keep: tuple[str, ...] = ()) -> InputSettings:
        from tda.pipeline.options import InputSettings

        return InputSettings(
            paths=self.inputs,
            read_settings=replace(self.build_read_settings(), keep=keep),
            include=self.include,
            exclude=self.exclude,
            endpoint=self.endpoint,
        )


@dataclass(frozen=True)
class ReadingArgs(ListingArgs):
    """Values of `INPUTS` and `READING`."""

    text_key: str
    id_key: str
    lines: bool
    encoding: str | None
    records_key: str | None

    def build_read_settings(self) -> ReadSettings:
        from tda.io.rows import ReadSettings

        return ReadSettings(
            text_key=self.text_key,
            id_key=self.id_key,
            lines=self.lines,
            encoding=self.encoding,
            records_key=self.records_key,
        )


@dataclass(frozen=True)
class LabelledReadingArgs(ReadingArgs):
    """Values of `INPUTS` and `LABELLED_READING`."""

    label_key: str
    group_key: str
    split_key: str
    generator_key: str
    domain_key: str

    def build_read_settings(self) -> ReadSettings:
        return replace(
            super().build_read_settings(),
            labelled=True,
            label_key=self.label_key,
            group_key=self.group_key,
            split_key=self.split_key,
            generator_key=self.generator_key,
            domain_key=self.domain_key,
        )

    def get_paths_by_label(self) -> dict[str | None, tuple[str, ...]]:
        """Return the input paths by the label of all their rows. Paths under None have a label column."""
        return {None: self.inputs, "human": (), "machine": ()}

    def iter_documents(self, paths: Sequence[str], output_uri: str) -> Iterator[Document]:
        """Read the documents in `paths`, except any under `output_uri`."""
        from tda.corpus.documents import read_documents

        return read_documents({None: paths}, self.build_inputs(), output_uri)

    def resolve_table_uri(self, path: str) -> str:
        """Return the URI of the output table `path`. Reject an unsupported format, and a file among the inputs."""
        from tda.io.listing.inputs import list_inputs
        from tda.io.writing import check_table_name

        check_table_name(uri := resolve_output_uri(path))
        input_paths = [input_path for paths in self.get_paths_by_label().values() for input_path in paths]
        listing = list_inputs(input_paths, include=self.include, exclude=self.exclude, endpoint=self.endpoint)
        if any(file.uri == uri for file in listing.files):
            raise UsageError(
                f"{uri} is among the inputs, and would be overwritten. Pass another --out, or --exclude it."
            )
        return uri


@dataclass(frozen=True)
class LabelledInputArgs(LabelledReadingArgs):
    """Values of `LABELLED_INPUTS` and `LABELLED_READING`."""

    human: tuple[str, ...]
    machine: tuple[str, ...]

    def get_paths_by_label(self) -> dict[str | None, tuple[str, ...]]:
        paths = {None: self.inputs, "human": self.human, "machine": self.machine}
        if not any(paths.values()):
            raise UsageError("no inputs were specified. Pass labelled inputs, or --human and --machine.")
        return paths


@dataclass(frozen=True)
class IncrementalArgs(ReadingArgs):
    """Values of `INPUTS`, `READING` and `INCREMENTAL`."""

    keep: tuple[str, ...]
    sample: float
    prune: bool
    dry_run: bool

    def build_incremental_inputs(self) -> InputSettings:
        return replace(self.build_inputs(self.keep), sample=self.sample, prune=self.prune)


@dataclass(frozen=True)
class ModelArgs:
    """Values of `DETECTOR_MODELS`."""

    encoder: str | None
    language_model: str | None
    external_classifier: str | None
    max_windows: int | None
    precision: str | None

    def build_extract_options(self) -> ExtractOptions:
        from tda.workflows.extract.job import ExtractOptions

        return ExtractOptions(
            encoder=self.encoder,
            language_model=self.language_model,
            external_classifier=self.external_classifier,
            max_windows=self.max_windows,
            precision=self.precision,
        )


@dataclass(frozen=True)
class ExtractionArgs(ModelArgs):
    """Values of `EXTRACTION`."""

    window_tokens: int | None
    families: tuple[str, ...] | None
    depth: int | None
    hidden_layers: tuple[int, ...] | None
    thresholds: tuple[float, ...] | None
    pattern_thresholds: tuple[float, ...] | None
    engine: str

    def build_extract_options(self) -> ExtractOptions:
        return replace(
            super().build_extract_options(),
            window_tokens=self.window_tokens,
            families=self.families,
            depth=self.depth,
            hidden_layers=self.hidden_layers,
            thresholds=self.thresholds,
            pattern_thresholds=self.pattern_thresholds,
            engine=self.engine,
        )


@dataclass(frozen=True)
class BaselineArgs:
    """Values of `add_baselines`."""

    learning_rates: tuple[float, ...] | None
    epochs: int | None
    slor_passes: int | None

    def build_baseline_settings(self, defaults: BaselineSettings) -> BaselineSettings:
        return replace(
            defaults,
            learning_rates=get_or_default(self.learning_rates, defaults.learning_rates),
            epochs=get_or_default(self.epochs, defaults.epochs),
            slor_passes=get_or_default(self.slor_passes, defaults.slor_passes),
        )


@dataclass(frozen=True)
class ResourceArgs:
    """Values of `RESOURCES`."""

    address: str | None
    gpus: tuple[int, int] | None
    wait_seconds: float
    cpus: int | None
    placement: str | None
    shard_rows: int | None

    def build_resources(self) -> ResourceSettings:
        from tda.pipeline.options import ResourceSettings

        return ResourceSettings(
            address=self.address,
            gpus=self.gpus,
            wait_seconds=self.wait_seconds,
            cpus=self.cpus,
            placement=self.placement,
            shard_rows=self.shard_rows,
        )


def resolve_output_uri(path: str) -> str:
    """Return the absolute URI of `path`. Reject a relative path where Ray would resolve it elsewhere."""
    from tda.io.storage import resolve_uri
    from tda.pipeline.executor.cluster import require_absolute_paths

    require_absolute_paths([path])
    return resolve_uri(path)


def open_output(path: str, output_type: str, endpoint: str | None) -> OutputDirectory:
    from tda.pipeline.state.store import OutputDirectory

    return OutputDirectory(resolve_output_uri(path), output_type, endpoint)
