"""The settings of a run: what a recipe says of it, and how and where it runs."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from haltwise.analysis.options import Guarantee
from haltwise.core.readouts import Readout, check_readouts
from haltwise.inference.options import LoadOptions
from haltwise.inference.runner import Baseline
from haltwise.models.registry import AnyModel, Transformer
from haltwise.tasks.base import Task
from haltwise.tasks.options import ReadOptions
from haltwise.tasks.registry import TASKS
from haltwise.training.objectives import AnyObjective, FixedPrior
from haltwise.training.optimisers import TrainSettings
from haltwise.utils.config import Settings, omitted
from haltwise.utils.devices import dtype_name
from haltwise.utils.errors import InputError, import_extra
from haltwise.utils.imports import is_reference

METRICS = {"none": "acc", "characters": "acc_norm"}  # lm-evaluation-harness's name for each normalisation


class PolicySettings(Guarantee):
    """How a job chooses its policy."""

    mean_depth: float | None = Field(None, ge=1)
    """Takes the most accurate policy within this mean depth, which has no certificate."""
    by_position: bool | None = None
    """Whether a row with many positions is scored by the fraction that are right."""


class AnalysisSettings(PolicySettings):
    """A recipe's [analysis] table."""

    certify: bool = True
    """False takes the cheapest policy within `max_drop` on validation data, with no guarantee."""
    targets: tuple[Annotated[float, Field(gt=0, le=1)], ...] | None = Field(None, min_length=1)
    """The accuracies X for D@X, the least mean depth that reaches X. By default they follow the runs."""
    fit_gates: bool = True
    """Whether gates and probes are fitted to the frozen trajectory."""
    positions: bool = omitted(False)
    """Whether the rules that stop each position apart are compared, by real runs."""


class RunSettings(Settings):
    """All that decides a trained run."""

    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the weights and the training batches."""
    task: Annotated[Task, TASKS]
    start: str | None = None
    """For text: a folder or hub name in Ouro's format, to train further. It decides the tokenizer, and all of
    `[model]` but `loops` and `block`."""
    model: AnyModel = Transformer()
    objective: AnyObjective = FixedPrior()
    train: TrainSettings = TrainSettings()
    analysis: AnalysisSettings = AnalysisSettings()

    @model_validator(mode="after")
    def _objective_fits(self) -> Self:
        self.objective.check_loops(self.model.loops)
        if self.objective.needs_shared_loops and not self.model.shares_loops:
            raise InputError(f"the objective {self.objective.kind} needs a model that repeats one block")
        return self

    @property
    def compares_positions(self) -> bool:
        return self.analysis.positions or self.objective.per_position


class EvaluationSettings(LoadOptions, ReadOptions, PolicySettings):
    """A recipe's [evaluate] table, whose keys are the flags of `haltwise evaluate`."""

    model: str = Field(min_length=1)
    task: str = Field(min_length=1)

    @property
    def loading(self) -> LoadOptions:
        return LoadOptions.parse(self.model_dump(include=set(LoadOptions.model_fields)))

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions.parse(self.model_dump(include=set(ReadOptions.model_fields)))

    @property
    def analysis(self) -> AnalysisSettings:
        return AnalysisSettings.parse(self.model_dump(include=set(PolicySettings.model_fields)))

    @property
    def model_name(self) -> str:
        if is_reference(self.model):
            return Path(self.model.rpartition(":")[0]).name.removesuffix(".py")
        return Path(self.model).resolve().name


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How and where jobs run, which a recipe does not say."""

    device: str = "auto"
    dtype: str = "auto"
    workers: int | None = None
    slurm: Mapping[str, Any] | None = None  # options of submitit's executor; None runs on this machine
    batch_size: int | None = None
    readouts: Sequence[Readout] = ()  # the user's own, which are recorded too
    baseline: Baseline | None = None
    embed_texts: bool = False  # whether the summary and the page may quote the user's rows

    @classmethod
    def of(cls, *, slurm: Any = False, device: object = "auto", dtype: Any = "auto", **more: Any) -> Self:
        """From a function's arguments, in which `slurm` may be a flag."""
        check_readouts(more.get("readouts", ()))
        on_slurm = slurm if isinstance(slurm, Mapping) else {} if slurm else None
        return cls(slurm=on_slurm, device=str(device), dtype=dtype_name(dtype), **more)

    def __post_init__(self) -> None:
        for name, value in {"--workers": self.workers, "--batch-size": self.batch_size}.items():
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")
        if self.slurm is not None:
            import_extra("submitit", "slurm")
        if self.slurm and "time" in self.slurm:
            object.__setattr__(self, "slurm", {**self.slurm, "time": _minutes(self.slurm["time"])})


def _minutes(time: object) -> int:
    """A time limit in any of Slurm's forms, as the minutes that submitit needs to requeue a job."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time), re.ASCII)
    if found is None:
        raise InputError(f"Slurm's time must be minutes, or such as 24:00:00 or 2-12, not {time!r:.40}")
    parts = [int(part) for part in found[2].split(":")]
    units = (60, 1, 1 / 60) if found[1] or len(parts) == 3 else (1, 1 / 60)
    return math.ceil(24 * 60 * int(found[1] or 0) + sum(map(operator.mul, parts, units)))
