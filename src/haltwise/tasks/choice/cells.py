"""What a question's cells mean: a list of choices, an answer."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from haltwise.errors import InputError
from haltwise.tasks.choice.item import LETTERS, MAX_CHARACTERS
from haltwise.tasks.choice.options import AnswerForm
from haltwise.tasks.values import fold

_LETTER = re.compile(r"(?:(?:choice|option)[ _]?)?\(?([a-z])[.)]?", re.ASCII | re.IGNORECASE)
_NUMBER = re.compile(r"\(?(\d{1,9})(?:[.,]0*|\))?", re.ASCII)  # pandas writes 2 as 2.0
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_LIST = re.compile(rf"\[(?:\s*(?:{_QUOTED}))++\]")  # ['yes' 'no'], which Python would join
_FORMS: dict[AnswerForm, str] = {
    "letter": "letters",
    "from-0": "numbers counted from 0",
    "from-1": "numbers counted from 1",
    "text": "the choices' text",
}


def unnested(cells: dict[str, Any]) -> dict[str, Any]:
    """A row whose question holds its stem and choices, as ARC's authors have it, made flat."""
    question = cells.get("question")
    if isinstance(question, dict) and "stem" in question:
        return cells | {"question": question["stem"], "choices": question.get("choices")}
    return cells


def listed_choices(cell: Any) -> tuple[list[Any], list[Any]]:
    """The choices that one cell holds, and their labels if it gives any."""
    if isinstance(cell, str) and len(cell) <= MAX_CHARACTERS:
        if _NUMPY_LIST.fullmatch(cell):
            cell = f"[{','.join(re.findall(_QUOTED, cell))}]"
        for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python does
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    match cell:
        case {"text": [*texts], "label": [*labels]} if len(texts) == len(labels):
            return texts, labels
        case dict() if "text" not in cell:
            return list(cell.values()), list(cell)
        case [*choices] if all(isinstance(choice, dict) and "text" in choice for choice in choices):
            return [choice["text"] for choice in choices], [choice.get("label") for choice in choices]
        case [*choices]:
            return choices, []
    raise InputError(
        f'the choices must be a list such as ["yes", "no"], not {cell!r:.60}; or give each a column, A, B...'
    )


@dataclass(frozen=True)
class Answer:
    """An answer as the file gives it, with the choices that it is one of."""

    place: str
    given: str  # empty where there is none
    choices: tuple[str, ...]
    labels: tuple[str, ...] = ()

    def position(self, form: AnswerForm) -> int | None:
        if form == "text":
            if self.given in self.choices:
                return self.choices.index(self.given)
            alike = [at for at, choice in enumerate(self.choices) if fold(choice) == fold(self.given)]
            return alike[0] if len(alike) == 1 else None
        if self.given in self.labels:
            return self.labels.index(self.given)
        if letter := _LETTER.fullmatch(self.given):
            position = LETTERS.index(letter[1].upper())
        elif form != "letter" and (number := _NUMBER.fullmatch(self.given)):
            position = int(number[1]) - (form == "from-1")
        else:
            return None
        return position if 0 <= position < len(self.choices) else None


def positions(answers: Sequence[Answer], form: AnswerForm) -> list[int | None]:
    """Each answer's position among its choices. One form must fit the whole file, and none contradict it."""
    given = [answer for answer in answers if answer.given]
    readings = {
        each: [answer.position(each) for answer in given] for each in (_FORMS if form == "auto" else [form])
    }
    best = min(readings, key=lambda each: readings[each].count(None))
    if None in readings[best]:
        wrong = given[readings[best].index(None)]
        how = f", reading answers as {_FORMS[best]}" if form != "auto" or len(set(readings[best])) > 1 else ""
        raise InputError(
            f"{wrong.place}: the answer {wrong.given!r:.60} is none of the {len(wrong.choices)} choices"
            f"{how}; give each answer as one letter, a number from 0 or 1, or the choice's text, in the same "
            "way throughout"
        )
    fitting = [each for each, reading in readings.items() if None not in reading]
    if any(readings[each] != readings[best] for each in fitting):
        doubtful = next(
            answer for at, answer in enumerate(given) if len({readings[each][at] for each in fitting}) > 1
        )
        if "letter" in fitting:  # which the numbered forms also accept
            fitting = ["letter", "text"]
        raise InputError(
            f"{doubtful.place}: the answer {doubtful.given!r:.60} is ambiguous, as such answers could be "
            f"{' or '.join(_FORMS[each] for each in fitting)}; "
            f"say which with {' or '.join(f'--answers {each}' for each in fitting)}"
        )
    found = iter(readings[best])
    return [next(found) if answer.given else None for answer in answers]
