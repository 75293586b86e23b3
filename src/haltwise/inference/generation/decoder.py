"""The KV cache, and a decoder that runs each token through it only as deep as the policy asks."""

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
PREFILL_TOKENS = 2048  # the most that are prefilled at once, including padding


def rows_that_fit(network: Network, length: int) -> int:
    """Return the default batch size for sequences of this length, which the cache's memory limits."""
    weights = network.embeddings
    budget = torch.cuda.mem_get_info(weights.device)[0] // 2 if weights.is_cuda else DEFAULT_BYTES
    row_bytes = network.cache_layers * 2 * length * math.prod(network.kv_shape) * weights.element_size()
    return min(DEFAULT_ROWS, max(1, budget // row_bytes))


class Cache:
    """A preallocated KV cache with keys and values for every layer in every loop.

    `kv` is [cache layers, 2, rows, length, heads, head size]. The token at position p is in column p,
    so nothing is padded on the left.
    """

    def __init__(self, network: Network, rows: int, length: int) -> None:
        self.rotary = network.rotary
        # It starts as zeros, because attention multiplies even masked values, and NaN would spread.
        self.kv = network.embeddings.new_zeros(network.cache_layers, 2, rows, length, *network.kv_shape)
        self.layers = [layer.unbind() for layer in self.kv]

    def move(self, source: int, target: int, length: int) -> None:
        self.kv[:, :, target, :length] = self.kv[:, :, source, :length]


class CachedAttention:
    """The attention backend for `width` new tokens in each of `rows`, from the positions `starts`.

    A token attends to its row's columns up to its own. Whatever lies beyond, such as padding or a rejected
    draft token, is overwritten before any token reaches it.
    """

    def __init__(self, cache: Cache, rows: Ids, starts: Ids, width: int = 1) -> None:
        self.cache, self.rows, self.starts = cache, rows, starts
        device, dtype = cache.kv.device, cache.kv.dtype
        self.positions = torch.from_numpy(starts[:, None] + np.arange(width)).to(device)
        self.rotate = Rotation(cache.rotary, self.positions, dtype)
        first, end = int(starts.min()), int(starts.max()) + width
        # Whether all rows start at the same position, and whether they are neighbours in the cache.
        aligned, contiguous = first + width == end, rows[-1] - rows[0] + 1 == len(rows)
        # Slices are used where possible, because indexing with tensors copies.
        self.visible = (slice(rows[0], rows[-1] + 1), slice(end))
        self.new: tuple = (self.visible[0], slice(first, end))
        if not (aligned and contiguous):
            self.new = (torch.from_numpy(rows[:, None]).to(device), self.positions)
        self.row_indices = None if contiguous else torch.from_numpy(rows - rows[0]).to(device)
        self.causal, self.mask = end == width > 1, None
        if not (self.causal or (aligned and width == 1)):
            columns = torch.arange(end, device=device)
            self.mask = additive_mask(columns <= self.positions[:, None, :, None], dtype)

    def select(self, chosen: Ids) -> "CachedAttention":
        return CachedAttention(self.cache, self.rows[chosen], self.starts[chosen])

    def write_kv(self, cache_index: int, keys: Tensor, values: Tensor) -> None:
        all_keys, all_values = self.cache.layers[cache_index]
        all_keys[self.new], all_values[self.new] = keys, values

    def attend(self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self.write_kv(cache_index, keys, values)
        keys, values = (cached[self.visible] for cached in self.cache.layers[cache_index])
        if self.row_indices is not None:
            keys, values = keys.index_select(0, self.row_indices), values.index_select(0, self.row_indices)
        return attention(queries, keys, values, self.mask, causal=self.causal)

    def copy_kv(self, source: slice, targets: slice) -> None:
        kv, every = self.cache.kv, slice(None)
        deepest = kv[source, every, *self.new]
        kv[targets].unflatten(0, (-1, len(deepest)))[every, every, every, *self.new] = deepest


class Decoder:
    """A network with its KV cache. A call with n rows of tokens works on the cache's first n rows."""

    def __init__(self, network: Network, rows: int, length: int) -> None:
        self.network, self.cache = network, Cache(network, rows, length)
        self.device = network.embeddings.device

    def prefill(self, prompts: Sequence[Ids]) -> Tensor:
        """Run prompts, sorted longest first, at full depth, and return their next-token logits [n, V]."""
        features, start = [], 0
        while start < len(prompts):
            width = len(prompts[start])
            group = prompts[start : start + max(1, PREFILL_TOKENS // width)]
            group = [prompt for prompt in group if 2 * len(prompt) > width]  # to limit the padding
            rows, lengths = np.arange(len(group)), np.array([len(prompt) for prompt in group])
            ids = pad_sequence([torch.from_numpy(prompt) for prompt in group], batch_first=True)
            backend = CachedAttention(self.cache, start + rows, np.zeros_like(rows), width)
            features.append(self._at_full_depth(ids.to(self.device), backend)[rows, lengths - 1])
            start += len(group)
        return self.network.head(torch.cat(features))

    def verify(self, ids: Tensor, starts: Ids) -> Tensor:
        """Run draft tokens [n, k] at full depth, replacing their cached KV, and return logits [n, k, V]."""
        backend = CachedAttention(self.cache, np.arange(len(ids)), starts, ids.shape[1])
        return self.network.head(self._at_full_depth(ids, backend))

    def step(self, ids: Tensor, positions: Ids, policy: LivePolicy) -> tuple[Tensor, Ids]:
        """Decode one token [n] for each row with early exit, and return logits [n, V] and depths [n]."""
        network, readout = self.network, policy.readout
        all_rows = backend = CachedAttention(self.cache, np.arange(len(ids)), positions)
        state, tracker = network.embed(ids[:, None], backend), SignalTracker(readout) if readout else None
        # Each exit keeps its rows, their logits (or states, if the readout needs no logits) and its depth.
        exits: list[tuple[Ids, Tensor, int]] = []
        for loop in range(1, policy.cap + 1):
            state = self.loop(state, loop, backend)
            result = self._logits(state, backend) if policy.reads_logits else state
            if tracker is None or loop == policy.cap or (signal := self._signal(tracker, result)) is None:
                continue
            stop = should_stop(signal.numpy(force=True), tracker.readout.stops, policy.threshold)
            stopping = np.count_nonzero(stop)
            if stopping == len(stop):
                break
            if stopping:
                done, running = stop.nonzero()[0], (~stop).nonzero()[0]
                network.fill_skipped_kv(state[done], loop, backend.select(done))
                exits.append((backend.rows[done], result[done], loop))
                state, backend = state[running], backend.select(running)
                tracker = tracker.select(torch.from_numpy(running).to(self.device))
        if loop < network.loops:
            network.fill_skipped_kv(state, loop, backend)
        depths = np.full(len(ids), loop)
        if exits:
            exits.append((backend.rows, result, loop))
            result = result.new_empty(len(ids), *result.shape[1:])
            for rows, part, depth in exits:
                result[rows], depths[rows] = part, depth
        return result if policy.reads_logits else self._logits(result, all_rows), depths

    def loop(self, state: Tensor, loop: int, backend: CachedAttention) -> Tensor:
        """Run one loop of `step`. An exit saves these calls, so timing measures them separately."""
        return self.network.loop(state, loop, backend)

    def _signal(self, tracker: SignalTracker, result: Tensor) -> Tensor | None:
        reads = tracker.readout.reads
        if reads != "logits":
            result = self.network.hidden(result[:, 0])
        return tracker.update({reads: self.network.gate(result) if reads == "gate_logits" else result})

    def _logits(self, state: Tensor, backend: CachedAttention) -> Tensor:
        return self.network.head(self.network.features(state, backend)[:, 0])

    def _at_full_depth(self, ids: Tensor, backend: CachedAttention) -> Tensor:
        state = self.network.embed(ids, backend)
        for loop in range(1, self.network.loops + 1):
            state = self.network.loop(state, loop, backend)
        return self.network.features(state, backend)
