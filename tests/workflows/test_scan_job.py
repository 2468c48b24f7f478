import pickle
from dataclasses import replace

import pytest

from tda.detectors.file import save_detector
from tda.errors import TdaError
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.workflows.extract.job import ExtractJob, ExtractOptions
from tda.workflows.scan.job import ScanJob, get_detector_uri
from tests.support.datasets.synthetic_features import make_detector


def test_scan_job_sends_weight_reference_to_workers(tmp_path):
    output = OutputDirectory(str(tmp_path), ScanJob.kind)
    job = ScanJob.for_output(StateFile(output))
    job.save_artifacts(output)
    pickled_job = pickle.dumps(job.with_weight_references(output))
    assert len(pickled_job) < 500_000
    worker_job: ScanJob = pickle.loads(pickled_job)
    assert (worker_job.requested_settings, worker_job.postprocess_settings) == (
        job.requested_settings,
        job.postprocess_settings,
    )
    assert worker_job.detector.load_weights().weights_hash == job.detector.weights_hash

    save_detector(make_detector(), get_detector_uri(output))
    with pytest.raises(TdaError, match="was replaced during this run"):
        worker_job.detector.load_weights()


def test_extract_job_sends_weight_reference_to_workers(tmp_path):
    detector = ScanJob.for_output(StateFile(OutputDirectory(str(tmp_path / "scan"), ScanJob.kind))).detector
    output = OutputDirectory(str(tmp_path), ExtractJob.kind)
    job = ExtractOptions.for_detector(replace(detector, calibration=None)).create_job(None)
    worker_job = job.with_weight_references(output)
    assert len(pickle.dumps(worker_job)) < 5000
    assert worker_job.requested_settings == job.requested_settings
