"""Parse the rows of a table of the user's questions into items."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from haltwise.tasks import table
from haltwise.tasks.multiple_choice.answers import (
    Answer,
    booleans_as_numbers,
    listed_choices,
    positions,
    warn_of_letters_out_of_order,
)
from haltwise.tasks.multiple_choice.columns import (
    ANSWER,
    LABEL,
    LISTED,
    TEXT,
    Columns,
    column_names,
    existing_column,
    find_columns,
)
from haltwise.tasks.multiple_choice.questions import MAX_CHOICES, AnswerForm, Item, QuestionOptions, Template
from haltwise.tasks.table import BOOLEANS, GivenRows, Row, Source, as_label, as_text, fold, placeholders
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import PathLike

_MAIN_TEXT = ("question", "text")  # a template's names for the text column, whatever the file calls it


def unnested(cells: dict[str, Any]) -> dict[str, Any]:
    """Flatten a row whose question holds its stem and choices, as in the files of ARC's authors."""
    question = cells.get("question")
    if isinstance(question, dict) and "stem" in question:
        return cells | {"question": question["stem"], "choices": question.get("choices")}
    return cells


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
        answers, form = booleans_as_numbers(answers, form)
    warn_of_letters_out_of_order(answers)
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
                sources[name] = existing_column(name, present)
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
