"""Parse a table of the user's questions into items: find the columns, then read choices and answers."""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from haltwise.tasks import table
from haltwise.tasks.multiple_choice.questions import (
    LETTERS,
    MAX_CHARACTERS,
    MAX_CHOICES,
    AnswerForm,
    Item,
    QuestionOptions,
    Template,
)
from haltwise.tasks.table import (
    BOOLEANS,
    GivenRows,
    Row,
    Source,
    as_label,
    as_text,
    column_name,
    fold,
    placeholders,
)
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.storage import PathLike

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
    """Flatten a row whose question holds its stem and choices, as in the files of ARC's authors."""
    question = cells.get("question")
    if isinstance(question, dict) and "stem" in question:
        return cells | {"question": question["stem"], "choices": question.get("choices")}
    return cells


def listed_choices(cell: Any) -> tuple[list[Any], list[Any]]:
    """Parse a cell that lists choices, and return them with their labels, if it has any."""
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
        _LETTER.fullmatch(key) or _NUMBER.fullmatch(key) or _NUMBERED.fullmatch(key) for key in keys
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


TEXT = ("question", "question_stem", "question_text", "text", "sentence", "prompt", "query", "input")
LABEL = ("label", "class", "category")
ANSWER = ("answer", "answerkey", "answer_key", "correct_answer", "correct", "gold", "target", *LABEL)
LISTED = ("choices", "options", "endings")
_FIRST_CHOICES = (*LISTED, "a", "option_a", "choice_1")
_NUMBERED = re.compile(r"(|choice|option|opt|answer|ending)_?(?:([a-z])|(\d{1,3}))[.)]?", re.ASCII)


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
    choices = tuple(_existing_column(name, present) for name in options.choice_columns)
    if not choices and not options.classes:
        choices = choice_columns(present)
        _warn_of_a_further_choice(choices, present)
    elif not choices and (unread := [name for name in _FIRST_CHOICES if name in present]):
        log.warning("the column %r is not read, because --classes gives the choices", unread[0])
    # "class" and "category" are the answer only if there are no choices and no other answer column.
    answers = ANSWER[:-2] if choices or set(present) & set(ANSWER[:-2]) else ANSWER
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


def _existing_column(name: str, present: Sequence[str]) -> str:
    """Return a column's normalised name, or raise an error if the file lacks it."""
    if column_name(name) not in present:
        raise unknown("column", name, present)
    return column_name(name)


def find_column(role: str, named: str | None, usual: Sequence[str], present: Sequence[str]) -> str | None:
    if named is not None:
        return _existing_column(named, present)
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
    """Warn of an unread column that looks like the next choice, such as "Option C (if any)"."""
    if last := choices and _NUMBERED.fullmatch(choices[-1]):
        following = chr(ord(last[2]) + 1) if last[2] else str(int(last[3]) + 1)
        after = dict(pairwise(present)).get(choices[-1], "")
        if following in re.findall(r"[a-z]+|\d+", after):
            log.warning(
                f"the column {after!r} is not read; if it is a choice, name it like {choices[-1]!r}, or give "
                "--choice-columns"
            )


_MAIN_TEXT = ("question", "text")  # a template's names for the text column, whatever the file calls it


def read_rows(path: Source, options: QuestionOptions, template: Template | None) -> list[Row]:
    """Read a table of questions, whose header is recognised by the given and the usual column names."""
    given = filter(None, [options.text_column, options.answer_column, *options.choice_columns])
    names = dict.fromkeys([*given, *TEXT, *ANSWER, *LISTED, *(template.fields if template else ())])
    return [
        Row(row.place, unnested(row.cells))
        for row in table.read_table(path, columns=names, encoding=options.encoding)
    ]


def new_items(source: Source, rows: list[Row], options: QuestionOptions, template: Template) -> list[Item]:
    """Read the items of a file for which the template and any classes are already known."""
    columns = find_columns(rows, options)
    if not columns.choices and not options.classes:
        raise InputError(_no_choices(rows))
    if isinstance(source, GivenRows):  # these rows are only predicted, so their answers are not parsed
        columns = replace(columns, answer=None)
    items = read_items(rows, columns, template, options.classes, options.answers)
    warn_of_unread_text(rows, columns, template, any_prose=False)
    return items


_PASSAGES = ("passage", "context", "premise", "story", "article", "paragraph", "scenario", "ctx", "document")
_ABOUT_THE_QUESTION = re.compile(
    r"expla|rationale|reason|solution|support|fact|subject|topic|source|note|^exp$"
)
_PROSE_WORDS = 4


def warn_of_unread_text(rows: list[Row], columns: Columns, template: Template, *, any_prose: bool) -> None:
    """Warn of a column that the question may be about, by its name or, with `any_prose`, by its cells."""
    present = column_names(rows)
    read = {*_sources(template, columns, present).values(), *columns.choices, columns.answer, columns.id}
    for name in (name for name in present if name not in read):
        cells = [cell for row in rows if (cell := row.cells.get(name))]
        is_prose = (
            sum(isinstance(cell, str) and len(cell.split()) >= _PROSE_WORDS for cell in cells) > len(rows) / 2
        )
        if (cells and name in _PASSAGES) or (any_prose and is_prose and not _ABOUT_THE_QUESTION.search(name)):
            log.warning(
                f"the column {name!r} is not in the prompt. If the model should read it, give a template "
                f"such as --template '{{{name}}}\\nQuestion: {{question}}\\nAnswer:'"
            )


def read_items(
    rows: list[Row], columns: Columns, template: Template, classes: tuple[str, ...], form: AnswerForm
) -> list[Item]:
    sources = _sources(template, columns, column_names(rows))
    answers = []
    for row in rows:
        with error_context(row.place):
            choices, labels = (classes, ()) if classes else _choices(row.cells, columns.choices)
            answers.append(Answer(row.place, _answer(row, columns, choices), choices, labels))
    if len(classes) == 2 and not {*map(fold, classes)} & BOOLEANS.keys():
        answers, form = _booleans_as_numbers(answers, form)
    _warn_of_letters_out_of_order(answers)
    items: list[Item] = []
    places: dict[str, str] = {}
    for row, answer, position in zip(rows, answers, positions(answers, form), strict=True):
        with error_context(row.place):
            fields = {name: as_text(row.cells.get(column)) for name, column in sources.items()}
            if not any(fields.values()):
                raise InputError(
                    f"the {' and '.join(sources.values())} is empty; fill it in or delete the row"
                )
            id_ = as_text(row.cells.get(columns.id)) if columns.id else str(len(items) + 1)
            if columns.ids_are_unique and (not id_ or id_ in places):
                fault = f"{id_!r:.60} is also on {places[id_]}" if id_ else "is empty"
                raise InputError(
                    f"the id {fault}; give each row its own, or rename the column {columns.id!r}"
                )
            places[id_] = row.place
            difficulty = table.as_difficulty(_cell(row, columns.difficulty))
            if items and (difficulty is None) != (items[0].difficulty is None):
                raise InputError(f"this row and {rows[0].place} must both have a difficulty, or neither")
            items.append(Item(fields, answer.choices, position, id_, difficulty))
    return items


def _answer(row: Row, columns: Columns, choices: Sequence[str]) -> str:
    """A row's answer as text, which is empty where it is missing or a placeholder such as -1."""
    cell = _cell(row, columns.answer)
    return "" if as_label(cell) in placeholders(map(as_label, choices)) else as_text(cell)


def _booleans_as_numbers(answers: list[Answer], form: AnswerForm) -> tuple[list[Answer], AnswerForm]:
    """With two classes, false is the first and true the second."""
    given = [answer for answer in answers if answer.given]
    if not given or not all(fold(answer.given) in BOOLEANS for answer in given):
        return answers, form
    if fold(given[0].choices[0]) == "yes":
        raise InputError("the answer false is the first of --classes, and true the second; put 'no' first")
    return [replace(each, given=str(BOOLEANS.get(fold(each.given), ""))) for each in answers], "from-0"


def _warn_of_letters_out_of_order(answers: list[Answer]) -> None:
    for answer in answers:
        letters = [label.upper() for label in answer.labels]
        if letters != sorted(letters) and sorted(letters) == list(LETTERS[: len(letters)]):
            log.warning(
                "%s: the choices' letters are out of order; answers refer to the file's letters, but prompts "
                "and predictions use A, B, C... in the order of the choices",
                answer.place,
            )
            return


def _sources(template: Template, columns: Columns, present: list[str]) -> dict[str, str]:
    """Return the column that fills each of the template's fields."""
    if not template.fields:
        raise InputError("the template names no column, so all prompts would be equal; put {question} in it")
    sources = {}
    for name in template.fields:
        if name in _MAIN_TEXT and columns.text and not set(_MAIN_TEXT) <= set(template.fields):
            sources[name] = columns.text
        elif name in _MAIN_TEXT and name not in present:
            raise InputError(f"no column {name!r} among {', '.join(present)}; name it with --text-column")
        else:
            with error_context("the template"):
                sources[name] = _existing_column(name, present)
    if columns.answer in sources.values():
        raise InputError(f"the template gives the answer away; take {{{columns.answer}}} out of it")
    return sources


def _choices(cells: dict[str, Any], columns: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a row's choices and their labels. A row with fewer choices leaves its last columns empty."""
    found = [cells.get(column) for column in columns]
    listed, labels = listed_choices(found[0]) if len(columns) == 1 else (found, [])
    choices = [as_text(choice) for choice in listed]
    while choices and not choices[-1]:
        choices.pop()
    if "" in choices:
        raise InputError(f"choice {choices.index('') + 1} is empty, though a later one is not; fill it in")
    if len(choices) < 2:
        raise InputError(f"a question needs at least 2 choices, not {len(choices)}")
    return tuple(choices), tuple(as_text(label) for label in labels[: len(choices)])


def find_classes(
    rows: list[Row], columns: Columns, options: QuestionOptions
) -> tuple[tuple[str, ...], AnswerForm]:
    """Return the classes of a file without choices, and the form in which its labels name them."""
    if options.classes:
        classes = tuple(name.strip() for name in options.classes)
        if not all(classes) or len(set(map(fold, classes))) < len(classes):
            raise InputError("--classes must be different words, and none empty")
        return classes, options.answers
    labels = Counter(_answer(row, columns, ()) for row in rows)
    # A question whose choices were not found must not pass for a text to classify.
    if "" in labels or not (options.template or options.answer_column or columns.answer in LABEL):
        raise InputError(_no_choices(rows))
    commonest_spelling = {fold(label): label for label, _ in reversed(labels.most_common())}
    classes = tuple(commonest_spelling[key] for key in sorted(commonest_spelling))
    if not 2 <= len(classes) <= MAX_CHOICES:
        raise InputError(
            f"the column {columns.answer!r} has {len(classes)} different labels, and classification needs "
            f"2 to {MAX_CHOICES}; name the right column with --answer-column, or the classes with --classes"
        )
    if all(len(name) == 1 or name.isdigit() for name in classes):
        log.warning(
            "no choices were found, so the labels themselves are scored (%.60s); "
            "give their meanings with --classes, or name the choices with --choice-columns",
            ", ".join(classes),
        )
    table.warn_of_similar_labels(classes)
    return classes, "text"


def check_labelled_throughout(
    path: PathLike, rows: list[Row], columns: Columns, classes: Sequence[str]
) -> None:
    unlabelled = []
    for row in rows:
        with error_context(row.place):
            if not _answer(
                row, columns, _choices(row.cells, columns.choices)[0] if columns.choices else classes
            ):
                unlabelled.append(row.place)
    if len(unlabelled) == len(rows):
        log.warning("%s: no answers were found; if it has any, name them with --answer-column", path)
    elif unlabelled:
        raise InputError(
            f"{unlabelled[0]}: the answer is empty or a placeholder, though other rows have one; give all or "
            f"none"
        )


def _no_choices(rows: list[Row]) -> str:
    return (
        f"no choices among the columns {', '.join(column_names(rows)):.300}; call them A, B, C... or "
        "name them with --choice-columns, or, to classify texts, name the labels with --answer-column or "
        "give --classes"
    )


def _cell(row: Row, column: str | None) -> Any:
    return None if column is None else row.cells.get(column)


def column_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))
