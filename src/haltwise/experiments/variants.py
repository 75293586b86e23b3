"""Analysed runs, grouped: an experiment has variants, and a variant has a run for each seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from haltwise.core.readouts import FIXED, papers_readouts
from haltwise.experiments.results import Analysis
from haltwise.experiments.settings import RunSettings
from haltwise.inference.timing import Timing
from haltwise.training.objectives import OBJECTIVES, Objective

LEARNT = 0.05  # how far full depth must be above the commonest label's share, where there is room
UNNAMED = "model"  # stands for the name of a model that was given none
SAVING = 0.05  # of the rival's loops: a smaller saving would be lost in the noise of a timing


@dataclass(frozen=True)
class AnalysedRun:
    """A run with its results. Only a model that it trained has settings."""

    name: str
    experiment: str
    variant: str
    settings: RunSettings | None
    analysis: Analysis
    timing: Timing | None = None

    @property
    def seed(self) -> int:
        return self.settings.seed if self.settings else 0

    @property
    def forced_exits(self) -> Sequence[float]:
        return self.analysis.evidence.forced_exits.accuracy

    @property
    def learnt(self) -> bool:
        chance = self.analysis.evidence.majority_rate
        return self.forced_exits[-1] > chance + min(LEARNT, (1 - chance) / 4)


@dataclass(frozen=True)
class Variant:
    """The runs that differ only in their seed."""

    runs: Sequence[AnalysedRun]

    @property
    def name(self) -> str:
        return self.runs[0].variant

    @property
    def objective(self) -> Objective | None:
        return settings.objective if (settings := self.runs[0].settings) else None

    @property
    def kind(self) -> str:
        return self.objective.kind if self.objective else "given"

    @property
    def method(self) -> str:
        """Its model family's, if that adapts its own depth."""
        return settings.model.method if (settings := self.runs[0].settings) else ""

    @property
    def label(self) -> str:
        return self.method or (self.objective.label if self.objective else self.name)

    @property
    def phrase(self) -> str:
        if self.objective:
            return self.method or self.objective.phrase
        return "the model" if self.name == UNNAMED else f"the model {self.name!r}"

    @property
    def prior(self) -> str:
        return self.objective.prior_label if self.objective else ""

    @property
    def is_baseline(self) -> bool:
        return bool(self.objective and self.objective.is_baseline and not self.objective.per_position)

    @property
    def has_prior(self) -> bool:
        return bool(self.objective and "prior" not in self.objective.ignored)

    @property
    def own_readout(self) -> str | None:
        own = self.objective.own_readout if self.objective else "gate"
        return own if own in self.runs[0].analysis.frontiers else None

    @property
    def primary_readout(self) -> str:
        """Its own readout, or else the confidence readout that needs the least validation depth."""

        def depth(name: str) -> float:
            return fmean(run.analysis.curve(name, "validation").depth_needed() for run in self.runs)

        present = [name for name in papers_readouts("confidence") if name in self.runs[0].analysis.frontiers]
        return self.own_readout or min(present, key=depth, default=FIXED.name)

    @property
    def accuracy(self) -> float:
        """At full depth, over seeds."""
        return fmean(run.forced_exits[-1] for run in self.runs)

    @property
    def learnt(self) -> bool:
        return any(run.learnt for run in self.runs)


@dataclass(frozen=True)
class Experiment:
    """The variants that share a task and a model size, and so can be compared."""

    name: str
    task: str
    variants: Sequence[Variant]

    @cached_property
    def best(self) -> list[Variant]:
        """For each objective and prior, the β whose own readout has the most validation area, over seeds."""

        def area(variant: Variant) -> float:
            readout = variant.own_readout or FIXED.name
            return fmean(run.analysis.curve(readout, "validation").area() for run in variant.runs)

        rivals: dict[tuple[str, str], list[Variant]] = {}
        for variant in self.variants:
            rivals.setdefault((variant.label, variant.prior), []).append(variant)
        return [max(each, key=area) for each in rivals.values()]

    def of_kind(self, kind: str) -> list[Variant]:
        return [variant for variant in self.best if variant.kind == kind]

    def pairs(self, variant: Variant) -> Iterator[tuple[AnalysedRun, AnalysedRun]]:
        """The baseline's run and this variant's, for each seed that has both with one prior."""
        for baseline in () if variant.is_baseline else self.best:
            if baseline.is_baseline and (baseline.prior == variant.prior or not variant.has_prior):
                yield from ((a, b) for a in baseline.runs for b in variant.runs if a.seed == b.seed)

    def with_references(self) -> Iterator[tuple[AnalysedRun, AnalysedRun | None]]:
        """Every run, with the baseline's run that its trajectory is held to, if there is one."""
        for variant in self.variants:
            references = {ours.seed: theirs for theirs, ours in self.pairs(variant)}
            yield from ((run, references.get(run.seed)) for run in variant.runs)

    @cached_property
    def leading(self) -> list[Variant]:
        """The finding's variants: the first that has a baseline, with that, at their shared seeds."""
        for variant in (variant for kind in OBJECTIVES for variant in self.of_kind(kind)):
            if pairs := list(self.pairs(variant)):
                return [Variant(runs) for runs in zip(*pairs, strict=True)]
        return self.best[: 1 if self.best[0].objective else 2]


def experiments(runs: Sequence[AnalysedRun]) -> list[Experiment]:
    """Trained runs as experiments, in order. Grids of one name that cannot share a table are numbered."""
    grouped: dict[str, dict[tuple, dict[str, list[AnalysedRun]]]] = {}
    for run in runs:
        assert run.settings
        task = run.settings.task
        model = run.settings.model
        shared = str(task), task.model_dump_json(), model.size, run.settings.analysis.targets
        grouped.setdefault(run.experiment, {}).setdefault(shared, {}).setdefault(run.variant, []).append(run)
    return [
        Experiment(
            f"{name} ({number})".strip() if len(alike) > 1 else name,
            shared[0],
            [*map(Variant, variants.values())],
        )
        for name, alike in grouped.items()
        for number, (shared, variants) in enumerate(alike.items(), 1)
    ]
