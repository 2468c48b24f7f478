"""Split a zip or tar archive in two. Each member is split in its own format."""

import copy
import shutil
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import IO, NamedTuple

from tda.io.readers.archives import (
    ArchiveMember,
    get_skip_reason,
    list_tar_members,
    list_zip_members,
    open_member,
    open_member_source,
)
from tda.io.readers.source import InputSource
from tda.io.splitters.any_format import RecordRouter, get_split_file_name, split_source
from tda.io.writing import open_temporary_file


class _OutputMember(NamedTuple):
    """`content` is valid until the next output member is requested."""

    target_index: int
    original: ArchiveMember
    name: str
    size: int
    content: IO[bytes]


class _ForwardStream:
    """Hides `seek`, which zipfile would otherwise call and a compressed stream cannot perform."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.write, self.flush = stream.write, stream.flush


def split_zip(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    with ExitStack() as stack:
        targets: list = [_ForwardStream(stream) if source.compression else stream for stream in streams]
        archives = [stack.enter_context(zipfile.ZipFile(target, "w")) for target in targets]
        for member in _split_members(source, list_zip_members(source), route):
            original = member.original.info
            info = zipfile.ZipInfo(member.name, original.date_time)
            info.compress_type, info.external_attr = original.compress_type, original.external_attr
            info.file_size = member.size  # selects Zip64 for a large member
            with archives[member.target_index].open(info, "w") as target:
                shutil.copyfileobj(member.content, target)


def split_tar(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    with ExitStack() as stack:
        archives = [stack.enter_context(tarfile.open(fileobj=stream, mode="w|")) for stream in streams]
        for member in _split_members(source, list_tar_members(source), route):
            info = copy.copy(member.original.info)
            info.name, info.size, info.type, info.pax_headers = member.name, member.size, tarfile.REGTYPE, {}
            archives[member.target_index].addfile(info, member.content)


def _split_members(
    source: InputSource, members: Iterable[ArchiveMember], route: RecordRouter
) -> Iterator[_OutputMember]:
    """Yield a member for each target that receives rows of it. Skipped and empty members go to the first target."""
    for member in members:
        with open_member(source, member) as stream, ExitStack() as stack:
            if get_skip_reason(source, member, stream):
                yield _OutputMember(0, member, member.name, member.size, stream)
                continue
            temporary_files = [stack.enter_context(open_temporary_file(source.uri)) for _ in range(2)]
            with closing(open_member_source(source, member, stream)) as member_source:
                row_counts = split_source(member_source, route, temporary_files)
            for target_index in [target_index for target_index, row_count in enumerate(row_counts) if row_count] or [0]:
                size = temporary_files[target_index].tell()
                temporary_files[target_index].seek(0)
                yield _OutputMember(
                    target_index, member, get_split_file_name(member.name), size, temporary_files[target_index]
                )
