"""Which of a file's columns hold the question, the choices and the answer."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from haltwise.errors import InputError, log, unknown
from haltwise.tasks.choice.options import QuestionOptions
from haltwise.tasks.table import column_name

TEXT = ("question", "question_stem", "question_text", "text", "sentence", "prompt", "query", "input")
LABEL = ("label", "class", "category")
ANSWER = ("answer", "answerkey", "answer_key", "correct_answer", "correct", "gold", "target", *LABEL)
LISTED = ("choices", "options", "endings")
_FIRST_CHOICES = (*LISTED, "a", "option_a", "choice_1")
_NUMBERED = re.compile(r"(|choice|option|opt|answer|ending)_?(?:([a-z])|(\d{1,3}))[.)]?", re.ASCII)


@dataclass(frozen=True)
class Columns:
    text: str | None
    choices: tuple[str, ...]  # none for classification, one for a list, else one for each choice
    answer: str | None
    id: str | None
    difficulty: str | None


def header_names(options: QuestionOptions) -> list[str]:
    """The names by which a header row is known."""
    named = [options.text_column, options.answer_column, *options.choice_columns]
    return [*filter(None, named), *TEXT, *ANSWER, *LISTED]


def find_columns(present: Sequence[str], options: QuestionOptions) -> Columns:
    choices = tuple(known(name, present) for name in options.choice_columns)
    if not choices and not options.classes:
        choices = _choice_columns(present)
        _warn_of_a_further_choice(choices, present)
    elif not choices and (unread := [name for name in _FIRST_CHOICES if name in present]):
        log.warning("the column %r is not read: these texts are classified, not answered", unread[0])
    # Beside choices, or a column with a plainer name, these describe the question and do not answer it.
    answers = ANSWER[:-2] if choices or set(present) & set(ANSWER[:-2]) else ANSWER
    return Columns(
        text=_column("text", options.text_column, TEXT, present),
        choices=choices,
        answer=_column("answer", options.answer_column, answers, present),
        id=_column("id", options.id_column, ["id"], present),
        difficulty=_column("difficulty", options.difficulty_column, ["difficulty"], present),
    )


def known(name: str, present: Sequence[str]) -> str:
    if column_name(name) not in present:
        raise unknown("column", name, present)
    return column_name(name)


def _column(role: str, named: str | None, usual: Sequence[str], present: Sequence[str]) -> str | None:
    if named is not None:
        return known(named, present)
    found = [name for name in usual if name in present]
    if len(found) > 1:
        raise InputError(
            f"the {role} could be in the column {' or '.join(map(repr, found))}; name it with --{role}-column"
        )
    return found[0] if found else None


def _choice_columns(present: Sequence[str]) -> tuple[str, ...]:
    """A list column, or a run such as A, B, C or choice_1, choice_2."""
    series: dict[tuple[str, bool], dict[int, str]] = defaultdict(dict)
    for name in present:
        if match := _NUMBERED.fullmatch(name):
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
    """Such as "Option C (if any)" after Option A and Option B."""
    if last := choices and _NUMBERED.fullmatch(choices[-1]):
        following = chr(ord(last[2]) + 1) if last[2] else str(int(last[3]) + 1)
        after = dict(pairwise(present)).get(choices[-1], "")
        if following in re.findall(r"[a-z]+|\d+", after):
            log.warning(
                f"the column {after!r} is not read; if it is a choice, name it like {choices[-1]!r}, or give "
                "--choice-columns"
            )
