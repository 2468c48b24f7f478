"""Find or extract the features for training, evaluation and calibration."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse

from tda.detectors.dataset import FeatureSource, is_extraction
from tda.detectors.methods.registry import DETECTOR_CLASSES
from tda.errors import TdaError, UsageError
from tda.evaluation.labels import parse_label
from tda.io.rows import ReadSettings, RowReader, SourceError
from tda.io.storage import StoredFile, get_storage, join_uri, resolve_uri
from tda.pipeline.executor.cluster import require_absolute_paths
from tda.pipeline.job import Job
from tda.pipeline.options import InputSettings, encode_read_settings
from tda.pipeline.run import plan_run
from tda.pipeline.state.fingerprint import Settings, check_settings_match, hash_json
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.pipeline.state.summary import RunSummary
from tda.text.versions import CLEANUP_VERSIONS
from tda.workflows.extract.job import ExtractJob, ExtractOptions
from tda.workflows.labelled_files import LabelledFile, open_labelled_files, parse_row_label

JobRunner = Callable[[Job, InputSettings, StateFile], RunSummary]

_EXTRACTION_DIRECTORY = re.compile(r".*/(texts|human|machine)-[0-9a-f]{8}")
_MODEL_DIRECTORY = re.compile(rf".*/({'|'.join(DETECTOR_CLASSES)})-[0-9a-f]{{8}}")
_EXTRACT_AGAIN = "Omit the option here, or pass it to `tda extract` with a new output directory."


def collect_features(
    paths_by_label: Mapping[str | None, Sequence[str]],
    input_template: InputSettings,
    options: ExtractOptions,
    work_output: OutputDirectory,
    run_job: JobRunner,
    defaults: ExtractOptions | None = None,
    require_both_classes: bool = True,
) -> list[FeatureSource]:
    """Return the feature sources for `paths_by_label`, extracting the inputs that are texts.

    `paths_by_label` maps a label to the inputs of that class, and None to the inputs that have a label column. Texts
    are extracted into directories under `work_output`, where a rerun of the same command resumes. They use the settings
    of any extraction among the inputs, or else `options` with `defaults`.
    """
    sources: list[FeatureSource] = []
    texts: dict[str | None, list[str]] = defaultdict(list)
    for label, paths in paths_by_label.items():
        require_absolute_paths(paths)
        for path in paths:
            sources += (extracted := find_extractions(path, label, input_template.endpoint))
            if not extracted:
                texts[label].append(path)
    # If any input is text, the read options apply to it and are not compared with the extractions.
    stored = [_check_extraction(source, options, None if texts else input_template) for source in sources]
    if (inherited_settings := next(filter(None, stored), None)) and not (defaults and defaults.model):
        job = replace(
            replace(options, families=None).create_job(inherited_settings),
            precision=inherited_settings["extraction"]["precision"],
        )
    else:
        job = options.with_defaults(defaults or ExtractOptions()).create_job(None)
        if texts and not (defaults and defaults.cleanup):
            job = _find_resumable_job(job, texts, input_template, work_output)

    extractions, classes = [], set()
    for label, paths in texts.items():
        inputs = make_text_inputs(input_template, paths, work_output)
        state_file = StateFile(
            replace(
                work_output,
                uri=join_uri(
                    work_output.uri, make_work_directory_name(label or "texts", job.requested_settings, inputs)
                ),
            )
        )
        files = plan_run(job, inputs, state_file).listing.files
        if require_both_classes:
            classes |= {parse_label(label)} if label else _read_classes(files, inputs)
        extractions.append((label, inputs, state_file))
    if require_both_classes and not sources and len(classes) < 2:
        raise UsageError(_describe_missing_class(classes, input_template.read_settings.label_key))

    for label, inputs, state_file in extractions:
        extract_all(run_job, job, inputs, state_file)
        if not state_file.state.get_shard_names():
            raise UsageError(f"no rows were read from {', '.join(inputs.paths)}. Pass inputs that contain texts.")
        assert state_file.state.settings
        job = replace(job, precision=state_file.state.settings["extraction"]["precision"])
        sources.append(FeatureSource(state_file.output.uri, label, work_output.endpoint))
    return sources


def _find_resumable_job(
    job: ExtractJob,
    paths_by_label: Mapping[str | None, Sequence[str]],
    input_template: InputSettings,
    work_output: OutputDirectory,
) -> ExtractJob:
    """Return `job` with the cleanup version of the extraction that the same command left in `work_output`, if any."""
    for version in reversed(CLEANUP_VERSIONS):
        candidate = replace(job, windows=replace(job.windows, cleanup=version))
        for label, paths in paths_by_label.items():
            name = make_work_directory_name(
                label or "texts", candidate.requested_settings, make_text_inputs(input_template, paths, work_output)
            )
            if is_extraction(join_uri(work_output.uri, name), work_output.endpoint):
                return candidate
    return job


def extract_all(run_job: JobRunner, job: Job, inputs: InputSettings, state_file: StateFile) -> None:
    """Run `job`, and raise TdaError unless the run is complete."""
    if not run_job(job, inputs, state_file).complete:
        raise TdaError("some of the texts could not be extracted. Fix or --exclude those files, and run again.")


def read_texts(
    paths_by_label: Mapping[str | None, Sequence[str]], input_template: InputSettings, work_output: OutputDirectory
) -> list[LabelledFile]:
    """Return the files of `paths_by_label`, for a method that trains on texts."""
    for label, paths in paths_by_label.items():
        require_absolute_paths(paths)
        if extraction_path := next(
            (path for path in paths if find_extractions(path, label, input_template.endpoint)), None
        ):
            raise UsageError(
                f"{extraction_path} contains features, but this method trains on texts. Pass the text files."
            )
    return open_labelled_files(paths_by_label, make_text_inputs(input_template, (), work_output), work_output.uri)


def has_stored_features(paths_by_label: Mapping[str | None, Sequence[str]], endpoint: str | None) -> bool:
    """Return whether any input is an extraction and not texts."""
    for paths in paths_by_label.values():
        require_absolute_paths(paths)
    return any(find_extractions(path, label, endpoint) for label, paths in paths_by_label.items() for path in paths)


def make_text_inputs(
    input_template: InputSettings, paths: Sequence[str], work_output: OutputDirectory
) -> InputSettings:
    """Return `input_template` for `paths`, excluding the `metrics.json` in the parent of `work_output`."""
    metrics = join_uri(glob.escape(work_output.uri.rpartition("/")[0]), "metrics.json")
    return replace(input_template, paths=tuple(paths), exclude=(*input_template.exclude, metrics), prune_unlisted=True)


def make_work_directory_name(prefix: str, request: object, inputs: InputSettings) -> str:
    """Return a directory name from `prefix` and a hash of `request` and `inputs`, so that a rerun can resume."""
    name = hash_json([sorted(map(resolve_uri, inputs.paths)), inputs.include, inputs.exclude, inputs.settings, request])
    return f"{prefix}-{name[:8]}"


def find_extractions(path: str, label: str | None, endpoint: str | None) -> list[FeatureSource]:
    """Return the extractions at `path`, an output of `tda extract` or a work directory. For texts, return none."""
    root = resolve_uri(path)
    directories = [root]
    if not is_extraction(root, endpoint):
        children = get_storage(root, endpoint).list_directory(root)
        directories = list(filterfalse(_MODEL_DIRECTORY.fullmatch, children.directories))
        if children.files or not all(map(_EXTRACTION_DIRECTORY.fullmatch, directories)):
            return []
        directories = [directory for directory in directories if is_extraction(directory, endpoint)]
    prefixes = [
        match[1] if (match := _EXTRACTION_DIRECTORY.fullmatch(directory)) else "texts" for directory in directories
    ]
    if len(set(prefixes)) < len(prefixes):
        raise UsageError(
            f"{path} contains extractions of several commands: {', '.join(directories)}. Pass the ones to use."
        )
    labels = [label or (None if prefix == "texts" else prefix) for prefix in prefixes]
    return [
        FeatureSource(directory, directory_label, endpoint)
        for directory, directory_label in zip(directories, labels, strict=True)
    ]


def _check_extraction(
    source: FeatureSource, options: ExtractOptions, input_template: InputSettings | None
) -> Settings | None:
    """Check that `source` is complete and matches the options. Return its settings, or None without a state file."""
    directory = resolve_uri(source.uri).removesuffix(f"/{ExtractJob.kind}")
    state_file = StateFile(OutputDirectory(directory, ExtractJob.kind, source.endpoint))
    if settings := state_file.state.settings:
        if not state_file.is_last_run_complete():
            raise TdaError(f"the extraction in {directory} is incomplete. Run `tda extract` until it exits with 0.")
        requested = replace(options, families=None).create_job(settings).requested_settings
        check_settings_match(settings, requested, directory, _EXTRACT_AGAIN)
    if input_template:
        if input_template.include or input_template.exclude:
            raise UsageError(
                f"--include and --exclude select text files, but {directory} contains features. {_EXTRACT_AGAIN}"
            )
        default_values = encode_read_settings(ReadSettings(labelled=True))
        changed_values = {
            name: value
            for name, value in encode_read_settings(input_template.read_settings).items()
            if value != default_values[name]
        }
        check_settings_match(settings or {}, {"input": changed_values}, directory, _EXTRACT_AGAIN)
    return settings


def _read_classes(files: Sequence[StoredFile], inputs: InputSettings) -> set[bool]:
    """Return the classes in `files`. This validates every label, thousands of times faster than an extraction."""
    classes: dict[str, bool] = {}
    for file in files:
        with suppress(SourceError):  # the extraction reports it
            for row in RowReader(file, inputs.read_settings, inputs.endpoint):
                if row.status == "ok" and (label := row.values[0]) and label.strip() and label not in classes:
                    classes[label] = parse_row_label(label, file.uri, row.row_index)
    return set(classes.values())


def _describe_missing_class(classes: set[bool], label_key: str) -> str:
    if not classes:
        return f'no text has a "{label_key}". Pass --label-key, or pass the inputs as --human and --machine.'
    present, absent = ("machine", "human") if True in classes else ("human", "machine")
    return f"the texts are of one class only: all are {present}. Add {absent} texts, with labels or as --{absent}."
