"""How often a certificate of `speedup` breaks its budget, for each task's loss, on simulated models.

    python benchmarks/task_certificates.py

Each trial calibrates a float model and a noisier, faster twin on the same rows, and takes the twin if it is
certified. That policy is then judged on a large population.
"""

from dataclasses import replace

import numpy as np
import torch
import tyro

import haltwise as hw
from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.losses import Losses
from haltwise.analysis.metrics import choose_metric
from haltwise.analysis.statistics import Groups
from haltwise.core.contest import Contest
from haltwise.core.tasks import ENCODER_TASKS, TaskName
from haltwise.core.trajectories import labelled_by
from haltwise.experiments.settings import AnalysisSettings
from haltwise.experiments.sources.speedup import calibrated

NOISE = np.array([1.5, 1.0, 0.6, 0.3, 0.0])  # in each depth's logits
TAGS = ("O", "B-X", "I-X")
CANDIDATES = 12
# Each task's logits for one input, and the noise of quantising at which int8 alone is near the budget.
SHAPES = {
    "classification": ((3,), 0.12),
    "multi-label": ((6, 2), 0.12),
    "tagging": ((8, 3), 0.07),
    "reranking": ((CANDIDATES,), 0.15),
    "zero-shot": ((CANDIDATES,), 0.08),
}


def population(task: TaskName, inputs: int, rounding: float) -> tuple[hw.Trajectories, hw.Trajectories]:
    """The same inputs in float32, and in int8 with the float model's answers as their labels."""
    rng, (shape, noise) = np.random.default_rng(0), SHAPES[task]
    spread = NOISE.reshape(-1, *[1] * len(shape))
    logits = 3 * rng.normal(size=(inputs, 1, *shape)) + spread * rng.normal(size=(inputs, len(NOISE), *shape))
    exact = _record(task, logits, "float32")
    rounded = _record(task, logits + rounding * noise * rng.normal(size=logits.shape), "int8")
    return exact, labelled_by(rounded, exact.predictions[:, -1], "the original")


def _record(task: TaskName, logits: np.ndarray, dtype: str) -> hw.Trajectories:
    kind = ENCODER_TASKS[task]
    arrays = {"logits": logits, "class_names": TAGS if task == "tagging" else None}
    if kind.is_contest:
        contest = Contest(torch.nn.Identity(), 3 if task == "reranking" else 1)
        scores = torch.from_numpy(logits / NOISE.clip(min=0.3)[:, None]).float()
        seen, loops = {}, []
        for depth, each in enumerate(scores.unbind(1), 1):
            seen = torch.vmap(contest.revise, (0, 0, None))({"logits": each[..., None]}, seen, depth)
            loops.append(seen)
        arrays = {name: torch.stack([each[name] for each in loops], 2).flatten(0, 1) for name in seen}
        arrays["groups"] = np.arange(len(arrays.pop("contends"))) // CANDIDATES
    record = hw.Trajectories.from_arrays(**arrays)
    origin = {"loss": kind.loss, "readouts": kind.readouts or ("top1", "margin"), "dtype": dtype}
    origin["unit"] = "candidate" if kind.is_contest else "example"
    return replace(record, origin=record.origin.model_copy(update=origin))


def simulate(
    task: TaskName, trials: int, rounding: float = 1, inputs: int = 600, max_drop: float = 0.05
) -> dict:
    """The share of trials that broke the budget, and that took int8; and their mean loss and depth."""
    records = population(task, 20_000, rounding)
    losses = [Losses.of(each, choose_metric(each, None)) for each in records]
    size = len(records[0]) // 20_000
    found = []
    for trial in range(trials):
        chosen = np.sort(np.random.default_rng(trial).choice(20_000, inputs, replace=False))
        rows = (size * chosen[:, None] + np.arange(size)).ravel()
        policies = [calibrated(each.take(rows), AnalysisSettings(max_drop=max_drop)) for each in records]
        taken = int(policies[1].certificate.certified)
        depths = policies[taken].depths(records[taken])
        lost = Groups(records[taken].groups).means(at_exit(losses[taken].drops, depths)).mean()
        found.append((lost > max_drop, taken, lost, depths.mean()))
    alone = Groups(records[1].groups).means(losses[1].drops[:, -1]).mean()
    return dict(zip(("broken", "int8", "loss", "depth"), np.mean(found, 0), strict=True)) | {"alone": alone}


def main(trials: int = 200) -> None:
    print("| Task | int8 alone loses | Broken | Took int8 | Mean loss | Mean depth |\n" + "|---" * 6 + "|")
    for task in SHAPES:
        for rounding in (0.4, 2.0, 3.5):
            found = simulate(task, trials, rounding)
            print(
                f"| {task} | {found['alone']:.1%} | {found['broken']:.1%} | {found['int8']:.0%} | "
                f"{found['loss']:.1%} | {found['depth']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
