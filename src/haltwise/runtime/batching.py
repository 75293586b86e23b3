"""Cut inputs into batches that are sized in tokens."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from haltwise.errors import InputError


def check_indexable(inputs: Any) -> None:
    if type(inputs) is dict or not hasattr(inputs, "__getitem__"):
        raise InputError(
            "inputs must be a list, an array or a tensor with one entry for each row, not a "
            f"{type(inputs).__name__}; haltwise makes the batches itself"
        )


def pick(inputs: Any, rows: NDArray[np.int64]) -> Any:
    """These rows of a list, or of anything that an array of indices can index."""
    return [inputs[row] for row in rows] if isinstance(inputs, list | tuple) else inputs[rows]


@dataclass(frozen=True)
class Batches:
    """Inputs in order of length, so that a model which pads has little to pad."""

    inputs: Any  # as `pick` takes them
    tokens: NDArray[np.int64]  # [N]
    most_tokens: int
    most_rows: int

    @classmethod
    def sized(cls, inputs: Any, tokens: NDArray[np.int64], most_tokens: int, batch_size: int | None) -> Self:
        """In tokens, unless the user gave a `batch_size`, which counts rows."""
        if batch_size is None:
            return cls(inputs, tokens, most_tokens, sys.maxsize)
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        return cls(inputs, tokens, 2**62, batch_size)

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        """Each batch's rows and inputs. An input longer than `most_tokens` is a batch of its own."""
        order = self.tokens.argsort(kind="stable")
        ends = self.tokens[order].cumsum()
        start = spent = 0
        while start < len(order):
            fitting = int(ends.searchsorted(spent + self.most_tokens, side="right"))
            stop = min(max(fitting, start + 1), start + self.most_rows)
            rows = order[start:stop]
            yield rows, pick(self.inputs, rows)
            start, spent = stop, ends[stop - 1]
