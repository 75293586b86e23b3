"""Early exit in a TRM of the released Sudoku size, with random weights and replayed depths.

python benchmarks/trm.py
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
import tyro
from torch import Tensor, nn

import haltwise as hw
from haltwise.models.trm import Config, RecursiveModel, State
from haltwise.utils.devices import choose_device

Planned = tuple[State, Tensor]  # with each row's loops left to run


class Replay(nn.Module):
    """Its halting head is computed, and then overruled by a planned depth: each input's first value."""

    def __init__(self, model: RecursiveModel) -> None:
        super().__init__()
        self.model, self.loops = model, model.loops

    def start(self, inputs: Tensor) -> Planned:
        return self.model.start(inputs[:, 1:]), inputs[:, 0]

    def step(self, state: Planned, loop: int) -> Planned:
        return self.model.step(state[0], loop), state[1] - 1

    def observe(self, state: Planned, fields: Collection[str]) -> dict[str, Tensor]:
        seen = self.model.observe(state[0], fields)
        if "gate_logits" in seen:
            seen["gate_logits"] += torch.where(state[1] > 0, -1000, 1000)
        return seen

    def select(self, state: Planned, rows: Tensor) -> Planned:
        return self.model.select(state[0], rows), state[1][rows]

    def merge(self, states: Sequence[Planned]) -> Planned:
        return self.model.merge([each[0] for each in states]), torch.cat([each[1] for each in states])


def main(
    rows: int = 6, batch_size: int = 6, repeats: int = 3, mlp_t: bool = False, device: str = "auto"
) -> None:
    sizes = {"hidden_size": 512, "num_heads": 8, "expansion": 4, "puzzle_emb_ndim": 512, "L_layers": 2}
    config = Config(name="trm", halt_max_steps=16, H_cycles=3, L_cycles=6, mlp_t=mlp_t, **sizes)
    where, rng = choose_device(device), np.random.default_rng(0)
    model = RecursiveModel(config, vocabulary=11, identifiers=1, positions=81).eval().to(where)
    depths = np.geomspace(1, 16, rows).round().astype(int)
    inputs = torch.tensor(np.c_[depths, np.zeros(rows, int), rng.integers(1, 11, (rows, 81))], device=where)
    print(
        hw.Model(Replay(model)).bench(
            inputs, policy=hw.Policy("halt", 0.5), batch_size=batch_size, repeats=repeats
        )
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
