"""The diagnosis, which splits a shortfall in accuracy between the readout and the trajectory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.compare import shared_readouts
from haltwise.analysis.evidence import Evidence, baselines, evidence
from haltwise.analysis.fit_gate import fit_gates
from haltwise.analysis.frontiers import RandomizedPolicy, Tuner
from haltwise.analysis.splits import (
    check_paired,
    check_rate,
    check_split,
    ensure_signals,
    rows_for_test,
    subset,
)
from haltwise.analysis.statistics import Groups, Interval
from haltwise.core.policy import fitted_gates
from haltwise.core.readouts import FIXED, FittedGate, Readout
from haltwise.core.trajectories import Trajectories, resolve
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.result import Result, data_frame, single_values

Bottleneck = Literal["trajectory", "readout", "both", "none", "inconclusive"]

HEADROOM = 1.1
FEWEST_GROUPS_TO_REFIT = 8
NEAR_CHANCE = 0.2  # of the way from the majority rate to full-depth accuracy
OVERTHINKING = 0.02
MISCALIBRATED = 0.1
SAME_DEPTH = 0.05  # a spread in loops


@dataclass(frozen=True)
class Gap(Interval):
    """A shortfall in test accuracy, with its paired 95% interval and where that lies from the tolerance."""

    status: Literal["present", "absent", "unsettled"]


@dataclass(frozen=True)
class TunedResult(Result):
    """A readout tuned to the budget on validation data, and measured on test data."""

    readout: str
    policies: tuple[str, ...]  # the one or two neighbouring points that are mixed
    shares: tuple[float, ...]
    accuracy: float
    depth: float


@dataclass(frozen=True, repr=False, kw_only=True)
class Verdict(Result):
    """The two gaps and what follows from them: a diagnosis without its evidence."""

    bottleneck: Bottleneck
    readout_gap: Gap  # best minus examined
    trajectory_gap: Gap | None  # the target, or else the reference's best, minus this record's best
    examined: TunedResult
    best: TunedResult  # of all readouts and refitted gates, chosen on validation data
    reference: TunedResult | None  # the reference's best
    target: float | None
    budget: float  # a mean depth
    tolerance: float
    loops: int
    test_rows: int  # fewer than the record has, if a refitted gate wins and hidden states are a sample
    refitted_gates: tuple[str, ...]
    verdict: str = ""
    findings: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()

    @property
    def roles(self) -> dict[str, TunedResult]:
        tuned = {"examined": self.examined, "best": self.best, "reference": self.reference}
        return {role: each for role, each in tuned.items() if each}

    def to_pandas(self) -> Any:
        """A DataFrame with a row for the examined readout, the best one and the reference's best."""
        return data_frame([{"role": role, **single_values(t.to_json())} for role, t in self.roles.items()])


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis(Verdict):
    """Whether the readout or the trajectory is at fault, with the evidence and what to try next."""

    evidence: Evidence  # of the test record

    def __repr__(self) -> str:
        return f"<Diagnosis: bottleneck {self.bottleneck!r} at a mean depth of {self.budget:.2f}>"


def diagnose(
    val: Trajectories,
    test: Trajectories,
    *,
    target: float | None = None,
    reference: tuple[Trajectories, Trajectories] | None = None,
    readout: str | Readout | None = None,
    budget: float | None = None,
    tolerance: float = 0.01,
) -> Diagnosis:
    """Say whether the readout or the trajectory is at fault, at one mean depth: the `budget`.

    `readout` is the one that you rely on: by default the gate, or "fixed" depth where there is none.
    The trajectory is held to a `target` accuracy, or else to a `reference`: another model's validation
    and test records of the same examples. A gap within `tolerance` does not count.
    """
    _check(val, test, target, reference, budget, tolerance)
    given = fitted_gates(readout)
    if readout is None:
        readout = "gate" if "gate" in val.readouts and "gate" in test.readouts else FIXED.name
    elif not given:
        val, test = ensure_signals(val, [readout]), ensure_signals(test, [readout])
    examined = given[0] if given else resolve(val, readout if isinstance(readout, str) else readout.name)
    shared = shared_readouts(val, test)
    rows_for_test(test, given)
    refitted = [gate for gate in _refit(val, test) if gate.name != examined.name]
    tuner = Tuner(val, shared if given or examined in shared else [*shared, examined], given + refitted)
    rival = Tuner(reference[0], shared_readouts(*reference), _refit(*reference)) if reference else None
    if budget is None:
        budget = min(HEADROOM * (rival or tuner).least_depth(tolerance), float(val.loops))

    mixes = [(tuner.tune(examined, budget), test), (tuner.best(budget), test)]
    if rival and reference:
        mixes.append((rival.best(budget), reference[1]))
    rows = np.arange(len(test))
    for mix, record in mixes:
        if mix.readout.family == "fitted":
            rows = np.intersect1d(rows, record.hidden_rows, assume_unique=True)
    if not len(rows):
        raise InputError("the two test records keep hidden states for different rows; record them alike")
    tested = [_Tested(mix, subset(record, rows)) for mix, record in mixes]
    ours, best, theirs = tested[0], tested[1], tested[2] if rival else None

    groups = Groups(test.groups[rows])
    readout_gap = _gap(groups.interval(best.correct - ours.correct), tolerance)
    goal = theirs.correct if target is None and theirs else target
    trajectory_gap = None if goal is None else _gap(groups.interval(goal - best.correct), tolerance)
    distinct = {each.tuned.readout: each for each in (ours, best)}
    nulls = tuple(baselines(each.record, name, each.exits) for name, each in distinct.items())
    result = Diagnosis(
        bottleneck=_bottleneck(readout_gap, trajectory_gap),
        readout_gap=readout_gap,
        trajectory_gap=trajectory_gap,
        examined=ours.tuned,
        best=best.tuned,
        reference=theirs.tuned if theirs else None,
        target=target,
        budget=budget,
        tolerance=tolerance,
        loops=test.loops,
        test_rows=len(rows),
        refitted_gates=tuple(gate.name for gate in refitted),
        evidence=replace(evidence(test), nulls=nulls),
    )
    return replace(
        result,
        verdict=verdict(result),
        findings=tuple(findings(result)),
        next_steps=tuple(next_steps(result)),
    )


class _Tested:
    """A tuned readout on test rows."""

    def __init__(self, mix: RandomizedPolicy, record: Trajectories) -> None:
        self.record, self.exits = record, mix.exit_chances(record)
        self.correct: NDArray[np.float64] = (self.exits * record.correct).sum(1)
        depth = float(self.exits.mean(0) @ np.arange(1, record.loops + 1))
        policies = tuple(map(str, mix.policies))
        self.tuned = TunedResult(mix.readout.name, policies, mix.shares, float(self.correct.mean()), depth)


def _check(
    val: Trajectories,
    test: Trajectories,
    target: float | None,
    reference: tuple[Trajectories, Trajectories] | None,
    budget: float | None,
    tolerance: float,
) -> None:
    check_split(val, test)
    check_rate("tolerance", tolerance, zero=True)
    if target is not None:
        check_rate("target", target, one=True)
    if budget is not None and not 1 <= budget <= val.loops:
        raise InputError(f"the budget is a mean depth from 1 to {val.loops}, not {budget!r}")
    if reference is not None:
        if not isinstance(reference, tuple | list) or len(reference) != 2:
            raise InputError("give the reference as a pair: another model's (validation, test) records")
        with error_context("the reference"):
            check_split(*reference)
        check_paired(test, reference[1])


def _refit(val: Trajectories, test: Trajectories) -> list[FittedGate]:
    enough = len(np.unique(val.groups[val.hidden_rows])) >= FEWEST_GROUPS_TO_REFIT
    return fit_gates(val) if enough and test.hidden is not None else []


def _gap(interval: Interval, tolerance: float) -> Gap:
    value, low, high = interval.value, interval.low, interval.high
    return Gap(
        value, low, high, "present" if low > tolerance else "absent" if high < tolerance else "unsettled"
    )


def _bottleneck(readout: Gap, trajectory: Gap | None) -> Bottleneck:
    other = trajectory.status if trajectory else "absent"
    if readout.status == "present":
        return "both" if other == "present" else "readout"
    if other == "present":
        return "trajectory"
    return "none" if readout.status == other == "absent" else "inconclusive"


def verdict(diagnosis: Diagnosis) -> str:
    examined, best, reference = diagnosis.examined, diagnosis.best, diagnosis.reference
    opening = {
        "readout": "The readout is the bottleneck.",
        "trajectory": "The trajectory is the bottleneck.",
        "both": "Both the readout and the trajectory fall short.",
        "none": "There is no bottleneck." if diagnosis.trajectory_gap else "The readout is not a bottleneck.",
        "inconclusive": f"Inconclusive: {diagnosis.test_rows:,} test rows do not settle the question.",
    }[diagnosis.bottleneck]
    rival = (
        "and no other readout did better on validation data"
        if best.readout == examined.readout
        else f"and the best readout on validation data, {_spoken(best)}, reaches {best.accuracy:.1%}"
    )
    sentences = [
        opening,
        f"At a mean depth of {diagnosis.budget:.2f} of {diagnosis.loops} loops, {_spoken(examined)} reaches "
        f"{examined.accuracy:.1%}, {rival}: {_gap_phrase('readout', diagnosis.readout_gap)}.",
    ]
    if diagnosis.trajectory_gap is None:
        sentences.append("With neither a target nor a reference, only the readout gap is judged.")
    elif diagnosis.target is not None:
        sentences.append(
            f"The target is {diagnosis.target:.1%}: {_gap_phrase('trajectory', diagnosis.trajectory_gap)}."
        )
    elif reference:
        sentences.append(
            f"The reference reaches {reference.accuracy:.1%} with {_spoken(reference)}: "
            f"{_gap_phrase('trajectory', diagnosis.trajectory_gap)}."
        )
    return " ".join(sentences)


def findings(diagnosis: Diagnosis) -> Iterator[str]:
    found = diagnosis.evidence
    accuracy, settled = found.forced_exits.accuracy, found.oracles.settled
    yield (
        f"Forced exits go from {accuracy[0]:.1%} at loop 1 to {accuracy[-1]:.1%} at loop {len(accuracy)}. "
        f"Answers are final after {settled.depth:.2f} loops on average, which only an oracle could know."
    )
    if accuracy[-1] <= found.majority_rate:
        yield (
            f"Even full depth is no better than always giving the commonest label "
            f"({found.majority_rate:.1%}), so there is no accuracy for an early exit to keep."
        )
    if blind := _loops_near_chance(found):
        yield (
            f"Early exit is poor here because exits up to loop {blind} are near chance (at most "
            f"{max(accuracy[:blind]):.1%}): the head cannot read an answer from those states, and no readout "
            "can stop at an answer that is not there. That is usual where only the last exit was trained, "
            "as in a plain language model that exits after its layers."
        )
    if found.overthinking >= OVERTHINKING:
        peak = int(np.argmax(accuracy))
        yield (
            f"Overthinking: {found.overthinking:.1%} of rows are right at some loop and wrong at the last. "
            + (
                f"Accuracy peaks at loop {peak + 1}, at {accuracy[peak]:.1%}."
                if accuracy[peak] > accuracy[-1] + diagnosis.tolerance
                else "No earlier loop is clearly more accurate, so these may be lucky guesses."
            )
        )
    if (gate := found.gate) and gate.collapsed_at:
        yield f"The gate has collapsed: loop {gate.collapsed_at} has {max(gate.exit_mass):.1%} of its mass."
    elif gate and gate.depth_spread < SAME_DEPTH:
        yield f"The gate ignores its input: it expects about {gate.depth:.2f} loops for every row."
    if orders := {name: value for name, value in found.ordering.items() if value is not None}:
        top = max(orders, key=orders.__getitem__)
        also = f"; the gate has {orders['gate']:+.2f}" if "gate" in orders and top != "gate" else ""
        yield f"Of the signals, {top} follows difficulty best (Spearman {orders[top]:+.2f}){also}."
    if (error := max(errors := found.forced_exits.calibration_error)) >= MISCALIBRATED:
        yield (
            f"Confidence is off by {100 * error:.0f} points on average at loop {errors.index(error) + 1}, so "
            "a threshold there does not mean the accuracy that it suggests."
        )
    for null in found.nulls:
        if null.policy != "fixed":
            earned = min(null.over_mixed.low, null.over_shuffled.low) > 0
            yield (
                f"Tuned to the budget, {null.policy} {'beats' if earned else 'does not clearly beat'} "
                f"both null baselines: {null.accuracy:.1%} against {null.mixed:.1%} for mixed fixed depths "
                f"and {null.shuffled:.1%} for its own depths shuffled."
            )
    if not diagnosis.refitted_gates:
        yield (
            "No gates were refitted, so a better readout may exist. Refitting needs hidden states in both "
            "records; in a study, analysis.fit_gates must also be true."
        )
    if diagnosis.test_rows < found.rows:
        yield f"The gaps use the {diagnosis.test_rows:,} of {found.rows:,} test rows that keep hidden states."


def next_steps(diagnosis: Diagnosis) -> Iterator[str]:
    best, found, gap = diagnosis.best, diagnosis.evidence, diagnosis.trajectory_gap
    full = found.forced_exits.accuracy[-1]
    if diagnosis.readout_gap.status == "present":
        how = " with fitted gates (gates=, --fit-gates)" if best.readout in diagnosis.refitted_gates else ""
        yield f"Stop with {_spoken(best)}, which needs no retraining; calibrate{how} certifies a policy."
    if gap and gap.status == "present":
        goal = best.accuracy + gap.value
        if full < goal - diagnosis.tolerance:
            yield (
                f"Improve the model: even full depth reaches only {full:.1%} of the {goal:.1%} wanted, and "
                "no tested readout makes that up. Try more training, more capacity or another prior."
            )
        else:
            yield f"Allow more loops, since full depth reaches {full:.1%}; or train for earlier answers."
        yield (
            "Train with a fixed prior, with the gate learning beside it or fitted afterwards: a gate trained "
            "jointly also decides which loops learn."
            if found.gate
            else "Train with a loss at every loop, under a prior that weighs the early ones more."
        )
    elif _loops_near_chance(found):
        yield "To exit earlier, fine-tune with a loss at every exit; a different readout cannot do that."
    if any(each and each.status == "unsettled" for each in (diagnosis.readout_gap, gap)):
        yield "Record more test examples: an interval spans the tolerance, and four times as many halve it."
    if gap is None:
        yield "Give a target accuracy, or a reference model's records, to judge the trajectory too."
    if diagnosis.bottleneck == "none":
        yield f"Keep {_spoken(diagnosis.examined)}, and certify a policy with calibrate."


def _loops_near_chance(found: Evidence) -> int:
    """How many loops from the first are near chance, if that is a third of them or more."""
    accuracy, chance = np.array(found.forced_exits.accuracy), found.majority_rate
    count = int(np.argmax(accuracy > chance + NEAR_CHANCE * (accuracy[-1] - chance)))
    return count if accuracy[-1] > chance + 0.05 and 3 * count >= len(accuracy) else 0


def _spoken(tuned: TunedResult) -> str:
    return {"fixed": "fixed depth", "gate": "the gate"}.get(tuned.readout, tuned.readout)


def _gap_phrase(name: str, gap: Gap) -> str:
    value, low, high = (f"{100 * number:.1f}" for number in (gap.value, gap.low, gap.high))
    return f"the {name} gap is {gap.status} ({value} points, 95% interval {low} to {high})"
