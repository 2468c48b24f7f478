"""The copies of standard input that a scan keeps in its output directory.

A pipe can be read once, and only by the driver. Its copy is an ordinary input file, so workers, a resumed run and
`tda filter` can all read it.
"""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import IO

from tda.errors import UsageError
from tda.io.rows import check_inputs, find_unsupported_files
from tda.io.storage import StoredFile, join_uri
from tda.pipeline.job import Job
from tda.pipeline.options import InputSettings
from tda.pipeline.run import check_run_settings
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.workflows.scan.spooling import STANDARD_INPUT, spool_stream

_COPY_NAME = re.compile(r"[0-9a-f]{32}\.[a-z0-9.]+")
_COMPARISON_THREADS = 16
_COMPARED_BYTES = 1 << 16


def store_stream(
    stream: IO[bytes], job: Job, inputs: InputSettings, state_file: StateFile
) -> tuple[InputSettings, str | None]:
    """Store `stream` in the output. Return the inputs that cover every copy, and the URI of this one unless empty.

    A stream that the run would refuse is not stored, since it would fail every later run too.
    """
    output, directory = state_file.output, get_copies_directory(state_file.output)
    inputs = inputs.inherit_settings(state_file.state.settings)
    check_run_settings(job, inputs, state_file)
    uri = None
    with spool_stream(stream, inputs.read_settings, allow_document=False) as spooled:
        output.storage.delete_temporary_files(directory)
        copies = list(_list_copies(output))
        if spooled.size:
            if failures := find_unsupported_files([spooled], inputs.read_settings, None):
                raise UsageError(failures[spooled.uri])
            check_inputs([spooled], inputs.read_settings)
            uri = _store_copy(spooled, copies, output)
        elif not copies:
            raise UsageError(f"{STANDARD_INPUT} is empty. Check the command that writes to the pipe.")
    return replace(inputs, paths=(directory,), endpoint=output.endpoint), uri


def get_copies_directory(output: OutputDirectory) -> str:
    return join_uri(output.uri, "stdin")


def get_input_endpoint(state_file: StateFile, endpoint: str | None) -> str | None:
    """Return the endpoint of a scan's inputs: the output's if they are copies of standard input, else `endpoint`."""
    prefix = join_uri(get_copies_directory(state_file.output), "")
    return state_file.output.endpoint if all(uri.startswith(prefix) for uri in state_file.state.sources) else endpoint


def _list_copies(output: OutputDirectory) -> Iterator[StoredFile]:
    directory = get_copies_directory(output)
    files = output.storage.list_files(directory)
    return (
        state_file for state_file in files if _COPY_NAME.fullmatch(state_file.uri.removeprefix(join_uri(directory, "")))
    )


def _store_copy(spooled: StoredFile, copies: list[StoredFile], output: OutputDirectory) -> str:
    """Reuse a copy that equals, extends or is a prefix of the stream, so that their common rows are stored once."""
    path = Path(spooled.uri)
    with ThreadPoolExecutor(_COMPARISON_THREADS) as pool:
        is_match = list(pool.map(partial(_is_same_stream, spooled, output=output), copies))
    match = max(compress(copies, is_match), key=lambda copy: copy.size, default=None)
    if match and match.size >= spooled.size:
        return match.uri
    with path.open("rb") as stream:
        name = hashlib.file_digest(stream, "sha256").hexdigest()[:32] + "".join(path.suffixes)
        uri = match.uri if match else join_uri(get_copies_directory(output), name)
        stream.seek(0)
        output.storage.upload_file(uri, stream)
    return uri


def _is_same_stream(spooled: StoredFile, copy: StoredFile, output: OutputDirectory) -> bool:
    """Return whether both files have the same format, and the shorter one is a prefix of the longer one."""
    if Path(copy.uri).suffixes != Path(spooled.uri).suffixes:
        return False
    common_size = min(spooled.size, copy.size)
    with Path(spooled.uri).open("rb") as new_stream, output.storage.open(copy) as stored_stream:
        for offset in range(0, common_size, _COMPARED_BYTES):
            count = min(_COMPARED_BYTES, common_size - offset)
            if new_stream.read(count) != stored_stream.read(count):
                return False
    return True
