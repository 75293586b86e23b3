"""Every readout's frontier: thresholds from validation data, measured on test data."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.evidence import ForcedExits, Oracles, perplexity
from haltwise.analysis.frontiers import Sweep, Sweeper, at_exit
from haltwise.analysis.result import Block, Result, Table, cell
from haltwise.analysis.splits import (
    check_gates,
    check_rate,
    check_split,
    rows_for_test,
    rows_for_validation,
    subset,
)
from haltwise.analysis.statistics import ROUNDING, Groups, Interval
from haltwise.core.policy import AnyReadout, Policy, name_of
from haltwise.core.readouts import PAPER, FittedGate
from haltwise.core.trajectories import Trajectories
from haltwise.utils.devices import cores
from haltwise.utils.errors import check_list, log

MOST_THREADS = 4  # each sweeps one readout, and holds a few columns of its own


@dataclass(frozen=True)
class Measures(Result):
    accuracy: float
    depth: float  # the mean over rows
    token_depth: float  # weighted by each row's tokens
    cost: float  # depth, plus the work of further looks at the logits where those are dear
    loss: float
    perplexity: float | None  # for records of tokens


@dataclass(frozen=True)
class Point(Result):
    threshold: float | None  # None never exits before `max_depth`
    max_depth: int
    validation: Measures
    test: Measures


@dataclass(frozen=True)
class Difference(Result):
    """One policy less another on the same test rows."""

    accuracy: Interval
    depth: Interval


@dataclass(frozen=True)
class Frontier(Result):
    readout: str
    points: tuple[Point, ...]  # shallowest first; the last is full depth
    depth_at: tuple[float | None, ...]  # D@X for each of the targets. It picks its point with test labels
    operating_point: Point  # the cheapest within `max_drop` of full depth on validation data; uncertified
    against_full_depth: Difference
    against_gate: Difference | None  # against the gate's operating point
    constant: bool  # the signal is the same for every validation row
    fitted: bool  # a gate fitted to the frozen trajectory
    validation_rows: int  # a fitted gate uses only rows with hidden states that did not fit it
    test_rows: int


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    loops: int
    validation_rows: int
    test_rows: int
    targets: tuple[float, ...]
    max_drop: float
    forced_exits: ForcedExits  # on test data, as are the oracles
    oracles: Oracles
    frontiers: Mapping[str, Frontier]  # by readout, "fixed" first
    best_readout: str | None  # of the paper's, less the gate: the cheapest operating point on validation

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.frontiers)} frontiers on {self.test_rows:,} test rows>"

    def _blocks(self) -> Iterator[Block]:
        yield f"Tuned on {self.validation_rows:,} validation rows; judged on {self.test_rows:,} test rows."
        yield from self.forced_exits._blocks()
        yield from self.oracles._blocks()
        if self.targets:
            yield Table(
                "D@X: the least mean depth that reaches X% accuracy (picks its point with test labels)",
                ("readout", *(f"D@{100 * target:g}" for target in self.targets)),
                [(name, *(cell(d, ".2f") for d in f.depth_at)) for name, f in self.frontiers.items()],
            )
        yield self._operating_points()
        if self.best_readout:
            yield f"Of the paper's readouts other than the gate, validation data chooses {self.best_readout}."
        if constant := [name for name, frontier in self.frontiers.items() if frontier.constant]:
            yield f"Constant, so no better than fixed depth: {', '.join(constant)}."
        for name, frontier in self.frontiers.items():
            if frontier.test_rows < self.test_rows:
                yield f"{name} is measured on the {frontier.test_rows:,} test rows that keep hidden states."

    def _operating_points(self) -> Table:
        rows = []
        for name, frontier in self.frontiers.items():
            point, gate = frontier.operating_point, frontier.against_gate
            dear = point.test.cost > point.test.depth
            rows.append(
                {
                    "readout": name,
                    "threshold": cell(point.threshold, ".4g"),
                    "accuracy": f"{point.test.accuracy:.1%}",
                    "perplexity": cell(point.test.perplexity, ",.1f"),
                    "mean depth": f"{point.test.depth:.2f}",
                    "by tokens": f"{point.test.token_depth:.2f}",
                    "with logits' cost": f"{point.test.cost:.2f}" if dear else None,
                    "less full depth": frontier.against_full_depth.accuracy._points(),
                    "less the gate": gate and gate.accuracy._points(),
                }
            )
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        title = (
            f"Cheapest on validation within {self.max_drop:.1%} of full depth (uncertified; "
            "differences in points, with 95% intervals)"
        )
        return Table(title, header, [[row[name] for name in header] for row in rows])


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
    for readouts, tuning, rows in splits:
        judging = subset(test, rows)
        groups = Groups(judging.groups)
        curve_of = partial(_curve, val=_sweeper(tuning), test=_sweeper(judging), max_drop=max_drop)
        with ThreadPoolExecutor(min(cores(), MOST_THREADS)) as pool:
            curves = dict(zip(map(name_of, readouts), pool.map(curve_of, readouts), strict=True))
        if "gate" in curves:
            gate_depths = curves["gate"].policy.depths(test)
        for readout, (name, curve) in zip(readouts, curves.items(), strict=True):
            depths = curve.policy.depths(judging)
            frontiers[name] = Frontier(
                readout=name,
                points=curve.points,
                depth_at=tuple(_depth_at(curve.points, target) for target in targets),
                operating_point=curve.chosen,
                against_full_depth=_difference(judging, groups, depths, np.full_like(depths, test.loops)),
                against_gate=None
                if gate_depths is None or name == "gate"
                else _difference(judging, groups, depths, gate_depths[rows]),
                constant=curve.constant,
                fitted=isinstance(readout, FittedGate),
                validation_rows=len(tuning),
                test_rows=len(judging),
            )
    papers = [name for name in frontiers if name in PAPER and name != "gate"]
    best = min(papers, key=lambda name: _cost_key(frontiers[name].operating_point), default=None)
    forced, oracles = ForcedExits._of(test), Oracles._of(test)
    return Comparison(
        test.loops, len(val), len(test), tuple(targets), max_drop, forced, oracles, frontiers, best
    )


def policy_at(readout: str, point: Mapping[str, Any]) -> Policy:
    """The policy of a readout's `Point`, from its JSON."""
    if point["threshold"] is None:
        return Policy.fixed(point["max_depth"])
    return Policy(readout, point["threshold"])


def shared_readouts(val: Trajectories, test: Trajectories) -> list[AnyReadout]:
    """Fixed depth, then the readouts that both records hold."""
    ours, theirs = val.readouts, test.readouts
    if lone := sorted({*ours} ^ {*theirs}):
        log.warning("left out, because only one of the two records holds them: %s", ", ".join(lone))
    return [None, *(name for name in ours if name in theirs)]


class _Curve(NamedTuple):
    points: tuple[Point, ...]
    chosen: Point
    policy: Policy
    constant: bool


def _sweeper(record: Trajectories) -> Sweeper:
    token_depth = (record.tokens / record.tokens.mean())[:, None] * np.arange(1, record.loops + 1)
    return Sweeper(record, accuracy=record.correct, loss=record.loss, token_depth=token_depth)


def _curve(readout: AnyReadout, val: Sweeper, test: Sweeper, max_drop: float) -> _Curve:
    tuned = val.sweep(readout)
    judged = test.sweep(readout, tuned.thresholds)
    places = np.arange(tuned.depth.size).reshape(tuned.depth.shape)
    points = {}
    for place in places[:, 0] if readout is None else places[-1, ::-1]:
        policy = tuned.policy(place)
        points[place] = Point(
            None if policy.readout is None else policy.threshold,
            policy.max_depth or val.record.loops,
            _measures(tuned, place, val.record),
            _measures(judged, place, test.record),
        )
    least = tuned.means["accuracy"][-1, 0] - max_drop - ROUNDING
    # Strictest first, so that a tie goes to the safer threshold.
    within = [place for place in reversed(points) if points[place].validation.accuracy >= least]
    chosen = min(within, key=lambda place: _cost_key(points[place]))
    return _Curve(tuple(points.values()), points[chosen], tuned.policy(chosen), tuned.constant)


def _measures(sweep: Sweep, place: int, record: Trajectories) -> Measures:
    arrays = {**sweep.means, "depth": sweep.depth, "cost": sweep.cost}
    means = {name: float(values.flat[place]) for name, values in arrays.items()}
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
