"""What the benchmarks of the looped Transformer share: its sizes, its runs, and how a ratio is reported."""

from pathlib import Path

import numpy as np
import torch

from haltwise import api
from haltwise.experiments.plan import RunSettings, plan_runs
from haltwise.experiments.recipe import read_recipe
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
    overrides = overrides | {"seed": seed}
    run = plan_runs(read_recipe(recipe, overrides))[0]
    folder = out / f"{run.name}-{digest(run.settings.model_dump_json())}"
    api.train_run(recipe, out=folder, overrides=overrides, run=run.name, device="cpu", dtype="float32")
    return folder


def ratio(slow: list[float], fast: list[float]) -> str:
    """The median of the repeats' own ratios, and their quartiles."""
    low, median, high = np.percentile(np.divide(slow, fast), (25, 50, 75))
    return f"{median:.3f}× ({low:.3f} to {high:.3f})"
