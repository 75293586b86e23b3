"""Multi-label classification: a table in which each text has any number of labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.core.labels import Labels
from haltwise.tasks.base import Dataset
from haltwise.tasks.tables.cells import Row, as_label, as_list, fold, is_empty
from haltwise.tasks.tables.columns import NO_COLUMN, Columns, present_columns
from haltwise.tasks.tables.labels import Classes, listed_names, numbers_of
from haltwise.tasks.tables.reader import Table
from haltwise.tasks.texts import TextLayout, text_rows
from haltwise.utils.errors import InputError

SEPARATOR = "|"
NAMES = ("labels", "tags", "categories", "classes", "targets")  # of a column of lists
_MARKS = {"0": False, "false": False, "1": True, "true": True}


class LabelSets(Dataset):
    """Its labels are [N, labels], and 1 where a text has that one."""

    def answer(self, row: int, number: Any, mask: NDArray[np.bool_] | None = None) -> str:
        return SEPARATOR.join(name for name, has in zip(self.position_names, number, strict=True) if has == 1)


@dataclass(frozen=True, kw_only=True)
class LabelSetLayout(TextLayout):
    """The labels are listed in one column, or each has a column of 0 and 1."""

    def usual_names(self, role: str, present: list[str]) -> list:
        return [NAMES] * (role == "answer") + super().usual_names(role, present)

    def find(self, rows: list[Row], named: Columns) -> Columns:
        found = super().find(rows, named)
        if "answer" in found or named.get("answer") == NO_COLUMN:
            return found
        others = [name for name in present_columns(rows) if name and name not in found.values()]
        marked = [name for name in others if all(_mark(row.cells.get(name)) is not None for row in rows)]
        return found | {f"mark {name}": name for name in marked} if len(marked) > 1 else found

    def label(self, cell: Any) -> tuple[str, ...]:
        listed = as_list(cell)
        if listed is None:
            text = as_label(cell)
            separator = next((each for each in "|;," if each in text), None)
            listed = text.split(separator) if separator or re.fullmatch(r"[\d ]+", text) else [text]
        return tuple(filter(None, map(as_label, listed)))


def has_label_sets(table: Table) -> bool:
    """Whether a table that was read in this layout plainly has several labels for some text."""
    if _marked(table):
        return True
    cells: list[Any] = [row.cells.get(table.columns.get("answer", "")) for row in table.rows]
    sets = [*map(table.layout.label, cells)]
    singles = {each[0] for each in sets if len(each) == 1}
    # A comma may also be part of a class's name.
    return any(
        len(each) > 1
        and (
            as_list(cell) is not None
            or SEPARATOR in cell
            or not re.search(r"[^\d ,;]", cell)
            or singles.intersection(each)
        )
        for cell, each in zip(cells, sets, strict=True)
    )


def find_labels(table: Table) -> tuple[str, ...]:
    return _marked(table) or listed_names(table, _label_sets(table))


def from_table(table: Table, classes: Classes, given: Sequence[str] = ()) -> Dataset:
    """An empty cell is a text that has none of the labels."""
    data = replace(LabelSets(**vars(text_rows(table))), position_names=classes.names)
    if not _marked(table) and "answer" not in table.columns:
        return data
    marks = np.zeros((len(table), len(classes.names)), np.int64)
    for row, numbers in enumerate(numbers_of(table, _label_sets(table), classes, given)):
        marks[row, numbers] = 1
    return replace(data, labels=Labels(marks)) if marks.any() else data


def _label_sets(table: Table) -> list[tuple[str, ...]]:
    if marked := _marked(table):
        return [tuple(name for name in marked if _mark(row.cells.get(name))) for row in table.rows]
    sets = table.column("answer", table.layout.label)
    sizes = {len(each) for each in sets}
    is_marks = {label for each in sets for label in each} == {"0", "1"} and len(sizes) == 1 and min(sizes) > 1
    if is_marks and all(len(set(each)) == len(each) for each in sets):
        raise InputError(
            "these lists could be the labels 0 and 1, or a mark for each label; write their names"
        )
    return (
        [tuple(str(at) for at, mark in enumerate(each) if mark == "1") for each in sets] if is_marks else sets
    )


def _marked(table: Table) -> tuple[str, ...]:
    return tuple(name for role, name in table.columns.items() if role.startswith("mark "))


def _mark(cell: Any) -> bool | None:
    return None if is_empty(cell) or isinstance(cell, list | dict) else _MARKS.get(fold(as_label(cell)))
