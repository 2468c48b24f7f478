"""Train any method on labelled inputs, with the pipeline for every pass of a model over the texts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from tda.detectors import training
from tda.detectors.dataset import FeatureSource
from tda.detectors.detector import Detector
from tda.detectors.methods.registry import METHODS, TrainingMethod
from tda.detectors.methods.settings import MethodSettings
from tda.detectors.training import TrainResult, TrainSettings
from tda.io.storage import join_uri
from tda.pipeline.options import InputSettings
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.workflows.extract.job import ExtractOptions
from tda.workflows.labelled_files import LabelledFile
from tda.workflows.train import labelled

if TYPE_CHECKING:
    from tda.detectors.methods.cache import StageCache
    from tda.detectors.methods.gcn.store import NodeStore


class TrainingInputs(NamedTuple):
    """The leading arguments of `collect_features`."""

    paths_by_label: Mapping[str | None, Sequence[str]]
    input_template: InputSettings
    options: ExtractOptions
    work_output: OutputDirectory
    run_job: labelled.JobRunner


def train_detector(
    inputs: TrainingInputs,
    settings: TrainSettings,
    method_settings: MethodSettings | None,
    option_names: Collection[str],
    on_step: Callable[[str], None],
) -> TrainResult:
    """Train `settings.method` on texts or stored features.

    `option_names` are those `METHOD_OPTIONS` that the user set. `on_step` receives progress messages.
    """
    method = METHODS[settings.method]
    if method.on_texts and not (
        method.on_features and labelled.has_stored_features(inputs.paths_by_label, inputs.input_template.endpoint)
    ):
        method.check_options(option_names, method.on_texts)
        data = method.on_texts.load_data(_PipelineTextSource(inputs, method, on_step), method_settings)
        return training.run_training(method.on_texts, data, settings.seed)
    method.check_options(option_names, method.on_features)
    return training.train(labelled.collect_features(*inputs, ExtractOptions.for_method(method)), settings)


class _PipelineTextSource:
    """The `TextSource` of `inputs`. Its methods import torch, which a method that reads features may never need."""

    def __init__(self, inputs: TrainingInputs, method: TrainingMethod, on_step: Callable[[str], None]) -> None:
        job = inputs.options.with_defaults(ExtractOptions.for_method(method)).create_job(None)
        self.encoder, self.precision, self.windows, self.columns = job.encoder, job.precision, job.windows, job.features
        self.on_step, self._inputs, self._work_output = on_step, inputs, inputs.work_output
        paths = [path for paths in inputs.paths_by_label.values() for path in paths]
        self._all_texts = labelled.make_text_inputs(inputs.input_template, paths, inputs.work_output)

    def open_files(self) -> list[LabelledFile]:
        return labelled.read_texts(self._inputs.paths_by_label, self._inputs.input_template, self._work_output)

    def get_cache(self, subdirectory_prefix: str | None = None) -> StageCache:
        from tda.detectors.methods.cache import StageCache

        uri = self._get_subdirectory(subdirectory_prefix, None) if subdirectory_prefix else self._work_output.uri
        return StageCache(uri, self._work_output.endpoint)

    def extract_outputs(self, detector: Detector) -> list[FeatureSource]:
        inputs = self._inputs._replace(options=ExtractOptions(precision=self.precision))
        return labelled.collect_features(*inputs, ExtractOptions.for_detector(detector))

    def open_node_store(self, subdirectory_prefix: str) -> AbstractContextManager[NodeStore]:
        from tda.encoder.models.hub import add_model_file_versions
        from tda.workflows.extract.token_states import TokenStatesJob, open_stored_nodes

        job = TokenStatesJob(self.encoder, self.precision, self.windows)
        uri = self._get_subdirectory(subdirectory_prefix, add_model_file_versions(job.requested_settings, job.encoder))
        state_file = StateFile(OutputDirectory(uri, job.kind, self._work_output.endpoint))
        labelled.extract_all(self._inputs.run_job, job, self._all_texts, state_file)
        return open_stored_nodes(state_file.output)

    def _get_subdirectory(self, prefix: str, request: object) -> str:
        return join_uri(self._work_output.uri, labelled.make_work_directory_name(prefix, request, self._all_texts))
