"""A frozen encoder's heads and gate, which train on hidden states that are computed only once."""

from collections.abc import Collection, Iterator
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from haltwise.inference.engine import Batches
from haltwise.inference.inputs.base import BATCH_VALUES
from haltwise.models.encoder.exits import Tokens, WithExits
from haltwise.utils.devices import varying_shapes
from haltwise.utils.progress import progress


class CachedExits(nn.Module):
    """A LoopedModel whose inputs are the numbers of the texts, or for a tagger of their tokens.

    Its state is those numbers and the depth.
    """

    @torch.no_grad()
    def __init__(self, network: WithExits, tokens: list[Tokens]) -> None:
        super().__init__()
        self.loops = network.loops
        self.heads = network.heads
        self.gate = network.gate
        self.layers = nn.Identity()
        self.shaped = network.shaped
        counts = np.array([max(len(each) - 2, 1) if network.task.reads == "tokens" else 1 for each in tokens])
        starts = counts.cumsum() - counts
        self.features = torch.empty(counts.sum(), self.loops, network.features_width, device=network.device)
        logits = []
        for rows, states in _unrolled(network, tokens):
            items = np.concatenate([np.arange(starts[row], starts[row] + counts[row]) for row in rows])
            for depth, state in enumerate(states):
                features, mask = network.features(state, network.mean(state))
                self.features[items, depth] = features if mask is None else features[mask]
            last = network.observe(state, ("logits",))["logits"]
            logits.append((items, last if mask is None else last[mask]))
        items, parts = zip(*logits, strict=True)
        self.last_logits = torch.cat(parts)[np.concatenate(items).argsort()]

    def __len__(self) -> int:
        return len(self.features)

    def last_probabilities(self, rows: list[int]) -> Tensor:
        return self.last_logits[rows].softmax(-1)

    def compile_loop(self) -> None:
        """There is no block left to compile."""

    def start(self, inputs: list[int]) -> tuple[Tensor, int]:
        return torch.tensor(inputs, device=self.features.device), 0

    def step(self, state: tuple[Tensor, int], loop: int) -> tuple[Tensor, int]:
        return state[0], loop

    def observe(self, state: tuple[Tensor, int], fields: Collection[str]) -> dict[str, Tensor]:
        rows, depth = state
        hidden = self.features[rows, depth - 1]
        logits = (
            self.shaped(self.heads[depth - 1](hidden).float())
            if depth <= len(self.heads)
            else self.last_logits[rows]
        )
        seen = {"hidden": hidden, "logits": logits}
        return seen if self.gate is None else seen | {"gate_logits": self.gate(hidden).float()}

    def select(self, state: tuple[Tensor, int], rows: Tensor) -> tuple[Tensor, int]:
        return state[0][rows], state[1]


def last_states(network: WithExits, tokens: list[Tokens]) -> Tensor:
    """[N, D]: the mean of each text's tokens at the last depth."""
    states = torch.empty(len(tokens), network.width, device=network.device)
    with torch.no_grad():
        for rows, (*_, last) in _unrolled(network, tokens):
            states[rows] = network.mean(last)
    return states


def _unrolled(network: WithExits, tokens: list[Tokens]) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Each batch's rows, and its state at every depth."""
    lengths = np.array([len(each) for each in tokens])
    most = BATCH_VALUES[network.device.type] // network.width
    with progress("reading the texts", len(tokens)) as advance, varying_shapes():
        for rows, inputs in Batches.sized(tokens, lengths, most, None, most_padding=network.most_padding):
            depths = range(1, network.loops + 1)
            yield rows, islice(accumulate(depths, network.step, initial=network.start(inputs)), 1, None)
            advance(len(rows))
