"""Token classification: a table of texts, or of lists of words with a tag for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.core.entities import OUTSIDE, entity_type
from haltwise.core.labels import Labels
from haltwise.core.losses import NO_LABEL
from haltwise.tasks.base import Dataset
from haltwise.tasks.tables.cells import Row, as_label, as_list, as_text
from haltwise.tasks.tables.columns import USUAL, Columns, Layout
from haltwise.tasks.tables.delimited import Headings
from haltwise.tasks.tables.labels import Classes, listed_names, numbers_of
from haltwise.tasks.tables.reader import Table
from haltwise.tasks.texts import TextLayout, text_rows
from haltwise.utils.errors import InputError

_NAMES = {"text": ("tokens", "words"), "answer": ("ner_tags", "tags", "labels", "ner", "word_labels")}


@dataclass(frozen=True, kw_only=True)
class TagLayout(TextLayout):
    """Words and tags are lists, or have spaces between them."""

    roles: tuple[str, ...] = tuple(USUAL)

    def headings(self, named: Columns) -> Headings:
        return Layout(own_names=_NAMES).headings(named)

    def usual_names(self, role: str, present: list[str]) -> list:
        return [_NAMES.get(role, ()), *super().usual_names(role, present)]

    def text(self, cell: Any) -> str:
        words = as_list(cell)
        return as_text(cell) if words is None else " ".join(filter(None, map(as_text, words)))

    def label(self, cell: Any) -> tuple[str, ...]:
        tags = as_list(cell)
        return tuple(map(as_label, as_text(cell).replace(",", " ").split() if tags is None else tags))

    def lacks_input(self, row: Row, columns: Columns) -> bool:
        return not self.text(row.cells.get(columns["text"]))


def has_tags(table: Table) -> bool:
    """Whether a table that was read in this layout has a tag for each word of nearly every text."""
    if "answer" not in table.columns:
        return False
    pairs = list(zip(table.column("text", _words), table.column("answer", table.layout.label), strict=True))
    is_listed = any(as_list(row.cells.get(table.columns["answer"])) is not None for row in table.rows)
    if not is_listed and not any(OUTSIDE in tags for _, tags in pairs):
        return False  # a class's name may have as many words as its text
    return sum(1 < len(words) == len(tags) for words, tags in pairs) > 0.5 * len(pairs)


def find_tags(table: Table) -> tuple[str, ...]:
    names = listed_names(table, table.column("answer", table.layout.label))
    if all(name.isdecimal() for name in names):
        raise InputError(
            "the tags are numbers, which do not say where an entity begins; name them with --classes"
        )
    return with_continuations(names)


def with_continuations(names: Sequence[str]) -> tuple[str, ...]:
    """With an I- tag for each B- tag, which the later tokens of a word need."""
    return tuple(dict.fromkeys([*names, *map(_continued, names)]))


def from_table(table: Table, classes: Classes, given: Sequence[str] = ()) -> Dataset:
    """Its labels are [N, words], for the words of each text as `str.split` gives them."""
    data = replace(text_rows(table), labels=Labels(None, classes.names))
    if "answer" not in table.columns:
        return data
    tags = numbers_of(table, table.column("answer", table.layout.label), classes, given)
    rows = []
    for row, words, numbers in zip(table.rows, table.column("text", _words), tags, strict=True):
        if len(words) != len(numbers):
            raise InputError(f"{row.place}: has {len(words)} words, but {len(numbers)} tags")
        rows.append(repeat_tags(numbers, [len(word.split()) for word in words], classes.names))
    return replace(data, labels=Labels(as_matrix(rows), classes.names))


def repeat_tags(numbers: Any, counts: Any, names: tuple[str, ...]) -> NDArray[np.int64]:
    """Each tag over that many pieces, of which the later ones continue its entity."""
    later = np.array(
        [names.index(_continued(name)) if _continued(name) in names else n for n, name in enumerate(names)]
    )
    tags = np.repeat(np.asarray(numbers, np.int64), counts)
    is_first = np.diff(np.repeat(np.arange(len(counts)), counts), prepend=-1) > 0
    return np.where(is_first, tags, later[tags])


def as_matrix(rows: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    matrix = np.full((len(rows), max(map(len, rows))), NO_LABEL)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return matrix


def _continued(tag: str) -> str:
    return f"I-{entity_type(tag)}" if tag.startswith("B-") else tag


def _words(cell: Any) -> list[str]:
    words = as_list(cell)
    return as_text(cell).split() if words is None else [*map(as_text, words)]
