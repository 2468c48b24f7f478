"""Zip and tar archives, whose members are read like the files of a directory."""

import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import closing, contextmanager
from functools import partial
from io import BufferedReader, RawIOBase
from typing import IO, Any, NamedTuple

from tda.io.listing.skip_rules import get_file_type_reason, get_metadata_reason, is_hidden
from tda.io.listing.table_logs import match_table_log
from tda.io.readers.any_format import get_format_by_name, read_records, select_format
from tda.io.readers.columnar.huggingface import STATE_FILE_NAME, STATE_FILE_START
from tda.io.readers.formats import READER_VERSION
from tda.io.readers.records import Record, SourceError, UnsupportedFormat, as_text
from tda.io.readers.source import InputSource
from tda.io.storage import StoredFile

_MAX_ARCHIVE_DEPTH = 2
_BLOCK_BYTES = 1 << 16
_ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(EOFError, OSError, UnicodeDecodeError),
    RuntimeError,  # zipfile's error for an encrypted member or an unknown compression method
)


class ArchiveMember(NamedTuple):
    """A regular file in an archive. `open_stream` is valid until the next member is requested."""

    name: str
    size: int
    info: Any
    open_stream: Callable[[], Any]


def read_zip(source: InputSource) -> Iterator[Record]:
    return _read_members(source, list_zip_members(source))


def read_tar(source: InputSource) -> Iterator[Record]:
    return _read_members(source, list_tar_members(source))


def list_zip_members(source: InputSource) -> Iterator[ArchiveMember]:
    with _convert_archive_errors(source), zipfile.ZipFile(source.make_seekable()) as archive:
        infos = [info for info in archive.infolist() if not (info.is_dir() or stat.S_ISLNK(info.external_attr >> 16))]
        # The index reveals an unreadable member or a missing extra before the first row.
        for info in infos:
            if not _get_name_skip_reason(source, info.filename):
                get_format_by_name(f"{source.uri}/{info.filename}")
        for info in infos:
            yield ArchiveMember(info.filename, info.file_size, info, partial(archive.open, info))


def list_tar_members(source: InputSource) -> Iterator[ArchiveMember]:
    # With stream=True, tarfile does not cache each member's header. Its type stubs lack the parameter.
    options: dict[str, Any] = {"mode": "r|", "stream": True}
    with _convert_archive_errors(source), tarfile.open(fileobj=source.content, **options) as archive:
        while info := archive.next():
            if info.isfile():
                yield ArchiveMember(info.name, info.size, info, partial(archive.extractfile, info))
        # tarfile also stops silently at a damaged or missing header. A complete archive ends with blocks of zeros.
        blocks = iter(partial(archive.fileobj.read, _BLOCK_BYTES), b"")
        if {not block.strip(b"\0") for block in blocks} != {True}:
            raise tarfile.ReadError("the end-of-archive marker is missing or data follows it")
    source.require_complete()


def _read_members(source: InputSource, members: Iterable[ArchiveMember]) -> Iterator[Record]:
    """Yield the records of `members`. The first error is raised only after all members are read."""
    first_error, error_count, data_count, skipped_name = None, 0, 0, None
    for member in members:
        with open_member(source, member) as stream:
            if reason := get_skip_reason(source, member, stream):
                source.skipped_members.add_member(f"{source.uri}/{_get_member_name(member)}", as_text(reason) or "")
                skipped_name = skipped_name or member.name
                continue
            data_count += 1
            try:
                with closing(open_member_source(source, member, stream)) as member_source:
                    for record in read_records(member_source):
                        source.keys, source.columns = member_source.keys, member_source.columns
                        yield record
            except SourceError as error:
                first_error, error_count = first_error or error, error_count + 1
    if first_error:
        if error_count == data_count == 1:
            raise first_error
        raise SourceError(f"{first_error} Unreadable members of {source.uri}: {error_count:,}.")
    if skipped_name and not data_count:
        raise UnsupportedFormat(
            f"{source.uri} has no member of a readable type; the first is {skipped_name!r}. Skip it with --exclude."
        )


def get_skip_reason(source: InputSource, member: ArchiveMember, stream: BufferedReader) -> str | None:
    """Return the reason for which a directory listing would skip the member, or None if it is data."""
    is_state_file = member.name.rpartition("/")[2] == STATE_FILE_NAME and STATE_FILE_START.match(stream.peek())
    return _get_name_skip_reason(source, member.name) or ("marker" if is_state_file else None)


def _get_name_skip_reason(source: InputSource, member_name: str) -> str | None:
    if match_table_log(f"/{member_name}"):
        raise UnsupportedFormat(f"{source.uri} contains a Delta, Hudi or Iceberg table. Extract the archive first.")
    names = [name for name in member_name.split("/") if name not in (".", "..")] or [""]
    if any(map(is_hidden, names)):
        return "hidden"
    return get_metadata_reason(names[-1]) or get_file_type_reason(names[-1], READER_VERSION)


def _get_member_name(member: ArchiveMember) -> str:
    return as_text(member.name.removeprefix("./")) or ""


def open_member(source: InputSource, member: ArchiveMember) -> BufferedReader:
    with _convert_archive_errors(source):
        return BufferedReader(_MemberStream(source, member.open_stream()), _BLOCK_BYTES)


def open_member_source(source: InputSource, member: ArchiveMember, stream: BufferedReader) -> InputSource:
    """Return the member as a source whose URI continues the archive's, so that its path gives partition values."""
    if source.archive_depth == _MAX_ARCHIVE_DEPTH:
        raise SourceError(f"{source.uri}: archives are nested more than {_MAX_ARCHIVE_DEPTH} deep. Extract them first.")
    name = _get_member_name(member)
    file = StoredFile(f"{source.uri}/{name}", member.size, source.file.version)
    member_source = InputSource(file, stream, source.options, source.archive_depth + 1)
    member_source.skipped_members = source.skipped_members
    member_source.set_default("member", name)
    file_format = select_format(member_source)
    if file_format.has_single_text and not (file_format.name == "text" and source.options.lines):
        member_source.set_default("id", name)
    return member_source


class _MemberStream(RawIOBase):
    """A forward-only stream. Seeking in a compressed member would decompress it again from its start."""

    def __init__(self, source: InputSource, stream: IO[bytes]) -> None:
        self._source, self._stream = source, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _convert_archive_errors(self._source):
            data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()


@contextmanager
def _convert_archive_errors(source: InputSource) -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        source.require_complete()
        raise SourceError(
            f"cannot read the archive {source.uri} ({error}). Fetch it again, or extract it first."
        ) from None
