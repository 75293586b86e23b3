"""The diagnosis, which splits a shortfall in accuracy between the readout and the trajectory."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.compare import held_out_losses, shared_readouts
from haltwise.analysis.evidence import baselines, evidence_of
from haltwise.analysis.fit_gate import fit_gates
from haltwise.analysis.frontiers import WORTHWHILE, RandomizedPolicy, Tuner
from haltwise.analysis.losses import Losses
from haltwise.analysis.metrics import BY_POSITION, choose_metric
from haltwise.analysis.probe import probe
from haltwise.analysis.splits import (
    check_rate,
    check_split,
    class_shift,
    ensure_signals,
    paired_answers,
    rows_for_test,
    subset,
)
from haltwise.analysis.statistics import Groups, Interval
from haltwise.analysis.verdict import SAME_DEPTH, Bottleneck, Diagnosis, Gap, Narrator, TunedResult
from haltwise.core.certificate import Calibration
from haltwise.core.policy import Policy, check_is_policy, checked, fitted_gates
from haltwise.core.readouts import FIXED, FittedGate, Readout
from haltwise.core.trajectories import Trajectories, mean_work, resolve, scope_of, untrained_rows
from haltwise.utils.errors import InputError, error_context

HEADROOM = 1.1
FEWEST_GROUPS_TO_REFIT = 8


def diagnose(
    val: Trajectories,
    test: Trajectories,
    *,
    target: float | None = None,
    reference: tuple[Trajectories, Trajectories] | None = None,
    readout: str | Readout | None = None,
    budget: float | None = None,
    tolerance: float = 0.01,
    policy: Policy | None = None,
    refit: bool = True,
    by_position: bool | None = None,
) -> Diagnosis:
    """Say whether the readout or the trajectory is at fault, at one mean depth: the `budget`.

    `readout` is the one that you rely on: by default the gate, or "fixed" depth where there is none.
    The trajectory is held to a `target` accuracy, or else to a `reference`: another model's validation
    and test records of the same examples. A gap within `tolerance` does not count.

    The advice is about your certified `policy`, or else the one that `calibrate` gives for that tolerance.
    `refit=False` fits no gates or probes to the hidden states. `by_position` is as in `compare`.
    """
    _check(val, test, target, reference, budget, tolerance)
    by_position = choose_metric(val, by_position) is BY_POSITION
    certificate = _certificate(val, policy, tolerance, by_position)
    given = fitted_gates(readout)
    if readout is None:
        readout = "gate" if "gate" in val.readouts and "gate" in test.readouts else FIXED.name
    elif not given:
        val, test = ensure_signals(val, [readout]), ensure_signals(test, [readout])
    if reference:  # a paired comparison keeps the rows that are new to both models
        new = np.intersect1d(untrained_rows(test), untrained_rows(reference[1]))
        test = subset(test, new)
        reference = (reference[0], subset(reference[1], new))
    tuning, testing = held_out_losses(val, test, by_position)
    val = tuning.record
    test = testing.record
    examined = given[0] if given else resolve(val, readout if isinstance(readout, str) else readout.name)
    shared = shared_readouts(val, test)
    rows_for_test(test, given)
    refitted = [gate for gate in _refit(val, test, refit) if gate.name != examined.name]
    tuner = Tuner(tuning, shared if given or examined in shared else [*shared, examined], given + refitted)
    rival = None
    if reference:
        their_val, their_test = held_out_losses(*reference, by_position)
        their_gates = _refit(their_val.record, their_test.record, refit)
        rival = Tuner(their_val, shared_readouts(*reference), their_gates)
    full = float(mean_work(val)[-1])
    if budget is None:
        budget = min(HEADROOM * (rival or tuner).least_depth(tolerance), full)
    least_depth = tuner.least_depth(tolerance, gate=True)
    if (
        certificate
        and certificate.certified
        and not certificate.better_depth
        and certificate.max_drop <= tolerance
    ):
        least_depth = min(least_depth, certificate.depth)
    cannot_stop = least_depth > WORTHWHILE * full

    mixes = [(tuner.tune(examined, budget), testing), (tuner.best(budget), testing)]
    if rival:
        mixes.append((rival.best(budget), their_test))
    rows = np.arange(len(test))
    for mix, losses in mixes:
        if mix.readout.family == "fitted":
            rows = np.intersect1d(rows, losses.record.hidden_rows, assume_unique=True)
    if not len(rows):
        raise InputError("the two test records keep hidden states for different rows; record them alike")
    tested = [_OnTestRows(mix, losses.take(rows)) for mix, losses in mixes]
    ours = tested[0]
    best = tested[1]
    theirs = tested[2] if rival else None

    groups = Groups(test.groups[rows])
    readout_gap = gap_of(groups.interval(best.correct - ours.correct), tolerance)
    over_budget = mixes[0][0].depth > budget + SAME_DEPTH
    if over_budget and readout_gap.high >= -tolerance:  # another rule is as accurate with fewer loops
        readout_gap = replace(readout_gap, status="present")
    goal = theirs.correct if target is None and theirs else target
    trajectory_gap = None if goal is None else gap_of(groups.interval(goal - best.correct), tolerance)
    distinct = {each.tuned.readout: each for each in (ours, best)}
    nulls = tuple(baselines(each.losses, name, each.exits) for name, each in distinct.items())
    result = Diagnosis(
        bottleneck=bottleneck_of(readout_gap, trajectory_gap, cannot_stop),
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
        cannot_stop=cannot_stop,
        over_budget=over_budget,
        probe=probe(val, test) if refit else None,
        by_position=by_position or None,
        nulls=nulls,
        evidence=replace(evidence_of(testing), nulls=nulls),
    )
    for_target = np.inf if target is None else tuner.least_depth(0, accuracy=target, gate=True)
    return Narrator(result, test.origin, certificate, for_target, class_shift(val, test)).told()


class _OnTestRows:
    """A tuned readout on test rows."""

    def __init__(self, mix: RandomizedPolicy, losses: Losses) -> None:
        self.losses = losses
        self.exits = mix.exit_chances(losses.record)
        self.correct: NDArray[np.float64] = (self.exits * losses.scores).sum(1)
        depth = float((self.exits * losses.record.work).sum(1).mean())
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
        paired_answers(test, reference[1], "test")


def _certificate(
    val: Trajectories, policy: Policy | None, tolerance: float, by_position: bool
) -> Calibration | None:
    """What came of trying to certify a policy, if that was tried or can be."""
    if policy is not None:
        check_is_policy(policy)
        found = checked(policy, scope_of(val)).certificate
        if not isinstance(found, Calibration) or found.method in ("uncertified", "mean depth"):
            return None
        is_withdrawn = found.method == "certified" and not found.certified
        if not is_withdrawn and found.against != "record" and bool(found.by_position) == by_position:
            return found
    # Any policy that was given promises something else than this diagnosis measures.
    if not tolerance:
        return None
    found = calibrate(val, max_drop=tolerance, by_position=by_position).certificate
    if isinstance(found, Calibration) and found.better_depth:
        found = calibrate(val, max_drop=tolerance, by_position=by_position, against="best").certificate
    assert isinstance(found, Calibration)
    return found


def _refit(val: Trajectories, test: Trajectories, wanted: bool) -> list[FittedGate]:
    enough = len(np.unique(val.groups[val.hidden_rows])) >= FEWEST_GROUPS_TO_REFIT
    return fit_gates(val) if wanted and enough and test.hidden is not None else []


def gap_of(interval: Interval, tolerance: float) -> Gap:
    value = interval.value
    low = interval.low
    high = interval.high
    return Gap(
        value, low, high, "present" if low > tolerance else "absent" if high < tolerance else "unsettled"
    )


def bottleneck_of(readout: Gap, trajectory: Gap | None, cannot_stop: bool) -> Bottleneck:
    other = "present" if cannot_stop else trajectory.status if trajectory else "absent"
    if readout.status == "present":
        return "both" if other == "present" else "readout"
    if other == "present":
        return "trajectory"
    return "none" if readout.status == other == "absent" else "inconclusive"
