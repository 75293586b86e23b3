"""Parity: is the number of ones in a bit string odd?"""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from haltwise.tasks.sequence import MARKER, NO_TARGET, Examples, SyntheticTask, Vocabulary
from haltwise.utils.errors import InputError


class Parity(SyntheticTask):
    """Difficulty is the number of bits. With all targets, each bit predicts the parity so far."""

    difficulty_name: ClassVar[str] = "bits"

    name: Literal["parity"] = "parity"
    difficulty: tuple[PositiveInt, PositiveInt] = (1, 40)

    def __str__(self) -> str:
        return f"parity of {self.difficulty[0]} to {self.difficulty[1]} bits"

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(symbols=("0", "1", MARKER), classes=2)

    def length(self, difficulty: int) -> int:
        return difficulty

    def draw(self, difficulty: NDArray[np.int64], rng: np.random.Generator) -> Examples:
        present = np.arange(difficulty.max()) < difficulty[:, None]
        bits = rng.integers(2, size=present.shape, dtype=np.int32) * present
        targets = np.where(present, bits.cumsum(1, np.int32) % 2, NO_TARGET)
        return Examples(bits, difficulty, targets, difficulty, present.cumsum(1) * present)

    def read(self, text: str, vocabulary: Vocabulary) -> list[int]:
        if MARKER in text:
            raise InputError(f"{MARKER!r} may only end a bit string")
        return vocabulary.encode("".join(text.split()))
