"""Parity: is the number of ones in a bit string odd?"""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from haltwise.errors import InputError
from haltwise.tasks.sequence.examples import MARKER, NO_TARGET, Alphabet, Examples
from haltwise.tasks.sequence.generated import Generated


class Parity(Generated):
    """Difficulty is the number of bits. With all targets, each bit predicts the parity so far."""

    difficulty_name: ClassVar[str] = "bits"

    name: Literal["parity"] = "parity"
    difficulty: tuple[PositiveInt, PositiveInt] = (1, 40)

    def __str__(self) -> str:
        return f"parity of {self.difficulty[0]} to {self.difficulty[1]} bits"

    def alphabet(self) -> Alphabet:
        return Alphabet(symbols=("0", "1", MARKER), classes=2)

    def length(self, difficulty: int) -> int:
        return difficulty

    def draw(self, difficulty: NDArray[np.int64], rng: np.random.Generator) -> Examples:
        present = np.arange(difficulty.max()) < difficulty[:, None]
        bits = rng.integers(2, size=present.shape, dtype=np.int32) * present
        return Examples(
            bits, difficulty, np.where(present, bits.cumsum(1, np.int32) % 2, NO_TARGET), difficulty
        )

    def read(self, text: str, alphabet: Alphabet) -> list[int]:
        if MARKER in text:
            raise InputError(f"{MARKER!r} may only end a bit string")
        return alphabet.encode("".join(text.split()))
