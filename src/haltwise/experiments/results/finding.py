"""An experiment's finding: one plain sentence, made from its numbers.

It reads "headline: figures (basis)", and the report sets the headline apart.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from haltwise.experiments.results.claims import SAVING
from haltwise.experiments.results.experiment import Experiment, Variant
from haltwise.experiments.results.frontiers import TOLERANCE, shared_accuracy
from haltwise.experiments.results.seeds import primary_readout
from haltwise.utils.storage import Json

Side = tuple[Variant, str]  # with a readout


def finding(experiment: Experiment) -> Json:
    """The sentence, the variants that it is about, and the points on their frontiers that it quotes."""
    variants = _leading(experiment)
    first, seeds = variants[0], len(variants[0].runs)
    marks: list[Json] = []
    if not all(map(_learnt, variants)):
        words = _unlearnt(variants)
    elif first.settings.model.loops == 1:
        words = f"a model with one loop has no earlier exit to take: it is {_end(first):.1%} accurate"
    else:
        sides = [(variant, primary_readout(variant)) for variant in variants] + [(first, "fixed")] * (
            len(variants) == 1
        )
        accuracy, depths = _needed(sides)
        words = _compared(sides, accuracy, depths)
        marks = [
            {"variant": variant.name, "readout": readout, "depth": float(depth), "accuracy": accuracy}
            for (variant, readout), depth in zip(sides, depths.mean(0), strict=True)
        ]
    prior = "uniform prior" if first.prior == "uniform" else f"prior with {first.prior}"
    basis = f"{prior}, {'one seed' if seeds == 1 else f'means of {seeds} seeds'}"
    return {
        "finding": f"On {first.settings.task}, {words} ({basis}).",
        "leading": [variant.name for variant in variants],
        "marks": marks,
    }


def _leading(experiment: Experiment) -> list[Variant]:
    """The recipe's first fixed-prior and gated variants that share a prior, at their shared seeds; or one."""
    for gated in (*experiment.of_kind("gate"), *experiment.of_kind("detached")):
        if pairs := list(experiment.pairs(gated)):
            return [Variant(runs) for runs in zip(*pairs, strict=True)]
    return experiment.best[:1]


def _unlearnt(variants: Sequence[Variant]) -> str:
    learnt = [_model(variant) for variant in variants if _learnt(variant)]
    ends = " and ".join(f"{_model(variant)} is {_end(variant):.1%} accurate" for variant in variants)
    chance = variants[0].runs[0].analysis["evidence"]["majority_rate"]
    return (
        f"{f'only {learnt[0]} learnt' if learnt else 'little or nothing was learnt'}: at full depth {ends}, "
        f"and always giving the commonest answer scores {chance:.1%}"
    )


def _compared(sides: Sequence[Side], accuracy: float, depths: NDArray) -> str:
    """The shallower of two models comes first. A lone model comes before its own fixed depth."""
    alone = sides[0][0] is sides[1][0]
    if not alone and depths[:, 1].mean() < depths[:, 0].mean():
        sides, depths = sides[::-1], depths[:, ::-1]
    (ours, readout), (theirs, rival) = sides
    depth, other = depths.mean(0)
    when = "about as early as"
    if min(depth, other) < (1 - SAVING) * max(depth, other):
        when = "earlier than" if depth < other else "later than"
    headline = f"{_model(ours)} exits {when} {'a fixed depth would' if alone else _model(theirs)}"
    agreeing = np.count_nonzero((depths[:, 0] < depths[:, 1]) == (depth < other))
    if when != "about as early as" and agreeing < len(depths):
        headline += f" in {agreeing} of {len(depths)} seeds"
    if _end(ours) < _end(theirs) - TOLERANCE:
        headline += ", but ends less accurate"
    ends = (
        f"it is {_end(ours):.1%} accurate" if alone else f"they score {_end(ours):.1%} and {_end(theirs):.1%}"
    )
    return (
        f"{headline}: it reaches {accuracy:.1%} accuracy in {depth:.2f} of {ours.settings.model.loops} loops "
        f"on average, stopping on {_signal(readout)}, against {other:.2f} on {_signal(rival)}; at full depth "
        f"{ends}"
    )


def _needed(sides: Sequence[Side]) -> tuple[float, NDArray]:
    """The mean over seeds of an accuracy that both sides reach, and [seeds, 2] depths that they need."""
    seeds = list(zip(*([run.curve(name, "test") for run in v.runs] for v, name in sides), strict=True))
    depths = [[curve.depth_needed(shared_accuracy(*curves)) for curve in curves] for curves in seeds]
    return fmean(shared_accuracy(*curves) for curves in seeds), np.array(depths)


def _learnt(variant: Variant) -> bool:
    return any(run.learnt for run in variant.runs)


def _end(variant: Variant) -> float:
    return fmean(run.forced_exits[-1] for run in variant.runs)


def _model(variant: Variant) -> str:
    names = {"fixed": "fixed-prior", "gate": "learned-gate", "detached": "detached-gate"}
    return f"the {names[variant.kind]} model"


def _signal(readout: str) -> str:
    return {"fixed": "depth alone", "gate": "the gate", "top1": "the top probability"}.get(readout, readout)
