"""Read the input texts of rows that a scan has scored."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from tda.io.rows import RowReader, SourceError
from tda.io.storage import NotFound, SourceChanged, get_storage
from tda.pipeline.assembly import TEXT_DIGEST, hash_text
from tda.pipeline.options import decode_input_settings
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, StateFile
from tda.workflows.scan.stream_copies import get_input_endpoint

RowLocation = tuple[str, int]  # source URI and row index


def fetch_texts(
    state_file: StateFile, locations: Iterable[RowLocation], endpoint: str | None = None
) -> dict[RowLocation, str]:
    """Return the text at each of `locations`, omitting rows that are not in the scan, deleted or changed.

    `endpoint` is the inputs' endpoint. Each file is read once, up to its last requested row.
    """
    if not state_file.state.settings:
        return {}
    read_settings, _ = decode_input_settings(state_file.state.settings)
    endpoint = get_input_endpoint(state_file, endpoint)
    texts = {}
    for source, digests in _read_text_digests(state_file, locations).items():
        with suppress(NotFound, SourceChanged, SourceError):
            reader = RowReader(get_storage(source, endpoint).stat(source), read_settings, endpoint)
            for row in islice(reader, max(digests) + 1):
                if row.row_index in digests and hash_text(row.text or "") == digests[row.row_index]:
                    texts[source, row.row_index] = row.text
    return {location: text for location, text in texts.items() if text}


def _read_text_digests(state_file: StateFile, locations: Iterable[RowLocation]) -> dict[str, dict[int, int]]:
    """Return the stored text digests of `locations`, by source and row index."""
    by_shard: dict[str, set[RowLocation]] = defaultdict(set)
    for location in locations:
        for shard in _find_shards(state_file, *location):
            by_shard[shard].add(location)
    digests: dict[str, dict[int, int]] = defaultdict(dict)
    for shard, shard_locations in by_shard.items():
        with suppress(*UNREADABLE_SHARD_ERRORS):
            table = state_file.output.read_shard(shard)
            for source, row, digest in zip(
                *table.select(["source", "row", TEXT_DIGEST]).to_pydict().values(), strict=True
            ):
                if (source, row) in shard_locations:
                    digests[source][row] = digest
    return digests


def _find_shards(state_file: StateFile, source: str, row: int) -> Iterator[str]:
    segments = state_file.state.sources[source].segments if source in state_file.state.sources else ()
    return (segment.shard for segment in segments if segment.span.first <= row <= segment.span.last)
