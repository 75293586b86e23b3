"""An encoder's task: the user's table, with or without labels, and its splits."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from haltwise.core.tasks import TaskName
from haltwise.tasks import label_sets, queries, tags, texts
from haltwise.tasks.base import Dataset, Task, seeded_order
from haltwise.tasks.options import TextColumns, TextOptions
from haltwise.tasks.tables.columns import USUAL, Layout
from haltwise.tasks.tables.labels import Classes, find_classes
from haltwise.tasks.tables.reader import Table, read_table, sample_table
from haltwise.tasks.texts import TextLayout
from haltwise.utils.config import omitted
from haltwise.utils.errors import InputError, error_context, log


class Reader(NamedTuple):
    """How one of an encoder's tasks is read from a table."""

    layout: type[Layout]
    from_table: Callable[[Table, Classes, Sequence[str]], Dataset]
    find_classes: Callable[[Table], tuple[str, ...]] = find_classes
    is_plain_in: Callable[[Table], bool] | None = None  # whether a table's labels show that it is this task


READERS: dict[TaskName, Reader] = {
    "classification": Reader(TextLayout, texts.from_table),
    "tagging": Reader(tags.TagLayout, tags.from_table, tags.find_tags, tags.has_tags),
    "multi-label": Reader(
        label_sets.LabelSetLayout, label_sets.from_table, label_sets.find_labels, label_sets.has_label_sets
    ),
    "reranking": Reader(queries.QueryLayout, queries.from_table, lambda table: ()),
    "zero-shot": Reader(TextLayout, lambda table, *_: texts.text_rows(table), lambda table: ()),
}


class Classification(TextColumns, Task):
    """A training file, from which validation rows are held out, and test rows too unless they have a file."""

    name: Literal["classification"] = "classification"
    kind: TaskName = omitted("classification")
    """`classification`, `multi-label`, `tagging`, `reranking` or `zero-shot`. The data usually tells."""
    path: str
    test: str | None = None
    """A file of test rows, in place of held-out ones."""
    validation_examples: PositiveInt | None = None
    """The number of different texts to hold out for validation."""
    test_examples: PositiveInt | None = None
    """The number of different texts to hold out for the test."""
    seed: NonNegativeInt = 42
    """Decides the splits."""
    copies: Literal["text", "tokens"] = "text"
    """Texts stay in one split if they have the same `tokens`, or only if they have the same `text`."""
    token_dropout: float = Field(0.0, ge=0, le=0.5)
    """The chance that a token is left out of a training text."""

    @field_validator("classes")
    @classmethod
    def _are_classes(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(classes) == 1 or len(set(classes)) < len(classes):
            raise ValueError(f"give at least two names, all different, not {list(classes)!r:.80}")
        return classes

    def __str__(self) -> str:
        return Path(self.path).name

    @property
    def files(self) -> list[Path]:
        return [Path(path) for path in (self.path, self.test) if path]

    @cached_property
    def table(self) -> Table:
        return read_table(Path(self.path), self.reader.layout(), self)

    @property
    def reader(self) -> Reader:
        return READERS[self.kind]

    def plain_kind(self) -> TaskName:
        """The task that the file's labels show. Labels that are all among `classes` are single ones."""
        for kind, reader in READERS.items():
            if reader.is_plain_in is None:
                continue
            with suppress(InputError):  # it is not laid out for that task
                table = sample_table(Path(self.path), reader.layout(), self)
                if reader.is_plain_in(table) and not self._names_all(table):
                    return kind
        return "classification"

    def _names_all(self, table: Table) -> bool:
        cells = [row.cells.get(table.columns.get("answer", "")) for row in table.rows]
        return all(isinstance(cell, str) and cell.strip() in self.classes for cell in cells)

    def read(self, names: tuple[str, ...] = ()) -> Dataset:
        """The training file's rows, before any are held out. `names` are the classes in the logits' order."""
        with error_context(self.table):
            classes = Classes(names or self.classes or self.reader.find_classes(self.table))
            return self.reader.from_table(self.table, classes, self.classes)

    def remembered(self, names: tuple[str, ...]) -> Classes:
        """These classes, with the labels that the training file gives them."""
        if self.kind != "classification":
            return Classes(names, numbered=bool(self.classes) and self._has_numbers)
        return Classes(names).as_written_in(self.table, self.classes)

    @property
    def _has_numbers(self) -> bool:
        return all(label.isdecimal() for labels in self.table.different_labels for label in labels)

    def dataset(self, split: str) -> Dataset:
        whole = self.read()
        return self.splits(whole, np.zeros(len(whole), bool))[split]

    def splits(self, whole: Dataset, seen: NDArray[np.bool_]) -> dict[str, Dataset]:
        """The training, validation and test rows. A group stays in one of them.

        `seen` marks the rows that the model was trained on before, which are never held out.
        """
        split_of = self._deal(whole, seen)
        splits = {
            name: whole.take(np.flatnonzero(split_of == name)) for name in ("train", "validation", "test")
        }
        if self.test:
            splits["test"] = self._read_test(Path(self.test), whole)
        for name, rows in splits.items():
            if not len(rows):
                grouped = " (the column group keeps rows together)" if "group" in self.table.columns else ""
                raise InputError(
                    f"{self.path}: has too few different texts that are new to the model{grouped} to leave "
                    f"any {name} rows; add more"
                )
        return {
            name: replace(rows, source={"task": str(self), "split": name, "seed": self.seed})
            for name, rows in splits.items()
        }

    def with_labels_from(self, column: str, names: tuple[str, ...]) -> list[Dataset]:
        """The rows of its files, with another column as their labels."""
        task = self.parse(self.model_dump() | {"answer_column": column})
        rows = task.read(names)
        return [rows, task._read_test(Path(self.test), rows)] if self.test else [rows]

    def _read_test(self, path: Path, training: Dataset) -> Dataset:
        columns = self.table.columns
        layout = self.reader.layout(remembered=columns)
        if self.text_column and "pair" not in columns:
            layout = replace(layout, roles=tuple(USUAL))
        is_labelled = training.labels.numbers is not None
        options = TextOptions(
            answer_column=None if is_labelled else self.answer_column, encoding=self.encoding
        )
        table = read_table(path, layout, options)
        names = training.labels.class_names or training.position_names
        with error_context(table):
            test = self.reader.from_table(table, self.remembered(names), ())
        if (test.labels.numbers is not None, "pair" in table.columns) != (is_labelled, "pair" in columns):
            raise InputError(
                f"{path}: must have the columns that {self} has ({', '.join(columns.values())}), and labels "
                "only if that has them; or leave out --test, and test rows are held out"
            )
        return replace(test, ids=[f"test {each}" for each in test.ids])

    def _deal(self, data: Dataset, seen: NDArray[np.bool_]) -> NDArray:
        """Each row's split. A class that would have no training row gets one."""
        groups, of_row = np.unique(data.groups, return_inverse=True)
        order = seeded_order(groups.tolist(), self.seed)
        is_seen = np.bincount(of_row, seen) > 0
        rank = order[is_seen[order].argsort(kind="stable")].argsort()[of_row]
        held_out = np.cumsum([self.validation_examples or 0, 0 if self.test else self.test_examples or 0])
        new = np.count_nonzero(~is_seen)
        if is_seen.any() and held_out[-1] > new:
            held_out = held_out * new // held_out[-1]
        split_of = np.array(["validation", "test", "train"])[held_out.searchsorted(rank, side="right")]
        if (labels := data.labels.numbers) is not None and labels.ndim == 1:
            for missing in np.setdiff1d(labels, labels[split_of == "train"]):
                split_of[rank == rank[labels == missing].max()] = "train"
            self._warn_of_rare_classes(labels, data.labels.class_names or ())
        return split_of

    def _warn_of_rare_classes(self, labels: NDArray[np.int64], names: Sequence[str]) -> None:
        """`names` are in the logits' order, as the labels are, which need not be that of `classes`."""
        counts = Counter(labels.tolist())
        for count, what in (
            (1, "only one example, and so are trained but never validated"),
            (0, "no example"),
        ):
            if rare := [name for number, name in enumerate(names) if counts[number] == count]:
                log.warning(f"{self.path}: {len(rare):,} of the classes have {what}: {', '.join(rare):.200}")
