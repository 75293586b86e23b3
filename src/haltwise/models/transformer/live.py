"""Where the tokens of a batch of unequal sequences lie, so that no padding is ever stored.

The looped Transformer behind the model protocol, arranged so that an exit saves all that it can.

Only the last token of a sequence is read. So a step finishes its last layer for that token alone, and
leaves the context's share to the next step, which the rows that exit never take.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from haltwise.models.transformer.network import Layer, LoopedTransformer
from haltwise.utils.devices import CUDA_ATTENTION, Graphed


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


# With fewer tokens than this, launching the operations costs more than doing them, so a step is
# better taken whole: on a GPU, as one graph.
FEW_TOKENS = {"cpu": 64, "cuda": 2048, "mps": 2048}
MOST_ATTENDING_ROWS = 65_535  # CUDA's attention kernels cannot be launched on more


class Sequences(Protocol):
    @property
    def tokens(self) -> NDArray: ...  # [N, L], padded at the end
    @property
    def lengths(self) -> NDArray[np.int64]: ...


@dataclass
class State:
    layout: Layout
    context: Tensor  # [tokens - rows, D]
    attended: Tensor | None  # where given, `context` has yet to pass the last layer's `finish` with it
    last: Tensor  # [rows, D], finished
    embedded: tuple[Tensor, Tensor] | None  # of the context and the last tokens, where they are added again


class LiveTransformer:
    """Takes over `network`, whose layers' matrices it casts to `dtype`. All else stays in float32."""

    def __init__(
        self, network: LoopedTransformer, dtype: torch.dtype = torch.float32, *, compile: bool = False
    ) -> None:
        self.network, self.dtype = network.eval().requires_grad_(False), dtype
        self.loops, self.device = network.settings.loops, network.embedding.weight.device
        self.layers = list(network.each_layer())
        for module in network.layers.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)
        self.project = torch.compile(Layer.project, dynamic=True) if compile else Layer.project
        self.finish = torch.compile(Layer.finish, dynamic=True) if compile else Layer.finish
        self.graphed = Graphed(self._loop_on_grid, self.device) if self.device.type == "cuda" else None
        self.few_tokens = FEW_TOKENS[self.device.type]

    def start(self, inputs: Sequences) -> State:
        layout = Layout(inputs.lengths, self.device)
        tokens = inputs.tokens[:, : layout.longest].reshape(-1)[layout.cells]
        embedded = self.network.embed(layout.tensor(tokens), layout.tensor(layout.cells % layout.longest))
        context, last = embedded[: -layout.rows], embedded[-layout.rows :]
        return State(layout, context, None, last, (context, last) if self.network.settings.inject else None)

    def step(self, state: State, loop: int) -> State:
        layout, rows = state.layout, state.layout.rows
        with self._precision(), sdpa_kernel(CUDA_ATTENTION) if self.graphed else nullcontext():
            x = torch.cat((self._finished_context(state), state.last))
            if loop > 1 and state.embedded:
                x[:-rows] += state.embedded[0]
                x[-rows:] += state.embedded[1]
            if rows * layout.longest <= self.few_tokens:
                x = layout.to_flat(self._whole_loop(layout.to_grid(x)))
                return State(layout, x[:-rows], None, x[-rows:], state.embedded)
            for layer in self.layers[:-1]:
                x = self.finish(layer, x, self._attend(layer, x, layout))
            attended = self._attend(self.layers[-1], x, layout)
            last = self._leave_loop(x[-rows:], attended[-rows:])
        return State(layout, x[:-rows], attended[:-rows], last, state.embedded)

    def observe(self, state: State, fields: Collection[str]) -> dict[str, Tensor]:
        hidden = self.network.hidden(state.last)
        observation = {"hidden": hidden} if "hidden" in fields else {}
        if "logits" in fields:
            observation["logits"] = self.network.head(hidden)
        if "gate_logits" in fields and self.network.gate is not None:
            observation["gate_logits"] = self.network.gate(hidden)
        return observation

    def select(self, state: State, rows: Tensor) -> State:
        layout, context = state.layout.select(rows.numpy(force=True))
        return State(
            layout,
            state.context.index_select(0, context),
            None if state.attended is None else state.attended.index_select(0, context),
            state.last.index_select(0, rows),
            state.embedded
            and (state.embedded[0].index_select(0, context), state.embedded[1].index_select(0, rows)),
        )

    def merge(self, states: Sequence[State]) -> State:
        attended = [state.attended for state in states if state.attended is not None]
        all_unfinished = len(attended) == len(states)
        with self._precision():
            contexts = [
                state.context if all_unfinished else self._finished_context(state) for state in states
            ]
        embedded = [state.embedded for state in states if state.embedded]
        return State(
            Layout(np.concatenate([state.layout.lengths for state in states]), self.device),
            torch.cat(contexts),
            torch.cat(attended) if all_unfinished else None,
            torch.cat([state.last for state in states]),
            (torch.cat([pair[0] for pair in embedded]), torch.cat([pair[1] for pair in embedded]))
            if embedded
            else None,
        )

    def _precision(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def _attend(self, layer: Layer, x: Tensor, layout: Layout) -> Tensor:
        qkv, turns = layout.to_grid(self.project(layer, x)), self._turns(layout.longest)
        if layout.rows <= MOST_ATTENDING_ROWS:
            return layout.to_flat(layer.attend(qkv, turns, None))
        parts = [layer.attend(part, turns, None) for part in qkv.split(MOST_ATTENDING_ROWS)]
        return layout.to_flat(torch.cat(parts))

    def _leave_loop(self, x: Tensor, attended: Tensor) -> Tensor:
        return self.network.leave_loop(self.finish(self.layers[-1], x, attended))

    def _finished_context(self, state: State) -> Tensor:
        return state.context if state.attended is None else self._leave_loop(state.context, state.attended)

    def _whole_loop(self, grid: Tensor) -> Tensor:
        if self.graphed is None:
            return self._loop_on_grid(grid)
        # Sizes are rounded up, so that a few graphs serve every small batch.
        rows, length, _ = grid.shape
        spare_length = min(-length % 8, self.network.settings.block - length)
        padded = F.pad(grid, (0, 0, 0, spare_length, 0, (1 << (rows - 1).bit_length()) - rows))
        return self.graphed(padded)[:rows, :length].clone()

    def _loop_on_grid(self, grid: Tensor) -> Tensor:
        return self.network.loop(grid, self._turns(grid.shape[1]), None)

    def _turns(self, length: int) -> Tensor | None:
        return None if self.network.turns is None else self.network.turns[:length]
