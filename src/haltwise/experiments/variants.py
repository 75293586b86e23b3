"""Analysed runs, grouped: an experiment has variants, and a variant has a run for each seed.

An experiment's finding is a headline of one sentence, and then its figures and their basis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.frontiers import TOLERANCE, shared_accuracy
from haltwise.core.readouts import FIXED, papers_readouts
from haltwise.experiments.plan import RunSettings
from haltwise.experiments.summary import Mark, RunAnalysis, RunTiming
from haltwise.training.objectives import OBJECTIVES, Objective

LEARNT = 0.05  # how far full depth must be above the commonest label's share
SAVING = 0.05  # of the rival's loops: a smaller saving would be lost in the noise of a timing


@dataclass(frozen=True)
class AnalysedRun:
    """A run with its results. Records that the user gave have no settings."""

    name: str
    experiment: str
    variant: str
    settings: RunSettings | None
    analysis: RunAnalysis
    timing: RunTiming | None = None

    @property
    def seed(self) -> int:
        return self.settings.seed if self.settings else 0

    @property
    def forced_exits(self) -> Sequence[float]:
        return self.analysis.evidence.forced_exits.accuracy

    @property
    def learnt(self) -> bool:
        return self.forced_exits[-1] > self.analysis.evidence.majority_rate + LEARNT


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
    def label(self) -> str:
        return self.objective.label if self.objective else self.name

    @property
    def phrase(self) -> str:
        return (
            self.objective.phrase if self.objective else f"the model {self.name!r}".removesuffix(" 'model'")
        )

    @property
    def prior(self) -> str:
        return self.objective.prior_label if self.objective else ""

    @property
    def is_baseline(self) -> bool:
        return bool(self.objective and self.objective.is_baseline)

    @property
    def has_prior(self) -> bool:
        return bool(self.objective and "prior" not in self.objective.ignored)

    @property
    def step_name(self) -> str:
        return settings.model.step_name if (settings := self.runs[0].settings) else "loop"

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
        task, model = run.settings.task, run.settings.model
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


Side = tuple[Variant, str]  # with a readout


def finding(experiment: Experiment) -> tuple[str, tuple[Mark, ...]]:
    """A headline and the sentences that support it, and the points on the frontiers that they quote."""
    variants = experiment.leading
    first, seeds = variants[0], len(variants[0].runs)
    marks: tuple[Mark, ...] = ()
    if not all(variant.learnt for variant in variants):
        words = _unlearnt(variants)
    elif first.runs[0].analysis.loops == 1:
        words = f"a model with one loop has no earlier exit to take: it is {first.accuracy:.1%} accurate"
    else:
        sides = [(variant, variant.primary_readout) for variant in variants]
        sides += [(first, FIXED.name)] if len(variants) == 1 else []
        accuracy, depths = _needed(sides)
        words = _compared(sides, depths)
        marks = tuple(
            Mark(variant=variant.name, readout=readout, depth=float(depth), accuracy=accuracy)
            for (variant, readout), depth in zip(sides, depths.mean(0), strict=True)
        )
    if not first.objective:
        return f"On {experiment.task}, {words}.", marks
    basis = "These figures are from one seed" if seeds == 1 else f"These figures are means of {seeds} seeds"
    if first.has_prior:
        shape = f"geometric, with {first.prior}" if first.prior.startswith("λ") else first.prior
        basis += f". The prior, which weights each {first.step_name}'s loss in training, is {shape}"
    return f"On {experiment.task}, {words}. {basis}.", marks


def _unlearnt(variants: Sequence[Variant]) -> str:
    learnt = [variant.phrase for variant in variants if variant.learnt]
    ends = " and ".join(f"{variant.phrase} is {variant.accuracy:.1%} accurate" for variant in variants)
    chance = variants[0].runs[0].analysis.evidence.majority_rate
    return (
        f"{f'only {learnt[0]} learnt' if learnt else 'little or nothing was learnt'}. At full depth {ends}, "
        f"and always giving the commonest answer scores {chance:.1%}"
    )


def _compared(sides: Sequence[Side], depths: NDArray) -> str:
    """The words for two sides: the shallower of two models first, or a lone model and its fixed depth."""
    alone = sides[0][0] is sides[1][0]
    if not alone and depths[:, 1].mean() < depths[:, 0].mean():
        sides, depths = sides[::-1], depths[:, ::-1]
    (ours, readout), (theirs, rival) = sides
    (depth, other), step, loops = depths.mean(0), ours.step_name, ours.runs[0].analysis.loops
    if alone and other == 1:
        return (
            f"{ours.phrase} needs only the first of its {loops} {step}s. It is "
            f"{fmean(run.forced_exits[0] for run in ours.runs):.1%} accurate there, and {ours.accuracy:.1%} "
            "at full depth"
        )
    differ = min(depth, other) < (1 - SAVING) * max(depth, other)
    when = ("earlier than" if depth < other else "later than") if differ else "about as early as"
    headline = f"{ours.phrase} exits {when} {'a fixed depth would' if alone else theirs.phrase}"
    agreeing = np.count_nonzero((depths[:, 0] < depths[:, 1]) == (depth < other))
    if differ and agreeing < len(depths):
        headline += f" in {agreeing} of {len(depths)} seeds"
    if ours.accuracy < theirs.accuracy - TOLERANCE:
        headline += ", but ends less accurate"
    if alone:
        ends = f"At full depth it is {ours.accuracy:.1%} accurate. To come within a point of that"
        rival_needs = f"A random mix of fixed depths needs {other:.2f}"
    else:
        ends = (
            f"At full depth they score {ours.accuracy:.1%} and {theirs.accuracy:.1%}. To come within a point "
            "of the lower score"
        )
        rival_needs = f"The other model needs {other:.2f}, stopping on {_spoken(rival)}"
    return (
        f"{headline}. {ends}, it needs {depth:.2f} of {loops} {step}s on average, stopping on "
        f"{_spoken(readout)}. {rival_needs}. Those depths are the least that the test data allows, and carry "
        "no guarantee"
    )


def _needed(sides: Sequence[Side]) -> tuple[float, NDArray]:
    """An accuracy that both sides reach, as a mean over seeds, and the depths [seeds, 2] that they need."""
    seeds = list(
        zip(*([run.analysis.curve(name, "test") for run in v.runs] for v, name in sides), strict=True)
    )
    depths = [[curve.depth_needed(shared_accuracy(*curves)) for curve in curves] for curves in seeds]
    return fmean(shared_accuracy(*curves) for curves in seeds), np.array(depths)


def _spoken(readout: str) -> str:
    return {
        "fixed": "depth alone",
        "gate": "the gate",
        "top1": "the top probability",
        "margin": "the margin between its top two answers",
        "entropy": "the entropy of its answer",
    }.get(readout, readout)
