"""A solver whose adapter has no `merge`, against a plain loop: Sotaku's second checkpoint.

    python benchmarks/refilling.py mixed.safetensors puzzles.csv

The checkpoint is that of commit 6be2bae of github.com/chenglou/sotaku, saved again as safetensors. It carries
only its guesses from loop to loop.
"""

import csv
import runpy
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
import tyro
from safetensors.torch import load_file

import haltwise as hw
from haltwise.inference.timing import interleave

example = runpy.run_path(str(Path(__file__).parents[1] / "examples/sotaku.py"))


class Guesses(example["Sotaku"]):
    """The state is the cells and the last logits."""

    merge = None

    def start(self, puzzles: list[str]) -> tuple:
        cells = torch.tensor([[int(digit) for digit in puzzle] for puzzle in puzzles])
        return cells, torch.zeros(*cells.shape, 9)

    def step(self, state: tuple, loop: int) -> tuple:
        cells, logits = state
        return cells, self.output_head(self.transformer(self.entering(cells, torch.zeros(()), logits, loop)))

    def observe(self, state: tuple, fields: tuple) -> dict:
        return {"logits": state[1], "mask": state[0] == 0}


@torch.inference_mode()
def plain_loop(module: Guesses, puzzles: list[str], batch_size: int = 16) -> None:
    for first in range(0, len(puzzles), batch_size):
        state = module.start(puzzles[first : first + batch_size])
        for loop in range(1, module.loops + 1):
            state = module.step(state, loop)


def main(
    weights: Path, puzzles: Path, /, *, threshold: float = 0.9, count: int = 192, repeats: int = 3
) -> None:
    with puzzles.open(encoding="utf-8") as file:
        rows = [row["puzzle"] for row in csv.DictReader(file)]
    inputs = np.random.default_rng(0).permutation(rows)[:count].tolist()
    module, policy = Guesses().eval(), hw.Policy("top1", threshold)
    module.load_state_dict(load_file(weights))
    refilled, apart = (partial(hw.Model(module).predict, inputs, policy=policy) for _ in range(2))
    depth = refilled().depths.mean()
    with patch("haltwise.inference.backend.can_concatenate", return_value=False):
        apart()
    sides = {"plain": partial(plain_loop, module, inputs), "refilled": refilled, "not refilled": apart}
    seconds = interleave(sides, repeats, torch.device("cpu"))
    plain = seconds.pop("plain")
    print(f"mean depth {depth:.2f} of {module.loops}")
    for name, own in seconds.items():
        realised = (1 - np.divide(own, plain)) / (1 - depth / module.loops)
        print(
            f"{name}: {median(plain) / median(own):.2f}× the plain loop, and {median(realised):.0%} of the "
            f"saving realised ({realised.min():.0%} to {realised.max():.0%})"
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
