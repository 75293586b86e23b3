"""What a threshold for each position saves against stopping whole rows, on MANO, in work and in time.

    OMP_NUM_THREADS=1 python benchmarks/positions.py runs/positions-benchmark

It trains the fixed prior with and without `per_position`, at the size of the recipe quick. The time is that
of an untrained model of width 512, in which the trained ones' depths are replayed.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import tyro
from ratios import ratio, trained

import haltwise as hw
from haltwise.core.readouts import find
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.sources.trained import stored_settings
from haltwise.inference.engine import Batches, LivePolicy, run
from haltwise.inference.inputs.base import BATCH_VALUES
from haltwise.inference.timing import interleave
from haltwise.models.tokens import State
from haltwise.models.transformer.network import LoopedTransformer, ModelSettings
from haltwise.models.transformer.positions import PositionTransformer
from haltwise.tasks.sequence import Examples

WIDTH = 512


class Replayed(PositionTransformer):
    """It does all of its work, and is confident from the depths in its inputs' `position_difficulty`."""

    def start(self, inputs: Examples) -> State:
        return super().start(inputs) | {"left": torch.as_tensor(inputs.position_difficulty)}

    def step(self, state: State, loop: int) -> State:
        return super().step(state, loop) | {"left": state["left"] - 1}

    def observe(self, state: State, fields: Collection[str]) -> State:
        seen = super().observe(state, fields)
        logits = torch.zeros_like(seen["logits"])
        logits[..., 0] = 99.0 * (state["left"] <= 0)
        return seen | {"logits": logits}


def main(out: Path, /, *, seed: int = 0, steps: int = 3400, rows: int = 600, repeats: int = 5) -> None:
    usual = {"objective.kind": "fixed", "task.targets": "each", "task.harder": [], "train.steps": steps}
    apart, whole = (
        trained("quick", out, seed, usual | {"objective.per_position": each}) for each in (True, False)
    )
    task = stored_settings(RunFolder(apart)).task
    validation, test = task.split("validation"), task.split("test")

    def measured(model: hw.Model, policy: hw.Policy | None, examples: Examples) -> tuple:
        found = model.predict(examples, policy=policy)
        right = ((found.answers == examples.targets) | ~found.mask).all(1)
        return right.mean(), np.average(found.work, weights=examples.lengths), found

    model = hw.load(apart)
    policy = hw.calibrate_positions(model, validation, validation.targets)
    wanted = measured(model, policy, validation)[0]
    sides = {"positions": (model, policy)}
    for name, folder in {"its whole rows": apart, "whole rows, trained as rows": whole}.items():
        sides[name] = _as_accurate(hw.load(folder), validation, wanted)
    results = {name: measured(*side, test) for name, side in sides.items()}
    for name, (accuracy, work, _) in results.items():
        full = measured(sides[name][0], None, test)[0]
        print(f"{name}, {sides[name][1]}: {accuracy:.1%} at {work:.2f} loops; full depth has {full:.1%}")

    own, *others = results.values()
    rival = min(others, key=lambda each: each[1])
    depths = own[2].position_depths, rival[2].depths[:, None].repeat(test.tokens.shape[1], 1)
    _time([replace(test, position_difficulty=each)[:rows] for each in depths], repeats)


def _as_accurate(model: hw.Model, validation: Examples, wanted: float) -> tuple[hw.Model, hw.Policy]:
    """The cheapest threshold for rows that is as accurate on validation data, or else the most accurate."""
    record = model.record(validation, labels=validation.targets)
    policies = [hw.Policy("top1", each) for each in 1 - np.geomspace(0.8, 1e-5, 200)]
    scores = np.array(
        [record.correct[np.arange(len(record)), each.depths(record) - 1].mean() for each in policies]
    )
    return model, policies[np.argmax(scores >= min(wanted, scores.max()))]


def _time(inputs: list[Examples], repeats: int) -> None:
    network = LoopedTransformer(ModelSettings(width=WIDTH), vocabulary=9, classes=8, gate=None)
    module, sides = Replayed(network).eval(), {}
    for name, examples in zip(("positions", "rows"), inputs, strict=True):
        batches = Batches.sized(examples, examples.lengths, BATCH_VALUES["cpu"] // WIDTH, None)
        sides[name] = partial(
            run, module, batches, LivePolicy(find("top1"), 0.9, module.loops, name == "positions")
        )
    own, rival = (np.average(side().work, weights=inputs[0].lengths) for side in sides.values())
    seconds = interleave(sides, repeats, torch.device("cpu"))
    saved = 1 - median(seconds["positions"]) / median(seconds["rows"])
    print(
        f"At width {WIDTH}, positions do {1 - own / rival:.1%} less work than rows, and are "
        f"{ratio(seconds['rows'], seconds['positions'])} as fast: "
        f"{saved / (1 - own / rival):.0%} of that saving"
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
