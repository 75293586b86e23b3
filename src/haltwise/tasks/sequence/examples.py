"""Examples as padded arrays, and the alphabet that turns text into their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from haltwise.errors import InputError
from haltwise.settings import Settings

NO_TARGET = -1
MOST_TOKENS = 1024  # in one example; evaluation is iterative, so nesting has no limit of its own
MARKER = "="


@dataclass(frozen=True)
class Examples:
    tokens: NDArray[np.int32]  # [N, L], zero beyond each example's length
    lengths: NDArray[np.int64]  # [N]
    targets: NDArray[np.int32]  # [N, L]; the last token's is the answer
    difficulty: NDArray | None = None  # [N]

    @classmethod
    def from_lists(
        cls, sequences: Sequence[Sequence[int]], answers: Sequence[int], difficulty: NDArray | None = None
    ) -> Self:
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        present = np.arange(lengths.max(initial=0)) < lengths[:, None]
        tokens, targets = np.zeros(present.shape, np.int32), np.full(present.shape, NO_TARGET, np.int32)
        tokens[present] = [token for sequence in sequences for token in sequence]
        targets[np.arange(len(lengths)), lengths - 1] = answers
        return cls(tokens, lengths, targets, difficulty)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> "Examples":
        difficulty = None if self.difficulty is None else self.difficulty[rows]
        return Examples(self.tokens[rows], self.lengths[rows], self.targets[rows], difficulty)

    @property
    def answers(self) -> NDArray[np.int64]:
        return self.targets[np.arange(len(self)), self.lengths - 1].astype(np.int64)

    @property
    def ids(self) -> NDArray[np.int64]:
        """A hash of each example's tokens, so that equal examples have equal ids in any split."""
        ids = np.zeros(len(self), np.uint64)
        for position, column in enumerate(self.tokens.T):
            mixed = (ids ^ (ids >> 29)) * 0x9E3779B97F4A7C15 + column.astype(np.uint64) + 1
            ids = np.where(position < self.lengths, mixed, ids)
        return ids.view(np.int64)

    def answers_alone(self) -> "Examples":
        last = np.arange(self.tokens.shape[1]) == self.lengths[:, None] - 1
        return Examples(self.tokens, self.lengths, np.where(last, self.targets, NO_TARGET), self.difficulty)

    def followed_by(self, marker: int) -> "Examples":
        """With one more token, at which the answer is read."""
        tokens = np.pad(self.tokens, ((0, 0), (0, 1)))
        targets = np.pad(self.targets, ((0, 0), (0, 1)), constant_values=NO_TARGET)
        rows = np.arange(len(self))
        tokens[rows, self.lengths], targets[rows, self.lengths] = marker, self.answers
        return Examples(tokens, self.lengths + 1, targets, self.difficulty)


class Alphabet(Settings):
    """Each token's symbol. The first `classes` of them are the possible answers."""

    symbols: tuple[str, ...]
    classes: int = Field(ge=2)

    @model_validator(mode="after")
    def _has_its_classes(self) -> Self:
        if self.classes > len(self.symbols):
            raise ValueError(f"{self.classes} classes need as many symbols, not {len(self.symbols)}")
        return self

    @cached_property
    def token_of(self) -> dict[str, int]:
        return {symbol: token for token, symbol in enumerate(self.symbols)}

    def encode(self, symbols: Sequence[str]) -> list[int]:
        if not 1 <= len(symbols) <= MOST_TOKENS:
            raise InputError(f"an input has from 1 to {MOST_TOKENS:,} symbols, not {len(symbols):,}")
        try:
            return [self.token_of[symbol] for symbol in symbols]
        except KeyError as error:
            shown = self.symbols if len(self.symbols) <= 30 else (*self.symbols[:3], "…", *self.symbols[-5:])
            raise InputError(
                f"{error.args[0]!r:.40} is not among the model's symbols: {' '.join(shown)}"
            ) from None

    def answer(self, target: str | None) -> int:
        if target is None:
            return NO_TARGET
        if target not in self.token_of:
            target = target.removesuffix(".0")  # as a data frame saves a column of integers
        if self.token_of.get(target, self.classes) >= self.classes:
            raise InputError(f"the target {target!r:.40} is not among the model's {self.classes} answers")
        return self.token_of[target]
