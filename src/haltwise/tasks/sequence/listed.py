"""The user's own task: a table with the columns input, target and, if wanted, difficulty."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from haltwise.errors import InputError, located, unknown
from haltwise.settings import Settings
from haltwise.tasks.sequence.examples import Alphabet, Examples
from haltwise.tasks.sequence.order import Stream, shuffled_passes
from haltwise.tasks.sequence.rows import Input, read_inputs, to_examples
from haltwise.tasks.values import warn_of_alike

MOST_CLASSES = 10_000


class Listed(Settings):
    """The rows are split by seed, and equal inputs stay in one split."""

    difficulty_name: ClassVar[str] = "difficulty"
    split_names: ClassVar[tuple[str, ...]] = ("validation", "test")

    name: Literal["file"] = "file"
    path: str
    symbols: Literal["words", "characters"] = "words"
    held_out: float = Field(0.1, gt=0, lt=0.5)  # the share for validation, and again for test
    seed: NonNegativeInt = 42

    def __str__(self) -> str:
        return f"the examples in {Path(self.path).name}"

    def alphabet(self) -> Alphabet:
        classes = sorted({row.target for row in self._rows if row.target}, key=lambda name: (len(name), name))
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise InputError(
                f"{self.path}: a task has from 2 to {MOST_CLASSES:,} different targets, not {len(classes):,}"
            )
        others = {symbol for row in self._rows for symbol in self._cut(row.text)} - set(classes)
        return Alphabet(symbols=(*classes, *sorted(others)), classes=len(classes))

    @property
    def longest(self) -> int:
        return int(self._examples.lengths.max())

    @property
    def mean_tokens(self) -> float:
        return float(self._examples.lengths.mean())

    def encode(self, text: str, alphabet: Alphabet) -> list[int]:
        return alphabet.encode(self._cut(text))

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

    def stream(self, size: int, seed: int) -> Stream:
        return shuffled_passes(self.split("train"), size, seed)

    def _cut(self, text: str) -> Sequence[str]:
        return text.split() if self.symbols == "words" else text.strip()

    @cached_property
    def _rows(self) -> list[Input]:
        rows = read_inputs(self.path)
        if rows[0].target is None:
            raise InputError(f"{self.path}: there is no column named target")
        if self.symbols == "words" and all(len(row.text.split()) == 1 for row in rows):
            raise InputError(
                f"{self.path}: every input is a single word; put spaces between symbols, "
                'or set task.symbols = "characters"'
            )
        warn_of_alike(sorted({row.target for row in rows if row.target}))
        return rows

    @cached_property
    def _examples(self) -> Examples:
        alphabet = self.alphabet()
        with located(self.path):
            return to_examples(self._rows, lambda text: self.encode(text, alphabet), alphabet)
