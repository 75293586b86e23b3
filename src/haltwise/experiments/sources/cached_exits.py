"""A frozen encoder's heads and gate, which train on hidden states that are computed only once."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from haltwise.inference.engine import Batches, unroll
from haltwise.inference.inputs.base import BATCH_VALUES
from haltwise.models.encoder.exits import Tokens, WithExits
from haltwise.utils.progress import progress


class CachedExits(nn.Module):
    """A LoopedModel whose inputs are the numbers of the texts. Its state is (those numbers, the depth)."""

    def __init__(self, network: WithExits, tokens: list[Tokens]) -> None:
        super().__init__()
        self.loops = network.loops
        self.heads = network.heads
        self.gate = network.gate
        self.layers = nn.Identity()
        last_head = network.output_layer or network.heads[-1]
        self.hidden = torch.empty(len(tokens), self.loops, network.width, device=network.device)
        self.last_logits = self.hidden.new_empty(len(tokens), len([*last_head.parameters()][-1]))
        for rows, seen in _unrolled(network, tokens, ("hidden", "logits")):
            self.hidden[rows] = torch.stack([each["hidden"] for each in seen], 1)
            self.last_logits[rows] = seen[-1]["logits"]

    def last_probabilities(self, rows: list[int]) -> Tensor:
        return self.last_logits[rows].softmax(-1)

    def compile_loop(self) -> None:
        """There is no block left to compile."""

    def start(self, inputs: list[int]) -> tuple[Tensor, int]:
        return torch.tensor(inputs, device=self.hidden.device), 0

    def step(self, state: tuple[Tensor, int], loop: int) -> tuple[Tensor, int]:
        return state[0], loop

    def observe(self, state: tuple[Tensor, int], fields: Collection[str]) -> dict[str, Tensor]:
        rows, depth = state
        hidden = self.hidden[rows, depth - 1]
        logits = self.heads[depth - 1](hidden).float() if depth <= len(self.heads) else self.last_logits[rows]
        seen = {"hidden": hidden, "logits": logits}
        return seen if self.gate is None else seen | {"gate_logits": self.gate(hidden).float()}

    def select(self, state: tuple[Tensor, int], rows: Tensor) -> tuple[Tensor, int]:
        return state[0][rows], state[1]


def last_states(network: WithExits, tokens: list[Tokens]) -> Tensor:
    """[N, D]: the mean of each text's tokens at the last depth."""
    states = torch.empty(len(tokens), network.width, device=network.device)
    for rows, seen in _unrolled(network, tokens, ("hidden",)):
        states[rows] = seen[-1]["hidden"]
    return states


@torch.no_grad()
def _unrolled(
    network: WithExits, tokens: list[Tokens], fields: Collection[str]
) -> Iterator[tuple[Any, list[Mapping[str, Tensor]]]]:
    """Each batch's rows, and what they show at every depth."""
    lengths = np.array([len(each) for each in tokens])
    most = BATCH_VALUES[network.device.type] // network.width
    with progress("reading the texts", len(tokens)) as advance:
        for rows, inputs in Batches.sized(tokens, lengths, most, None, most_padding=network.most_padding):
            yield rows, list(unroll(network, inputs, fields))
            advance(len(rows))
