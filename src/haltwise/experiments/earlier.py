"""A release may change a built-in recipe. A folder that was begun before that goes on as it began."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from haltwise.experiments.folder import RunFolder
from haltwise.experiments.plan import RunSettings, plan_runs
from haltwise.experiments.recipe import BUILT_IN, Recipe, built_in_recipes, read_recipe
from haltwise.utils.errors import InputError, log


def as_begun(recipe: Recipe, overrides: Sequence[str], out: Path) -> Recipe:
    """The recipe; or its earlier form, if that alone made the runs in `out`, a study's or a run's folder."""
    file = BUILT_IN / "earlier" / f"{recipe.name}.toml"
    if recipe.source not in built_in_recipes() or Path(recipe.source).is_file() or not file.is_file():
        return recipe
    earlier = replace(recipe, points=read_recipe(str(file), overrides).points)
    old, new = _trainings(earlier), _trainings(recipe)
    folders = (RunFolder(path) for path in (out, *(out / name for name in old)))
    begun = {_training(folder.settings()) for folder in folders if folder.manifest.exists()}
    if begun <= set(new.values()) or not begun <= set(old.values()):
        return recipe
    log.warning("%s was begun with an earlier %s recipe, and goes on with it", out, recipe.name)
    return earlier


def _trainings(recipe: Recipe) -> dict[str, str]:
    """By the run's name."""
    try:
        return {run.name: _training(run.settings) for run in plan_runs(recipe)}
    except InputError:  # the overrides fit only the other form
        return {}


def _training(settings: RunSettings) -> str:
    """What the forms differ in."""
    return settings.model_dump_json(include={"task": True, "model": True, "train": {"steps"}})
