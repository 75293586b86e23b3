"""Fine-tune with some settings, and print what they give on validation rows. Test rows are never shown.

python benchmarks/leads.py MODEL train.csv test.csv runs/lead objective.last=0.5 model.heads=each
"""

from pathlib import Path

import numpy as np
import tyro

import haltwise as hw
from haltwise import commands
from haltwise.experiments.settings import RunOptions
from haltwise.training.trainer import read_log


def main(
    model: str, train: Path, test: Path, out: Path, settings: tuple[str, ...] = (), /, *, dtype: str = "auto"
) -> None:
    recipe = commands.finetuning(model, train, test, settings, {})
    _, folder = commands.train(recipe, None, out, RunOptions(dtype=dtype))
    val = hw.Trajectories.load(folder.record("validation"))
    policy = hw.calibrate(val)
    depths = policy.depths(val)
    print(
        f"{out.name} ({' '.join(settings)}), trained in {read_log(folder.log)[-1]['seconds']:.0f} s\n"
        f"  accuracy by depth: {' '.join(f'{100 * each:.1f}' for each in val.correct.mean(0))}\n"
        f"  {policy}: {val.correct[np.arange(len(val)), depths - 1].mean():.1%} at depth {depths.mean():.2f}"
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
