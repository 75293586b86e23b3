"""A diagnosis, and the plain sentences that it reads as."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from haltwise.analysis.findings import Evidence
from haltwise.analysis.result import Block, Result, Table
from haltwise.analysis.statistics import Interval

Bottleneck = Literal["trajectory", "readout", "both", "none", "inconclusive"]

NEAR_CHANCE = 0.2  # of the way from the majority rate to full-depth accuracy
OVERTHINKING = 0.02
MISCALIBRATED = 0.1
SAME_DEPTH = 0.05  # a spread in loops


@dataclass(frozen=True)
class Gap(Interval):
    """A shortfall in test accuracy, with its paired 95% interval and where that lies from the tolerance."""

    status: Literal["present", "absent", "unsettled"]


@dataclass(frozen=True)
class Tuned(Result):
    """A readout tuned to the budget on validation data, and measured on test data."""

    readout: str
    policies: tuple[str, ...]  # the one or two neighbouring points that are mixed
    shares: tuple[float, ...]
    accuracy: float
    depth: float


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    bottleneck: Bottleneck
    readout_gap: Gap  # best less examined
    trajectory_gap: Gap | None  # the target, or else the reference's best, less this record's best
    examined: Tuned
    best: Tuned  # of all readouts and refitted gates, chosen on validation data
    reference: Tuned | None  # the reference's best
    target: float | None
    budget: float  # a mean depth
    tolerance: float
    loops: int
    test_rows: int  # fewer than the record has, if a refitted gate wins and hidden states are a sample
    refitted_gates: tuple[str, ...]
    evidence: Evidence  # of the test record
    verdict: str = ""
    findings: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Diagnosis: bottleneck {self.bottleneck!r} at a mean depth of {self.budget:.2f}>"

    def _blocks(self) -> Iterator[Block]:
        yield self.verdict
        tuned = {"examined": self.examined, "best": self.best, "reference's best": self.reference}
        yield Table(
            f"Tuned to a mean depth of {self.budget:.2f}, on {self.test_rows:,} test rows",
            ("role", "readout", "accuracy", "mean depth"),
            [(role, t.readout, f"{t.accuracy:.1%}", f"{t.depth:.2f}") for role, t in tuned.items() if t],
        )
        gaps = {"readout": self.readout_gap, "trajectory": self.trajectory_gap}
        yield Table(
            f"Gaps against a tolerance of {100 * self.tolerance:g}",
            ("gap", "points [95% interval]", "status"),
            [(name, gap._points(), gap.status) for name, gap in gaps.items() if gap],
        )
        yield "\n- ".join(["\nEvidence", *self.findings])
        yield "\n- ".join(["\nWhat to try next", *self.next_steps])
        yield from self.evidence._blocks()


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
        f"{examined.accuracy:.1%}, {rival}: {_gap('readout', diagnosis.readout_gap)}.",
    ]
    if diagnosis.trajectory_gap is None:
        sentences.append("With neither a target nor a reference, only the readout gap is judged.")
    elif diagnosis.target is not None:
        sentences.append(
            f"The target is {diagnosis.target:.1%}: {_gap('trajectory', diagnosis.trajectory_gap)}."
        )
    elif reference:
        sentences.append(
            f"The reference reaches {reference.accuracy:.1%} with {_spoken(reference)}: "
            f"{_gap('trajectory', diagnosis.trajectory_gap)}."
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
            "No gates were refitted, so a better readout may exist. A refit takes hidden states in both "
            "records, and in a study analysis.fit_gates."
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


def _spoken(tuned: Tuned) -> str:
    return {"fixed": "fixed depth", "gate": "the gate"}.get(tuned.readout, tuned.readout)


def _gap(name: str, gap: Gap) -> str:
    value, low, high = (f"{100 * number:.1f}" for number in (gap.value, gap.low, gap.high))
    return f"the {name} gap is {gap.status} ({value} points, 95% interval {low} to {high})"
