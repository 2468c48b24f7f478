"""The snapshot of an output: the list of its committed shards, which readers use instead of a directory listing."""

import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tda.io.storage import Conflict, NotFound, join_uri
from tda.pipeline.state.store import OutputDirectory

_RETENTION_SECONDS = 6 * 3600
_MAX_WRITE_ATTEMPTS = 10
_COPY_THREADS = 16


def read_snapshot(output: OutputDirectory) -> list[str] | None:
    """Return the names of the committed shards, or None if `output` has no snapshot."""
    try:
        lines = output.storage.read(_get_snapshot_uri(output))[0].decode().splitlines()
    except NotFound:
        return None
    return [path.rpartition("/")[2] for path in lines[1:]]


def publish_snapshot(output: OutputDirectory, run_id: str, shards: Collection[str]) -> None:
    """Make `shards` the snapshot of `output`, if `run_id` owns it."""
    data = "".join(["path\n", *(f"{output.kind}/{name}\n" for name in sorted(shards))]).encode()
    replace_owned_file(output, run_id, _get_snapshot_uri(output), data)


def replace_owned_file(directory: OutputDirectory, run_id: str, uri: str, data: bytes) -> None:
    """Write `data` to `uri` if `run_id` owns `directory`, without ever overwriting the data of a later run."""
    for _ in range(_MAX_WRITE_ATTEMPTS):
        stored, version = None, None
        with suppress(NotFound):
            stored, version = directory.storage.read(uri)
        if stored == data:
            return
        directory.check_owner(run_id)
        with suppress(Conflict):
            directory.storage.write_if_version(uri, data, version)
            return
    raise Conflict.from_uri(uri)


def retire_shards(output: OutputDirectory, shards: Collection[str]) -> None:
    """Copy `shards`, which are about to be deleted, to where the readers of an earlier snapshot find them."""
    expiry_time = int(time.time() + _RETENTION_SECONDS)

    def copy_shard(name: str) -> None:
        # The name does not end in `.parquet`, so that no glob reads the copy.
        uri = join_uri(_get_retired_directory(output), f"{name}.{expiry_time}")
        with suppress(NotFound):
            output.storage.copy_file(output.get_shard_uri(name), uri)

    with ThreadPoolExecutor(_COPY_THREADS) as pool:
        list(pool.map(copy_shard, shards))


def list_retired_shards(output: OutputDirectory) -> dict[str, str]:
    """Map the name of each retired shard to the URI of its copy."""
    files = output.storage.list_files(_get_retired_directory(output))
    return {file.uri.rpartition("/")[2].rpartition(".")[0]: file.uri for file in files}


def delete_expired_shards(output: OutputDirectory) -> None:
    now, files = time.time(), output.storage.list_files(_get_retired_directory(output))
    output.storage.delete_files(
        [file.uri for file in files if (expiry := file.uri.rpartition(".")[2]).isdecimal() and int(expiry) <= now]
    )


def _get_snapshot_uri(output: OutputDirectory) -> str:
    return join_uri(output.uri, "state", "snapshot.csv")


def _get_retired_directory(output: OutputDirectory) -> str:
    return join_uri(output.uri, "state", "retired")
