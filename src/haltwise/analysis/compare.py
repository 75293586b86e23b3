"""Every readout's frontier: thresholds from validation data, measured on test data."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.evidence import ForcedExits, Oracles, forced_exits, oracles, perplexity, settled_depths
from haltwise.analysis.frontiers import TOLERANCE, Sweep, Sweeper, Tuner, at_exit, work_at
from haltwise.analysis.losses import Losses
from haltwise.analysis.metrics import BY_POSITION, choose_metric
from haltwise.analysis.options import MAX_DROP
from haltwise.analysis.splits import (
    check_gates,
    check_rate,
    check_split,
    rows_for_test,
    rows_for_validation,
)
from haltwise.analysis.statistics import ROUNDING, Groups, Interval
from haltwise.core.policy import Policy
from haltwise.core.readouts import FIXED, FittedGate, Readout, papers_readouts
from haltwise.core.trajectories import Trajectories, mean_work, resolve
from haltwise.utils.devices import cores
from haltwise.utils.errors import check_list, log
from haltwise.utils.result import Result, data_frame, optional, single_values

TARGETS = (0.95, 0.98, 0.99)  # for D@X, as fractions of the model's own accuracy
FEW_LOOPS = 8
CONVERGED = 0.999  # of the rows have their final answer
MOST_THREADS = 4  # each sweeps one readout, and holds a few columns of its own


@dataclass(frozen=True)
class Measures(Result):
    """What a policy achieves on one split."""

    accuracy: float
    depth: float  # the mean over rows; for a model that reports its work, that
    token_depth: float  # weighted by each row's tokens
    cost: float  # depth, plus the work of further head evaluations where those are expensive
    loss: float
    perplexity: float | None  # for records of tokens
    position_accuracy: float | None = optional()  # beside all-or-nothing accuracy, for many positions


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
    by_position: bool | None = optional()  # whether an accuracy is the fraction of positions that are right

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
    targets: Sequence[float] | None = None,
    max_drop: float = MAX_DROP,
    by_position: bool | None = None,
) -> Comparison:
    """Compare fixed depth, every readout that both records hold, and any `gates` from `fit_gate`.

    `targets` are the accuracies for D@X: by default 95%, 98% and 99% of full depth's. `max_drop` sets each
    readout's operating point. Where a row has many positions, `by_position` scores the fraction of them that
    are right, in place of all or nothing. That is the default only where under 1% of rows are entirely right.
    """
    check_split(val, test, exits=False)
    check_rate("max_drop", max_drop, zero=True)
    check_gates(gates or ())
    tuning, testing = held_out_losses(val, test, by_position)
    targets = targets_for(float(testing.scores[:, -1].mean())) if targets is None else targets
    check_list("targets", targets, Real, "they are accuracies, such as [0.95, 0.99]")
    for target in targets:
        check_rate("a target", target, one=True)
    splits = [(shared_readouts(val, test), tuning, np.arange(len(testing)))]
    if gates:
        for_gates = tuning.take(rows_for_validation(tuning.record, gates))
        splits.append((list(gates), for_gates, rows_for_test(testing.record, gates)))
    frontiers: dict[str, Frontier] = {}
    gate_depths = None
    for readouts, val_part, rows in splits:
        test_part = testing.take(rows)
        curves = _curves(readouts, val_part, test_part, max_drop)
        if "gate" in curves:
            gate_depths = curves["gate"].policy.depths(testing.record)
        difference = partial(_difference, test_part, Groups(test_part.record.groups))
        for readout, (name, curve) in zip(readouts, curves.items(), strict=True):
            depths = curve.policy.depths(test_part.record)
            tested = [point.test for point in curve.points]
            rival = None if gate_depths is None or name == "gate" else gate_depths[rows]
            frontiers[name] = Frontier(
                readout=name,
                points=curve.points,
                depth_at=depths_at([at.depth for at in tested], [at.accuracy for at in tested], targets),
                operating_point=curve.chosen,
                against_full_depth=difference(depths, np.full_like(depths, test.loops)),
                against_gate=None if rival is None else difference(depths, rival),
                constant=curve.constant,
                fitted=readout.family == "fitted",
                validation_rows=len(val_part),
                test_rows=len(test_part),
            )
    rivals = [name for name in frontiers if name in papers_readouts("confidence", "convergence")]
    return Comparison(
        loops=test.loops,
        validation_rows=len(tuning),
        test_rows=len(testing),
        targets=tuple(targets),
        max_drop=max_drop,
        forced_exits=forced_exits(testing),
        oracles=oracles(testing),
        frontiers=frontiers,
        best_readout=min(rivals, key=lambda name: _cost_key(frontiers[name].operating_point), default=None),
        by_position=testing.metric is BY_POSITION or None,
    )


def held_out_losses(val: Trajectories, test: Trajectories, by_position: bool | None) -> tuple[Losses, Losses]:
    """Two records, scored alike, without the rows that trained the model."""
    metric = choose_metric(val, by_position)
    return Losses.of(val, metric).held_out(), Losses.of(test, metric).held_out()


def targets_for(accuracy: float) -> tuple[float, ...]:
    """Targets for D@X that a model of this accuracy reaches, rounded down to a tenth of a point."""
    return tuple(sorted({max(math.floor(1000 * share * accuracy + ROUNDING), 1) / 1000 for share in TARGETS}))


def depths_at(
    depth: Sequence[float], accuracy: Sequence[float], targets: Sequence[float]
) -> tuple[float | None, ...]:
    """D@X for each target: the least depth among a frontier's points that are that accurate."""
    points = list(zip(depth, accuracy, strict=True))
    return tuple(min((d for d, reached in points if reached >= x - ROUNDING), default=None) for x in targets)


@dataclass(frozen=True)
class Lead(Interval):
    """The best readout's test accuracy minus the gate's, with both tuned to one `budget` of mean depth."""

    readout: str
    budget: float


def lead_over_gate(tuning: Losses, testing: Losses) -> Lead | None:
    """How far the best confidence or convergence readout is ahead of a model's gate. None without a gate.

    Two operating points differ in depth as well as in accuracy, so neither need dominate. Here both are tuned
    on validation data to the least depth at which a readout comes within the tolerance of the best fixed
    depth. As in the diagnosis, the gate has no say in that depth, and is judged by its own thresholds.
    One that cannot get down to it makes up the difference by stopping rows at loop 1, at random.
    """
    val = tuning.record
    test = testing.record
    if "gate" not in val.readouts:
        return None
    others = [
        resolve(val, name) for name in val.readouts if name in papers_readouts("confidence", "convergence")
    ]
    gate = Tuner(tuning, [resolve(val, "gate")], [])
    rivals = Tuner(tuning, others, [])
    budget = rivals.least_depth(TOLERANCE)
    best = rivals.best(budget)
    gated = gate.tune(resolve(val, "gate"), budget)
    first = mean_work(val)[0]
    kept = min((budget - first) / max(gated.depth - first, ROUNDING), 1) if gated.depth > budget else 1
    chances = best.exit_chances(test) - kept * gated.exit_chances(test)
    chances[:, 0] -= 1 - kept
    lead = Groups(test.groups).interval((chances * testing.scores).sum(1))
    return Lead(lead.value, lead.low, lead.high, best.readout.name, budget)


def operating_policy(frontier: FrontierSummary, loops: int) -> Policy:
    """The uncertified policy at the operating point of a frontier of a model with this many loops."""
    point = frontier.operating_point
    if point.threshold is None:
        return Policy.fixed(point.max_depth)
    return Policy(
        frontier.readout, point.threshold, max_depth=point.max_depth if point.max_depth < loops else None
    )


def shared_readouts(val: Trajectories, test: Trajectories) -> list[Readout]:
    """Fixed depth, then the readouts that both records hold."""
    ours = val.readouts
    theirs = test.readouts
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


def _converged_at(val: Trajectories) -> int:
    """A cap for a model of many loops: past it, the few rows that never reach a threshold only add depth."""
    if val.loops <= FEW_LOOPS:
        return val.loops
    return max(int(np.quantile(settled_depths(val), CONVERGED, method="higher")), FEW_LOOPS)


def _curves(readouts: Sequence[Readout], val: Losses, test: Losses, max_drop: float) -> dict[str, _Curve]:
    cap = _converged_at(val.record)
    curve_of = partial(_curve, val=_sweeper(val), test=_sweeper(test), max_drop=max_drop, cap=cap)
    with ThreadPoolExecutor(min(cores(), MOST_THREADS)) as pool:
        return dict(zip((each.name for each in readouts), pool.map(curve_of, readouts), strict=True))


def _sweeper(losses: Losses) -> Sweeper:
    record = losses.record
    token_depth = (record.tokens / record.tokens.mean())[:, None] * record.work
    positions = None if losses.metric is BY_POSITION else losses.position_scores
    beside = {} if positions is None else {"position_accuracy": positions}
    return Sweeper(record, accuracy=losses.scores, loss=record.loss, token_depth=token_depth, **beside)


def _curve(readout: Readout, val: Sweeper, test: Sweeper, max_drop: float, cap: int) -> _Curve:
    tuned = val.sweep(readout)
    tested = test.sweep(readout, tuned.thresholds)
    indices = np.arange(tuned.depth.size).reshape(tuned.depth.shape)
    points = {}
    line = -1 if readout.family == "gate" else cap - 1  # a model's own gate is shown as it is
    for index in indices[:, 0] if readout is FIXED else [*indices[line, :0:-1], indices[-1, 0]]:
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


def _difference(
    test: Losses, groups: Groups, depths: NDArray[np.int64], others: NDArray[np.int64]
) -> Difference:
    gain = at_exit(test.scores, depths) - at_exit(test.scores, others)
    more = work_at(test.record, depths) - work_at(test.record, others)
    return Difference(groups.interval(gain), groups.interval(more))
