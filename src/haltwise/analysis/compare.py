"""Every readout's frontier: thresholds from validation data, measured on test data."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.evidence import ForcedExits, Oracles, forced_exits, oracles, perplexity
from haltwise.analysis.frontiers import TOLERANCE, Sweep, Sweeper, Tuner, at_exit
from haltwise.analysis.splits import (
    check_gates,
    check_rate,
    check_split,
    rows_for_test,
    rows_for_validation,
    subset,
)
from haltwise.analysis.statistics import ROUNDING, Groups, Interval
from haltwise.core.policy import Policy
from haltwise.core.readouts import FIXED, FittedGate, Readout, papers_readouts
from haltwise.core.trajectories import Trajectories, resolve
from haltwise.utils.devices import cores
from haltwise.utils.errors import check_list, log
from haltwise.utils.result import Result, data_frame, single_values

MOST_THREADS = 4  # each sweeps one readout, and holds a few columns of its own


@dataclass(frozen=True)
class Measures(Result):
    """What a policy achieves on one split."""

    accuracy: float
    depth: float  # the mean over rows
    token_depth: float  # weighted by each row's tokens
    cost: float  # depth, plus the work of further head evaluations where those are expensive
    loss: float
    perplexity: float | None  # for records of tokens


@dataclass(frozen=True)
class Point(Result):
    """One threshold on a frontier."""

    threshold: float | None  # None never exits before `max_depth`
    max_depth: int
    validation: Measures
    test: Measures


@dataclass(frozen=True)
class Difference(Result):
    """One policy minus another on the same test rows."""

    accuracy: Interval
    depth: Interval


@dataclass(frozen=True)
class FrontierSummary(Result):
    """What a readout's frontier comes to, without its points."""

    readout: str
    depth_at: tuple[float | None, ...]  # D@X for each of the targets. It picks its point with test labels
    operating_point: Point  # the cheapest within `max_drop` of full depth on validation data; uncertified
    against_full_depth: Difference
    against_gate: Difference | None  # against the gate's operating point
    constant: bool  # the signal is the same for every validation row
    fitted: bool  # a gate fitted to the frozen trajectory
    validation_rows: int  # a fitted gate uses only rows with hidden states that did not fit it
    test_rows: int


@dataclass(frozen=True)
class Frontier(FrontierSummary):
    """Accuracy against mean depth as one readout's threshold moves."""

    points: tuple[Point, ...]  # shallowest first; the last is full depth

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each point."""
        return data_frame(_point_rows(self))


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Every readout's frontier, with thresholds from validation data and results on test data."""

    loops: int
    validation_rows: int
    test_rows: int
    targets: tuple[float, ...]
    max_drop: float
    forced_exits: ForcedExits  # on test data, as are the oracles
    oracles: Oracles
    frontiers: Mapping[str, Frontier]  # by readout, "fixed" first
    best_readout: str | None  # the cheapest on validation data of those `in_paper`, apart from the gate

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.frontiers)} frontiers on {self.test_rows:,} test rows>"

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each point of each frontier."""
        return data_frame([row for frontier in self.frontiers.values() for row in _point_rows(frontier)])


def compare(
    val: Trajectories,
    test: Trajectories,
    *,
    gates: Sequence[FittedGate] = (),
    targets: Sequence[float] = (0.95, 0.98, 0.99),
    max_drop: float = 0.01,
) -> Comparison:
    """Compare fixed depth, every readout that both records hold, and any `gates` from `fit_gate`.

    `targets` are the accuracies for D@X, and `max_drop` sets each readout's operating point.
    """
    check_split(val, test, exits=False)
    check_rate("max_drop", max_drop, zero=True)
    check_gates(gates or ())
    check_list("targets", targets, Real, "they are accuracies, such as [0.95, 0.99]")
    for target in targets:
        check_rate("a target", target, one=True)
    splits = [(shared_readouts(val, test), val, np.arange(len(test)))]
    if gates:
        splits.append((list(gates), rows_for_validation(val, gates), rows_for_test(test, gates)))
    frontiers: dict[str, Frontier] = {}
    gate_depths = None
    for readouts, val_part, rows in splits:
        test_part = subset(test, rows)
        groups = Groups(test_part.groups)
        curve_of = partial(_curve, val=_sweeper(val_part), test=_sweeper(test_part), max_drop=max_drop)
        with ThreadPoolExecutor(min(cores(), MOST_THREADS)) as pool:
            curves = {
                each.name: curve for each, curve in zip(readouts, pool.map(curve_of, readouts), strict=True)
            }
        if "gate" in curves:
            gate_depths = curves["gate"].policy.depths(test)
        for readout, (name, curve) in zip(readouts, curves.items(), strict=True):
            depths = curve.policy.depths(test_part)
            frontiers[name] = Frontier(
                readout=name,
                points=curve.points,
                depth_at=tuple(_depth_at(curve.points, target) for target in targets),
                operating_point=curve.chosen,
                against_full_depth=_difference(test_part, groups, depths, np.full_like(depths, test.loops)),
                against_gate=None
                if gate_depths is None or name == "gate"
                else _difference(test_part, groups, depths, gate_depths[rows]),
                constant=curve.constant,
                fitted=readout.family == "fitted",
                validation_rows=len(val_part),
                test_rows=len(test_part),
            )
    rivals = [name for name in frontiers if name in papers_readouts("confidence", "convergence")]
    best = min(rivals, key=lambda name: _cost_key(frontiers[name].operating_point), default=None)
    at_depths, bounds = forced_exits(test), oracles(test)
    return Comparison(
        test.loops, len(val), len(test), tuple(targets), max_drop, at_depths, bounds, frontiers, best
    )


@dataclass(frozen=True)
class Lead(Interval):
    """The best readout's test accuracy minus the gate's, with both tuned to one `budget` of mean depth."""

    readout: str
    budget: float


def lead_over_gate(val: Trajectories, test: Trajectories) -> Lead | None:
    """How far the best confidence or convergence readout is ahead of a model's gate. None without a gate.

    Two operating points differ in depth as well as in accuracy, so neither need dominate. Here both are tuned
    on validation data to the least depth at which a readout comes within the tolerance of full depth. As in
    the diagnosis, the gate has no say in that depth, or one that never exits would hide its fault.
    """
    if "gate" not in val.readouts:
        return None
    others = [
        resolve(val, name) for name in val.readouts if name in papers_readouts("confidence", "convergence")
    ]
    gate, rivals = Tuner(val, [resolve(val, "gate")], []), Tuner(val, others, [])
    budget = rivals.least_depth(TOLERANCE)
    best = rivals.best(budget)
    chances = best.exit_chances(test) - gate.best(budget).exit_chances(test)
    lead = Groups(test.groups).interval((chances * test.correct).sum(1))
    return Lead(lead.value, lead.low, lead.high, best.readout.name, budget)


def operating_policy(frontier: FrontierSummary) -> Policy:
    """The uncertified policy at a frontier's operating point."""
    point = frontier.operating_point
    return (
        Policy.fixed(point.max_depth)
        if point.threshold is None
        else Policy(frontier.readout, point.threshold)
    )


def shared_readouts(val: Trajectories, test: Trajectories) -> list[Readout]:
    """Fixed depth, then the readouts that both records hold."""
    ours, theirs = val.readouts, test.readouts
    if lone := sorted({*ours} ^ {*theirs}):
        log.warning("left out, because only one of the two records holds them: %s", ", ".join(lone))
    return [FIXED, *(resolve(val, name) for name in ours if name in theirs)]


class _Curve(NamedTuple):
    points: tuple[Point, ...]
    chosen: Point
    policy: Policy
    constant: bool


def _point_rows(frontier: Frontier) -> list[dict[str, Any]]:
    return [
        {"readout": frontier.readout, **single_values(point.to_json())}
        | {"operating_point": point is frontier.operating_point}
        for point in frontier.points
    ]


def _sweeper(record: Trajectories) -> Sweeper:
    token_depth = (record.tokens / record.tokens.mean())[:, None] * np.arange(1, record.loops + 1)
    return Sweeper(record, accuracy=record.correct, loss=record.loss, token_depth=token_depth)


def _curve(readout: Readout, val: Sweeper, test: Sweeper, max_drop: float) -> _Curve:
    tuned = val.sweep(readout)
    tested = test.sweep(readout, tuned.thresholds)
    indices = np.arange(tuned.depth.size).reshape(tuned.depth.shape)
    points = {}
    for index in indices[:, 0] if readout is FIXED else indices[-1, ::-1]:
        policy = tuned.policy(index)
        points[index] = Point(
            None if policy.readout is None else policy.threshold,
            policy.max_depth or val.record.loops,
            _measures(tuned, index, val.record),
            _measures(tested, index, test.record),
        )
    least = tuned.means["accuracy"][-1, 0] - max_drop - ROUNDING
    # Strictest first, so that a tie goes to the safer threshold.
    within = [index for index in reversed(points) if points[index].validation.accuracy >= least]
    chosen = min(within, key=lambda index: _cost_key(points[index]))
    return _Curve(tuple(points.values()), points[chosen], tuned.policy(chosen), tuned.constant)


def _measures(sweep: Sweep, index: int, record: Trajectories) -> Measures:
    arrays = {**sweep.means, "depth": sweep.depth, "cost": sweep.cost}
    means = {name: float(values.flat[index]) for name, values in arrays.items()}
    return Measures(**means, perplexity=perplexity(record, means["loss"]))


def _cost_key(point: Point) -> tuple[float, float]:
    return point.validation.cost, -point.validation.accuracy


def _depth_at(points: Sequence[Point], target: float) -> float | None:
    return min((p.test.depth for p in points if p.test.accuracy >= target - ROUNDING), default=None)


def _difference(
    test: Trajectories, groups: Groups, depths: NDArray[np.int64], others: NDArray[np.int64]
) -> Difference:
    gain = at_exit(test.correct, depths) - at_exit(test.correct, others)
    return Difference(groups.interval(gain), groups.interval(depths - others))
