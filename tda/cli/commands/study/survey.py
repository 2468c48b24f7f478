"""The `tda study survey` command: the human baseline of the paper on token graphs."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.command import TypedCommand
from tda.cli.commands.study.runner import build_workspace, report_study_result
from tda.cli.console import print_stdout
from tda.errors import TdaError, UsageError

if TYPE_CHECKING:
    from tda.detectors.detector import Detector

_SAMPLING_PARAMETERS = ("inputs", "human", "machine", "pairs", "singles", "sentences", "seed", "include", "exclude")


@dataclass(frozen=True)
class SurveyArgs(argument_types.LabelledInputArgs):
    out: str
    response_paths: tuple[str, ...]
    detector: str | None
    pairs: int
    singles: int
    sentences: int
    seed: int
    encoder: str | None
    language_model: str | None
    external_classifier: str | None


@click.command(cls=TypedCommand)
@options.LABELLED_INPUTS
@options.add_out("DIR", "Output directory for questionnaire.html, key.json and the results.")
@click.option(
    "--answers", "response_paths", multiple=True, metavar="INPUT", help="Respondents' files to score. Repeatable."
)
@click.option(
    "--detector", metavar="DETECTOR", help="Exclude this detector's training texts; with --answers, also score it."
)
@options.add_integer("--pairs", 0, "Number of questions that compare two texts.", 4)
@options.add_integer("--singles", 0, "Number of questions that rate one text from 1 to 5.", 6)
@options.add_integer("--sentences", 0, "Maximum sentences shown per text; 0 means all.", 5)
@options.add_integer("--seed", 0, "Random seed for sampling the texts.", 0)
@options.combine_options(options.MODEL_PATHS, options.LABELLED_READING)
def survey(args: SurveyArgs) -> None:
    """Measure how well people detect generated text, compared with a detector.

    With labelled texts, writes a blind questionnaire and its answer key. With --answers, scores the files that the
    respondents return.

    \b
    Example:
      tda study survey corpus.jsonl --detector detector --out survey
      tda study survey --answers answers/ --detector detector --out survey
    """
    parameter_sources = map(click.get_current_context().get_parameter_source, _SAMPLING_PARAMETERS)
    if not args.response_paths:
        _write_questionnaire(args)
    elif click.core.ParameterSource.COMMANDLINE in parameter_sources:
        raise UsageError(
            "--answers scores the questionnaire in --out, so it takes no texts and no sampling options. "
            "Pass it one directory, or a glob in quotes."
        )
    else:
        _score_responses(args)


def _write_questionnaire(args: SurveyArgs) -> None:
    from tda.corpus.documents import read_documents
    from tda.detectors.detector import TrainingDataHashes
    from tda.io.storage import join_uri
    from tda.pipeline.options import ResourceSettings
    from tda.studies.survey.questionnaire import KEY_FILE_NAME, PAGE_FILE_NAME
    from tda.studies.survey.sampling import QuestionnaireSettings, sample_questionnaire

    paths_by_label = args.get_paths_by_label()
    plan = QuestionnaireSettings(pairs=args.pairs, singles=args.singles, sentences=args.sentences, seed=args.seed)
    workspace, detector = (
        build_workspace(args.out, args.output_endpoint, ResourceSettings()),
        _load_optional_detector(args),
    )
    iter_documents = partial(read_documents, paths_by_label, args.build_inputs(), workspace.uri)
    questionnaire, source = sample_questionnaire(
        iter_documents, plan, detector.seen if detector else TrainingDataHashes()
    )
    questionnaire.save(workspace.storage, workspace.uri)
    print_stdout(f"Sampled {len(questionnaire.texts)} from {source}.")
    print_stdout(f"Send to the respondents: {join_uri(workspace.uri, PAGE_FILE_NAME)}")
    print_stdout(f"Answer key (do not send): {join_uri(workspace.uri, KEY_FILE_NAME)}")


def _score_responses(args: SurveyArgs) -> None:
    from tda.io.storage import join_uri
    from tda.pipeline.options import ResourceSettings
    from tda.studies.survey.answers import read_responses
    from tda.studies.survey.questionnaire import KEY_FILE_NAME, PAGE_FILE_NAME, Questionnaire
    from tda.studies.survey.scoring import STUDY_NAME, score_survey

    workspace = build_workspace(args.out, args.output_endpoint, ResourceSettings())
    questionnaire = Questionnaire.load(workspace.storage, workspace.uri)
    output_uris = [
        join_uri(workspace.uri, name)
        for name in (KEY_FILE_NAME, PAGE_FILE_NAME, f"{STUDY_NAME}.json", f"{STUDY_NAME}.md", f"{STUDY_NAME}.png")
    ]
    responses = read_responses(args.response_paths, questionnaire, args.endpoint, output_uris)
    report_study_result(score_survey(questionnaire, responses, _load_optional_detector(args)), workspace)
    if responses.rejected:
        raise TdaError(
            f"the results exclude {len(responses.rejected):,} of the files, listed above. Fix or remove "
            "them, and rerun."
        )


def _load_optional_detector(args: SurveyArgs) -> Detector | None:
    from tda.detectors.file import load_detector

    if args.detector is None:
        return None
    return load_detector(
        args.detector,
        args.output_endpoint,
        encoder=args.encoder,
        language_model=args.language_model,
        external_classifier=args.external_classifier,
    )
