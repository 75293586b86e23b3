"""The KV cache, and attention through it for tokens that are at different loops.

Tokens lie in one flat batch [N, 1, ...]: first those that are being decoded, then those of new prompts.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.inference.generation.in_place import InPlaceAttention
from haltwise.inference.scoring.tree import Tree
from haltwise.models.lm.attention import Rotation, attention
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids
from haltwise.utils.devices import free_memory

DEFAULT_ROWS = 64
DEFAULT_BYTES = 2**31  # on a CUDA device, half of what is free

Reader = Callable[[int, Tensor], Tensor]  # from a cache layer's index and the queries to attention's output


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
        self.network = network
        self.slots = slots
        self.length = length
        # It starts as zeros, because attention multiplies even masked values, and NaN would spread.
        self.kv = network.embeddings.new_zeros(network.cache_layers, slots, length, 2, *network.kv_shape)
        # Flat views from each layer on, so that one index can reach into the layers of later loops.
        self.sequences = [self.kv[layer:].flatten(0, 1) for layer in range(len(self.kv))]
        self.entries = [sequences.flatten(0, 1) for sequences in self.sequences]
        self.loop_stride = network.layers_per_loop * slots if network.is_looped else 0  # in sequences

    @property
    def reads_in_place(self) -> bool:
        return self.kv.is_cpu and self.kv.dtype == torch.float32

    def tensor(self, array: NDArray) -> Tensor:
        return torch.from_numpy(array).to(self.kv.device)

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
        self.cache = cache
        self.columns = positions
        self.rows = slots + ahead * cache.loop_stride
        self.readers: dict[int | None, Reader] = {}  # by window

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
        if window not in self.readers:
            self.readers[window] = self._reader(queries.shape[2], window)
        return self.readers[window](cache_index, queries)

    @cached_property
    def _entries(self) -> Tensor:
        return self.cache.tensor(self.rows * self.cache.length + self.columns)

    def _reader(self, heads: int, window: int | None) -> Reader:
        """Rows that lie side by side are a view of the cache. Others are read in place, or else copied."""
        cache = self.cache
        rows = self.rows.tolist()
        ends = self.columns.tolist()
        columns = slice(max(min(ends) + 1 - window, 0) if window else 0, max(ends) + 1)
        bias = None if min(ends) == max(ends) else self._bias(columns, window)
        are_adjacent = rows == list(range(rows[0], rows[0] + len(rows)))
        if cache.reads_in_place and not are_adjacent:
            entries = self.rows[:, None] * cache.length + np.arange(columns.start, columns.stop)
            bias = np.zeros(entries.shape, np.float32) if bias is None else bias
            in_place = InPlaceAttention(entries, bias, heads, cache.network.kv_shape[0])
            return lambda index, queries: in_place(queries, cache.entries[index])
        taken = slice(rows[0], rows[-1] + 1) if are_adjacent else cache.tensor(self.rows)
        mask = None if bias is None else cache.tensor(bias[:, None, None]).to(cache.kv.dtype)

        def read(index: int, queries: Tensor) -> Tensor:
            keys, values = cache.sequences[index][taken, columns].unbind(2)
            return attention(queries, keys, values, mask)

        return read

    def _bias(self, columns: slice, window: int | None) -> NDArray[np.float32]:
        """[N, L]: minus infinity at the columns that a token does not attend to."""
        distance = self.columns[:, None] - np.arange(columns.start, columns.stop)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        return np.where(hidden, np.float32(-np.inf), np.float32(0))


class PromptAttention:
    """The attention backend for whole prompts, which fills their slots. A shared prefix is computed once."""

    def __init__(self, cache: Cache, slots: Sequence[int], prompts: Sequence[Ids]) -> None:
        self.cache = cache
        self.tree = Tree(prompts, cache.network)
        self.ids = self.tree.ids.T
        self.positions = self.tree.positions.T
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
        self.parts = parts
        self.sizes = [len(part.positions) for part, _ in parts]
        self.positions = torch.cat([part.positions for part, _ in parts])
        self.rotate = Rotation(cache.network.rotary, self.positions, cache.kv.dtype)

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        inputs = zip(self.parts, *(each.split(self.sizes) for each in (queries, keys, values)), strict=True)
        return torch.cat(
            [part.attend(cache_index + offset, q, k, v, window) for (part, offset), q, k, v in inputs]
        )
