"""Text classification: the user's table of texts or pairs, with or without labels, and its splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from scipy.cluster.hierarchy import DisjointSet

from haltwise.core.labels import Labels
from haltwise.tasks.base import Dataset, Task, seeded_order
from haltwise.tasks.multiple_choice.columns import choice_columns
from haltwise.tasks.options import TextOptions
from haltwise.tasks.tables.cells import Row, as_difficulty, fold
from haltwise.tasks.tables.columns import USUAL, Columns, Layout, present_columns
from haltwise.tasks.tables.labels import Classes, find_classes, read_labels
from haltwise.tasks.tables.reader import Table, read_table
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import UTF8, digest

Text = str | tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class TextLayout(Layout):
    """A text or a pair of texts on each row."""

    roles: tuple[str, ...] = ("text", "pair", *list(USUAL)[1:])

    def find(self, rows: list[Row], named: Columns) -> Columns:
        present = present_columns(rows)
        is_chosen = "text" in named or self.remembered.get("text") in present
        if not is_chosen and "pair" not in self.columns_among(present, named):
            choices = choice_columns(present)
            if choices:
                raise InputError(
                    f"has choices ({', '.join(choices)}), but a classifier needs the same classes for every "
                    "row; if it is one of texts to classify, name their column with --text-column"
                )
        return super().find(rows, named)


def from_table(table: Table, classes: Classes, given: Sequence[str] = ()) -> Dataset:
    """A table's texts, with their labels as these classes. `given` are the user's --classes."""
    table, numbers = read_labels(table, classes, given)
    texts = table.column("text")
    if "pair" in table.columns:
        texts = list(zip(texts, table.column("pair"), strict=True))
    ids = zip(table.column("id"), table.rows, strict=True)
    data = Dataset(
        inputs=texts,
        labels=Labels(None if numbers is None else np.array(numbers, np.int64), classes.names),
        ids=[own or f"{table.name}: {row.place}" for own, row in ids],
        texts=[text if isinstance(text, str) else " | ".join(text) for text in texts],
        source={"task": table.name},
    )
    if not table.analysed:
        return data
    difficulty = table.column("difficulty", as_difficulty)
    groups = _groups(texts, table.column("group"))
    return replace(data, difficulty=None if None in difficulty else difficulty, groups=groups)


def _groups(texts: Sequence[Text], given: Sequence[str]) -> list[str]:
    """Each row's group, by its text without regard to case and spacing, and by the column `group`."""
    keys = list(map(_key, texts))
    if not any(given):
        return keys
    joined = DisjointSet(keys)
    first_of: dict[str, str] = {}
    for key, group in zip(keys, given, strict=True):
        joined.merge(key, first_of.setdefault(group, key) if group else key)
    return [joined[key] for key in keys]


def _key(text: Text) -> str:
    return digest([*map(fold, [text] if isinstance(text, str) else text)])


def text_hashes(texts: Sequence[Text]) -> NDArray[np.int64]:
    """A 32-bit hash of each text, without regard to case and spacing."""
    return np.array([int(_key(text)[:8], 16) for text in texts], np.int64)


class Classification(Task):
    """A training file, from which validation rows are held out, and test rows too unless they have a file."""

    name: Literal["classification"] = "classification"
    path: str
    test: str | None = None
    text_column: str | None = None
    pair_column: str | None = None
    answer_column: str | None = None
    encoding: str = UTF8
    classes: tuple[str, ...] = ()  # in the order of the labels' numbers
    validation_examples: PositiveInt | None = None  # different texts, as are the next
    test_examples: PositiveInt | None = None
    seed: NonNegativeInt = 42  # of the split
    token_dropout: float = Field(0.0, ge=0, le=0.5)  # the chance that a token is left out of a training text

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
        return read_table(Path(self.path), TextLayout(), self)

    def read(self, names: tuple[str, ...] = ()) -> Dataset:
        """The training file's rows, before any are held out. `names` are the classes in the logits' order."""
        with error_context(self.table):
            classes = Classes(names or self.classes or find_classes(self.table))
            return from_table(self.table, classes, self.classes)

    def remembered(self, names: tuple[str, ...]) -> Classes:
        """These classes, with the labels that the training file gives them."""
        return Classes(names).as_written_in(self.table, self.classes)

    def dataset(self, split: str) -> Dataset:
        return self.splits(self.read(), np.empty(0, np.int64))[split]

    def splits(self, whole: Dataset, seen: NDArray[np.int64]) -> dict[str, Dataset]:
        """The training, validation and test rows. A group stays in one of them.

        `seen` has the hashes of texts that the model was trained on before, which are never held out.
        """
        split_of = self._deal(whole, np.isin(text_hashes(whole.inputs), seen))
        splits = {
            name: whole.take(np.flatnonzero(split_of == name)) for name in ("train", "validation", "test")
        }
        if self.test:
            splits["test"] = self._read_test(Path(self.test), whole.labels)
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

    def _read_test(self, path: Path, training: Labels) -> Dataset:
        columns = self.table.columns
        layout = TextLayout(remembered=columns)
        if self.text_column and "pair" not in columns:
            layout = replace(layout, roles=tuple(USUAL))
        is_labelled = training.numbers is not None
        options = TextOptions(
            answer_column=None if is_labelled else self.answer_column, encoding=self.encoding
        )
        table = read_table(path, layout, options)
        assert training.class_names
        with error_context(table):
            test = from_table(table, self.remembered(training.class_names))
        if (test.labels.numbers is not None, "pair" in table.columns) != (is_labelled, "pair" in columns):
            raise InputError(
                f"{path}: must have the columns that {self} has ({', '.join(columns.values())}), and labels "
                "only if that has them; or leave out --test, and test rows are held out"
            )
        return replace(test, ids=[f"test {each}" for each in test.ids])

    def _deal(self, data: Dataset, seen: NDArray[np.bool_]) -> NDArray:
        """Each row's split. A class that would have no training row gets one."""
        groups, of_row = np.unique(data.groups, return_inverse=True)
        order, is_seen = seeded_order(groups.tolist(), self.seed), np.bincount(of_row, seen) > 0
        rank = order[is_seen[order].argsort(kind="stable")].argsort()[of_row]
        held_out = np.cumsum([self.validation_examples or 0, 0 if self.test else self.test_examples or 0])
        if is_seen.any() and held_out[-1] > (new := np.count_nonzero(~is_seen)):
            held_out = held_out * new // held_out[-1]
        split_of = np.array(["validation", "test", "train"])[held_out.searchsorted(rank, side="right")]
        if (labels := data.labels.numbers) is not None:
            for missing in np.setdiff1d(labels, labels[split_of == "train"]):
                split_of[rank == rank[labels == missing].max()] = "train"
            counts = Counter(labels.tolist())
            for what, count in {
                "only one example, and so are trained but never validated": 1,
                "no example": 0,
            }.items():
                if rare := [name for number, name in enumerate(self.classes) if counts[number] == count]:
                    log.warning(
                        f"{self.path}: {len(rare):,} of the classes have {what}: {', '.join(rare):.200}"
                    )
        return split_of
