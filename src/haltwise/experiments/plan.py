"""The runs that a recipe asks for: their settings, checked, and their names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from haltwise.experiments.recipe import Point, Recipe
from haltwise.models.transformer.network import ModelSettings
from haltwise.tasks.registry import SequenceTask
from haltwise.tasks.text import Text
from haltwise.training.objectives import ObjectiveSettings
from haltwise.training.optimisers import TrainSettings
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context

SHORTEST_TEXT_BLOCK = 8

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
    task: Annotated[SequenceTask | Text, Field(discriminator="name")]
    start: str | None = None  # a checkpoint in Ouro's format, which training on text goes on from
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
        if self.start and not isinstance(self.task, Text):
            raise ValueError('start applies only to task.name = "text"')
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
    with error_context(recipe.source):
        for point in recipe.points:
            run = _run(point, recipe)
            if runs.setdefault(run.name, run).settings != run.settings:
                raise InputError(f"two different runs would be called {run.name}; give each [[grid]] a name")
    return list(runs.values())


def _run(point: Point, recipe: Recipe) -> Run:
    try:
        settings = RunSettings.parse(point.settings)
    except InputError as error:
        if (key := str(error).partition(":")[0]) in point.swept and "tuple" in str(error):
            raise InputError(
                f"{error}; a grid sweeps each list, so put this one inside another: {key} = [[...]]"
            ) from None
        raise
    if isinstance(settings.task, Text):
        settings = _for_text(settings, recipe.folder)
    objective, task = settings.objective, settings.task
    if objective.kind == "fixed":
        objective = ObjectiveSettings(prior=objective.prior)
    paths = {key: path for key in ("path", "tokenizer") if (path := getattr(task, key, None))}
    task = task.model_copy(update={key: str(recipe.folder / path) for key, path in paths.items()})
    others = [
        f"{key.rpartition('.')[2]}{slug(value)}"
        for key, value in point.swept.items()
        if key != "seed" and not key.startswith("objective.")
    ]
    experiment = "-".join(filter(None, [slug(point.experiment), *others]))
    variant = "-".join(filter(None, [experiment, _objective_name(objective)]))
    return Run(experiment, variant, settings.model_copy(update={"objective": objective, "task": task}))


def _for_text(settings: RunSettings, folder: Path) -> RunSettings:
    """Text is learnt by Ouro's architecture, which leaves fewer settings open; a checkpoint, fewer still."""
    model, start = settings.model, settings.start
    open_settings = {"loops", "block"} | (
        set() if start else {"layers", "heads", "width", "inner", "rope_base", "tied"}
    )
    decided = [f"model.{key}" for key in model.model_fields_set - open_settings]
    if start or "tokenizer" in settings.task.model_fields_set:
        decided += [
            f"task.{key}"
            for key in settings.task.model_fields_set & {"vocabulary", "tokenizer" if start else ""}
        ]
    if decided:
        decider = (
            "the checkpoint that training starts from" if start else "Ouro's architecture or the tokenizer"
        )
        raise InputError(f"{min(decided)} is decided by {decider}; leave it out")
    if start and "loops" not in model.model_fields_set:
        raise InputError("with start, set model.loops to the number of loops to train; Ouro's own is 4")
    if settings.objective.gate_kind == "mlp":
        raise InputError('Ouro\'s format has room for a linear gate only; set objective.gate = "linear"')
    if model.block < SHORTEST_TEXT_BLOCK:
        raise InputError(f"model.block must be at least {SHORTEST_TEXT_BLOCK} for text, not {model.block}")
    ouro = {"mlp": "swiglu", "positions": "rope", "bias": False, "norm_between": True}
    start = str(folder / start) if start and (folder / start).exists() else start  # else a hub name
    return settings.model_copy(
        update={"model": ModelSettings.parse(model.model_dump() | ouro), "start": start}
    )


def _objective_name(objective: ObjectiveSettings) -> str:
    prior = f"lambda{objective.prior}" if isinstance(objective.prior, float) else slug(objective.prior)
    if objective.kind == "fixed":
        return f"fixed-{prior}"
    gate = objective.gate if objective.kind == "gate" else f"detached-{objective.gate}"
    return f"{gate}-{prior}-beta{objective.beta:g}"


def slug(value: Any) -> str:
    """A value as part of a folder's name."""
    return re.sub(r"[^\w.]+", "_", str(value)).strip("_.")[-60:]
