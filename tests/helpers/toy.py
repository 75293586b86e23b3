"""A small looped model with random weights, whose adapter is right."""

import torch
from torch import nn


class Toy(nn.Module):
    """Inputs are [N, 6], or [N, P, 6] for many positions, where an all-zero position does not count."""

    loops = 5

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.block, self.head, self.gate = nn.Linear(6, 6), nn.Linear(6, 4), nn.Linear(6, 1)

    def start(self, inputs):
        return inputs, torch.zeros_like(inputs)

    def step(self, state, loop):
        inputs, hidden = state
        return inputs, (3 * self.block(hidden) + inputs).tanh()

    def observe(self, state, fields):
        inputs, hidden = state
        shown = {"logits": 5 * self.head(hidden), "hidden": hidden, "gate_logits": self.gate(hidden)[..., 0]}
        shown = {name: shown[name] for name in fields}
        return shown | ({"mask": inputs.any(-1)} if inputs.ndim == 3 else {})

    def select(self, state, rows):
        return tuple(part[rows] for part in state)


def inputs(rows, positions=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if positions is None:
        return torch.randn(rows, 6, generator=generator)
    lengths = torch.randint(1, positions + 1, (rows, 1, 1), generator=generator)
    return torch.randn(rows, positions, 6, generator=generator) * (torch.arange(positions)[:, None] < lengths)
