"""Run a batch's next tokens through the cache, each only as deep as the policy asks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from haltwise.models.language import Network
from haltwise.models.language.tokenizer import Ids
from haltwise.readouts import Watch, should_stop
from haltwise.runtime.exit import LivePolicy
from haltwise.runtime.language.cache import Cache, Window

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
        state, watch = network.embed(ids[:, None], window), Watch(readout) if readout else None
        # What a token leaves with: its logits if the readout needs them anyway, else its state.
        exits: list[tuple[Ids, Tensor, int]] = []
        for loop in range(1, policy.cap + 1):
            state = self.loop(state, loop, window)
            result = self._logits(state, window) if policy.reads_logits else state
            if watch is None or loop == policy.cap or (signal := self._signal(watch, result)) is None:
                continue
            stop = should_stop(signal.numpy(force=True), watch.readout.stops, policy.threshold)
            stopping = np.count_nonzero(stop)
            if stopping == len(stop):
                break
            if stopping:
                done, going = stop.nonzero()[0], (~stop).nonzero()[0]
                network.skip(state[done], loop, window.select(done))
                exits.append((window.rows[done], result[done], loop))
                state, window = state[going], window.select(going)
                watch = watch.select(torch.from_numpy(going).to(self.device))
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

    def _signal(self, watch: Watch, result: Tensor) -> Tensor | None:
        reads = watch.readout.reads
        if reads != "logits":
            result = self.network.hidden(result[:, 0])
        return watch.update({reads: self.network.gate(result) if reads == "gate_logits" else result})

    def _logits(self, state: Tensor, window: Window) -> Tensor:
        return self.network.head(self.network.features(state, window)[:, 0])

    def _at_full_depth(self, ids: Tensor, window: Window) -> Tensor:
        state = self.network.embed(ids, window)
        for loop in range(1, self.network.loops + 1):
            state = self.network.loop(state, loop, window)
        return self.network.features(state, window)
