"""Parse the rows of a table of the user's questions into items."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from haltwise.tasks.multiple_choice.answers import Answer, is_letter, listed_choices, positions
from haltwise.tasks.multiple_choice.questions import MAX_CHOICES, Item, Template
from haltwise.tasks.options import AnswerForm
from haltwise.tasks.tables import labels
from haltwise.tasks.tables.cells import Row, as_difficulty, as_label, as_text, fold
from haltwise.tasks.tables.columns import CATEGORIES, existing_column, present_columns, unread_text
from haltwise.tasks.tables.labels import NO_CLASS, Classes
from haltwise.tasks.tables.reader import Table
from haltwise.utils.errors import InputError, error_context, log

_MAIN_TEXT = ("question", "text")  # a template's names for the text column, whatever the file calls it


def unnested(row: Row) -> Row:
    """Flatten a row whose question holds its stem and choices, as in the files of ARC's authors."""
    question = row.cells.get("question")
    if isinstance(question, dict) and "stem" in question:
        return Row(row.place, row.cells | {"question": question["stem"], "choices": question.get("choices")})
    return row


def with_rows_unnested(table: Table) -> Table:
    return replace(table, rows=[*map(unnested, table.rows)])


def check_all_text_is_read(table: Table, choices: Sequence[str], template: Template) -> None:
    """Refuse a column that the question may be about, such as a passage, if the prompt lacks it."""
    read = [*_sources(template, table).values(), *choices, *table.columns.values()]
    if name := unread_text(table.rows, read):
        raise InputError(
            f"the column {name!r} holds text that is not in the prompt. For the model to read it, give a "
            f"template such as --template '{{{name}}}\\nQuestion: {{question}}\\nAnswer:'. To leave it out, "
            f"give --text-column {table.columns.get('text')}"
        )


def parse_items(
    table: Table, choices: tuple[str, ...], template: Template, classes: tuple[str, ...], form: AnswerForm
) -> list[Item]:
    """A table's questions, whose choices are in these columns, or else are the `classes`."""
    if not choices and not classes:
        raise InputError(_no_choices(table))
    sources = _sources(template, table)
    table, answers = _answers(table, choices, classes, form)
    difficulties = table.column("difficulty", as_difficulty) if table.analysed else [None] * len(table)
    items: list[Item] = []
    for row, id_, difficulty, (own, position) in zip(
        table.rows, _ids(table), difficulties, answers, strict=True
    ):
        with error_context(row.place):
            fields = {name: as_text(row.cells.get(column)) for name, column in sources.items()}
            if not any(fields.values()):
                empty = " and ".join(sources.values())
                raise InputError(f"the {empty} is empty; fill it in or delete the row")
            if (difficulty is None) != (difficulties[0] is None):
                raise InputError(
                    f"this row and {table.rows[0].place} must both have a difficulty, or neither"
                )
            items.append(Item(fields, own, position, id_, difficulty))
    return items


def classes_to_score(table: Table, given: Sequence[str], *, is_asked_for: bool) -> tuple[str, ...]:
    """The classes of a file without choices. `is_asked_for` if the user's options show that it has none."""
    if given:
        classes = tuple(name.strip() for name in given)
        if not all(classes) or len(set(map(fold, classes))) < len(classes):
            raise InputError("--classes must be different words, and none empty")
        return classes
    # A question whose choices were not found must not pass for a text to classify.
    is_classification = is_asked_for or table.columns.get("answer") in ("label", *CATEGORIES)
    if not (is_classification and labels.has_labels(table)):
        raise InputError(_no_choices(table))
    counts = Counter(table.labels())
    commonest = {fold(label): label for label, _ in reversed(counts.most_common()) if label}
    found = labels.find_classes(replace(table, different_labels=tuple(commonest.values())))
    classes = table.class_names or tuple(sorted(found, key=fold))
    if len(classes) > MAX_CHOICES:
        raise InputError(
            f"the column {table.columns['answer']!r} has {len(classes)} different labels, and classification "
            f"needs 2 to {MAX_CHOICES}; name the right column with --answer-column"
        )
    if all(len(name) == 1 or name.isdigit() for name in classes):
        log.warning(
            "no choices were found, so the labels themselves are scored (%.60s); "
            "give their meanings with --classes, or name the choices with --choice-columns",
            ", ".join(classes),
        )
    return classes


def _answers(
    table: Table, columns: tuple[str, ...], classes: tuple[str, ...], form: AnswerForm
) -> tuple[Table, list[tuple[tuple[str, ...], int | None]]]:
    """The rows, with each one's choices and its answer's index. Analysis leaves out one that has none."""
    are_letters = all(map(is_letter, table.different_labels))
    are_named = Classes(classes).by_name(table.different_labels)
    if classes and form == "auto" and (are_named or not are_letters):
        table, numbers = labels.read_labels(table, Classes(classes), classes)
        numbers = numbers or [NO_CLASS] * len(table)
        return table, [(classes, None if number == NO_CLASS else number) for number in numbers]
    answers = []
    for row in table.rows:
        with error_context(row.place):
            choices, keys = (classes, ()) if classes else _choices(row.cells, columns)
            cell = row.cells.get(table.columns.get("answer", ""))
            is_missing = labels.missing_marks([as_label(cell)]) - {*map(as_label, choices)}
            answers.append(Answer(row.place, "" if is_missing else as_text(cell), choices, keys))
    if table.class_names and form == "auto":
        form = "from-0"
    if table.analysed and any(answer.given for answer in answers):
        table = table.leaving_out([bool(answer.given) for answer in answers], "answer")
        answers = [answer for answer in answers if answer.given]
    return table, list(zip([answer.choices for answer in answers], positions(answers, form), strict=True))


def _ids(table: Table) -> list[str]:
    """Each row's id, or else its number. Analysis needs them to differ."""
    if "id" not in table.columns:
        return [str(number) for number in range(1, len(table) + 1)]
    ids = table.column("id")
    places: dict[str, str] = {}
    for row, id_ in zip(table.rows, ids, strict=True) if table.analysed else ():
        if not id_ or id_ in places:
            fault = f"{id_!r:.60} is also on {places[id_]}" if id_ else "is empty"
            raise InputError(
                f"{row.place}: the id {fault}; give each row its own, or rename the column "
                f"{table.columns['id']!r}"
            )
        places[id_] = row.place
    return ids


def _sources(template: Template, table: Table) -> dict[str, str]:
    """Return the column that fills each of the template's fields."""
    if not template.fields:
        raise InputError("the template names no column, so all prompts would be equal; put {question} in it")
    present = present_columns(table.rows)
    sources = {}
    for name in template.fields:
        if name in _MAIN_TEXT and "text" in table.columns and not set(_MAIN_TEXT) <= set(template.fields):
            sources[name] = table.columns["text"]
        elif name in _MAIN_TEXT and name not in present:
            raise InputError(f"no column {name!r} among {', '.join(present)}; name it with --text-column")
        else:
            with error_context("the template"):
                sources[name] = existing_column(name, present)
    if table.columns.get("answer") in sources.values():
        raise InputError(f"the template gives the answer away; take {{{table.columns['answer']}}} out of it")
    return sources


def _choices(cells: dict[str, Any], columns: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a row's choices and their labels. A row with fewer choices leaves its last columns empty."""
    found = [cells.get(column) for column in columns]
    listed, keys = listed_choices(found[0]) if len(columns) == 1 else (found, [])
    choices = [as_text(choice) for choice in listed]
    while choices and not choices[-1]:
        choices.pop()
    if "" in choices:
        raise InputError(f"choice {choices.index('') + 1} is empty, though a later one is not; fill it in")
    if len(choices) < 2:
        raise InputError(f"a question needs at least 2 choices, not {len(choices)}")
    return tuple(choices), tuple(as_text(key) for key in keys[: len(choices)])


def _no_choices(table: Table) -> str:
    return (
        f"no choices among the columns {', '.join(present_columns(table.rows)):.300}; call them A, B, C... "
        "or name them with --choice-columns, or, to classify texts, name the labels with --answer-column or "
        "give --classes"
    )
