"""Keys and values for generation, allocated once, with a slot for each layer in each loop.

Run a batch's next tokens through the cache, each only as deep as the policy asks.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from haltwise.core.readouts import SignalTracker, should_stop
from haltwise.inference.engine import LivePolicy
from haltwise.models.lm.attention import Rotation, additive_mask, attention
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids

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


PROMPT_TOKENS = 2048  # read at a time, padding included


class Decoder:
    """The methods work on the cache's first rows, as many as they are given tokens for."""

    def __init__(self, network: Network, rows: int, length: int) -> None:
        self.network, self.cache = network, Cache(network, rows, length)
        self.device = network.embeddings.device

    def read_prompts(self, prompts: Sequence[Ids]) -> Tensor:
        """Read at full depth prompts that come longest first. Returns the logits [n, V] that follow."""
        features, start = [], 0
        while start < len(prompts):
            width = len(prompts[start])
            group = prompts[start : start + max(1, PROMPT_TOKENS // width)]
            group = [prompt for prompt in group if 2 * len(prompt) > width]  # little padding
            rows, lengths = np.arange(len(group)), np.array([len(prompt) for prompt in group])
            ids = pad_sequence([torch.from_numpy(prompt) for prompt in group], batch_first=True)
            window = Window(self.cache, start + rows, np.zeros_like(rows), width)
            features.append(self._at_full_depth(ids.to(self.device), window)[rows, lengths - 1])
            start += len(group)
        return self.network.head(torch.cat(features))

    def verify(self, ids: Tensor, starts: Ids) -> Tensor:
        """[n, k] tokens to logits [n, k, V], from loop 1 to the last. It overwrites their entries."""
        window = Window(self.cache, np.arange(len(ids)), starts, ids.shape[1])
        return self.network.head(self._at_full_depth(ids, window))

    def step(self, ids: Tensor, positions: Ids, policy: LivePolicy) -> tuple[Tensor, Ids]:
        """One token [n] for each row, to its logits [n, V] and its depth [n]."""
        network, readout = self.network, policy.readout
        everyone = window = Window(self.cache, np.arange(len(ids)), positions)
        state, tracker = network.embed(ids[:, None], window), SignalTracker(readout) if readout else None
        # What a token leaves with: its logits if the readout needs them anyway, else its state.
        exits: list[tuple[Ids, Tensor, int]] = []
        for loop in range(1, policy.cap + 1):
            state = self.loop(state, loop, window)
            result = self._logits(state, window) if policy.reads_logits else state
            if tracker is None or loop == policy.cap or (signal := self._signal(tracker, result)) is None:
                continue
            stop = should_stop(signal.numpy(force=True), tracker.readout.stops, policy.threshold)
            stopping = np.count_nonzero(stop)
            if stopping == len(stop):
                break
            if stopping:
                done, going = stop.nonzero()[0], (~stop).nonzero()[0]
                network.skip(state[done], loop, window.select(done))
                exits.append((window.rows[done], result[done], loop))
                state, window = state[going], window.select(going)
                tracker = tracker.select(torch.from_numpy(going).to(self.device))
        if loop < network.loops:
            network.skip(state, loop, window)
        depths = np.full(len(ids), loop)
        if exits:
            exits.append((window.rows, result, loop))
            result = result.new_empty(len(ids), *result.shape[1:])
            for rows, part, depth in exits:
                result[rows], depths[rows] = part, depth
        return result if policy.reads_logits else self._logits(result, everyone), depths

    def loop(self, state: Tensor, loop: int, window: Window) -> Tensor:
        """One loop of `step`: what an exit saves, and so what timing clocks."""
        return self.network.loop(state, loop, window)

    def _signal(self, tracker: SignalTracker, result: Tensor) -> Tensor | None:
        reads = tracker.readout.reads
        if reads != "logits":
            result = self.network.hidden(result[:, 0])
        return tracker.update({reads: self.network.gate(result) if reads == "gate_logits" else result})

    def _logits(self, state: Tensor, window: Window) -> Tensor:
        return self.network.head(self.network.features(state, window)[:, 0])

    def _at_full_depth(self, ids: Tensor, window: Window) -> Tensor:
        state = self.network.embed(ids, window)
        for loop in range(1, self.network.loops + 1):
            state = self.network.loop(state, loop, window)
        return self.network.features(state, window)
