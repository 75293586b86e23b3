"""Study folders whose results are known, because their records were planted."""

import numpy as np

from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.job import Job
from haltwise.experiments.plan import plan_runs
from haltwise.experiments.recipe import read_recipe
from haltwise.experiments.results import write_result
from haltwise.experiments.settings import RunOptions
from haltwise.experiments.sources.registry import source_of
from haltwise.experiments.summarise import summarise
from haltwise.inference.timing import Timing
from haltwise.paper.claims import judge

CHOICES = 5
BASE = """
description = "Planted."
task = {name="mano", modulus=5, difficulty=[1, 4], harder=[5, 6], targets="all", test_examples=600}
"""


def record(split, seed, *, rows=600, loops=6, delay=0, ceiling=1.0, telling=True, gate=False, width=0):
    """A row of difficulty d is solved from loop d + `delay` on, unless it is among the 1 - `ceiling`.

    Confidence (if `telling`), the gate and the hidden state show when the answer is final.
    All models of a split share their examples.
    """
    place = ("validation", "test", "harder").index(split)
    labels = np.random.default_rng(place).integers(CHOICES, size=rows)
    difficulty = np.resize([5, 6] if split == "harder" else [1, 2, 3, 4], rows)
    rng = np.random.default_rng([place, seed])
    progress = np.arange(1, loops + 1) - np.minimum(difficulty + delay, loops)[:, None]
    final = progress >= 0
    solved = final & (rng.random(rows) < ceiling)[:, None]
    guesses = np.where(
        final, rng.integers(CHOICES, size=(rows, 1)), rng.integers(CHOICES, size=(rows, loops))
    )
    sureness = 3 + rng.random((rows, loops)) + telling * (4 * final - 0.3 * difficulty[:, None])
    arrays = {"labels": labels, "difficulty": difficulty}
    if gate:
        arrays["gate_logits"] = np.where(final, 4, -4) + 0.5 * progress + rng.normal(size=(rows, loops))
    if width:
        arrays["hidden"] = 0.1 * rng.normal(size=(rows, loops, width)) + final[..., None]
    logits = np.eye(CHOICES)[np.where(solved, labels[:, None], guesses)] * sureness[..., None]
    return Trajectories.from_arrays(logits, **arrays)


def timing(speedup):
    return Timing(
        speedup, 2.2, 0.9, (speedup, speedup), 1.0, 1 / speedup, 0.16, 0.04, 2.5, 2.9, 6, 600, 5, "a CPU"
    )


def job(out, run):
    return Job(source_of(run.settings, out / run.name, RunOptions()))


def late_gates(run):
    """The paper's pattern: a model that was trained with its gate answers a loop later."""
    return {"delay": int(run.settings.objective.kind == "gate")}


def fabricate(out, grids, plant=late_gates, *, speedup=2.0, fit_gates=False, targets=(0.95, 0.98, 0.99)):
    """Analysed runs for a recipe's grids. `plant` gives a run's faults, or None to leave it unstarted."""
    out.mkdir(parents=True, exist_ok=True)
    listed = f", targets = {list(targets)}" if targets else ""
    text = f"{BASE}analysis = {{fit_gates = {str(fit_gates).lower()}, max_drop = 0.02{listed}}}\n{grids}"
    (out / "planted.toml").write_text(text, encoding="utf-8")
    recipe = read_recipe(str(out / "planted.toml"))
    runs = plan_runs(recipe)
    for run in runs:
        if (faults := plant(run)) is None:
            continue
        settings, folder = run.settings, job(out, run).folder
        job(out, run).claim()
        shape = {
            "loops": settings.model.loops,
            "gate": settings.objective.kind != "fixed",
            "width": 4 * fit_gates,
        }
        for split in settings.task.split_names:
            record(split, settings.seed, **shape | faults).save(folder.record(split))
        job(out, run).analyse()
        if speedup and folder.policy.exists():
            write_result(folder.timing, timing(speedup))
    return recipe, runs


def summarise_in(out, recipe, runs, *more):
    folders = {run.name: RunFolder(out / run.name) for run in runs}
    return summarise("study", recipe.name, recipe.description, runs, folders, *more)


def study(out, grids, plant=late_gates, **options):
    summary = summarise_in(out, *fabricate(out, grids, plant, **options), judge)
    write_result(out / "summary.json", summary)
    return summary


PAIR = '[[grid]]\nobjective.kind = ["fixed", "gate"]\n'
SEEDS = PAIR + "seed = [0, 1, 2]\n"
