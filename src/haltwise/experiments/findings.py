"""What an experiment found, in sentences: a model's policy, or the comparison of two models."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.frontiers import TOLERANCE, shared_accuracy
from haltwise.analysis.statement import ABOUT_POSITIONS, about_the_score, counted, percent
from haltwise.experiments.results import Analysis, PolicyResult
from haltwise.experiments.speedup_finding import ORIGINAL, speedup_sentences
from haltwise.experiments.summary import Mark, Methods
from haltwise.experiments.variants import SAVING, Experiment, Variant
from haltwise.inference.timing import Timing
from haltwise.tasks.sequence import SyntheticTask

Side = tuple[Variant, str]  # with a readout

_SPOKEN = {
    "fixed": "depth alone",
    "gate": "the gate",
    "top1": "the top probability",
    "margin": "the margin between its top two answers",
    "entropy": "the entropy of its answer",
}
MASTERED = 0.9  # of a task whose every example can be answered


class Finding(NamedTuple):
    """A headline, the sentences that support it, and the points on the frontiers that they quote."""

    headline: str
    details: Sequence[str] = ()
    marks: tuple[Mark, ...] = ()

    @property
    def text(self) -> str:
        return " ".join([self.headline, *self.details])


def finding(experiment: Experiment, methods: Methods | None = None) -> Finding:
    """`methods` compares its ways to give each position a depth. Where it has several, they lead."""
    if methods and methods.are_several:
        return _methods(experiment.task, methods)
    variants = experiment.leading
    first = variants[0]
    analysis = first.runs[0].analysis
    on_task = f"On {experiment.task},"
    if first.objective and analysis.labelled and not all(variant.learnt for variant in variants):
        found = _unlearnt(on_task, variants)
    elif analysis.policy is None:
        found = Finding(
            f"{on_task} a model with a depth of 1 has no earlier exit: it scores {first.accuracy:.1%}."
        )
    elif len(variants) > 1:
        found = _compared(on_task, variants)
    elif len(first.runs) > 1:
        found = _policies(on_task, first)
    else:
        found = policy_finding(experiment.task, first.name, analysis, first.runs[0].timing)
    details = list(found.details)
    if len(variants) == len(first.runs) == 1:
        details += _about_the_baseline(analysis)
    if first.objective and (len(variants) > 1 or len(first.runs) > 1):
        details += _basis(first)
    if len(variants) == len(first.runs) == 1 and analysis.positions and analysis.positions.statement:
        details.append(f"position-policy.json stops each position apart. {analysis.positions.statement}")
    if analysis.policy and (loss := analysis.policy.calibration.task_loss):
        details.append(about_the_score(loss, analysis.measure))
    for name, (own, other) in ((analysis.policy and analysis.policy.test.other_metrics) or {}).items():
        details.append(f"Its {name} is {own:.3f}, against {other:.3f} for {reference_of(analysis)}.")
    return found._replace(details=details + [ABOUT_POSITIONS] * bool(analysis.by_position))


def _methods(task: str, found: Methods) -> Finding:
    baseline = next(each for each in found.methods if each.name == found.baseline)
    others = [each for each in found.methods if each is not baseline]
    best = max(others, key=lambda each: each.own.mean or 0)
    headline = (
        f"On {task}, at {found.budget:.2f} loops' work for a token, the baseline ({baseline.name}) scores "
        f"{baseline.own.mean:.1%} on test data. The highest of the other methods, {best.name}, scores "
        f"{best.own.mean:.1%}."
    )
    at_fault = {"readout": "The stopping rule is at fault in", "trajectory": "The trajectory is at fault in"}
    details = [
        f"{phrase}: {'; '.join(names)}."
        for cause, phrase in at_fault.items()
        if (names := [each.name for each in others if each.bottleneck in (cause, "both")])
    ]
    return Finding(headline, details)


def policy_finding(task: str, variant: str, run: Analysis, timing: Timing | None) -> Finding:
    """What one model's user can ship. Nothing in it was chosen with test labels."""
    policy = run.policy
    assert policy
    depth = f"{policy.test.depth:.2f} of {run.loops} {run.step}s on average"
    status = policy_label(policy, run.loops)
    if policy.test.depth == run.loops:
        headline = f"no early exit is certified for {run.model.name if run.model else 'this model'}"
    else:
        headline = f"the {status} runs {depth}"
    mark = Mark(
        variant=variant,
        readout=policy.readout,
        depth=policy.test.depth,
        accuracy=policy.test.accuracy,
        label=status,
    )
    if run.shipping:
        first, *details = speedup_sentences(run, run.shipping, timing)
        return Finding(first, details, (mark,))
    return Finding(f"On {task}, {headline}.", [*_about_the_policy(run, policy, timing)], (mark,))


def policy_label(policy: PolicyResult, loops: int) -> str:
    if policy.test.depth == loops:
        return "full depth"
    return "certified policy" if policy.calibration.certified else "uncertified policy"


def own_timing(policy: PolicyResult, timing: Timing | None) -> Timing | None:
    """The timing, if it is of this policy. An evaluation whose policy is full depth times another."""
    return timing if timing and timing.policy in (None, policy.calibration.policy) else None


def reference_of(run: Analysis) -> str:
    """What a run's answers are compared with, unless its certificate names another reference."""
    calibration = run.policy and run.policy.calibration
    # Its labels may have been a classifier's answers.
    if run.shipping or (not run.labelled and calibration and calibration.labelled):
        return ORIGINAL if run.shipping else "the original classifier"
    return "full depth"


def rival_of(run: Analysis, policy: PolicyResult) -> tuple[str, float]:
    """The name and the test accuracy of what a policy is set beside: its reference, or else full depth."""
    calibration = policy.calibration
    other = policy.test.reference_accuracy
    name = calibration.reference if other is not None or not calibration.against else None
    return name or "full depth", run.full_depth_score if other is None else other


def _about_the_policy(run: Analysis, policy: PolicyResult, timing: Timing | None) -> Iterator[str]:
    test = policy.test
    exits = policy.test.depth < run.loops
    rows = counted(run.test_rows, f"test {run.unit}")
    metric = f" ({run.metric})" if run.acc is not None else ""
    if not run.labelled:
        yield (
            f"Without labels, it is judged by agreement: on {rows}, {test.accuracy:.1%} with "
            f"{reference_of(run)}."
        )
    elif exits:
        rival, score = rival_of(run, policy)
        yield f"On {rows} it scores {test.accuracy:.1%}{metric}, against {score:.1%} for {rival}."
    else:
        yield f"On {rows} it scores {test.accuracy:.1%}{metric} with all {run.loops} {run.step}s."
    if not exits and test.reference_accuracy is not None:
        yield f"The reference, {policy.calibration.reference}, scores {test.reference_accuracy:.1%}."
    budget = policy.calibration.max_drop
    if policy.calibration.certified and test.drop_interval and test.drop_interval.low > budget:
        yield (
            f"That is clearly more than the certified drop of {percent(budget)}, so do not rely on the "
            "certificate for rows like these."
        )
    timing = own_timing(policy, timing)
    if exits and timing and run.unit != "token":
        is_slower = timing.speedup_range[1] < 1
        yield (
            f"It is slower than full depth ({timing.speedup:.2f}×), since its signal costs more than it "
            "saves."
            if is_slower
            else f"It is {timing.speedup:.2f} times as fast as full depth."
        )
    if not exits and run.table:
        points = {"its gate": run.table.get("gate")}
        if best := run.table.get("best"):
            points[f"the best exit rule, {best.readout},"] = best
        reached = [
            f"{name} reaches {at.accuracy:.1%} in {at.depth:.2f} {run.step}s"
            for name, at in points.items()
            if at
        ]
        yield from [f"Without a guarantee, {' and '.join(reached)}."] if reached else []


def _about_the_baseline(run: Analysis) -> Iterator[str]:
    if run.baseline and run.baseline.lead.low <= 0:
        verdict = (
            "better" if run.baseline.lead.high < 0 else "as good on these rows, and needs no fine-tuning"
        )
        score = f"{run.baseline.accuracy:.1%}"
        yield f"A linear head on the untouched encoder scores {score}, which is {verdict}."


def _policies(on_task: str, variant: Variant) -> Finding:
    """Of one model that was trained with several seeds."""
    analysis = variant.runs[0].analysis
    policies = [run.analysis.policy for run in variant.runs if run.analysis.policy]
    depth = fmean(each.test.depth for each in policies)
    score = fmean(each.test.accuracy for each in policies)
    certified = sum(each.calibration.certified and each.test.depth < analysis.loops for each in policies)
    beating = sum(each.beats_fixed_depth for each in policies)
    return Finding(
        f"{on_task} {variant.phrase}'s policies run {depth:.2f} of {analysis.loops} {analysis.step}s on "
        "average.",
        [
            f"Their {analysis.measure} on test data is {score:.1%}, against {variant.accuracy:.1%} at full "
            "depth.",
            f"An early exit is certified in {certified} of {len(policies)} seeds, and clearly beats a fixed "
            f"depth of the same cost in {beating}.",
        ],
    )


def _unlearnt(on_task: str, variants: Sequence[Variant]) -> Finding:
    learnt = [variant.phrase for variant in variants if variant.learnt]
    ends = " and ".join(f"{variant.phrase} is {variant.accuracy:.1%} accurate" for variant in variants)
    chance = variants[0].runs[0].analysis.evidence.majority_rate
    return Finding(
        f"{on_task} {f'only {learnt[0]} learnt' if learnt else 'little or nothing was learnt'}.",
        [f"At full depth {ends}, and always giving the commonest answer scores {chance:.1%}."],
    )


def _compared(on_task: str, variants: Sequence[Variant]) -> Finding:
    """Two models, of which the shallower comes first."""
    sides = [(variant, variant.primary_readout) for variant in variants]
    accuracy, depths = _needed(sides)
    marks = tuple(
        Mark(variant=variant.name, readout=readout, depth=float(depth), accuracy=accuracy)
        for (variant, readout), depth in zip(sides, depths.mean(0), strict=True)
    )
    if depths[:, 1].mean() < depths[:, 0].mean():
        sides = sides[::-1]
        depths = depths[:, ::-1]
    (ours, readout), (theirs, rival) = sides
    depth, other = depths.mean(0)
    analysis = ours.runs[0].analysis
    differ = depth < (1 - SAVING) * other
    headline = (
        f"{on_task} {ours.phrase} exits {'earlier than' if differ else 'about as early as'} {theirs.phrase}"
    )
    agreeing = np.count_nonzero(depths[:, 0] < depths[:, 1])
    if differ and agreeing < len(depths):
        headline += f" in {agreeing} of {len(depths)} seeds"
    if ours.accuracy < theirs.accuracy - TOLERANCE:
        headline += ", but ends less accurate" if analysis.labelled else ", but ends with less agreement"
    details = [
        f"At full depth they score {ours.accuracy:.1%} and {theirs.accuracy:.1%}.",
        f"To come within a point of the lower score, the first needs {depth:.2f} of {analysis.loops} "
        f"{analysis.step}s on average, stopping on {_SPOKEN.get(readout, readout)}.",
        f"The second needs {other:.2f}, stopping on {_SPOKEN.get(rival, rival)}.",
        "Those depths are a best case, picked on the test data, and carry no guarantee.",
    ]
    settings = ours.runs[0].settings
    if (
        settings
        and isinstance(settings.task, SyntheticTask)
        and max(ours.accuracy, theirs.accuracy) < MASTERED
    ):
        details.insert(0, "Neither has mastered the task, so longer training may well change that.")
    return Finding(f"{headline}.", details, marks)


def _needed(sides: Sequence[Side]) -> tuple[float, NDArray]:
    """An accuracy that both sides reach, as a mean over seeds, and the depths [seeds, 2] that they need."""
    by_side = ([run.analysis.curve(name, "test") for run in variant.runs] for variant, name in sides)
    seeds = list(zip(*by_side, strict=True))
    depths = [[curve.depth_needed(shared_accuracy(*curves)) for curve in curves] for curves in seeds]
    return fmean(shared_accuracy(*curves) for curves in seeds), np.array(depths)


def _basis(variant: Variant) -> Iterator[str]:
    seeds = len(variant.runs)
    yield "These figures are from one seed." if seeds == 1 else f"These figures are means of {seeds} seeds."
    if variant.objective and variant.has_prior:
        is_geometric = isinstance(variant.objective.prior, float)
        shape = f"geometric, with {variant.prior}" if is_geometric else variant.prior
        yield f"The prior, which weights each {variant.runs[0].analysis.step}'s loss in training, is {shape}."
