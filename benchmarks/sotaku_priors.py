"""Train the Sudoku solver Sotaku further with each prior, and see when it can then stop.

    SOTAKU_WEIGHTS=sotaku.safetensors python benchmarks/sotaku_priors.py puzzles.csv runs/priors

docs/results.md says where the weights and the puzzles come from. The same command again resumes.
"""

import csv
import runpy
from pathlib import Path

import numpy as np
import torch
import tyro

import haltwise as hw

HELD_OUT = 1200  # puzzles for validation, and as many for the test
PRIORS = {"released": None, "uniform": "uniform", "geometric": 0.3}

load = runpy.run_path(str(Path(__file__).parents[1] / "examples/sotaku.py"))["load"]


def main(puzzles: Path, out: Path, /, *, steps: int = 450, batch_size: int = 32, lr: float = 1e-4) -> None:
    torch.set_num_threads(1)
    with puzzles.open(encoding="utf-8") as file:
        rows = np.random.default_rng(0).permutation(
            [(row["puzzle"], row["solution"]) for row in csv.DictReader(file)]
        )
    inputs = rows[:, 0].tolist()
    labels = np.array([[int(digit) - 1 for digit in solution] for solution in rows[:, 1]])
    splits = {"validation": slice(HELD_OUT), "test": slice(HELD_OUT, 2 * HELD_OUT)}
    rest = slice(2 * HELD_OUT, None)
    for name, prior in PRIORS.items():
        module, folder = load(), out / name
        if prior:
            sizes = {"steps": steps, "batch_size": batch_size, "lr": lr, "final_lr_share": 0}
            print(hw.train(module, inputs[rest], labels[rest], prior=prior, out=folder, **sizes))
        for split, part in splits.items():
            if not (path := folder / f"{split}.safetensors").exists():
                hw.Model(module).record(inputs[part], labels=labels[part]).save(path)
        val, test = (hw.Trajectories.load(folder / f"{split}.safetensors") for split in splits)
        policy = hw.calibrate(val)
        depths = policy.depths(test)
        solved = test.correct[np.arange(len(test)), depths - 1].mean()
        print(f"{name}: solved by loop, in %: {(100 * test.correct.mean(0)).round(1)}")
        print(f"  certified {policy}: {solved:.1%} at a mean depth of {depths.mean():.2f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
