"""Five training objectives on the laptop study's MANO: python benchmarks/objectives.py runs/small

Each objective tries two settings with seed 0, and keeps the one whose own exit rule reaches 95% validation
accuracy in fewer loops, or else the more accurate one. That setting is then trained with the other seeds.
Each run trains on one thread. The same command again resumes.
"""

import math
from pathlib import Path

import numpy as np
import torch
import tyro
from ratios import trained

import haltwise as hw

TARGET = 0.95
# Each objective's own exit rule, the setting that is tuned, and its two values.
OBJECTIVES = {
    "fixed": ("margin", "objective.prior", ("uniform", 0.3)),
    "halt": ("halt", "objective.prior", ("uniform", 0.3)),
    "act": ("act", "objective.tau", (0.01, 0.05)),
    "gate": ("gate", "objective.beta", (0.1, 0.5)),
    "last": ("margin", "train.muon_lr", (0.006, 0.003)),
}


def records(out: Path, kind: str, value: object, seed: int) -> list[hw.Trajectories]:
    folder = trained("laptop", out, seed, {"objective.kind": kind, OBJECTIVES[kind][1]: value})
    return [hw.Trajectories.load(folder / f"{split}.safetensors") for split in ("validation", "test")]


def depth_needed(run: list[hw.Trajectories], readout: str, split: str = "test") -> float:
    """The least mean depth on the readout's frontier that reaches the target on this split, or infinity."""
    points = (getattr(point, split) for point in hw.compare(*run).frontiers[readout].points)
    return min((point.depth for point in points if point.accuracy >= TARGET), default=math.inf)


def main(
    out: Path, /, *, kinds: tuple[str, ...] = tuple(OBJECTIVES), seeds: tuple[int, ...] = (0, 1, 2)
) -> None:
    torch.set_num_threads(1)
    for kind in kinds:
        readout, key, values = OBJECTIVES[kind]
        costs = {}
        for value in values:
            run = records(out, kind, value, seeds[0])
            costs[value] = depth_needed(run, readout, "validation"), -run[0].correct[:, -1].mean()
            print(f"{kind}, {key} = {value}: validation D@95 {costs[value][0]:.2f}, {-costs[value][1]:.1%}")
        best = min(costs, key=costs.get)
        runs = [records(out, kind, best, seed) for seed in seeds]
        by_loop = 100 * np.array([test.correct.mean(0) for _, test in runs])  # [seeds, T]
        print(f"{kind} keeps {key} = {best}")
        print(f"  test accuracy by loop: {by_loop.mean(0).round(1)} ± {by_loop.std(0, ddof=1).round(1)}")
        for name in dict.fromkeys([readout, "margin"]):
            print(f"  test D@95 by {name}: {[round(depth_needed(run, name), 2) for run in runs]}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
