"""The runs that a recipe asks for: their settings, checked, and their names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from haltwise.experiments.folder import RUN, RunFolder
from haltwise.experiments.recipe import PATHS, Point, Recipe
from haltwise.experiments.settings import METRICS, EvaluationSettings, RunSettings
from haltwise.experiments.sources.registry import trained_source
from haltwise.experiments.sources.trained import changed_training, stored_settings
from haltwise.models.registry import Transformer
from haltwise.tasks.multiple_choice.benchmarks import BENCHMARKS, benchmark_name
from haltwise.training.objectives import slug
from haltwise.utils.config import SettingError, Settings
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.folders import stored_manifest
from haltwise.utils.imports import is_reference
from haltwise.utils.storage import Json, read_json

# The settings of an objective that its slug names.
IN_SLUG = ("kind", "prior", "last", "gate", "beta", "tau", "depth", "per_position")

S = TypeVar("S", RunSettings, EvaluationSettings)


class _EvaluationPoint(Settings):
    evaluate: EvaluationSettings


@dataclass(frozen=True)
class Run(Generic[S]):
    """A planned run. An experiment's runs share a task and a model, and a variant's all but a seed."""

    name: str  # of its folder
    experiment: str
    variant: str
    settings: S
    point: Point  # what the recipe gave
    recipe: str | None = None  # the hash of the built-in recipe that gave these settings


def plan_runs(recipe: Recipe) -> list[Run[Any]]:
    """Points that differ only in what their objective ignores, such as β without a gate, are one run."""
    runs: dict[str, Run[Any]] = {}
    with error_context(recipe.source):
        for point in recipe.points:
            try:
                run: Run[Any] = _evaluation(point, recipe) if recipe.evaluates else _training(point, recipe)
            except SettingError as error:
                if error.wants_list and error.key in point.swept:
                    raise InputError(
                        f"{error}; a grid sweeps each list, so put this one inside another: {error.key} = "
                        "[[...]]"
                    ) from None
                raise
            if runs.setdefault(run.name, run).settings != run.settings:
                raise InputError(f"two different runs would be called {run.name}; give each [[grid]] a name")
    return list(runs.values())


def with_default_objective(recipe: Recipe, folder: Path) -> Recipe:
    """A fine-tuning's recipe, with the objective auto where it says nothing of one.

    A folder that an earlier release began, when the fixed prior was the default, goes on with that.
    """
    is_one_run = (folder / RUN.manifest).exists()
    for manifest in folder.glob(RUN.manifest if is_one_run else f"*/{RUN.manifest}"):
        stored = stored_manifest(manifest.parent, RUN)
        is_older = stored and stored.get("recipe") != recipe.fingerprint
        if is_older and stored_settings(RunFolder(manifest.parent)).objective.kind == "fixed":
            return recipe
    default = {"objective": {"kind": "auto"}}
    return replace(recipe, points=[replace(each, settings=default | each.settings) for each in recipe.points])


def as_begun(
    runs: Sequence[Run[RunSettings]], paths: Sequence[Path], recipe: Recipe
) -> list[Run[RunSettings]]:
    """The runs, with the split and the defaults that their folders began with."""
    has_begun = [stored_manifest(path, RUN) is not None for path in paths]
    kept = []
    for run, path, begun in zip(runs, paths, has_begun, strict=True):
        if any(has_begun) and (path / RUN.manifest).exists():
            stored = stored_settings(RunFolder(path))
            if stored.model.name == run.settings.model.name:  # a stored file must never name the code
                run = _with_its_split(run, stored, recipe) if begun else run
                run = _with_its_defaults(
                    run, stored, read_json(path / RUN.manifest, "run").get("recipe"), recipe
                )
        kept.append(run)
    return kept


def _with_its_split(run: Run[RunSettings], stored: RunSettings, recipe: Recipe) -> Run[RunSettings]:
    """A default split follows from the certificate's limits, which may change without new training."""
    given = run.point.settings.get("task", {})
    lasting = trained_source(stored.model.name, stored.task.name).lasting_settings
    split = {
        key: getattr(stored.task, key) for key in lasting if key not in given and getattr(stored.task, key)
    }
    if all(getattr(run.settings.task, key) == value for key, value in split.items()):
        return run
    return _training(replace(run.point, settings=run.point.settings | {"task": split | given}), recipe)


def _with_its_defaults(
    run: Run[RunSettings], stored: RunSettings, began: str | None, recipe: Recipe
) -> Run[RunSettings]:
    """The stored settings, if another release's form of this built-in recipe gave them."""
    changes = changed_training(stored.model_dump(mode="json"), run.settings.model_dump(mode="json"))
    if recipe.fingerprint in (None, began) or not changes or changes.keys() & recipe.overridden:
        return run
    log.warning(f"{recipe.name} differs from the settings stored in these runs' folders, which are kept")
    return replace(run, settings=_with_todays_files(stored, run.settings), recipe=began)


def _with_todays_files(stored: RunSettings, today: RunSettings) -> RunSettings:
    """Stored settings that read the files which are named now, so that a change of those is still refused."""
    changes: Json = {"analysis": today.analysis}
    for table, _, key in (path.partition(".") for path in PATHS):
        part = changes.get(table, getattr(stored, table))
        now = getattr(today, table)
        if not key or (hasattr(part, key) and hasattr(now, key)):
            changes[table] = part.model_copy(update={key: getattr(now, key)}) if key else now
    return stored.model_copy(update=changes)


def list_evaluations(runs: Sequence[Run[EvaluationSettings]]) -> Json:
    """What is known of planned evaluations without reading or downloading anything."""
    listed = []
    for run in runs:
        settings = run.settings
        benchmark = BENCHMARKS.get(run.settings.task)
        listed.append(
            {"name": run.name, **settings.model_dump(include={"model", "revision", "task", "limit"})}
            | {"shots": benchmark.shots if benchmark and settings.shots is None else settings.shots or 0}
            | {
                "metric": METRICS.get(
                    settings.normalisation or (benchmark.normalisation if benchmark else "")
                )
            }
        )
    return {"runs": listed}


def _training(point: Point, recipe: Recipe) -> Run[RunSettings]:
    given = point.settings
    settings = trained_source(_name_in(given, "model"), _name_in(given, "task")).complete(
        given, recipe.folder
    )
    objective = settings.objective
    task = settings.task
    objective = objective.parse(objective.model_dump(exclude=objective.ignored))
    paths = {key: path for key in ("path", "test", "tokenizer") if (path := getattr(task, key, None))}
    task = task.model_copy(update={key: str(recipe.folder / path) for key, path in paths.items()})
    in_slug = {
        "seed",
        *(f"objective.{key}" for key in (*IN_SLUG, *objective.ignored)),
    }
    others = {
        key: f"{key.rpartition('.')[2]}{slug(value)}"
        for key, value in point.swept.items()
        if key not in in_slug
    }
    # The settings that a method adds to the Transformer's make variants, as an objective's do.
    model = settings.model
    added = type(model).model_fields.keys() - Transformer.model_fields.keys() if model.method else ()
    knobs = {f"model.{key}" for key in added}
    own = [others.pop(key) for key in list(others) if key.startswith("objective.") or key in knobs]
    experiment = "-".join(filter(None, [slug(point.experiment), *others.values()]))
    variant = "-".join(filter(None, [experiment, model.method and model.name, objective.slug, *own]))
    settings = settings.model_copy(update={"objective": objective, "task": task})
    return Run(f"{variant}-seed{settings.seed}", experiment, variant, settings, point, recipe.fingerprint)


def _name_in(given: Json, table: str) -> object:
    """The name in a table of settings that is still unchecked."""
    return given[table].get("name") if isinstance(given.get(table), dict) else None


def _evaluation(point: Point, recipe: Recipe) -> Run[EvaluationSettings]:
    """Its experiment is its grid's name, or else its model's."""
    settings = _EvaluationPoint.parse(point.settings).evaluate
    folder = recipe.folder
    changes: Json = {"data": settings.data and folder / settings.data.expanduser()}
    local = folder / Path(settings.model).expanduser()
    if local.is_dir() or (is_reference(settings.model) and ".py:" in settings.model):
        changes |= {"model": str(local), "revision": None}  # the recipe's revision is of its hub name
    if Path(settings.task).suffix:
        changes["task"] = str(folder / settings.task)
    elif benchmark_name(settings.task) in BENCHMARKS:
        changes["task"] = benchmark_name(settings.task)
    elif not local.is_dir():
        raise unknown("benchmark", settings.task, BENCHMARKS)
    settings = settings.model_copy(update=changes)
    by_model = not point.experiment or "evaluate.model" in point.swept
    label = "-".join(filter(None, [point.experiment, settings.model_name if by_model else ""]))
    named = ("evaluate.model", "evaluate.task")
    others = [f"{key.rpartition('.')[2]}{value}" for key, value in point.swept.items() if key not in named]
    name = "-".join(map(slug, [*label.split("-"), Path(settings.task).stem, *others]))
    return Run(name, label, name, settings, point)
