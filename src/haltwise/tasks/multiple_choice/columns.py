"""Find which column of a table holds each part of a question."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.tasks.table import Row, column_name
from haltwise.utils.errors import InputError, log, unknown

TEXT = ("question", "question_stem", "question_text", "text", "sentence", "prompt", "query", "input")
LABEL = ("label", "class", "category")
ANSWER = ("answer", "answerkey", "answer_key", "correct_answer", "correct", "gold", "target", *LABEL)
LISTED = ("choices", "options", "endings")
_FIRST_CHOICES = (*LISTED, "a", "option_a", "choice_1")
NUMBERED = re.compile(r"(|choice|option|opt|answer|ending)_?(?:([a-z])|(\d{1,3}))[.)]?", re.ASCII)


@dataclass(frozen=True)
class Columns:
    """The names of the columns that hold each part of a question."""

    text: str | None
    choices: tuple[str, ...]  # none for classification, one for a list, else one for each choice
    answer: str | None
    id: str | None
    difficulty: str | None
    ids_are_unique: bool


def find_columns(rows: list[Row], options: QuestionOptions) -> Columns:
    """Find the columns that the options name, and the others by their usual names."""
    present = column_names(rows)
    choices = tuple(existing_column(name, present) for name in options.choice_columns)
    if not choices and not options.classes:
        choices = choice_columns(present)
        _warn_of_a_further_choice(choices, present)
    elif not choices and (unread := [name for name in _FIRST_CHOICES if name in present]):
        log.warning("the column %r is not read, because --classes gives the choices", unread[0])
    answers = answer_names(present, has_choices=bool(choices))
    return Columns(
        text=find_column("text", options.text_column, TEXT, present),
        choices=choices,
        answer=find_column("answer", options.answer_column, answers, present),
        id=find_column("id", options.id_column, ["id"], present),
        difficulty=find_column("difficulty", options.difficulty_column, ["difficulty"], present)
        if options.analysed
        else None,
        ids_are_unique=options.analysed,
    )


def answer_names(present: Sequence[str], *, has_choices: bool) -> tuple[str, ...]:
    """The names that the answer's column may have.

    "class" and "category" are among them only if there are no choices and no other answer column.
    """
    explicit = ANSWER[:-2]
    return explicit if has_choices or set(present) & set(explicit) else ANSWER


def existing_column(name: str, present: Sequence[str]) -> str:
    """Return a column's normalised name, or raise an error if the file lacks it."""
    if column_name(name) not in present:
        raise unknown("column", name, present)
    return column_name(name)


def find_column(role: str, named: str | None, usual: Sequence[str], present: Sequence[str]) -> str | None:
    if named is not None:
        return existing_column(named, present)
    found = [name for name in usual if name in present]
    if len(found) > 1:
        raise InputError(
            f"the {role} could be in the column {' or '.join(map(repr, found))}; name it with --{role}-column"
        )
    return found[0] if found else None


def choice_columns(present: Sequence[str]) -> tuple[str, ...]:
    """Find one column that lists the choices, or a series such as A, B, C or choice_1, choice_2."""
    series: dict[tuple[str, bool], dict[int, str]] = defaultdict(dict)
    for name in present:
        if match := NUMBERED.fullmatch(name):
            prefix, letter, number = match.groups()
            series[prefix, bool(letter)][ord(letter) - ord("a") if letter else int(number)] = name
    found: list[tuple[str, ...]] = [(name,) for name in LISTED if name in present]
    for names in series.values():
        start = end = min(names)
        while end in names:
            end += 1
        if start <= 1 and end + 1 in names:
            raise InputError(f"the choice before the column {names[end + 1]!r} has no column; add it")
        if start <= 1 and end - start >= 2:
            if names[start].rstrip(".)").endswith("b"):
                raise InputError(f"the choice before the column {names[start]!r} has no column; add it")
            found.append(tuple(names[number] for number in range(start, end)))
    if len(found) > 1:
        either = " or in ".join(", ".join(names) for names in found)
        raise InputError(f"the choices could be in {either}; name them with --choice-columns")
    return found[0] if found else ()


def _warn_of_a_further_choice(choices: Sequence[str], present: Sequence[str]) -> None:
    """Warn of an unread column that looks like the next choice, such as "Option C (if any)"."""
    if last := choices and NUMBERED.fullmatch(choices[-1]):
        following = chr(ord(last[2]) + 1) if last[2] else str(int(last[3]) + 1)
        after = dict(pairwise(present)).get(choices[-1], "")
        if following in re.findall(r"[a-z]+|\d+", after):
            log.warning(
                f"the column {after!r} is not read; if it is a choice, name it like {choices[-1]!r}, or give "
                "--choice-columns"
            )


def column_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))
