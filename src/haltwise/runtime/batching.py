"""Cut inputs into batches that are sized in tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batches:
    """Inputs in order of length, so that a model which pads has little to pad."""

    inputs: Any  # a list, or anything that an array of indices can index
    tokens: NDArray[np.int64]  # [N]
    most_tokens: int
    most_rows: int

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
            is_list = isinstance(self.inputs, list | tuple)
            yield rows, [self.inputs[row] for row in rows] if is_list else self.inputs[rows]
            start, spent = stop, ends[stop - 1]
