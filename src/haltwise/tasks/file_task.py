"""A sequence task from the user's table."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from haltwise.tasks.sequence import NO_TARGET, Examples, SequenceTask, Vocabulary
from haltwise.tasks.tables.cells import as_difficulty, as_label, checked, is_empty
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.labels import (
    Classes,
    describe_rows,
    label_numbers,
    missing_marks,
    read_labels,
    warn_of_similar_labels,
)
from haltwise.tasks.tables.reader import MOST_CLASSES, Table, read_table
from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import UTF8


def as_symbols(cell: Any) -> str:
    """A cell as text. Unlike a question, it may be any JSON value, such as a list of edges."""
    if is_empty(cell):
        return ""
    if isinstance(cell, float) and cell.is_integer():  # as a data frame saves a column of integers
        cell = int(cell)
    return checked(" ".join(map(str, cell)) if isinstance(cell, list) else str(cell).strip())


@dataclass(frozen=True, kw_only=True)
class SequenceLayout(Layout):
    """An input and a target, both made of symbols."""

    roles: tuple[str, ...] = ("text", "answer", "id", "difficulty")

    def label(self, cell: Any) -> str:
        return as_label(as_symbols(cell))


LAYOUT = SequenceLayout(own_names={"text": ("input",), "answer": ("target",)})


def from_table(
    table: Table, encode: Callable[[str], list[int]], vocabulary: Vocabulary
) -> tuple[Table, Examples]:
    """A table's rows, and those as examples for a trained model."""
    table, answers = read_labels(table, Classes(vocabulary.class_names, numbered=False))
    return table, _examples(table, encode, answers or [NO_TARGET] * len(table))


def _examples(table: Table, encode: Callable[[str], list[int]], answers: Iterable[int]) -> Examples:
    sequences = table.column("text", lambda cell: encode(as_symbols(cell)))
    difficulty = table.column("difficulty", as_difficulty) if table.analysed else []
    if all(each is None for each in difficulty):
        return Examples.from_lists(sequences, list(answers))
    if None in difficulty:
        raise InputError(f"{table.rows[difficulty.index(None)].place}: the difficulty is empty")
    return Examples.from_lists(sequences, list(answers), np.array(difficulty))


class FileTask(SequenceTask):
    """A table with the columns input, target and optionally difficulty. Equal inputs stay in one split."""

    named_answers: ClassVar[bool] = True

    name: Literal["file"] = "file"
    path: str
    """The data's file. For text, it may also be a folder."""
    text_column: str | None = None
    """The column of the inputs, where its name is not a usual one."""
    answer_column: str | None = None
    """The column of the labels, where its name is not a usual one."""
    encoding: str = UTF8
    """The encoding of your files, such as UTF-16 or cp1252."""
    symbols: Literal["words", "characters"] = "words"
    """Whether an input is split into tokens at spaces, or into `characters`."""
    held_out: float = Field(0.1, gt=0, lt=0.5)
    """The fraction of the rows for validation, and again for the test."""
    seed: NonNegativeInt = 42
    """Decides the splits."""

    def __str__(self) -> str:
        return f"the examples in {Path(self.path).name}"

    def describe(self) -> str:
        return describe_rows(self._table, self._targets)

    def vocabulary(self) -> Vocabulary:
        classes = sorted(set(self._targets), key=lambda name: (len(name), name))
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise InputError(
                f"{self.path}: a task has from 2 to {MOST_CLASSES:,} different targets, not {len(classes):,}"
            )
        warn_of_similar_labels(classes)
        inputs = self._table.column("text", as_symbols)
        others = {symbol for text in inputs for symbol in self._cut(text)} - set(classes)
        return Vocabulary(symbols=(*classes, *sorted(others)), classes=len(classes))

    @property
    def files(self) -> list[Path]:
        return [Path(self.path)]

    @property
    def longest(self) -> int:
        return int(self._examples.lengths.max())

    @property
    def mean_tokens(self) -> float:
        return float(self._examples.lengths.mean())

    def encode(self, text: str, vocabulary: Vocabulary) -> list[int]:
        return vocabulary.encode(self._cut(text))

    def split_seed(self, name: str) -> int:
        return self.seed

    def split(self, name: str) -> Examples:
        names = (*self.split_names, "train")
        if name not in names:
            raise unknown("split", name, names)
        distinct, which = np.unique(self._examples.ids, return_inverse=True)
        place = np.random.default_rng(self.seed).permutation(len(distinct))[which]
        held_out = math.ceil(self.held_out * len(distinct))
        if 2 * held_out >= len(distinct):
            raise InputError(
                f"{self.path}: {len(distinct)} different inputs are too few to make three splits"
            )
        return self._examples[np.flatnonzero((place // held_out).clip(max=2) == names.index(name))]

    def _cut(self, text: str) -> Sequence[str]:
        return text.split() if self.symbols == "words" else text.strip()

    @cached_property
    def _table(self) -> Table:
        table = read_table(Path(self.path), LAYOUT, self)
        with error_context(table):
            if not table.different_labels:
                raise InputError("there is no column named target; name it with task.answer_column")
            inputs = table.column("text", as_symbols)
            if self.symbols == "words" and all(len(text.split()) == 1 for text in inputs):
                raise InputError(
                    "every input is a single word; put spaces between symbols, or set task.symbols = "
                    '"characters"'
                )
        # A target is a symbol, such as -1, ? or None. Only among numbers is NA a missing one.
        labels = set(table.different_labels)
        marks = {mark for mark in missing_marks(labels) if any(map(str.isalpha, mark))}
        marks -= {label for label in labels if label.casefold() == "none"}
        if labels - marks != label_numbers(table).keys():
            marks = set()
        return table.leaving_out([label not in {"", *marks} for label in table.labels()], "target")

    @cached_property
    def _targets(self) -> list[str]:
        return self._table.column("answer", as_symbols)

    @cached_property
    def _examples(self) -> Examples:
        vocabulary = self.vocabulary()
        answers = map(vocabulary.answer, self._targets)
        with error_context(self.path):
            return _examples(self._table, lambda text: self.encode(text, vocabulary), answers)
