"""Fine-tune with some settings, and print what they give on validation rows. Test rows are never shown.

python benchmarks/leads.py MODEL train.csv test.csv runs/lead objective.last=0.5 model.heads=each
"""

from pathlib import Path

import numpy as np
import tyro

import haltwise as hw
from haltwise import api
from haltwise.experiments.launch import train_alone, training_job
from haltwise.experiments.pipeline import RunOptions
from haltwise.experiments.plan import plan_runs
from haltwise.training.trainer import read_log


def main(
    model: str, train: Path, test: Path, out: Path, settings: tuple[str, ...] = (), /, *, dtype: str = "auto"
) -> None:
    (run,) = plan_runs(api.finetuning(model, train, test, False, 0.01, 0.95, settings, {}))
    job = training_job(run.settings, out, RunOptions(dtype=dtype))
    job.check()
    train_alone(job)
    val = hw.Trajectories.load(job.folder.record("validation"))
    depths = (policy := hw.calibrate(val)).depths(val)
    print(
        f"{out.name} ({' '.join(settings)}), trained in {read_log(job.folder.log)[-1]['seconds']:.0f} s\n"
        f"  accuracy by depth: {' '.join(f'{100 * each:.1f}' for each in val.correct.mean(0))}\n"
        f"  {policy}: {val.correct[np.arange(len(val)), depths - 1].mean():.1%} at depth {depths.mean():.2f}"
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
