"""Write the fixtures of `study-1`: `python -m tests.stored.make_study DIRECTORY`, from the project's root."""

import sys
import tempfile
from pathlib import Path

from tda.cli import main
from tests.support import tiny_models

ENCODER = str(Path(__file__).resolve().with_name("format-1") / "encoder")


def build_detection_command(directory):
    """Write labelled texts in `directory`, and return the arguments of a study whose output is `directory`/study."""
    texts = directory / "labelled.jsonl"
    texts.write_bytes(tiny_models.make_json_lines(range(80)))
    options = ["--encoder", ENCODER, "--sizes", "15,5,5", "--methods", "tfidf", "--timed-texts", "0"]
    return ["study", "detection", str(texts), *options, "--out", str(directory / "study")]


def write_fixtures(directory, work_directory):
    """Run the study, and store its results with placeholders for the two absolute paths."""
    main(build_detection_command(work_directory), standalone_mode=False)
    directory.mkdir()
    for name in ("detection.json", "detection.md"):
        content = (work_directory / "study" / name).read_text()
        (directory / name).write_text(content.replace(ENCODER, "$ENCODER").replace(str(work_directory), "$DIRECTORY"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_fixtures(Path(sys.argv[1]), Path(temporary))
