"""Training time and validation quality of a recipe's fixed-prior run, with and without sampled depth.

    python benchmarks/sampled_depth.py quick fixed-uniform runs/sampled
    python benchmarks/sampled_depth.py laptop mano-fixed-lambda0.3 runs/sampled

Each run trains on one thread. The same command again resumes.
"""

from pathlib import Path

import numpy as np
import torch
import tyro

import haltwise as hw
from haltwise import api
from haltwise.training.trainer import read_log


def main(
    recipe: str,
    variant: str,
    out: Path,
    /,
    *,
    seeds: tuple[int, ...] = (0, 1, 2),
    sampling: tuple[float, ...] = (0, 0.7),
    steps: int | None = None,
) -> None:
    torch.set_num_threads(1)
    for seed in seeds:
        for exponent in sampling:
            overrides = {"seed": seed, "objective.sampling": exponent} | (
                {"train.steps": steps} if steps else {}
            )
            name, folder = f"{variant}-seed{seed}", out / f"{recipe}-{exponent:g}-{steps or 'usual'}-{seed}"
            api.train_run(recipe, out=folder, overrides=overrides, run=name, device="cpu", dtype="float32")
            val, last = (
                hw.Trajectories.load(folder / "validation.safetensors"),
                read_log(folder / "log.jsonl")[-1],
            )
            depths = hw.calibrate(val).depths(val)
            print(
                f"{name}, sampling {exponent:g}: {last['step']:,} steps in {last['seconds']:.0f} s; "
                f"full depth {val.correct[:, -1].mean():.1%}; certified policy "
                f"{val.correct[np.arange(len(val)), depths - 1].mean():.1%} at {depths.mean():.2f}",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
