"""Read a study's texts from users' files or from the published OpenAI and GROVER files, or generate them."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tda.corpus.generate.sampling import SamplingSettings
from tda.detectors.data.rows import compute_key
from tda.errors import UsageError
from tda.evaluation.labels import Split, parse_label, parse_split
from tda.io.rows import ReadSettings, RowReader, check_inputs
from tda.io.storage import StoredFile
from tda.pipeline.options import InputSettings
from tda.pipeline.run import list_input_files
from tda.studies.workspace import StudyWorkspace

PURE = "pure"
_NEW_TOKENS = 150  # GPT-2 tokens; they fill a BERT window in 99% of the texts that do not end earlier
# Samples with the same seed share their noise, so they would begin with the same words with any model.
DECODINGS = {
    PURE: SamplingSettings(1, 0, max_new_tokens=_NEW_TOKENS),
    "temperature 0.7": SamplingSettings(0.7, 0, max_new_tokens=_NEW_TOKENS, seed=1),
    "top-k 40": SamplingSettings(1, 40, max_new_tokens=_NEW_TOKENS, seed=2),
    "top-p 0.95": SamplingSettings(1, 0, 0.95, max_new_tokens=_NEW_TOKENS, seed=3),
}

_OPENAI_NAME = re.compile(
    r"(?:(?P<human>webtext|amazon)|(?P<generator>(?:amazon-)?(?:small-117m|medium-345m|large-762m|xl-1542m)))"
    r"(?:-(?P<decoding>k40|nucleus))?\.(?P<split>train|valid|test)\.jsonl",
    re.IGNORECASE,
)
_OPENAI_DECODINGS = {"": PURE, "k40": "top-k 40", "nucleus": "top-p"}
_GROVER_NAME = re.compile(r"generator=(?P<size>\w+)~dataset=p(?P<p>[\d.]+)\.jsonl", re.IGNORECASE)
_MAX_CHARACTERS = 4096
_OVERSAMPLING_FACTOR = 4


@dataclass(frozen=True)
class StudySample:
    """A labelled text. An empty `group` links it to no other. `token_count` is 0 until the text is truncated."""

    text: str
    is_machine: bool
    group: str = ""
    split: Split = Split.NONE
    generator: str = ""
    decoding: str = ""
    token_count: int = 0

    @property
    def shuffle_key(self) -> int:
        """A deterministic pseudorandom key that is equal within a group."""
        return compute_key(self.group or self.text[:64])


@dataclass(frozen=True)
class SampleFilter:
    """Which rows to read. An empty tuple accepts all. `generators` and `decodings` apply only to machine texts."""

    domains: tuple[str, ...] = ()
    generators: tuple[str, ...] = ()
    decodings: tuple[str, ...] = ()


class _FileNameMetadata(NamedTuple):
    """The row metadata that a published file's name encodes."""

    label: str = ""
    split: str = ""
    generator: str = ""
    decoding: str = ""
    text_key: str = ""


def read_samples(
    inputs_by_label: Mapping[str | None, Sequence[str]],
    input_settings: InputSettings,
    sample_filter: SampleFilter,
    workspace: StudyWorkspace,
    default_label: str = "",
) -> Iterator[StudySample]:
    """Yield the rows that match `sample_filter`. A machine text without a decoding method counts as a pure sample.

    Rows without text are skipped and counted, as are rows without a label unless `default_label` is set.
    """
    value_counts: dict[str, Counter[str]] = defaultdict(Counter)
    requested = {
        "domain": sample_filter.domains,
        "generator": sample_filter.generators,
        "decoding": sample_filter.decodings,
    }
    for label, paths in inputs_by_label.items():
        for file in list_input_files(replace(input_settings, paths=tuple(paths)), workspace.uri) if paths else ():
            for sample, domain in _read_file(file, label, default_label, input_settings, workspace.on_step):
                fields = {"generator": sample.generator, "decoding": sample.decoding} if sample.is_machine else {}
                values = {
                    name: value.casefold() for name, value in (fields | {"domain": domain}).items() if requested[name]
                }
                for name, value in values.items():
                    value_counts[name][value] += 1
                if all(value in map(str.casefold, requested[name]) for name, value in values.items()):
                    yield sample
    for name, counts in value_counts.items():
        if missing := [value for value in requested[name] if value.casefold() not in counts]:
            present = ", ".join(repr(value) for value, _ in counts.most_common(12) if value) or "none"
            raise UsageError(f"no row has the {name} {missing[0]!r}. The rows have: {present}.")


def subsample_texts(samples: Iterable[StudySample], max_count: int) -> list[StudySample]:
    """Return a uniform sample of a few times `max_count` per class, split, generator and decoding, to bound memory."""
    heaps: dict[tuple[object, ...], list[tuple[int, int, StudySample]]] = defaultdict(list)
    for index, sample in enumerate(samples):
        heap = heaps[sample.is_machine, sample.split, sample.generator, sample.decoding]
        (heapq.heappush if len(heap) < _OVERSAMPLING_FACTOR * max_count else heapq.heappushpop)(
            heap, (-sample.shuffle_key, index, sample)
        )
    return [sample for heap in heaps.values() for *_, sample in heap]


def generate_study_samples(
    workspace: StudyWorkspace, generator: str, decoding: str, required_count: int, is_unseen: bool
) -> list[StudySample]:
    """Generate slightly more than `required_count`: some are empty, duplicates or match no human text's length."""
    name, sampling = generator.rpartition("/")[2], DECODINGS[decoding]
    sampling = replace(sampling, seed=compute_key(name)) if is_unseen else sampling
    texts = workspace.generate_samples(generator, sampling, required_count + required_count // 25 + 8)
    return [StudySample(text.lstrip(), True, generator=name, decoding=decoding) for text in texts]


def _read_file(
    file: StoredFile,
    label: str | None,
    default_label: str,
    input_settings: InputSettings,
    on_step: Callable[[str], None],
) -> Iterator[tuple[StudySample, str]]:
    metadata = _parse_file_name(file.uri.rpartition("/")[2])
    settings = input_settings.read_settings
    if metadata.text_key and settings.text_key == ReadSettings.text_key:
        settings = replace(settings, text_key=metadata.text_key)
    check_inputs([file], settings, input_settings.endpoint)
    status_counts: Counter[str] = Counter()
    for row in RowReader(file, replace(settings, keep=("decoding",)), input_settings.endpoint):
        row_label, group, split, generator, domain, decoding = ((value or "").strip() for value in row.values)
        effective_label = label or row_label or metadata.label or default_label
        status_counts[row.status if not row.text or effective_label else "unlabelled"] += 1
        if not (row.text and effective_label):
            continue
        try:
            is_machine, part = parse_label(effective_label), parse_split(split or metadata.split)
            if split and part == Split.NONE:
                raise UsageError(
                    f"unknown split {split[:60]!r}. Use train, validation and test, or pass --split-key ''."
                )
        except UsageError as error:
            raise UsageError(f"row {row.row_index} of {file.uri}: {error}") from None
        origin = (generator or metadata.generator, decoding or metadata.decoding or PURE) if is_machine else ("", "")
        yield StudySample(row.text.lstrip()[:_MAX_CHARACTERS], is_machine, group, part, *origin), domain
    # Otherwise generated texts would silently replace a file of machine texts whose label column was not found.
    if not status_counts.pop("ok", 0) and status_counts["unlabelled"]:
        raise UsageError(
            f'no text of {file.uri} has a "{settings.label_key}". '
            "Pass --label-key, pass the file as --human or --machine, or --exclude it."
        )
    if status_counts:
        summary = ", ".join(f"{count:,} {reason}" for reason, count in status_counts.items())
        on_step(f"Skipped rows of {file.uri}: {summary}.")


def _parse_file_name(name: str) -> _FileNameMetadata:
    if match := _OPENAI_NAME.match(name):
        decoding = _OPENAI_DECODINGS[(match["decoding"] or "").lower()]
        return _FileNameMetadata(
            "human" if match["human"] else "machine", match["split"], match["generator"] or "", decoding
        )
    if match := _GROVER_NAME.match(name):
        return _FileNameMetadata(
            generator=f"grover-{match['size']}", decoding=f"top-p {match['p']}", text_key="article"
        )
    return _FileNameMetadata()
