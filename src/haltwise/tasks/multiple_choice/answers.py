"""The cells of a question: its list of choices, and the answer that names one of them."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from haltwise.tasks.multiple_choice.columns import NUMBERED
from haltwise.tasks.multiple_choice.questions import LETTERS, MAX_CHARACTERS
from haltwise.tasks.options import AnswerForm
from haltwise.tasks.tables.cells import column_name, fold
from haltwise.utils.errors import InputError

_LETTER = re.compile(r"(?:(?:choice|option)[ _]?)?\(?([a-z])[.)]?", re.ASCII | re.IGNORECASE)
_NUMBER = re.compile(r"\(?(\d{1,9})(?:[.,]0*|\))?", re.ASCII)  # pandas writes 2 as 2.0
# NumPy prints ['yes' 'no'], which Python would read as one string.
_UNSEPARATED = re.compile(r"""^\[(?:'[^']*'|"[^"]*")\s+['"]""")
_FORMS: dict[AnswerForm, str] = {
    "letter": "letters",
    "from-0": "numbers counted from 0",
    "from-1": "numbers counted from 1",
    "text": "the choices' text",
}


def is_letter(answer: str) -> bool:
    return bool(_LETTER.fullmatch(answer))


def listed_choices(cell: Any) -> tuple[list[Any], list[Any]]:
    """Parse a cell that lists choices, and return them with their labels, if it has any."""
    if isinstance(cell, str) and len(cell) <= MAX_CHARACTERS:
        if _UNSEPARATED.search(cell):
            raise InputError(f"the choices {cell!r:.60} have no commas between them; save them as JSON")
        for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python does
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    match cell:
        case {"text": [*texts], "label": [*labels]} if len(texts) == len(labels):
            return texts, labels
        case {"choices": [*texts], "labels": [*_]}:  # TruthfulQA's, whose labels mark the true ones
            return texts, []
        case dict() if "text" not in cell:
            _check_keys_are_labels(cell)
            return list(cell.values()), list(cell)
        case [*choices] if all(isinstance(choice, dict) and "text" in choice for choice in choices):
            return [choice["text"] for choice in choices], [choice.get("label") for choice in choices]
        case [*choices]:
            return choices, []
    raise InputError(
        f'the choices must be a list such as ["yes", "no"], not {cell!r:.60}; or give each a column, A, B...'
    )


def _check_keys_are_labels(cell: dict[Any, Any]) -> None:
    """Refuse a layout that maps each choice's text to a score, which would be taken for the choice."""
    keys = [column_name(str(key)) for key in cell]
    are_labels = all(
        _LETTER.fullmatch(key) or _NUMBER.fullmatch(key) or NUMBERED.fullmatch(key) for key in keys
    )
    if not are_labels and all(isinstance(value, int | float) for value in cell.values()):
        raise InputError(
            f"the choices seem to be the keys of {cell!r:.60}; give them as a list, and the answer in a "
            f"column of its own"
        )


@dataclass(frozen=True)
class Answer:
    """An answer as the file gives it, with the choices that it is one of."""

    place: str
    given: str  # empty where there is none
    choices: tuple[str, ...]
    labels: tuple[str, ...] = ()

    def position(self, form: AnswerForm) -> int | None:
        """Return the index of the choice that the answer names in this form, or None if it names none."""
        if form == "text":
            if self.given in self.choices:
                return self.choices.index(self.given)
            alike = [index for index, choice in enumerate(self.choices) if fold(choice) == fold(self.given)]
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
    """Return each answer's index among its choices. The whole file must have just one valid reading."""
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
        ambiguous = next(
            answer
            for index, answer in enumerate(given)
            if len({readings[each][index] for each in fitting}) > 1
        )
        if "letter" in fitting:  # which the numbered forms also accept
            fitting = ["letter", "text"]
        raise InputError(
            f"{ambiguous.place}: the answer {ambiguous.given!r:.60} is ambiguous, as such answers could be "
            f"{' or '.join(_FORMS[each] for each in fitting)}; "
            f"say which with {' or '.join(f'--answers {each}' for each in fitting)}"
        )
    found = iter(readings[best])
    return [next(found) if answer.given else None for answer in answers]
