"""The user's own questions: from a table's rows to items."""

from collections import Counter
from dataclasses import replace
from typing import Any

from haltwise.errors import InputError, located, log
from haltwise.storage import PathLike
from haltwise.tasks.choice.cells import Answer, listed_choices, positions, unnested
from haltwise.tasks.choice.columns import LABEL, Columns, find_columns, header_names, known
from haltwise.tasks.choice.item import LETTERS, MAX_CHOICES, Item, Template
from haltwise.tasks.choice.options import AnswerForm, QuestionOptions
from haltwise.tasks.table import GivenRows, Row, Source, read_table
from haltwise.tasks.values import as_difficulty, as_text, fold, warn_of_alike

_MAIN_TEXT = ("question", "text")  # a template's names for the text column, whatever the file calls it


def read_rows(path: Source, options: QuestionOptions, template: Template | None) -> list[Row]:
    names = dict.fromkeys([*header_names(options), *(template.fields if template else ())])
    return [Row(row.place, unnested(row.cells)) for row in read_table(path, columns=names)]


def new_items(source: Source, rows: list[Row], options: QuestionOptions, template: Template) -> list[Item]:
    """The items of a file whose template, and any classes, are settled already."""
    columns = find_columns(column_names(rows), options)
    if not columns.choices and not options.classes:
        raise InputError(_no_choices(rows))
    if isinstance(source, GivenRows):  # a program is told no marks, so its answers need not be understood
        columns = replace(columns, answer=None)
    return read_items(rows, columns, template, options.classes, options.answers)


def read_items(
    rows: list[Row], columns: Columns, template: Template, classes: tuple[str, ...], form: AnswerForm
) -> list[Item]:
    sources = _sources(template, columns, column_names(rows))
    answers = []
    for row in rows:
        with located(row.place):
            choices, labels = (classes, ()) if classes else _choices(row.cells, columns.choices)
            answers.append(Answer(row.place, as_text(_cell(row, columns.answer)), choices, labels))
    _warn_of_letters_out_of_order(answers)
    items: list[Item] = []
    places: dict[str, str] = {}
    for number, (row, answer, position) in enumerate(
        zip(rows, answers, positions(answers, form), strict=True)
    ):
        with located(row.place):
            fields = {name: as_text(row.cells.get(column)) for name, column in sources.items()}
            if not any(fields.values()):
                raise InputError(
                    f"the {' and '.join(sources.values())} is empty; fill it in or delete the row"
                )
            id_ = as_text(row.cells.get(columns.id)) if columns.id else str(number + 1)
            if not id_ or id_ in places:
                fault = f"{id_!r:.60} is also on {places[id_]}" if id_ else "is empty"
                raise InputError(
                    f"the id {fault}; give each row its own, or rename the column {columns.id!r}"
                )
            places[id_] = row.place
            difficulty = as_difficulty(_cell(row, columns.difficulty))
            if items and (difficulty is None) != (items[0].difficulty is None):
                raise InputError(f"only one of this and {rows[0].place} has a difficulty; give all or none")
            items.append(Item(fields, answer.choices, position, id_, difficulty))
    return items


def _warn_of_letters_out_of_order(answers: list[Answer]) -> None:
    for answer in answers:
        letters = [label.upper() for label in answer.labels]
        if letters != sorted(letters) and sorted(letters) == list(LETTERS[: len(letters)]):
            log.warning(
                "%s: the choices' letters are out of order; answers are read by them, but prompts and "
                "predictions letter the choices as they come",
                answer.place,
            )
            return


def _sources(template: Template, columns: Columns, present: list[str]) -> dict[str, str]:
    """The column behind each of the template's fields."""
    if not template.fields:
        raise InputError("the template names no column, so it asks nothing; put {question} in it")
    sources = {}
    for name in template.fields:
        if name in _MAIN_TEXT and columns.text and not set(_MAIN_TEXT) <= set(template.fields):
            sources[name] = columns.text
        elif name in _MAIN_TEXT and name not in present:
            raise InputError(f"no column {name!r} among {', '.join(present)}; name it with --text-column")
        else:
            with located("the template"):
                sources[name] = known(name, present)
    if columns.answer in sources.values():
        raise InputError(f"the template gives the answer away; take {{{columns.answer}}} out of it")
    return sources


def _choices(cells: dict[str, Any], columns: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A row's choices and their labels. A row with fewer choices than others leaves the last ones empty."""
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
    """The classes of a file without choices, and how its labels name them."""
    if options.classes:
        classes = tuple(name.strip() for name in options.classes)
        if not all(classes) or len(set(map(fold, classes))) < len(classes):
            raise InputError("--classes must be different words, and none empty")
        return classes, options.answers
    labels = Counter(as_text(_cell(row, columns.answer)) for row in rows)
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
    warn_of_alike(classes)
    return classes, "text"


def check_labelled_throughout(path: PathLike, rows: list[Row], columns: Columns) -> None:
    unlabelled = []
    for row in rows:
        with located(row.place):
            if not as_text(_cell(row, columns.answer)):
                unlabelled.append(row.place)
    if len(unlabelled) == len(rows):
        log.warning("%s: no answers were found; if it has any, name them with --answer-column", path)
    elif unlabelled:
        raise InputError(
            f"{unlabelled[0]}: the answer is empty, though other rows have one; give all or none"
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
