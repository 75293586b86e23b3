"""Keys and values for generation, allocated once, with a slot for each layer in each loop."""

import math

import numpy as np
import torch
from torch import Tensor

from haltwise.models.language import Network
from haltwise.models.language.attention import Rotation, additive_mask, attention
from haltwise.models.language.tokenizer import Ids

DEFAULT_ROWS = 64
DEFAULT_BYTES = 2**31  # on a CUDA device, half of what is free


def rows_that_fit(network: Network, length: int) -> int:
    """How many sequences of this length a batch takes by default."""
    weights = network.embeddings
    room = torch.cuda.mem_get_info(weights.device)[0] // 2 if weights.is_cuda else DEFAULT_BYTES
    each = network.slots * 2 * length * math.prod(network.entry_shape) * weights.element_size()
    return min(DEFAULT_ROWS, max(1, room // each))


class Cache:
    """A row's token at position p has its entries in column p, so nothing is padded on the left."""

    def __init__(self, network: Network, rows: int, length: int) -> None:
        self.rotary = network.rotary
        # Zeros, because attention multiplies even the entries that it masks.
        self.entries = network.embeddings.new_zeros(network.slots, 2, rows, length, *network.entry_shape)
        self.slots = [slot.unbind() for slot in self.entries]

    def move(self, source: int, target: int, length: int) -> None:
        self.entries[:, :, target, :length] = self.entries[:, :, source, :length]


class Window:
    """The context for `width` new tokens in each of some rows, which begin at the positions `starts`.

    A token sees its row's columns up to its own. What lies beyond, such as padding or a rejected
    draft, is overwritten before any token reaches it.
    """

    def __init__(self, cache: Cache, rows: Ids, starts: Ids, width: int = 1) -> None:
        self.cache, self.rows, self.starts = cache, rows, starts
        device, dtype = cache.entries.device, cache.entries.dtype
        self.positions = torch.from_numpy(starts[:, None] + np.arange(width)).to(device)
        self.rotate = Rotation(cache.rotary, self.positions, dtype)
        first, end = int(starts.min()), int(starts.max()) + width
        level, adjacent = first + width == end, rows[-1] - rows[0] + 1 == len(rows)
        # Slices, where they will do, copy nothing.
        self.seen = (slice(rows[0], rows[-1] + 1), slice(end))
        self.new: tuple = (self.seen[0], slice(first, end))
        if not (level and adjacent):
            self.new = (torch.from_numpy(rows[:, None]).to(device), self.positions)
        self.among_seen = None if adjacent else torch.from_numpy(rows - rows[0]).to(device)
        self.causal, self.mask = end == width > 1, None
        if not (self.causal or (level and width == 1)):
            self.mask = additive_mask(
                torch.arange(end, device=device) <= self.positions[:, None, :, None], dtype
            )

    def select(self, chosen: Ids) -> "Window":
        return Window(self.cache, self.rows[chosen], self.starts[chosen])

    def write(self, slot: int, keys: Tensor, values: Tensor) -> None:
        all_keys, all_values = self.cache.slots[slot]
        all_keys[self.new], all_values[self.new] = keys, values

    def attend(self, slot: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self.write(slot, keys, values)
        keys, values = (entries[self.seen] for entries in self.cache.slots[slot])
        if self.among_seen is not None:
            keys, values = keys.index_select(0, self.among_seen), values.index_select(0, self.among_seen)
        return attention(queries, keys, values, self.mask, causal=self.causal)

    def repeat(self, source: slice, targets: slice) -> None:
        entries, every = self.cache.entries, slice(None)
        deepest = entries[source, every, *self.new]
        entries[targets].unflatten(0, (-1, len(deepest)))[every, every, every, *self.new] = deepest
