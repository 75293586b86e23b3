"""Text classification: the user's table of texts or pairs, with or without labels, and its splits."""

from collections import Counter
from collections.abc import Hashable, Sequence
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
from haltwise.tasks.options import TextColumns, TextOptions
from haltwise.tasks.tables.cells import Row, as_difficulty, fold
from haltwise.tasks.tables.columns import USUAL, Columns, Layout, present_columns
from haltwise.tasks.tables.labels import Classes, find_classes, read_labels
from haltwise.tasks.tables.reader import Table, read_table
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import digest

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
    data = replace(data, difficulty=None if None in difficulty else difficulty, groups=list(map(_key, texts)))
    return joined(data, table.column("group"))


def joined(data: Dataset, keys: Sequence[Hashable]) -> Dataset:
    """The rows, with one group for all that share a group or a key. An empty key joins nothing."""
    if not any(keys):
        return data
    groups = DisjointSet(data.groups)
    first_of: dict[Hashable, str] = {}
    for group, key in zip(data.groups, keys, strict=True):
        groups.merge(group, first_of.setdefault(key, group) if key else group)
    return replace(data, groups=[groups[group] for group in data.groups])


def _key(text: Text) -> str:
    return digest([*map(fold, [text] if isinstance(text, str) else text)])


def row_hashes(texts: Sequence[Text], tokens: Sequence[NDArray]) -> NDArray[np.int64]:
    """[N, 2]: 64-bit hashes of each text, without regard to case and spacing, and of its tokens."""
    keys = (_key(text) + digest(each.tobytes()) for text, each in zip(texts, tokens, strict=True))
    return np.frombuffer(bytes.fromhex("".join(keys)), ">i8").reshape(-1, 2).astype(np.int64)


def is_among(hashes: NDArray[np.int64], known: NDArray[np.int64]) -> NDArray[np.bool_]:
    """[N]: whether each row of `row_hashes` is known. Before 0.5.0 a model kept a text's first 32 bits."""
    of_text, of_tokens = hashes.T
    return np.isin(of_text, known) | np.isin(of_tokens, known) | np.isin((of_text >> 32) & 0xFFFFFFFF, known)


class Classification(TextColumns, Task):
    """A training file, from which validation rows are held out, and test rows too unless they have a file."""

    name: Literal["classification"] = "classification"
    path: str
    test: str | None = None
    validation_examples: PositiveInt | None = None  # different texts, as are the next
    test_examples: PositiveInt | None = None
    seed: NonNegativeInt = 42  # of the split
    copies: Literal["text", "tokens"] = "text"  # what rows share, to be kept in one split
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
        return self.splits(whole := self.read(), np.zeros(len(whole), bool))[split]

    def splits(self, whole: Dataset, seen: NDArray[np.bool_]) -> dict[str, Dataset]:
        """The training, validation and test rows. A group stays in one of them.

        `seen` marks the rows that the model was trained on before, which are never held out.
        """
        split_of = self._deal(whole, seen)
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

    def with_labels_from(self, column: str, names: tuple[str, ...]) -> list[Dataset]:
        """The rows of its files, with another column as their labels."""
        task = self.parse(self.model_dump() | {"answer_column": column})
        rows = task.read(names)
        return [rows, task._read_test(Path(self.test), rows.labels)] if self.test else [rows]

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
