"""Time to equal quality with sampled depth, for a recipe's fixed-prior run.

    python benchmarks/sampled_depth.py quick uniform runs/small
    python benchmarks/sampled_depth.py laptop 0.3 runs/small

Each seed gets more and more steps, until its validation accuracy at full depth reaches --quality. The exact
recipes end within a point above that. A run's time is its steps times the time of a step, and those are
measured first, with the plain baseline's, taking turns on one thread. The same command again resumes.
"""

import copy
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import plain
import torch
import tyro
from ratios import ratio, trained, untrained

import haltwise as hw
from haltwise.inference.timing import interleave
from haltwise.training.batching import PackedBatches
from haltwise.training.loss_modules import LossModule
from haltwise.training.trainer import Step


def step_seconds(recipe: str, prior: str | float, sampling: float) -> dict[str, list[float]]:
    """The time of five steps on each side, in each of several turns."""

    def stepping(exponent: float, is_plain: bool = False) -> Callable[[], object]:
        settings, network = untrained(recipe, f"objective.prior={prior}", f"objective.sampling={exponent}")
        stream, numbers, network.gate = settings.task.stream(settings.train.batch, 0), itertools.count(), None
        if is_plain:
            baseline = plain.Trainer(copy.deepcopy(network), settings.train)
            return lambda: [baseline.step(stream(n)) for n in itertools.islice(numbers, 5)]
        batches = PackedBatches(stream, gpu=False, static_shapes=False, shuffle=bool(exponent))
        step = Step(
            LossModule(network, settings.objective, settings.model.loops), settings.train, torch.float32
        )
        return lambda: [step(n, batches(n)) for n in itertools.islice(numbers, 5)]

    sides = {"plain": stepping(0, is_plain=True), "exact": stepping(0), "sampled": stepping(sampling)}
    return interleave(sides, 15, torch.device("cpu"))


def main(
    recipe: str,
    prior: float | str,
    out: Path,
    /,
    *,
    seeds: tuple[int, ...] = (0, 1, 2),
    sampling: float = 0.7,
    quality: float = 0.99,
    lengths: tuple[float, ...] = (1, 1.5),
) -> None:
    """`lengths` are the sampled runs' steps, as multiples of the recipe's."""
    torch.set_num_threads(1)
    seconds = step_seconds(recipe, prior, sampling)
    for side in ("exact", "sampled"):
        print(f"a step, {side} against plain: {ratio(seconds['plain'], seconds[side])}")
    per_step = np.median(np.divide(seconds["plain"], seconds["sampled"]))
    usual = untrained(recipe)[0].train.steps

    for seed in seeds:
        for length in lengths:
            changes = {"objective.prior": prior, "objective.sampling": sampling}
            folder = trained(recipe, out, seed, changes | {"train.steps": round(usual * length)})
            reached = hw.Trajectories.load(folder / "validation.safetensors").correct[:, -1].mean()
            print(
                f"seed {seed}, {length:g}× the steps: {reached:.1%}, {per_step / length:.2f}× plain",
                flush=True,
            )
            if reached >= quality:
                break


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
