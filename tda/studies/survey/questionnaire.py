"""A questionnaire: the HTML page for respondents, and the private key with the labels."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple, Self

from tda.errors import TdaError, UsageError
from tda.io.storage import Conflict, NotFound, Storage, join_uri
from tda.pipeline.state.fingerprint import hash_json
from tda.report.page import render_page, render_template

PAGE_FILE_NAME, KEY_FILE_NAME = "questionnaire.html", "key.json"
RESPONSE_FORMAT = "tda-survey-answers"
HUMAN, UNSURE, MACHINE = -1, 0, 1

_TITLE = "Person or machine?"


class QuestionChoice(NamedTuple):
    """`verdicts` has one entry for each text of the question."""

    caption: str
    verdicts: tuple[int, ...]


_PAIR_CHOICES = {
    "first": QuestionChoice("Only the first", (MACHINE, HUMAN)),
    "second": QuestionChoice("Only the second", (HUMAN, MACHINE)),
    "both": QuestionChoice("Both", (MACHINE, MACHINE)),
    "neither": QuestionChoice("Neither", (HUMAN, HUMAN)),
}
_SCALE_CHOICES = {
    "1": QuestionChoice("1 \u00b7 Surely not", (HUMAN,)),
    "2": QuestionChoice("2 \u00b7 Probably not", (HUMAN,)),
    "3": QuestionChoice("3 \u00b7 Unsure", (UNSURE,)),
    "4": QuestionChoice("4 \u00b7 Probably", (MACHINE,)),
    "5": QuestionChoice("5 \u00b7 Surely", (MACHINE,)),
}


@dataclass(frozen=True)
class SurveyText:
    """One text of a question. The field names are keys of key.json.

    `shown` is the text that respondents and detectors get. `hashes` are those of the untruncated text and of all texts
    linked to it by a group, in the form that a detector stores for its training texts.
    """

    id: str
    shown: str
    machine: bool
    generator: str | None
    hashes: list[int]


@dataclass(frozen=True)
class SurveyQuestion:
    texts: tuple[SurveyText, ...]

    @property
    def choices(self) -> dict[str, QuestionChoice]:
        return _PAIR_CHOICES if len(self.texts) == 2 else _SCALE_CHOICES


@dataclass(frozen=True)
class Questionnaire:
    questions: tuple[SurveyQuestion, ...]

    @property
    def texts(self) -> list[SurveyText]:
        return [text for question in self.questions for text in question.texts]

    @cached_property
    def name(self) -> str:
        """A hash of the displayed texts only, because a hash of the labels could be reversed by brute force."""
        return hash_json([[text.shown for text in question.texts] for question in self.questions])[:16]

    def render_html(self) -> bytes:
        blind = [
            {"texts": [text.shown for text in question.texts], "choices": question.choices}
            for question in self.questions
        ]
        body = render_template("survey.html", title=_TITLE, name=self.name, format=RESPONSE_FORMAT, questions=blind)
        return render_page(_TITLE, body, ["survey.css"], ["survey.js"])

    def save(self, storage: Storage, directory: str) -> None:
        """Write the key and the page to `directory`.

        The key is written first and never replaced, so every page has its key.
        """
        key = json.dumps({"questionnaire": self.name, **asdict(self)}, indent=1)
        try:
            storage.write_if_version(join_uri(directory, KEY_FILE_NAME), f"{key}\n".encode(), None)
        except Conflict:
            existing = self.load(storage, directory)
            existing_labels, labels = ([text.machine for text in texts] for texts in (existing.texts, self.texts))
            if existing.name != self.name or existing_labels != labels:
                raise UsageError(
                    f"{join_uri(directory, KEY_FILE_NAME)} is the key of another questionnaire, whose "
                    "answers can't be scored without "
                    "it. Choose another --out, or delete the key if nobody has that questionnaire."
                ) from None
        storage.write(join_uri(directory, PAGE_FILE_NAME), self.render_html())

    @classmethod
    def load(cls, storage: Storage, directory: str) -> Self:
        """Read the questionnaire from the key in `directory`."""
        uri = join_uri(directory, KEY_FILE_NAME)
        try:
            key = json.loads(storage.read(uri)[0])
            loaded = cls(
                tuple(
                    SurveyQuestion(tuple(SurveyText(**text) for text in question["texts"]))
                    for question in key["questions"]
                )
            )
            if loaded.name == key["questionnaire"] and all(isinstance(text.machine, bool) for text in loaded.texts):
                return loaded
        except NotFound:
            raise UsageError(f"{directory} has no {KEY_FILE_NAME}. Pass the questionnaire's --out.") from None
        except ValueError, TypeError, KeyError:
            pass
        raise TdaError(
            f"{uri} is corrupt. Delete it and write the questionnaire again, from the same texts and options."
        )
