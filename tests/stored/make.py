"""Write a small fixture of each stored format with the current code: `python -m tests.stored.make NEW_DIRECTORY`.

Outputs record the names of their sources and models. To keep those names the same on every machine, the commands use a
loopback S3 server and a temporary hub cache.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import tda
from tda.cli import main
from tda.encoder.settings import WindowSettings
from tda.io.storage import get_storage
from tests.support import tiny_models
from tests.support.s3 import s3_servers

ROOT = f"s3://{s3_servers.BUCKET}/stored"
_SCRATCH = f"s3://{s3_servers.BUCKET}/scratch"
_ENCODER = "tda-test/encoder"
GENERATE = f"corpus generate {ROOT}/passages.jsonl --model tda-test/writer --out {ROOT}/generated.jsonl"
SCRAPE = f"corpus scrape {ROOT}/pages --out {ROOT}/articles.jsonl"

_METHODS = {
    "default": "--families pattern,hidden --hidden-layers -1",
    "cls": "",
    "tfidf": "",
    "slor": "",
    "finetune": "--learning-rates 0.02",
    "gcn": "--epochs 3",
}


def _create_cache_entry(cache, name):
    directory, revision = Path(cache, f"models--{name.replace('/', '--')}"), "0" * 40
    (directory / "refs").mkdir(parents=True)
    (directory / "refs/main").write_text(revision)
    return directory / "snapshots" / revision


def _write_inputs(storage):
    scanned = [
        {"id": row["id"], "text": row["text"], "site": row["label"]} for row in tiny_models.make_rows(range(100, 104))
    ]
    scanned += [{"id": "007", "text": "Too short."}, {"id": "blank", "text": " "}]
    storage.write(f"{ROOT}/dump/a.jsonl", "\n".join([*map(json.dumps, scanned), "{cut short\n"]).encode())
    storage.write(f"{ROOT}/labelled.jsonl", tiny_models.make_json_lines(range(12)))
    storage.write(f"{_SCRATCH}/labelled.jsonl", tiny_models.make_json_lines(range(20, 60)))
    storage.write(f"{_SCRATCH}/human.jsonl", tiny_models.make_json_lines(range(200, 400, 2)))
    passages = (
        f"{json.dumps({'id': f'p{number}', 'text': tiny_models.make_article(number)})}\n" for number in range(2)
    )
    storage.write(f"{ROOT}/passages.jsonl", "".join(passages).encode())
    storage.write(
        f"{ROOT}/pages/river.html", f"<html><body><p>{tiny_models.make_article(2)}</p></body></html>\n".encode()
    )
    return [row["text"] for row in scanned]


def _run_commands():
    model = f"--encoder {_ENCODER} --precision float32 --window-tokens 32"
    training = f"train {_SCRATCH}/labelled.jsonl {model} --work {_SCRATCH}/work"
    linear = f"{ROOT}/detectors/linear"
    for command in (
        f"{training} --out {linear}",
        f"calibrate {_SCRATCH}/human.jsonl --detector {linear} --out {linear} --work {_SCRATCH}/calibration",
        *(
            f"{training} --method {name} {method_options} --out {ROOT}/detectors/{name}"
            for name, method_options in _METHODS.items()
        ),
        f"extract {ROOT}/labelled.jsonl {model} --out {ROOT}/extraction",
        f"evaluate {ROOT}/extraction --detector {linear} --out {ROOT}/evaluation",
        f"scan {ROOT}/dump --detector {linear} --precision float32 --keep site --out {ROOT}/scan",
        f"filter {ROOT}/scan --out {ROOT}/filtered",
        f"export {ROOT}/scan --format dolma --out {ROOT}/dolma",
        f"study survey {ROOT}/labelled.jsonl --pairs 1 --singles 2 --out {ROOT}/survey",
        GENERATE,
        SCRAPE,
    ):
        assert not main(command.split(), standalone_mode=False), command


def _write_survey_responses(directory):
    name = json.loads((directory / "key.json").read_text())["questionnaire"]
    responses = {"format": "tda-survey-answers", "questionnaire": name, "respondent": "0123456789abcdef"}
    responses |= {"saved": "2026-01-01T10:00:00.000Z", "answers": {"1": "first", "2": "2", "3": "1"}}
    (directory / "answers.json").write_text(f"{json.dumps(responses)}\n")


def _run_api_only_steps():
    # Imported late: the hub client reads its cache directory from the environment at import.
    from tda.pipeline.options import InputSettings, ResourceSettings
    from tda.pipeline.run import run_job
    from tda.pipeline.state.store import OutputDirectory, StateFile
    from tda.workflows.extract.token_states import TokenStatesJob
    from tda.workflows.scan.alerts import evaluate_alert
    from tda.workflows.scan.counts import VerdictCounts

    added = VerdictCounts(rows=7, statuses={}, flagged=2, share_flagged=0.5)
    assert evaluate_alert(OutputDirectory(f"{ROOT}/scan", "scores"), added, limit=0.1).raised  # the state after a kill
    job = TokenStatesJob(_ENCODER, "float32", WindowSettings(16))
    file = StateFile(OutputDirectory(f"{ROOT}/token-states", job.kind))
    assert run_job(job, InputSettings((f"{ROOT}/dump",)), file, ResourceSettings(), lambda progress: None).complete


def describe_detector(detector, texts, encoder, precision="float32"):
    """Return the weights hash and window scores that a stored detector must reproduce."""
    reader = detector.load_reader(detector.extraction.windows, str(encoder), precision)
    _, features = reader.extract_features(texts, detector.extraction.windows.max_windows, detector.scope.select_windows)
    return {"weights_hash": detector.weights_hash, "window_scores": detector.score_windows(features).tolist()}


def write_fixtures(directory, cache):
    directory.mkdir()
    os.environ.update(HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1")
    shutil.copytree(
        tiny_models.save_encoder(_create_cache_entry(cache, _ENCODER), layers=1, masked_head=True),
        directory / "encoder",
    )
    tiny_models.save_word_model(_create_cache_entry(cache, "tda-test/writer"))
    with s3_servers.start_s3_server() as server:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        storage = get_storage(ROOT)
        texts = _write_inputs(storage)
        _run_commands()
        _run_api_only_steps()
        for file in storage.list_files(ROOT):
            if not file.uri.endswith(("report.html", "questionnaire.html", ".png")):
                path = directory / file.uri.removeprefix(f"{ROOT}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(storage.read(file.uri)[0])
    _write_survey_responses(directory / "survey")
    detectors = {
        path.name: describe_detector(tda.load_detector(path), texts[:2], _ENCODER)
        for path in sorted(directory.glob("detectors/*"))
    }
    (directory / "expected.json").write_text(f"{json.dumps({'texts': texts[:2], 'detectors': detectors}, indent=1)}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        write_fixtures(Path(sys.argv[1]), cache_directory)
