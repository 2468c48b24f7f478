"""Write files atomically, in the format and compression that their extensions specify."""

import bz2
import gzip
import lzma
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import IO, Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from tda.errors import UsageError
from tda.io.readers.compression import zstd
from tda.io.readers.formats import parse_file_name
from tda.io.storage import StorageError, get_storage, is_s3

_BATCH_ROWS = 1024
_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys(("gz", "gzip"), lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0)),
    **dict.fromkeys(("zst", "zstd"), lambda file: zstd.ZstdFile(file, "wb")),
    "bz2": lambda file: bz2.BZ2File(file, "wb"),
    "xz": lambda file: lzma.LZMAFile(file, "wb"),  # noqa: SIM115
}


@contextmanager
def open_output_file(uri: str, endpoint: str | None = None) -> Iterator[IO[bytes]]:
    """Yield a stream backed by a temporary file, and upload it to `uri` if the block raises no exception."""
    with open_temporary_file(uri) as file:
        with open_compressor(file, uri.rpartition(".")[2].lower()) as stream:
            yield stream
        file.seek(0)
        get_storage(uri, endpoint).upload_file(uri, file)


def open_compressor(file: IO[bytes], compression: str | None) -> AbstractContextManager[IO[bytes]]:
    """Wrap `file` in the compressor for the extension `compression`, such as `gz`. Other values do not compress."""
    return _COMPRESSORS.get(compression or "", nullcontext)(file)


@contextmanager
def open_temporary_file(uri: str) -> Iterator[IO[bytes]]:
    """Yield an anonymous temporary file for the content of `uri`. It is deleted even if the process is killed."""
    with convert_temporary_file_errors(uri), tempfile.TemporaryFile() as file:
        yield file


@contextmanager
def convert_temporary_file_errors(uri: str) -> Iterator[None]:
    """Convert an OSError in a block that writes temporary files for `uri` to a StorageError."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot prepare {uri} in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a directory with free space."
        ) from error


def check_table_name(uri: str) -> None:
    """Raise UsageError if `write_records` cannot write to `uri`. Call this before any long computation."""
    name = parse_file_name(uri)
    is_supported = name.format == "json" or (name.format == "parquet" and not name.compressed)
    if not is_supported or (not is_s3(uri) and Path(uri).is_dir()):
        raise UsageError(f"cannot write rows to {uri}. Name a file that ends in .jsonl, .jsonl.gz or .parquet.")


def write_records(
    uri: str, schema: pa.Schema, records: Iterable[Mapping[str, Any]], endpoint: str | None = None
) -> int:
    """Write `records` to `uri` as Parquet, or as JSON Lines without null values. Return the row count."""
    check_table_name(uri)
    remaining, row_count = iter(records), 0
    with open_output_file(uri, endpoint) as stream:
        if parse_file_name(uri).format == "parquet":
            with pq.ParquetWriter(stream, schema, compression="zstd") as writer:
                while batch := list(islice(remaining, _BATCH_ROWS)):
                    writer.write_table(pa.Table.from_pylist(batch, schema))
                    row_count += len(batch)
        else:
            names = schema.names
            for record in remaining:
                stream.write(encode_json_line({name: record[name] for name in names if record.get(name) is not None}))
                row_count += 1
    return row_count


def encode_json_line(record: Mapping[str, Any]) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
