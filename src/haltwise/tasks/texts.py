"""A table of texts or pairs of texts, and the groups and hashes by which their copies are known."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from haltwise.core.labels import Labels
from haltwise.tasks.base import Dataset
from haltwise.tasks.multiple_choice.columns import choice_columns
from haltwise.tasks.tables.cells import Row, as_difficulty, fold
from haltwise.tasks.tables.columns import USUAL, Columns, Layout, present_columns
from haltwise.tasks.tables.labels import Classes, read_labels
from haltwise.tasks.tables.reader import Table
from haltwise.utils.errors import InputError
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
    labels = Labels(None if numbers is None else np.array(numbers, np.int64), classes.names)
    return replace(text_rows(table), labels=labels)


def text_rows(table: Table) -> Dataset:
    texts: list[Any] = table.column("text", table.layout.text)
    if "pair" in table.columns:
        texts = list(zip(texts, table.column("pair"), strict=True))
    ids = zip(table.column("id"), table.rows, strict=True)
    data = Dataset(
        inputs=texts,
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
