"""What the benchmarks of the looped Transformer share: its sizes, its runs, and how a ratio is reported."""

from pathlib import Path

import numpy as np
import torch

from haltwise import commands
from haltwise.experiments.plan import plan_runs
from haltwise.experiments.recipe import read_recipe
from haltwise.experiments.settings import RunOptions, RunSettings
from haltwise.models.transformer.network import LoopedTransformer
from haltwise.utils.storage import digest

RECIPES = {"demo": "quick", "paper": "paper-mano"}


def untrained(size: str, *overrides: str) -> tuple[RunSettings, LoopedTransformer]:
    """The recipe's first run, which has the uniform fixed prior, and its network with seeded weights."""
    settings = plan_runs(read_recipe(RECIPES.get(size, size), overrides))[0].settings
    vocabulary = settings.task.vocabulary()
    torch.manual_seed(0)
    return settings, LoopedTransformer(
        settings.model, vocabulary=len(vocabulary.symbols), classes=vocabulary.classes, gate="linear"
    )


def trained(recipe: str, out: Path, seed: int, overrides: dict) -> Path:
    """The folder of the recipe's first run with these changes, which is trained unless `out` has it."""
    changed = read_recipe(recipe, overrides | {"seed": seed})
    run = plan_runs(changed)[0]
    folder = out / f"{run.name}-{digest(run.settings.model_dump_json())}"
    commands.train(changed, run.name, folder, RunOptions(device="cpu", dtype="float32"))
    return folder


def ratio(slow: list[float], fast: list[float]) -> str:
    """The median of the repeats' own ratios, and their quartiles."""
    low, median, high = np.percentile(np.divide(slow, fast), (25, 50, 75))
    return f"{median:.3f}× ({low:.3f} to {high:.3f})"
