"""Write `state-2`: the `format-1` scan and filter after a rename, with their records in part files.

Run `python -m tests.stored.make_state_2 DIRECTORY`. The detector and the input are those of `format-1`.
"""

import sys
from pathlib import Path
from unittest.mock import patch

from tests.stored.make import ROOT
from tests.stored.test_format_1 import FixtureBucket
from tests.support.s3 import s3_servers


def rename_input(bucket):
    bucket.storage.write(f"{ROOT}/dump/b.jsonl", bucket.read_file("dump/a.jsonl"))
    bucket.storage.delete_files([f"{ROOT}/dump/a.jsonl"])


def write_fixture(directory):
    directory.mkdir()
    with s3_servers.start_s3_server() as server, patch("tda.pipeline.state.journal._MAX_INLINE_BYTES", 300):
        bucket = FixtureBucket(server.endpoint)
        bucket.upload_fixtures("dump", "scan", "filtered")
        rename_input(bucket)
        bucket.run_command("scan", f"{ROOT}/dump", "--out", f"{ROOT}/scan")
        bucket.run_command("filter", f"{ROOT}/scan", "--out", f"{ROOT}/filtered")
        for file in bucket.storage.list_files(ROOT):
            name = file.uri.removeprefix(f"{ROOT}/")
            if not name.startswith(("dump/", "scan/state/detector/", "scan/report.html", "scan/state/report.cache")):
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(bucket.read_file(name))


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
