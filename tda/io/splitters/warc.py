"""Split a WARC or WET file into two JSON Lines files."""

import json
from collections.abc import Sequence
from typing import IO

from tda.io.readers.documents.warc import read_pages
from tda.io.readers.records import TOO_LARGE, InvalidRecord, SourceError
from tda.io.readers.source import InputSource
from tda.io.splitters.any_format import RecordRouter


def split_warc(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    for record, fields in read_pages(source):
        if isinstance(record, InvalidRecord) and record.reason == TOO_LARGE:
            raise SourceError(
                f"{source.uri} cannot be rewritten as JSON Lines: {TOO_LARGE}. Remove that page, and scan again."
            )
        line = json.dumps(source.add_defaults(fields), ensure_ascii=False)
        streams[route(source, record)].write(f"{line}\n".encode())
