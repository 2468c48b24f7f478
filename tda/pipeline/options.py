"""The input and resource settings of a run. Imports neither Ray nor torch."""

from dataclasses import dataclass, field, replace

from tda.errors import TdaError, UsageError
from tda.io.readers.formats import READER_VERSION
from tda.io.rows import ReadSettings
from tda.pipeline.state.fingerprint import Settings


@dataclass(frozen=True)
class InputSettings:
    """The files and rows that a run reads.

    `sample` is the fraction of rows to read. `prune` drops the stored rows of deleted files that the paths and filters
    would match. `prune_unlisted` drops those of every file that this run does not list.
    """

    paths: tuple[str, ...]
    read_settings: ReadSettings = field(default_factory=ReadSettings)
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    endpoint: str | None = None
    sample: float = 1.0
    prune: bool = False
    prune_unlisted: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.sample <= 1:
            raise UsageError(f"--sample must be above 0 and at most 1, such as 0.01; got {self.sample}.")

    @property
    def settings(self) -> Settings:
        # Omitting unset values keeps the fingerprints of outputs that predate a setting.
        read_settings = {
            name: value for name, value in encode_read_settings(self.read_settings).items() if value is not None
        }
        if self.read_settings.reader_version == 1:
            del read_settings["reader_version"]
        return {"input": {**read_settings, "sample": self.sample}}

    def omit_new_columns(self, stored: Settings | None) -> InputSettings:
        """Return these inputs with exactly the kept columns of the output that has the settings `stored`."""
        keep = decode_input_settings(stored)[0].keep if stored else self.read_settings.keep
        return replace(self, read_settings=replace(self.read_settings, keep=keep))

    def inherit_settings(self, stored: Settings | None) -> InputSettings:
        """Return these inputs with the reader version of an output, and its encoding and records key where unset.

        Its kept columns remain, and are followed by any new ones.
        """
        initial = ReadSettings(reader_version=self.read_settings.reader_version or READER_VERSION)
        previous = decode_input_settings(stored)[0] if stored else initial
        encoding = self.read_settings.encoding or previous.encoding
        read_settings = replace(
            self.read_settings,
            encoding=None if encoding == "utf-8" and not previous.encoding else encoding,
            records_key=self.read_settings.records_key or previous.records_key,
            reader_version=previous.reader_version,
            keep=(*previous.keep, *(key for key in self.read_settings.keep if key not in previous.keep)),
        )
        return replace(self, read_settings=read_settings)


def encode_read_settings(read_settings: ReadSettings) -> Settings:
    """Return `read_settings` under its stored keys, which are fingerprint inputs and must never change."""
    return {
        "text_key": read_settings.text_key,
        "id_key": read_settings.id_key,
        "label_key": read_settings.label_key,
        "group_key": read_settings.group_key,
        "split_key": read_settings.split_key,
        "generator_key": read_settings.generator_key,
        "domain_key": read_settings.domain_key,
        "keep": read_settings.keep,
        "lines": read_settings.lines,
        "labelled": read_settings.labelled,
        "encoding": read_settings.encoding,
        "records_key": read_settings.records_key,
        "reader_version": read_settings.reader_version,
    }


def decode_input_settings(settings: Settings) -> tuple[ReadSettings, float]:
    """Return the read settings and the sample fraction from an output's stored `settings`."""
    defaults = encode_read_settings(ReadSettings(reader_version=1))
    stored = defaults | settings["input"]
    if unknown_keys := sorted(stored.keys() - {*defaults, "sample"}):
        raise TdaError(f"the output has unknown input settings: {', '.join(unknown_keys)}. Upgrade tda.")
    read_settings = ReadSettings(
        text_key=stored["text_key"],
        id_key=stored["id_key"],
        label_key=stored["label_key"],
        group_key=stored["group_key"],
        split_key=stored["split_key"],
        generator_key=stored["generator_key"],
        domain_key=stored["domain_key"],
        keep=tuple(stored["keep"]),
        lines=stored["lines"],
        labelled=stored["labelled"],
        encoding=stored["encoding"],
        records_key=stored["records_key"],
        reader_version=stored["reader_version"],
    )
    return read_settings, stored["sample"]


@dataclass(frozen=True)
class ResourceSettings:
    """The cluster and hardware settings of a run, none of which affects the results.

    A None field is chosen from the cluster's resources. `gpus` is the minimum and maximum GPU count.
    """

    address: str | None = None
    placement: str | None = None
    gpus: tuple[int, int] | None = None
    cpus: int | None = None
    wait_seconds: float = 900
    shard_rows: int | None = None
