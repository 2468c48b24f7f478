import pytest

from tda.io.rows import ReadSettings
from tda.pipeline.options import InputSettings
from tda.pipeline.state.store import OutputDirectory
from tda.workflows.extract.job import ExtractJob, ExtractOptions
from tda.workflows.train.labelled import collect_features
from tests.support import tiny_models
from tests.support.datasets.synthetic_features import make_rows, write_extraction


class ExtractionStarted(Exception):
    pass


def test_training_resumes_work_directory_of_earlier_cleanup_version(tmp_path):
    def start_extraction(defaults):
        def stop_run(job, _inputs, file):
            raise ExtractionStarted(job.windows.cleanup, file.output.uri)

        inputs, work = (
            InputSettings((), read_settings=ReadSettings(labelled=True)),
            OutputDirectory(str(tmp_path / "work"), ExtractJob.kind),
        )
        with pytest.raises(ExtractionStarted) as started:
            collect_features(
                {None: [str(tmp_path / "texts.jsonl")]}, inputs, ExtractOptions(), work, stop_run, defaults
            )
        return started.value.args

    (tmp_path / "texts.jsonl").write_bytes(tiny_models.make_json_lines(range(4)))
    assert start_extraction(None)[0] == 5
    _, directory = start_extraction(ExtractOptions(cleanup=2))
    write_extraction(directory, make_rows(4))
    assert start_extraction(None) == (2, directory)
