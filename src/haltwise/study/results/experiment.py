"""Finished runs, grouped: an experiment has variants, and a variant has a run for each seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from haltwise.study.plan import Run, RunSettings
from haltwise.study.results.frontiers import area
from haltwise.study.results.records import Json

LEARNT = 0.05  # how far full depth must be above the commonest label's share


@dataclass(frozen=True)
class Finished:
    run: Run
    analysis: Json
    timing: Json | None

    @property
    def seed(self) -> int:
        return self.run.settings.seed

    @property
    def forced_exits(self) -> list[float]:
        return self.analysis["evidence"]["forced_exits"]["accuracy"]

    @property
    def learnt(self) -> bool:
        return self.forced_exits[-1] > self.analysis["evidence"]["majority_rate"] + LEARNT

    def frontier(self, readout: str) -> Json:
        return self.analysis["frontiers"][readout]


@dataclass(frozen=True)
class Variant:
    runs: Sequence[Finished]

    @property
    def name(self) -> str:
        return self.runs[0].run.variant

    @property
    def settings(self) -> RunSettings:
        return self.runs[0].run.settings

    @property
    def kind(self) -> str:
        return self.settings.objective.kind

    @property
    def objective(self) -> str:
        """In words, without the prior and β."""
        gate = "MLP gate" if self.settings.objective.gate == "mlp" else "linear gate"
        return {"fixed": "fixed prior", "gate": gate, "detached": f"detached {gate}"}[self.kind]

    @property
    def prior(self) -> str:
        prior = self.settings.objective.prior
        if isinstance(prior, tuple):
            return "weights " + ", ".join(f"{weight:g}" for weight in prior)
        return prior if isinstance(prior, str) else f"λ = {prior:g}"


@dataclass(frozen=True)
class Experiment:
    name: str
    variants: Sequence[Variant]

    @cached_property
    def best(self) -> list[Variant]:
        """For each objective and prior, the β whose gate has the most validation area, over seeds."""
        rivals: dict[tuple[str, str], list[Variant]] = {}
        for variant in self.variants:
            rivals.setdefault((variant.objective, variant.prior), []).append(variant)
        return [max(each, key=_gate_area) for each in rivals.values()]

    def of_kind(self, kind: str) -> list[Variant]:
        return [variant for variant in self.best if variant.kind == kind]

    def pairs(self, gated: Variant) -> Iterator[tuple[Finished, Finished]]:
        """The fixed-prior run and the gated run of each seed that has both, with one prior and task."""
        for fixed in self.of_kind("fixed"):
            if fixed.prior == gated.prior and fixed.settings.task == gated.settings.task:
                yield from ((a, b) for a in fixed.runs for b in gated.runs if a.seed == b.seed)


def experiments(finished: Sequence[Finished]) -> list[Experiment]:
    """In the recipe's order."""
    grouped: dict[str, dict[str, list[Finished]]] = {}
    for each in finished:
        grouped.setdefault(each.run.experiment, {}).setdefault(each.run.variant, []).append(each)
    return [Experiment(name, [*map(Variant, variants.values())]) for name, variants in grouped.items()]


def _gate_area(variant: Variant) -> float:
    return fmean(area(run.analysis, "fixed" if variant.kind == "fixed" else "gate") for run in variant.runs)
