"""Split a shortfall in accuracy between the readout and the trajectory."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.comparison import shared_readouts
from haltwise.analysis.findings import Nulls, evidence
from haltwise.analysis.gates import fit_gates
from haltwise.analysis.rows import check_paired, check_rate, check_split, holding, judging_rows, part
from haltwise.analysis.statistics import Groups, Interval
from haltwise.analysis.tuning import Mix, Tuner
from haltwise.analysis.verdict import Bottleneck, Diagnosis, Gap, Tuned, findings, next_steps, verdict
from haltwise.errors import InputError, located
from haltwise.policy import AnyReadout, by_name, name_of
from haltwise.readouts import FittedGate, Readout
from haltwise.trajectories import Trajectories

HEADROOM = 1.1
FEWEST_GROUPS_TO_REFIT = 8


def diagnose(
    val: Trajectories,
    test: Trajectories,
    *,
    target: float | None = None,
    reference: tuple[Trajectories, Trajectories] | None = None,
    readout: str | Readout | FittedGate | None = None,
    budget: float | None = None,
    tolerance: float = 0.01,
) -> Diagnosis:
    """Say whether the readout or the trajectory is at fault, at one mean depth: the `budget`.

    `readout` is the one that you rely on: by default the gate, or "fixed" depth where there is none.
    The trajectory is held to a `target` accuracy, or else to a `reference`: another model's validation
    and test records of the same examples. A gap within `tolerance` does not count.
    """
    _check(val, test, target, reference, budget, tolerance)
    examined: AnyReadout
    if isinstance(readout, str | Readout):
        val, test, examined = holding(val, [readout]), holding(test, [readout]), by_name(readout)
    else:
        examined = readout or ("gate" if "gate" in val.readouts and "gate" in test.readouts else None)
    shared = shared_readouts(val, test)
    given = [examined] if isinstance(examined, FittedGate) else []
    judging_rows(test, given)
    refitted = [gate for gate in _refit(val, test) if gate.name != name_of(examined)]
    tuner = Tuner(val, shared if given or examined in shared else [*shared, examined], given + refitted)
    rival = Tuner(reference[0], shared_readouts(*reference), _refit(*reference)) if reference else None
    if budget is None:
        budget = min(HEADROOM * (rival or tuner).depth_needed(tolerance), float(val.loops))

    mixes = [(tuner.tune(examined, budget), test), (tuner.best(budget), test)]
    if rival and reference:
        mixes.append((rival.best(budget), reference[1]))
    rows = np.arange(len(test))
    for mix, record in mixes:
        if mix.gates:
            rows = np.intersect1d(rows, record.hidden_rows, assume_unique=True)
    if not len(rows):
        raise InputError("the two test records keep hidden states for different rows; record them alike")
    judged = [_Judged(mix, part(record, rows)) for mix, record in mixes]
    ours, best, theirs = judged[0], judged[1], judged[2] if rival else None

    groups = Groups(test.groups[rows])
    readout_gap = _gap(groups.interval(best.correct - ours.correct), tolerance)
    goal = theirs.correct if target is None and theirs else target
    trajectory_gap = None if goal is None else _gap(groups.interval(goal - best.correct), tolerance)
    distinct = {each.tuned.readout: each for each in (ours, best)}
    nulls = tuple(Nulls._of(each.record, name, each.exits) for name, each in distinct.items())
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


class _Judged:
    """A tuned readout on test rows."""

    def __init__(self, mix: Mix, record: Trajectories) -> None:
        self.record, self.exits = record, mix.exit_chances(record)
        self.correct: NDArray[np.float64] = (self.exits * record.correct).sum(1)
        depth = float(self.exits.mean(0) @ np.arange(1, record.loops + 1))
        policies = tuple(map(str, mix.policies))
        self.tuned = Tuned(name_of(mix.readout), policies, mix.shares, float(self.correct.mean()), depth)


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
        with located("the reference"):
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
