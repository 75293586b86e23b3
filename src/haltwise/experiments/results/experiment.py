"""Finished runs, grouped: an experiment has variants, and a variant has a run for each seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from haltwise.experiments.plan import Run, RunSettings
from haltwise.experiments.results.frontiers import Curve, Split
from haltwise.utils.storage import Json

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

    def curve(self, readout: str, split: Split) -> Curve:
        return Curve.of(self.analysis, readout, split)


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
        """The fixed-prior run and the gated run of each seed that has both, with one prior."""
        for fixed in self.of_kind("fixed"):
            if fixed.prior == gated.prior:
                yield from ((a, b) for a in fixed.runs for b in gated.runs if a.seed == b.seed)

    def with_references(self) -> Iterator[tuple[Finished, Finished | None]]:
        """Every run, with the fixed-prior run that its trajectory is held to, if it has a gate."""
        for variant in self.variants:
            references = {} if variant.kind == "fixed" else {b.seed: a for a, b in self.pairs(variant)}
            yield from ((run, references.get(run.seed)) for run in variant.runs)


def experiments(finished: Sequence[Finished]) -> list[Experiment]:
    """In the recipe's order. Grids of one name that cannot share a table are kept apart, and numbered."""
    grouped: dict[str, dict[tuple, dict[str, list[Finished]]]] = {}
    for each in finished:
        settings, model = each.run.settings, each.run.settings.model
        shared = (
            settings.task.model_dump_json(),
            model.loops,
            model.layers,
            model.width,
            settings.analysis.targets,
        )
        variants = grouped.setdefault(each.run.experiment, {}).setdefault(shared, {})
        variants.setdefault(each.run.variant, []).append(each)
    return [
        Experiment(
            f"{name} ({place})".strip() if len(alike) > 1 else name, [*map(Variant, variants.values())]
        )
        for name, alike in grouped.items()
        for place, variants in enumerate(alike.values(), 1)
    ]


def _gate_area(variant: Variant) -> float:
    return fmean(
        run.curve("fixed" if variant.kind == "fixed" else "gate", "validation").area() for run in variant.runs
    )
