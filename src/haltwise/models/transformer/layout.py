"""Where the tokens of a batch of unequal sequences lie, so that no padding is ever stored."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Layout:
    """Tokens are flat: every sequence's context (all but its last token), then all the last tokens.

    Only attention needs rows, and gets them as a grid [rows, longest] with the spare cells at the end
    of each row, where causal attention never looks.
    """

    def __init__(self, lengths: NDArray[np.int64], device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.rows, self.longest = len(lengths), int(lengths.max())

    @cached_property
    def cells(self) -> NDArray[np.int64]:
        """Each flat token's cell in the grid."""
        if self.rows == 1:
            return np.arange(self.longest)
        context = np.flatnonzero(np.arange(self.longest) < self.lengths[:, None] - 1)
        return np.concatenate((context, np.arange(self.rows) * self.longest + self.lengths - 1))

    def to_grid(self, flat: Tensor) -> Tensor:
        """[tokens, D] to [rows, longest, D]."""
        if self.rows > 1:
            flat = flat.index_select(0, self._indices[0])
        return flat.view(self.rows, self.longest, -1)

    def to_flat(self, grid: Tensor) -> Tensor:
        """[rows, longest, D] to [tokens, D]."""
        return grid.flatten(0, 1).index_select(0, self._indices[1]) if self.rows > 1 else grid[0]

    def select(self, rows: NDArray[np.int64]) -> tuple["Layout", Tensor]:
        """These rows' layout, and which context tokens are theirs."""
        kept = np.zeros(self.rows, bool)
        kept[rows] = True
        return Layout(self.lengths[rows], self.device), self.tensor(
            np.flatnonzero(kept.repeat(self.lengths - 1))
        )

    def tensor(self, values: NDArray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=self.device.type == "cuda")

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        token_in_cell = np.zeros(self.rows * self.longest, np.int64)
        token_in_cell[self.cells] = np.arange(len(self.cells))
        return self.tensor(token_in_cell), self.tensor(self.cells)
