"""The KV cache, and attention through it for tokens that are at different loops.

Tokens lie in one flat batch [N, 1, ...]: first those that are being decoded, then those of new prompts.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.inference.scoring.tree import Tree
from haltwise.models.lm.attention import Rotation, attention
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids
from haltwise.utils.devices import free_memory

DEFAULT_ROWS = 64
DEFAULT_BYTES = 2**31  # on a CUDA device, half of what is free
# Where the rows' keys and values are not side by side, they are copied together. On a CPU, a row that has
# more values than this in a layer is quicker to attend to where it lies.
MOST_COPIED_VALUES = 2**17


def rows_that_fit(network: Network, length: int) -> int:
    """Return the default batch size for sequences of this length, which the cache's memory limits."""
    weights = network.embeddings
    budget = free_memory(weights.device) // 2 if weights.is_cuda else DEFAULT_BYTES
    row_bytes = network.cache_layers * 2 * length * math.prod(network.kv_shape) * weights.element_size()
    return min(DEFAULT_ROWS, max(1, budget // row_bytes))


class Cache:
    """A preallocated KV cache with keys and values for every layer in every loop.

    `kv` is [cache layers, slots, length, 2, heads, head size]. A sequence has one slot, and its token at
    position p is in column p, so nothing is padded on the left.
    """

    def __init__(self, network: Network, slots: int, length: int) -> None:
        self.network, self.slots, self.length = network, slots, length
        # It starts as zeros, because attention multiplies even masked values, and NaN would spread.
        self.kv = network.embeddings.new_zeros(network.cache_layers, slots, length, 2, *network.kv_shape)
        # Flat views from each layer on, so that one index can reach into the layers of later loops.
        self.sequences = [self.kv[layer:].flatten(0, 1) for layer in range(len(self.kv))]
        self.entries = [sequences.flatten(0, 1) for sequences in self.sequences]
        self.loop_stride = network.layers_per_loop * slots if network.is_looped else 0  # in sequences
        self._gathered = self.kv.new_empty(0)

    def tensor(self, array: NDArray) -> Tensor:
        return torch.from_numpy(array).to(self.kv.device)

    def gather(self, cache_index: int, rows: Tensor, end: int) -> Tensor:
        """Copy these sequences together, into reused memory. Fresh pages cost a CPU more than the copy."""
        return torch.index_select(
            self.sequences[cache_index][:, :end], 0, rows, out=self._gathered.resize_(0)
        )

    def copy_to_later_loops(self, slots: Ids, positions: Ids, depths: Ids) -> None:
        """Give each token the keys and values of its last loop for the loops that it skipped."""
        tokens, skipped = np.nonzero(depths[:, None] <= np.arange(self.network.loops))
        loops = np.stack([depths[tokens] - 1, skipped])[..., None]  # the sources, then the targets
        sequences = (
            loops * self.loop_stride + np.arange(0, self.loop_stride, self.slots) + slots[tokens, None]
        )
        sources, targets = self.tensor((sequences * self.length + positions[tokens, None]).reshape(2, -1))
        self.entries[0].index_copy_(0, targets, self.entries[0].index_select(0, sources))


class TokenAttention:
    """The attention backend for one token in each of `slots`, which may repeat.

    `ahead` says by how many loops each token is ahead of the loop that the network is called with. A token
    attends to its slot's columns up to its own. Whatever lies beyond, such as a rejected draft or an earlier
    prompt, is overwritten before any token reaches it.
    """

    def __init__(self, cache: Cache, slots: Ids, positions: Ids, ahead: Ids | int = 0) -> None:
        self.cache, self.columns = cache, positions
        self.rows = slots + ahead * cache.loop_stride
        self.masks: dict[int | None, Tensor | None] = {}

    @cached_property
    def positions(self) -> Tensor:
        return self.cache.tensor(self.columns[:, None])

    @cached_property
    def rotate(self) -> Rotation:
        return Rotation(self.cache.network.rotary, self.positions, self.cache.kv.dtype)

    def write_kv(self, cache_index: int, keys: Tensor, values: Tensor) -> None:
        self.cache.entries[cache_index].index_copy_(0, self._entries, torch.cat([keys, values], 1))

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        self.write_kv(cache_index, keys, values)
        sequences, (rows, end) = self.cache.sequences[cache_index], self._reach
        if rows is None:
            each = zip(queries.split(1), self.rows.tolist(), (self.columns + 1).tolist(), strict=True)
            return torch.cat(
                [
                    attention(
                        query, *sequences[row : row + 1, max(stop - (window or stop), 0) : stop].unbind(2)
                    )
                    for query, row, stop in each
                ]
            )
        kv = sequences[rows, :end] if isinstance(rows, slice) else self.cache.gather(cache_index, rows, end)
        if window not in self.masks:
            self.masks[window] = self._mask(end, window)
        keys, values = kv.unbind(2)
        return attention(queries, keys, values, self.masks[window])

    @cached_property
    def _entries(self) -> Tensor:
        return self.cache.tensor(self.rows * self.cache.length + self.columns)

    @cached_property
    def _reach(self) -> tuple[slice | Tensor | None, int]:
        """How to take the rows together, or None to take them one by one; and the columns that they need."""
        rows, end, kv = self.rows.tolist(), max(self.columns.tolist()) + 1, self.cache.kv
        if rows == list(range(rows[0], rows[0] + len(rows))):
            return slice(rows[0], rows[-1] + 1), end
        is_large = kv.is_cpu and end * kv.stride(2) > MOST_COPIED_VALUES
        return None if is_large else self.cache.tensor(self.rows), end

    def _mask(self, end: int, window: int | None) -> Tensor | None:
        distance = self.columns[:, None, None, None] - np.arange(end)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        if not hidden.any():
            return None
        return self.cache.tensor(np.where(hidden, np.float32(-np.inf), np.float32(0))).to(self.cache.kv.dtype)


class PromptAttention:
    """The attention backend for whole prompts, which fills their slots. A shared prefix is computed once."""

    def __init__(self, cache: Cache, slots: Sequence[int], prompts: Sequence[Ids]) -> None:
        self.cache, self.tree = cache, Tree(prompts, cache.network)
        self.ids, self.positions = self.tree.ids.T, self.tree.positions.T
        self.rotate = Rotation(cache.network.rotary, self.positions, cache.kv.dtype)
        self.ends = cache.tensor(np.array([path[-1] for path in self.tree.paths]))
        self.nodes = cache.tensor(np.concatenate(self.tree.paths))
        columns = [
            slot * cache.length + np.arange(len(ids)) for slot, ids in zip(slots, prompts, strict=True)
        ]
        self.entries = cache.tensor(np.concatenate(columns))

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        kv = torch.cat([keys, values], 1).index_select(0, self.nodes)
        self.cache.entries[cache_index].index_copy_(0, self.entries, kv)
        queries, keys, values = (each.transpose(0, 1) for each in (queries, keys, values))
        return self.tree.attend(cache_index, queries, keys, values, window).transpose(0, 1)


class JointAttention:
    """The backend for several others' tokens in one batch, each with its offset in cache layers."""

    def __init__(self, cache: Cache, parts: Sequence[tuple[TokenAttention | PromptAttention, int]]) -> None:
        self.parts, self.sizes = parts, [len(part.positions) for part, _ in parts]
        self.positions = torch.cat([part.positions for part, _ in parts])
        self.rotate = Rotation(cache.network.rotary, self.positions, cache.kv.dtype)

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        inputs = zip(self.parts, *(each.split(self.sizes) for each in (queries, keys, values)), strict=True)
        return torch.cat(
            [part.attend(cache_index + offset, q, k, v, window) for (part, offset), q, k, v in inputs]
        )
