"""An experiment's finding: one plain sentence, made from its numbers."""

from collections.abc import Sequence
from statistics import fmean

from haltwise.study.results.claims import SAVING
from haltwise.study.results.experiment import Experiment, Finished, Variant
from haltwise.study.results.frontiers import depth_needed, shared_accuracy
from haltwise.study.results.seeds import relied_on


def leading(experiment: Experiment) -> list[Variant]:
    """The variants that the finding is about: the recipe's first pair that shares a prior, or else one."""
    for gated in (*experiment.of_kind("gate"), *experiment.of_kind("detached")):
        if pairs := list(experiment.pairs(gated)):
            return [Variant(runs) for runs in zip(*pairs, strict=True)]
    return experiment.best[:1]


def finding(experiment: Experiment) -> str:
    variants = leading(experiment)
    first, seeds = variants[0], len(variants[0].runs)
    where = f"On {first.settings.task}"
    basis = f"(prior: {first.prior}; {'one seed' if seeds == 1 else f'means of {seeds} seeds'})"
    names, ends = [_model(variant) for variant in variants], [_full_depth(v.runs) for v in variants]
    endings = " and ".join(f"{name} is {end:.1%} accurate" for name, end in zip(names, ends, strict=True))
    learnt = [any(run.learnt for run in variant.runs) for variant in variants]
    if not all(learnt):
        chance = first.runs[0].analysis["evidence"]["majority_rate"]
        outcome = (
            f"only {names[learnt.index(True)]} learnt" if any(learnt) else "little or nothing was learnt"
        )
        return (
            f"{where}, {outcome}: at full depth {endings}, where always giving the commonest answer "
            f"scores {chance:.1%} {basis}."
        )
    if (loops := first.settings.model.loops) == 1:
        return f"{where}, {endings} with its one loop, so there is no earlier exit to take {basis}."
    if len(variants) == 1:
        accuracy, (depth, fixed) = _depths([(first, relied_on(first)), (first, "fixed")])
        return (
            f"{where}, {names[0]}, stopping on {_signal(first)}, reaches {accuracy:.1%} accuracy in "
            f"{depth:.2f} of {loops} loops on average, where a fixed depth needs {fixed:.2f}; "
            f"at full depth it is {ends[0]:.1%} accurate {basis}."
        )
    accuracy, depths = _depths([(variant, relied_on(variant)) for variant in variants])
    a, b = (0, 1) if depths[0] <= depths[1] else (1, 0)
    verb = "exits earlier than" if depths[a] < (1 - SAVING) * depths[b] else "exits about as early as"
    names[0] += f", stopping on {_signal(first)}" + "," * (a == 0)
    return (
        f"{where}, {names[a]} {verb} {names[b]}: it reaches {accuracy:.1%} accuracy in {depths[a]:.2f} of "
        f"{loops} loops on average, against {depths[b]:.2f}; at full depth it is {ends[a]:.1%} accurate, "
        f"against {ends[b]:.1%} {basis}."
    )


def _depths(sides: Sequence[tuple[Variant, str]]) -> tuple[float, list[float]]:
    """For each seed, an accuracy that both sides reach and the depth that each needs; then the means."""
    rows = []
    for curves in zip(*([run.frontier(name)["test"] for run in v.runs] for v, name in sides), strict=True):
        accuracy = shared_accuracy(*curves)
        rows.append([accuracy, *(depth_needed(curve, accuracy) for curve in curves)])
    accuracy, *depths = map(fmean, zip(*rows, strict=True))
    return accuracy, depths


def _full_depth(runs: Sequence[Finished]) -> float:
    return fmean(run.forced_exits[-1] for run in runs)


def _model(variant: Variant) -> str:
    return (
        "the fixed-prior model"
        if variant.kind == "fixed"
        else f"the model with a learned {variant.objective}"
    )


def _signal(variant: Variant) -> str:
    return {"gate": "its gate", "top1": "its top probability"}.get(name := relied_on(variant), f"its {name}")
