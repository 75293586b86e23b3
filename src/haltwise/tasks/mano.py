"""MANO (Allen-Zhu, Physics of Language Models 4.1): prefix expressions in modular arithmetic."""

import re
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from haltwise.tasks.sequence import MARKER, NO_TARGET, Examples, SyntheticTask, Vocabulary
from haltwise.utils.errors import InputError

OPERATORS = ("+", "-", "*")

_AS_TYPED = str.maketrans("×−–", "*--")
_SYMBOL = re.compile(r"[0-9]+|\S")


class Mano(SyntheticTask):
    """Difficulty is the number of operations. `* + 1 2 4` is (1 + 2) × 4.

    A token's target is the value of the largest sub-expression that ends there. Where each token must have an
    answer, an operator's is itself.
    """

    difficulty_name: ClassVar[str] = "operations"

    name: Literal["mano"] = "mano"
    modulus: int = Field(23, ge=2, le=10_000)
    """The arithmetic is modulo this number."""
    difficulty: tuple[PositiveInt, PositiveInt] = (1, 10)

    def __str__(self) -> str:
        return f"MANO modulo {self.modulus}, {self.difficulty[0]} to {self.difficulty[1]} operations"

    def vocabulary(self) -> Vocabulary:
        classes = self.modulus + len(OPERATORS) * self.answers_at_each_token
        return Vocabulary(symbols=(*map(str, range(self.modulus)), *OPERATORS, MARKER), classes=classes)

    def length(self, difficulty: int) -> int:
        return 2 * difficulty + 1

    def draw(self, difficulty: NDArray[np.int64], rng: np.random.Generator) -> Examples:
        """All the trees at once. A node with k operations spans 2k + 1 tokens, which places its children."""
        shape = (self.length(int(difficulty.max())), len(difficulty))  # [L, N]: a position is contiguous
        operations = np.full(shape, -1, np.int32)  # in the sub-expression that starts here
        operations[0] = difficulty
        shares = rng.random(shape, np.float32)
        right = np.zeros(shape, np.int32)
        for start in range(shape[0] - 2):
            nodes = np.flatnonzero(operations[start] > 0)
            count = operations[start, nodes]
            left = (shares[start, nodes].astype(np.float64) * count).astype(np.int32)
            right[start, nodes] = start + 2 + 2 * left
            operations[start + 1, nodes] = left
            operations[right[start, nodes], nodes] = count - 1 - left

        values = rng.integers(self.modulus, size=shape, dtype=np.int32)
        operators = rng.integers(len(OPERATORS), size=shape, dtype=np.int32)
        tokens = np.where(operations > 0, self.modulus + operators, values) * (operations >= 0)
        targets = np.where(operations == 0, values, NO_TARGET)
        if self.answers_at_each_token:
            targets = np.where(operations > 0, tokens, targets)
        sizes = np.zeros(shape, np.int32)  # the operations behind each target
        # Right to left: children come before their parent, which overwrites the target that they share.
        for start in reversed(range(shape[0] - 2)):
            nodes = np.flatnonzero(operations[start] > 0)
            a, b = values[start + 1, nodes], values[right[start, nodes], nodes]
            values[start, nodes] = np.choose(operators[start, nodes], (a + b, a - b, a * b)) % self.modulus
            ends = start + 2 * operations[start, nodes], nodes
            targets[ends] = values[start, nodes]
            sizes[ends] = operations[start, nodes]
        return Examples(tokens.T.copy(), 2 * difficulty + 1, targets.T.copy(), difficulty, sizes.T)

    def read(self, text: str, vocabulary: Vocabulary) -> list[int]:
        symbols = _SYMBOL.findall(text.translate(_AS_TYPED))
        tokens = vocabulary.encode([symbol.lstrip("0") or "0" for symbol in symbols])
        wanted = 1  # the values that would complete the expression
        for place, token in enumerate(tokens, start=1):
            if not wanted:
                raise InputError(
                    f"the expression is complete before symbol {place}, {symbols[place - 1]!r}; "
                    "operators come first, as in + 1 2"
                )
            if token == vocabulary.token_of[MARKER]:
                raise InputError(f"{MARKER!r} may only end an expression")
            wanted += 1 if token >= self.modulus else -1
        if wanted:
            raise InputError(f"the expression lacks {wanted} value(s); each operator takes two, as in + 1 2")
        return tokens
