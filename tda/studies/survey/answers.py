"""Read the files that respondents return. Each file is either counted or reported with a reason."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from tda.errors import UsageError
from tda.io.listing.inputs import list_inputs
from tda.io.storage import StorageError, StoredFile, get_storage, resolve_uri
from tda.studies.survey.questionnaire import RESPONSE_FORMAT, Questionnaire

_MAX_FILE_BYTES = 1 << 20
_MAX_REPORTED_FILES = 10


@dataclass(frozen=True)
class SurveyResponses:
    """`verdicts` is int8 [respondents, texts]. `duplicates` and `rejected` map each uncounted file to the reason."""

    verdicts: np.ndarray
    duplicates: dict[str, str]
    rejected: dict[str, str]


@dataclass(frozen=True)
class _ResponseFile:
    uri: str
    respondent: str
    saved_timestamp: float
    verdicts: list[int]


class _InvalidResponseError(Exception):
    """A response file is invalid. The message is the reason."""


def read_responses(
    paths: Sequence[str], questionnaire: Questionnaire, endpoint: str | None, study_files: Collection[str]
) -> SurveyResponses:
    """Read the responses in `paths`, counting each respondent's latest file. `study_files` among them are ignored."""
    files, rejected = _list_response_files(paths, endpoint)
    responses = []
    for file in files:
        try:
            responses.append(_parse_response(file, questionnaire, endpoint))
        except (_InvalidResponseError, StorageError) as error:
            rejected[file.uri] = str(error)
    rejected = {uri: reason for uri, reason in sorted(rejected.items()) if uri not in study_files}
    if not responses:
        reasons = "".join(f"{uri}: {reason}. " for uri, reason in list(rejected.items())[:_MAX_REPORTED_FILES])
        raise UsageError(
            f"no file has answers to questionnaire {questionnaire.name}. {reasons}Check --answers and --out."
        )

    counted: dict[str, _ResponseFile] = {}
    duplicates = {}
    for response in sorted(responses, key=lambda response: (-response.saved_timestamp, len(response.uri))):
        if (latest := counted.setdefault(response.respondent, response)) is not response:
            relation = (
                "repeats" if latest.verdicts == response.verdicts else "the same respondent's later answers are in"
            )
            duplicates[response.uri] = f"{relation} {latest.uri}"
    return SurveyResponses(
        np.array([counted[name].verdicts for name in sorted(counted)], np.int8), duplicates, rejected
    )


def _list_response_files(paths: Sequence[str], endpoint: str | None) -> tuple[list[StoredFile], dict[str, str]]:
    listing = list_inputs(paths, endpoint=endpoint)
    if listing.unmatched:
        raise UsageError(" ".join(listing.unmatched.values()))
    files = {file.uri: file for file in listing.files}
    # list_inputs skips unknown file types, but respondents save their files under any name.
    for directory in map(resolve_uri, paths):
        for file in get_storage(directory, endpoint).list_files(directory, {}):
            if "/." not in file.uri.removeprefix(directory):
                files.setdefault(resolve_uri(file.uri), file)
    return list(files.values()), listing.failures


def _parse_response(file: StoredFile, questionnaire: Questionnaire, endpoint: str | None) -> _ResponseFile:
    if file.size > _MAX_FILE_BYTES:
        raise _InvalidResponseError("over 1 MB, so not a file of answers")
    try:
        content = json.loads(get_storage(file.uri, endpoint).read(file.uri)[0])
    except ValueError, RecursionError:
        raise _InvalidResponseError(
            "not JSON; a file holds all that one respondent's page gave, and nothing else"
        ) from None
    if not isinstance(content, dict) or content.get("format") != RESPONSE_FORMAT:
        raise _InvalidResponseError("not a file of answers")
    if content.get("questionnaire") != questionnaire.name:
        raise _InvalidResponseError("answers another questionnaire")
    match content:
        case {"respondent": str(respondent), "saved": str(saved), "answers": dict(responses)}:
            try:
                return _ResponseFile(
                    file.uri,
                    respondent,
                    datetime.fromisoformat(saved).timestamp(),
                    _parse_verdicts(responses, questionnaire),
                )
            except ValueError:
                raise _InvalidResponseError("its time of saving is damaged") from None
    raise _InvalidResponseError("lacks its respondent, its time of saving or its answers")


def _parse_verdicts(responses: dict[str, object], questionnaire: Questionnaire) -> list[int]:
    verdicts: list[int] = []
    for question_number, question in enumerate(questionnaire.questions, 1):
        choice = question.choices.get(str(responses.get(str(question_number))))
        if choice is None:
            raise _InvalidResponseError(
                f"the answer to question {question_number} is not one of {', '.join(question.choices)}"
            )
        verdicts += choice.verdicts
    return verdicts
