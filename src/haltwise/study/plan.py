"""The runs that a recipe asks for: their settings, checked, and their names."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from haltwise.errors import InputError, located
from haltwise.models.transformer.settings import ModelSettings
from haltwise.settings import Settings
from haltwise.study.recipe import Point, Recipe
from haltwise.tasks.sequence import SequenceTask
from haltwise.training.settings import ObjectiveSettings, TrainSettings

Rate = Annotated[float, Field(gt=0, lt=1)]


class AnalysisSettings(Settings):
    max_drop: Rate = 0.01
    confidence: Rate = 0.95
    certify: bool = True
    targets: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        (0.95, 0.98, 0.99), min_length=1
    )  # of D@X
    fit_gates: bool = True  # whether gates fitted to the frozen trajectory join the readouts


class RunSettings(Settings):
    seed: int = Field(0, ge=0, lt=2**32)  # of the weights and the training batches
    task: Annotated[SequenceTask, Field(discriminator="name")]
    model: ModelSettings = ModelSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    train: TrainSettings = TrainSettings()
    analysis: AnalysisSettings = AnalysisSettings()

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        prior, loops = self.objective.prior, self.model.loops
        if isinstance(prior, tuple) and len(prior) != loops:
            raise ValueError(f"objective.prior lists {len(prior)} weights, but model.loops is {loops}")
        if self.objective.kind != "fixed" and loops == 1:
            raise ValueError('a gate has nothing to decide with one loop; set objective.kind = "fixed"')
        return self


@dataclass(frozen=True)
class Run:
    experiment: str  # runs of one experiment share a task and a model, and can be compared
    variant: str  # the same for all seeds
    settings: RunSettings

    @property
    def name(self) -> str:
        return f"{self.variant}-seed{self.settings.seed}"


def plan_runs(recipe: Recipe) -> list[Run]:
    """Points that differ only in what their objective ignores, such as β without a gate, are one run."""
    runs: dict[str, Run] = {}
    with located(recipe.source):
        for point in recipe.points:
            run = _run(point, recipe)
            if runs.setdefault(run.name, run).settings != run.settings:
                raise InputError(f"two different runs would be called {run.name}; give each [[grid]] a name")
    return list(runs.values())


def _run(point: Point, recipe: Recipe) -> Run:
    settings = RunSettings.parse(point.settings)
    objective, task = settings.objective, settings.task
    if objective.kind == "fixed":
        objective = ObjectiveSettings(prior=objective.prior)
    if path := getattr(task, "path", None):
        task = task.model_copy(update={"path": str(recipe.folder / path)})
    others = [
        f"{key.rpartition('.')[2]}{_slug(value)}"
        for key, value in point.swept.items()
        if key != "seed" and not key.startswith("objective.")
    ]
    experiment = "-".join(filter(None, [_slug(point.experiment), *others]))
    variant = "-".join(filter(None, [experiment, _objective_name(objective)]))
    return Run(experiment, variant, settings.model_copy(update={"objective": objective, "task": task}))


def _objective_name(objective: ObjectiveSettings) -> str:
    prior = f"lambda{objective.prior}" if isinstance(objective.prior, float) else _slug(objective.prior)
    if objective.kind == "fixed":
        return f"fixed-{prior}"
    gate = objective.gate if objective.kind == "gate" else f"detached-{objective.gate}"
    return f"{gate}-{prior}-beta{objective.beta:g}"


def _slug(value: Any) -> str:
    """A value as part of a folder's name."""
    return re.sub(r"[^\w.]+", "_", str(value)).strip("_.")[-60:]
