"""A study of pretrained models: an evaluation at each point of a recipe's grid, and one report of all."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from haltwise.experiments.evaluation.conduct import Running, conduct_evaluation
from haltwise.experiments.evaluation.paper import claim
from haltwise.experiments.evaluation.results import METRICS
from haltwise.experiments.evaluation.settings import Evaluation
from haltwise.experiments.folder import RunFolder, check_summary, locked
from haltwise.experiments.plan import slug
from haltwise.experiments.recipe import Point, Recipe
from haltwise.experiments.worker import failure_noted
from haltwise.reporting.files import write_report
from haltwise.tasks.multiple_choice.benchmarks import BENCHMARKS
from haltwise.utils.config import Settings
from haltwise.utils.devices import choose_device
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.storage import Json, write_json

TYPE = "evaluation study"


class _Point(Settings):
    evaluate: Evaluation


@dataclass(frozen=True)
class Pair:
    name: str  # of its folder
    label: str  # its grid's name, or else its model's
    settings: Evaluation

    def planned(self) -> Json:
        """What is known without reading or downloading anything."""
        settings, benchmark = self.settings, BENCHMARKS.get(self.settings.task)
        normalisation = settings.normalisation or (benchmark.normalisation if benchmark else "")
        return {
            "name": self.name,
            **settings.model_dump(include={"model", "revision", "task", "limit"}),
            "shots": benchmark.shots if benchmark and settings.shots is None else settings.shots or 0,
            "metric": METRICS.get(normalisation),
        }


def plan_pairs(recipe: Recipe) -> list[Pair]:
    pairs: dict[str, Pair] = {}
    with error_context(recipe.source):
        for point in recipe.points:
            pair = _pair(point, recipe.folder)
            if pairs.setdefault(pair.name, pair) != pair:
                raise InputError(f"two different runs would be called {pair.name}; give each [[grid]] a name")
    return list(pairs.values())


def _pair(point: Point, folder: Path) -> Pair:
    settings = _Point.parse(point.settings).evaluate
    changes: Json = {"data": settings.data and folder / settings.data.expanduser()}
    if (local := folder / Path(settings.model).expanduser()).is_dir():
        changes |= {"model": str(local), "revision": None}  # the recipe's revision is of its hub name
    if Path(settings.task).suffix:
        changes["task"] = str(folder / settings.task)
    elif settings.task not in BENCHMARKS:
        raise unknown("benchmark", settings.task, BENCHMARKS)
    settings = settings.model_copy(update=changes)
    own_name = not point.experiment or "evaluate.model" in point.swept
    label = "-".join(filter(None, [point.experiment, settings.model_name * own_name]))
    others = [
        f"{key.rpartition('.')[2]}{value}"
        for key, value in point.swept.items()
        if key not in ("evaluate.model", "evaluate.task")
    ]
    parts = [*label.split("-"), Path(settings.task).stem, *others]
    return Pair("-".join(map(slug, parts)), label, settings)


def conduct_pairs(recipe: Recipe, pairs: Sequence[Pair], out: Path, running: Running) -> Json:
    """One pair at a time, since each fills the device. One that fails is listed with its cause."""
    choose_device(running.device)
    with locked(out):
        check_summary(out, TYPE)
        runs = []
        for number, pair in enumerate(pairs, 1):
            log.info(f"{pair.name}, {number} of {len(pairs)}")
            runs.append(_conduct(pair, out / pair.name, running))
        finished = [run for run in runs if run["status"] == "finished"]
        c7 = claim(finished)
        summary = {
            "type": TYPE,
            "name": recipe.name,
            "description": recipe.description,
            "finding": _finding(c7, len(finished), len(runs)),
            "claims": [c7],
            "runs": runs,
        }
        write_json(out / "summary.json", "summary", summary)
        write_report(out)
    return summary


def _conduct(pair: Pair, out: Path, running: Running) -> Json:
    folder = RunFolder(out)
    folder.error.unlink(missing_ok=True)
    with failure_noted(folder):
        summary = conduct_evaluation(pair.settings, out, running, label=pair.label)
        return summary | {"name": pair.name, "status": "finished", "error": None}
    error = folder.cause_of_failure()
    log.warning(f"{pair.name} failed: {error}")
    return {"name": pair.name, "status": "failed", "error": error}


def _finding(c7: Json, finished: int, planned: int) -> str:
    if not finished:
        return "No evaluation has finished, so nothing was measured."
    count, (mean, greatest) = f"{finished} of {planned} evaluations finished", c7["checks"]
    if mean["mean"] is None:
        return f"{count}, but none is of a model with a gate that scores above chance, as claim C7 needs."
    status = c7["status"] if c7["status"] in ("holds", "does not hold") else f"is {c7['status']}"
    return (
        f"{count}. At equal depth, the best readout less the gate is {100 * mean['mean']:+.1f} points on "
        f"average and {100 * greatest['mean']:+.1f} at most: claim C7 {'; '.join([status, *c7['notes']])}."
    )
