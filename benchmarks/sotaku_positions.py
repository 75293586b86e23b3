"""Train the Sudoku solver Sotaku further with frozen cells, and set those beside whole-puzzle exits.

    SOTAKU_WEIGHTS=sotaku.safetensors python benchmarks/sotaku_positions.py puzzles.csv runs/cells

Work is the mean depth of the blank cells. It is counted, not timed: this adapter computes what it could skip.
"""

import csv
import runpy
from pathlib import Path

import numpy as np
import torch
import tyro
from sotaku_priors import HELD_OUT

import haltwise as hw

UNCERTIFIED = (0.9, 0.99, 0.999)

example = runpy.run_path(str(Path(__file__).parents[1] / "examples/sotaku.py"))


class FreezingSotaku(example["Sotaku"]):
    """A frozen cell keeps what each layer last got from it, and so its keys and values.

    The state is Sotaku's own three parts, the frozen cells [N, 81], and each layer's input.
    """

    def start(self, puzzles: list[str]) -> tuple:
        cells, hidden, _ = super().start(puzzles)
        frozen, logits = torch.zeros_like(cells, dtype=torch.bool), hidden.new_zeros(*cells.shape, 9)
        return cells, hidden, logits, frozen, *[hidden] * len(self.transformer.layers)

    def step(self, state: tuple, loop: int) -> tuple:
        cells, hidden, logits, frozen, *before = state
        x, inputs = self.entering(cells, hidden, logits, loop), []
        for layer, kept in zip(self.transformer.layers, before, strict=True):
            inputs.append(kept.where(frozen[..., None], x))
            x = layer(inputs[-1])
        hidden = hidden.where(frozen[..., None], x)
        return cells, hidden, self.output_head(hidden), frozen, *inputs

    def observe(self, state: tuple, fields: tuple) -> dict:
        return super().observe(state[:3], fields)

    def freeze_positions(self, state: tuple, mask: torch.Tensor) -> tuple:
        return *state[:3], mask, *state[4:]


def main(
    puzzles: Path, out: Path, /, *, steps: int = 300, rows: int = HELD_OUT, max_drop: float = 0.02
) -> None:
    torch.set_num_threads(1)
    with puzzles.open(encoding="utf-8") as file:
        pairs = [(row["puzzle"], row["solution"]) for row in csv.DictReader(file)]
    inputs, solutions = np.random.default_rng(0).permutation(pairs).T.tolist()
    labels = np.array([[int(digit) - 1 for digit in solution] for solution in solutions])
    validation, test, rest = slice(rows), slice(HELD_OUT, HELD_OUT + rows), slice(2 * HELD_OUT, None)
    module = FreezingSotaku()
    module.load_state_dict(example["load"]().state_dict())
    model = hw.Model(module.eval())

    def report(name: str, policy: hw.Policy | None) -> None:
        found = model.predict(inputs[test], policy=policy)
        solved = ((found.answers == labels[test]) | ~found.mask).all(1).mean()
        print(
            f"{name}, {policy or 'full depth'}: {solved:.1%} solved at {found.work.mean():.2f} loops",
            flush=True,
        )

    def whole_puzzles() -> hw.Policy:
        return hw.calibrate(model.record(inputs[validation], labels=labels[validation]), max_drop=max_drop)

    report("released", whole_puzzles())
    report("released, uncertified", hw.Policy("top1", UNCERTIFIED[1], per_position=True))
    sizes = {"steps": steps, "batch_size": 32, "lr": 1e-4, "final_lr_share": 0}
    print(hw.train(module, inputs[rest], labels[rest], per_position=True, out=out, **sizes))
    model = hw.Model(module)
    report("trained", None)
    report("trained", whole_puzzles())
    policy = hw.calibrate_positions(model, inputs[validation], labels[validation], max_drop=max_drop)
    report("trained", policy)
    for threshold in UNCERTIFIED:
        report("trained, uncertified", hw.Policy("top1", threshold, per_position=True))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
