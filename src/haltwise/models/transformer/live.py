"""The looped Transformer behind the `LoopedModel` protocol, arranged so that early exit saves the most.

Only a sequence's last token is read. A step therefore finishes the last layer for that token alone, and
defers the tokens before it (the prefix) to the next step, which a row that exits never takes.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from haltwise.models.tokens import PaddedBatch
from haltwise.models.transformer.network import Layer, LoopedTransformer
from haltwise.utils.devices import Graphed, compiled


class PackedLayout:
    """The positions of the tokens of sequences of unequal length, stored without padding.

    The flat order is every sequence's prefix, then all the last tokens. Only attention needs rows. It gets
    a grid [rows, longest] that is padded on the right, where causal attention never reads.
    """

    def __init__(self, lengths: NDArray[np.int64], device: torch.device) -> None:
        self.lengths = lengths
        self.device = device
        self.rows = len(lengths)
        self.longest = int(lengths.max())

    @cached_property
    def flat_indices(self) -> NDArray[np.int64]:
        """The index of each packed token in the flattened grid."""
        if self.rows == 1:
            return np.arange(self.longest)
        prefix = np.flatnonzero(np.arange(self.longest) < self.lengths[:, None] - 1)
        return np.concatenate((prefix, np.arange(self.rows) * self.longest + self.lengths - 1))

    def to_grid(self, flat: Tensor) -> Tensor:
        """Pad packed tokens [tokens, D] to a grid [rows, longest, D]."""
        if self.rows > 1:
            flat = flat.index_select(0, self._indices[0])
        return flat.view(self.rows, self.longest, -1)

    def to_flat(self, grid: Tensor) -> Tensor:
        """Pack a grid [rows, longest, D] to tokens [tokens, D]."""
        return grid.flatten(0, 1).index_select(0, self._indices[1]) if self.rows > 1 else grid[0]

    def select(self, rows: NDArray[np.int64]) -> tuple["PackedLayout", Tensor]:
        """Return the layout of these rows, and the indices of their packed tokens."""
        kept = np.zeros(self.rows, bool)
        kept[rows] = True
        tokens = np.append(
            np.flatnonzero(kept.repeat(self.lengths - 1)), self.lengths.sum() - self.rows + rows
        )
        return PackedLayout(self.lengths[rows], self.device), self.tensor(tokens)

    def tensor(self, values: NDArray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=self.device.type == "cuda")

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        token_indices = np.zeros(self.rows * self.longest, np.int64)
        token_indices[self.flat_indices] = np.arange(len(self.flat_indices))
        return self.tensor(token_indices), self.tensor(self.flat_indices)


# Up to this many tokens, launching kernels costs more than running them. A step then runs the whole loop
# on the padded grid, which on a GPU is one CUDA graph.
FEW_TOKENS = {"cpu": 64, "cuda": 2048, "mps": 2048}
MAX_ATTENTION_ROWS = 65_535  # CUDA's attention kernels cannot be launched on more


@dataclass
class State:
    """The hidden states of a batch between two loops."""

    layout: PackedLayout
    prefix: Tensor  # [tokens - rows, D]
    attended: Tensor | None  # the last layer's attention output, while `prefix` still awaits its `finish`
    last: Tensor  # [rows, D], finished
    embedded: Tensor | None  # [tokens, D], kept only for input injection


class LiveTransformer:
    """A `LoopedModel` that casts the layers' matrices to `dtype` in place, and keeps the rest in float32."""

    def __init__(
        self, network: LoopedTransformer, dtype: torch.dtype = torch.float32, *, compile: bool = False
    ) -> None:
        self.network = network.eval().requires_grad_(False)
        self.dtype = dtype
        self.loops = network.settings.loops
        self.device = network.embedding.weight.device
        self.layers = list(network.each_layer())
        for module in network.layers.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)
        self.project = compiled(Layer.project, dynamic=True) if compile else Layer.project
        self.finish = compiled(Layer.finish, dynamic=True) if compile else Layer.finish
        self.graphed = Graphed(self._loop_on_grid, self.device) if self.device.type == "cuda" else None
        self.few_tokens = FEW_TOKENS[self.device.type]

    def start(self, inputs: PaddedBatch) -> State:
        layout = PackedLayout(inputs.lengths, self.device)
        tokens = inputs.tokens[:, : layout.longest].reshape(-1)[layout.flat_indices]
        embedded = self.network.embed(
            layout.tensor(tokens), layout.tensor(layout.flat_indices % layout.longest)
        )
        prefix, last = embedded[: -layout.rows], embedded[-layout.rows :]
        return State(layout, prefix, None, last, embedded if self.network.settings.inject else None)

    def step(self, state: State, loop: int) -> State:
        layout = state.layout
        rows = state.layout.rows
        with self._precision():
            x = torch.cat((self._finished_prefix(state), state.last))
            if loop > 1 and state.embedded is not None:
                x += state.embedded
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
        layout, tokens = state.layout.select(rows.numpy(force=True))
        prefix = tokens[: -layout.rows]
        attended = None if state.attended is None else state.attended.index_select(0, prefix)
        embedded = None if state.embedded is None else state.embedded.index_select(0, tokens)
        last = state.last.index_select(0, rows)
        return State(layout, state.prefix.index_select(0, prefix), attended, last, embedded)

    def merge(self, states: Sequence[State]) -> State:
        attended = [state.attended for state in states if state.attended is not None]
        deferred = len(attended) == len(states)  # otherwise all prefixes are finished now
        with self._precision():
            prefixes = [state.prefix if deferred else self._finished_prefix(state) for state in states]
        halves = [s.embedded.tensor_split([len(s.prefix)]) for s in states if s.embedded is not None]
        return State(
            PackedLayout(np.concatenate([state.layout.lengths for state in states]), self.device),
            torch.cat(prefixes),
            torch.cat(attended) if deferred else None,
            torch.cat([state.last for state in states]),
            torch.cat([half[index] for index in (0, 1) for half in halves]) if halves else None,
        )

    def _precision(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def _attend(self, layer: Layer, x: Tensor, layout: PackedLayout) -> Tensor:
        qkv = layout.to_grid(self.project(layer, x))
        rope_cos_sin = self._rope_table(layout.longest)
        if layout.rows <= MAX_ATTENTION_ROWS:
            return layout.to_flat(layer.attend(qkv, rope_cos_sin, None))
        parts = [layer.attend(part, rope_cos_sin, None) for part in qkv.split(MAX_ATTENTION_ROWS)]
        return layout.to_flat(torch.cat(parts))

    def _leave_loop(self, x: Tensor, attended: Tensor) -> Tensor:
        return self.network.leave_loop(self.finish(self.layers[-1], x, attended))

    def _finished_prefix(self, state: State) -> Tensor:
        return state.prefix if state.attended is None else self._leave_loop(state.prefix, state.attended)

    def _whole_loop(self, grid: Tensor) -> Tensor:
        if self.graphed is None:
            return self._loop_on_grid(grid)
        # Sizes are rounded up, so that a few graphs serve every small batch.
        rows, length, _ = grid.shape
        extra_length = min(-length % 8, self.network.settings.block - length)
        padded = F.pad(grid, (0, 0, 0, extra_length, 0, (1 << (rows - 1).bit_length()) - rows))
        return self.graphed(padded)[:rows, :length].clone()

    def _loop_on_grid(self, grid: Tensor) -> Tensor:
        return self.network.loop(grid, self._rope_table(grid.shape[1]), None)

    def _rope_table(self, length: int) -> Tensor | None:
        return None if self.network.rope_cos_sin is None else self.network.rope_cos_sin[:length]
