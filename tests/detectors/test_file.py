import json
from dataclasses import replace

import numpy as np
import pytest

from tda.detectors.calibration import Calibration
from tda.detectors.detector import TrainingDataHashes
from tda.detectors.file import check_destination, load_detector, save_detector
from tda.errors import TdaError, UsageError
from tda.io.storage import DiskFull, get_storage
from tda.io.storage.local import LocalStorage
from tests.support.datasets.synthetic_features import COLUMN_NAMES, make_detector


@pytest.fixture
def detector_directory(tmp_path):
    save_detector(make_detector(), tmp_path / "detector")
    return tmp_path / "detector"


@pytest.mark.parametrize("storage_type", ["local", "s3"])
def test_detector_round_trips_and_keeps_unrelated_files(storage_type, request, tmp_path):
    s3 = request.getfixturevalue("s3") if storage_type == "s3" else None
    uri, endpoint = (s3.uri, s3.endpoint) if s3 else (str(tmp_path), None)
    keys = np.arange(600, dtype=np.uint64)
    calibration = Calibration.fit(keys.astype("f4"), keys.astype(int), np.full(600, "news", object), keys)
    detector = make_detector(COLUMN_NAMES[3:9], calibration=calibration, seen=TrainingDataHashes(keys[::2], keys[:5]))
    storage = get_storage(uri, endpoint)
    storage.write(f"{uri}/weights-mine.safetensors", b"mine")
    save_detector(make_detector(), uri, endpoint)
    save_detector(detector, uri, endpoint)
    save_detector(detector, uri, endpoint)
    loaded = load_detector(uri, endpoint)
    assert (loaded.weights_hash, loaded.calibration.hash) == (detector.weights_hash, calibration.hash)
    assert (loaded.extraction, loaded.columns) == (detector.extraction, COLUMN_NAMES[3:9])
    assert loaded.seen.train.tolist() == keys[::2].tolist()
    assert len(list(storage.list_files(uri))) == 3
    assert storage.read(f"{uri}/weights-mine.safetensors")[0] == b"mine"


def test_failed_save_keeps_previous_detector(detector_directory, monkeypatch):
    write = LocalStorage.write

    def write_except_manifest(self, uri, data):
        if uri.endswith(".json"):
            raise DiskFull.from_uri(uri)
        write(self, uri, data)

    monkeypatch.setattr(LocalStorage, "write", write_except_manifest)
    with pytest.raises(DiskFull):
        save_detector(make_detector(COLUMN_NAMES[:2]), detector_directory)
    assert load_detector(detector_directory).weights_hash == make_detector().weights_hash


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "detector.json").write_text('{"mine": 1}')
    with pytest.raises(UsageError, match="not a tda detector"):
        save_detector(make_detector(), tmp_path)
    with pytest.raises(UsageError, match="is a file"):
        check_destination(tmp_path / "detector.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']


def test_missing_detector_error_suggests_training(tmp_path):
    for name in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UsageError, match="tda train"):
            load_detector(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format 99.*Upgrade tda"),
        ({"method": "newer"}, "'newer'.*Upgrade tda"),
        ({"weights": "../other.safetensors"}, "damaged.*does not name a weights file"),
        ({"weights": f"weights-{'0' * 16}.safetensors"}, "damaged.*is missing"),
        ({"columns": COLUMN_NAMES[:5]}, "damaged.*its 5 columns"),
        ({"columns": ["L9H9.edges"]}, "damaged.*columns"),
        ({"extraction": {}}, "damaged: it lacks"),
        ({"calibration": {"edges": [], "references": []}}, "damaged"),
    ],
)
def test_invalid_manifest_is_reported(detector_directory, change, message):
    manifest = detector_directory / "detector.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(TdaError, match=message):
        load_detector(detector_directory)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_truncated_file_is_reported_and_can_be_replaced(detector_directory, pattern):
    [path] = detector_directory.glob(pattern)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(TdaError, match=f"damaged: its {path.name}"):
        load_detector(detector_directory)
    save_detector(replace(make_detector(), min_tokens=7), detector_directory)
    assert load_detector(detector_directory / "detector.json").min_tokens == 7
