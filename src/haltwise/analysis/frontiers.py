"""Frontiers: every threshold and depth cap of a readout at once, and the point that meets a budget.

A row goes on past loop t exactly when its most confident signal so far misses the threshold. So rows
are binned, once per loop, by how many thresholds they have met, and any mean at the exit
is the mean at loop 1 plus the changes, loop to loop, of the rows that go on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.losses import Losses
from haltwise.analysis.splits import rows_for_validation
from haltwise.analysis.statistics import ROUNDING
from haltwise.core.policy import Policy
from haltwise.core.readouts import FIXED, FittedGate, Readout
from haltwise.core.trajectories import Trajectories

TOLERANCE = 0.01  # accuracies this close count as the same
WORTHWHILE = 0.9  # of the loops: a rule that runs more saves nothing to speak of
FIRST_LOOPS = 7  # get a grid of their own, as do four times as many, and so on
FEWEST_TO_TRUST = 200  # rows; on fewer, one of several fitted gates seems to save loops by luck
QUANTILES = np.linspace(0.005, 0.995, 51)
PERCENTAGES = np.array([*np.arange(1, 100) / 100, 0.995, 0.999, 1], np.float32)


def grid(val: Trajectories, readout: Readout) -> NDArray[np.float32]:
    """A readout's thresholds, strictest first and without repeats."""
    if readout.grid == "none":
        return np.empty(0, np.float32)
    if readout.grid == "percentages":
        return PERCENTAGES[::-1] if readout.stops == "above" else 1 - PERCENTAGES[::-1]
    if readout.grid == "counts":
        return np.arange(val.loops - 2, 0, -1, dtype=np.float32)
    # Pooled over many loops alone, most thresholds would fall among the values of rows that have converged.
    signal = val.signal(readout)[:, :-1]
    ends = [FIRST_LOOPS]
    while ends[-1] < signal.shape[1]:
        ends.append(4 * ends[-1])
    thresholds = np.unique(np.concatenate([_quantiles(signal[:, :end]) for end in ends]))
    return thresholds if val.stops(readout) == "below" else thresholds[::-1]


def _quantiles(values: NDArray[np.float32]) -> NDArray[np.float32]:
    values = np.sort(values[np.isfinite(values)])  # quicker than the partitions that quantile would make
    if not len(values):
        return values
    between = QUANTILES * (len(values) - 1)
    below, above = values[np.floor(between).astype(int)], values[np.ceil(between).astype(int)]
    return (below + between % 1 * (above.astype(float) - below)).astype(np.float32)


@dataclass(frozen=True)
class Sweep:
    """Means over rows, as [T, 1 + K]: a depth cap per line, and "never exit" before the K thresholds."""

    readout: Readout
    thresholds: NDArray[np.float32]
    depth: NDArray[np.float64]  # the record's work
    cost: NDArray[np.float64]  # depth, plus the head evaluations beyond the one that any answer needs
    means: Mapping[str, NDArray[np.float64]]
    constant: bool  # the signal is the same for all rows, so the readout is fixed depth in disguise

    def policy(self, index: int) -> Policy:
        """The policy at an index into the flattened arrays."""
        line, column = divmod(int(index), self.depth.shape[1])
        if not column:
            return Policy.fixed(line + 1)
        return Policy(self.readout, float(self.thresholds[column - 1]), max_depth=line + 1)


class Sweeper:
    """Sweeps one record's readouts for some measures, each [N, T]: what a row gives if it exits there."""

    def __init__(self, record: Trajectories, **measures: NDArray) -> None:
        self.record = record
        # [T, N]: the values at loop 1, then their changes.
        self.steps = {
            name: np.diff(np.ascontiguousarray(values.T, np.float64), axis=0, prepend=0)
            for name, values in {"depth": record.work, **measures}.items()
        }

    def sweep(self, readout: Readout, thresholds: NDArray[np.float32] | None = None) -> Sweep:
        """A readout's sweep at these thresholds; by default, at those that this record gives."""
        record = self.record
        count = len(self.record)
        thresholds = grid(record, readout) if thresholds is None else thresholds
        width = len(thresholds) + 1
        totals = {name: np.zeros((record.loops, width)) for name in self.steps}
        for name, steps in self.steps.items():
            totals[name][0] = steps[0].sum()
        signal = np.zeros((count, record.loops), np.float32) if readout is FIXED else record.signal(readout)
        sign = np.float32(-1 if record.stops(readout) == "below" else 1)
        surest = np.full(count, -np.inf, np.float32)
        constant = readout is not FIXED
        for loop in range(1, record.loops):
            sureness = sign * signal[:, loop - 1]
            constant = constant and not np.fmax.reduce(sureness) > np.fmin.reduce(sureness)
            met = _count_met(np.fmax(surest, sureness, out=surest), sign * thresholds)
            for name, total in totals.items():
                changes = self.steps[name][loop]
                total[loop] = total[loop - 1] + np.bincount(met, changes, width).cumsum()[::-1]
        means = {name: total / count for name, total in totals.items()}
        depth = means.pop("depth")
        cost = depth.copy()
        if readout.reads == "logits":
            cost[:, 1:] += record.origin.logits_cost * (depth[:, 1:] - 1).clip(min=0)
        return Sweep(readout, thresholds, depth, cost, means, constant)


def exit_chances(policy: Policy, record: Trajectories) -> NDArray[np.float64]:
    """[N, T]: 1 where each row exits."""
    return np.eye(record.loops)[policy.depths(record) - 1]


def at_exit(values: NDArray, depths: NDArray[np.int64]) -> NDArray[np.float64]:
    """[N, T] to [N]: each row's value at its depth."""
    return values.take(np.arange(-1, values.size - 1, values.shape[1]) + depths).astype(np.float64)


def work_at(record: Trajectories, depths: NDArray[np.int64]) -> NDArray[np.float64]:
    """[N]: what each row has cost at its depth."""
    return record.work[np.arange(len(record)), depths - 1].astype(np.float64)


def pareto_indices(depth: NDArray[np.float64], accuracy: NDArray[np.float64]) -> NDArray[np.intp]:
    """The indices, shallowest first, of the points that are more accurate than every shallower one."""
    order = np.lexsort((-accuracy, depth))
    return order[np.diff(np.maximum.accumulate(accuracy[order]), prepend=-1) > 0]


def _count_met(values: NDArray[np.float32], thresholds: NDArray[np.float32]) -> NDArray[np.intp]:
    """[N]: how many thresholds each value reaches. On grids this small, it beats a binary search sixfold."""
    counter = np.min_scalar_type(len(thresholds))
    parts = np.array_split(values, 1 + len(values) // 8192)  # each fits in the cache
    counts = [(part >= thresholds[:, None]).view(np.uint8).sum(0, counter) for part in parts]
    return np.concatenate(counts, dtype=np.intp)


@dataclass(frozen=True)
class Curve:
    """A frontier from loop 1 to full depth. Between two points, rows draw one or the other at random."""

    depth: NDArray[np.float64]
    accuracy: NDArray[np.float64]

    def depth_needed(self, accuracy: float | None = None) -> float:
        """The least mean depth with this accuracy; by default, within the tolerance of full depth."""
        depths, accuracies = self._pareto()
        return float(np.interp(shared_accuracy(self) if accuracy is None else accuracy, accuracies, depths))

    def area(self) -> float:
        """Accuracy, averaged over all budgets from 1 to T: it rewards early and accurate alike."""
        return float(np.interp(np.linspace(1, self.depth[-1], 201), *self._pareto()).mean())

    def _pareto(self) -> tuple[NDArray, NDArray]:
        kept = pareto_indices(self.depth, self.accuracy)
        return self.depth[kept], self.accuracy[kept]


def shared_accuracy(*curves: Curve) -> float:
    """An accuracy that all the curves reach: the tolerance under the lowest at full depth."""
    return max(float(min(curve.accuracy[-1] for curve in curves)) - TOLERANCE, 0)


@dataclass(frozen=True)
class RandomizedPolicy:
    """One policy, or two that rows draw at random, so that a mean depth is met exactly."""

    readout: Readout
    policies: tuple[Policy, ...]
    shares: tuple[float, ...]
    accuracy: float  # on the rows that it was tuned on, as is the mean depth
    depth: float

    def exit_chances(self, record: Trajectories) -> NDArray[np.float64]:
        """[N, T]. Using the expectation keeps the draw's noise out of every comparison."""
        parts = zip(self.policies, self.shares, strict=True)
        return np.sum([share * exit_chances(policy, record) for policy, share in parts], 0)


class Tuner:
    """Tunes readouts and fitted gates to a budget of mean depth, on a validation record."""

    def __init__(self, val: Losses, readouts: Sequence[Readout], gates: Sequence[FittedGate]) -> None:
        self.stored = _sweeps(val, readouts)
        # Fitted gates have fewer rows to be tuned on, so their rivals are swept on those rows too.
        rest = val.take(rows_for_validation(val.record, gates))
        self.held_out = _sweeps(rest, [*readouts, *gates]) if gates else {}
        self.trusts_gates = len(rest) >= FEWEST_TO_TRUST

    def least_depth(self, tolerance: float, *, accuracy: float | None = None, gate: bool = False) -> float:
        """The least mean depth within `tolerance` of an accuracy: by default, the best fixed depth's.

        It is inf if none gets there. The model's own gate has no say in it, unless `gate` is true.
        """
        least = np.inf
        for readout, sweep in (self.held_out | self.stored if self.trusts_gates else self.stored).items():
            reached = sweep.means["accuracy"]
            wanted = (reached[:, 0].max() if accuracy is None else accuracy) - tolerance - ROUNDING
            if gate or readout.family != "gate":
                least = sweep.depth[reached >= wanted].min(initial=least)
        return float(least)

    def tune(self, readout: Readout, budget: float) -> RandomizedPolicy:
        """A readout by itself: only its own thresholds, so that no fixed depth is ever credited to it."""
        sweep = self.stored.get(readout) or self.held_out[readout]
        indices = np.arange(sweep.depth.size).reshape(sweep.depth.shape)
        if readout is FIXED or not len(sweep.thresholds):
            return _mix(sweep, budget, indices[:, 0] if readout is FIXED else indices[-1])
        # A probability never reaches 1 before the last loop, so that threshold is full depth by definition.
        return _mix(
            sweep, budget, indices[-1, 1 + (readout.grid == "percentages" and readout.is_probability) :]
        )

    def best(self, budget: float) -> RandomizedPolicy:
        def winner(sweeps: dict[Readout, Sweep]) -> RandomizedPolicy:
            mixes = (_mix(sweep, budget, np.arange(sweep.depth.size)) for sweep in sweeps.values())
            return max(mixes, key=lambda mix: round(mix.accuracy, 9))  # a tie goes to fixed depth

        if self.held_out and (fitted := winner(self.held_out)).readout.family == "fitted":
            return fitted
        return winner(self.stored)


def _sweeps(val: Losses, readouts: Sequence[Readout]) -> dict[Readout, Sweep]:
    sweeper = Sweeper(val.record, accuracy=val.scores)
    return {readout: sweeper.sweep(readout) for readout in readouts}


def _mix(sweep: Sweep, budget: float, points: NDArray[np.intp]) -> RandomizedPolicy:
    depth = sweep.depth.ravel()[points]
    accuracy = sweep.means["accuracy"].ravel()[points]
    chosen, shares = mixture(depth, accuracy, budget)
    policies = tuple(map(sweep.policy, points[chosen]))
    spent = budget if len(chosen) > 1 else float(depth[chosen[0]])
    return RandomizedPolicy(sweep.readout, policies, tuple(shares), float(accuracy[chosen] @ shares), spent)


def mixture(depth: NDArray, accuracy: NDArray, budget: float) -> tuple[list[int], list[float]]:
    """The two neighbours of the budget on some points' concave envelope, or its nearer end, and their shares.

    Neighbours on the frontier itself would favour a readout whose grid happens to be finer there.
    """
    frontier = pareto_indices(depth, accuracy)
    below, above = frontier[depth[frontier] <= budget], frontier[depth[frontier] > budget]
    if len(below) and len(above):
        shares = (budget - depth[below, None]) / (depth[above] - depth[below, None])
        mixed = accuracy[below, None] + shares * (accuracy[above] - accuracy[below, None])
        low, high = np.unravel_index(mixed.argmax(), mixed.shape)
        if share := float(shares[low, high]):
            return [int(below[low]), int(above[high])], [1 - share, share]
    return [below[-1] if len(below) else above[0]], [1.0]
