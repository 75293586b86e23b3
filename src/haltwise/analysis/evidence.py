"""What a trajectory offers before any rule is applied: forced exits, and the oracles.

The evidence about one record: how its loops, its gate and its signals behave.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.frontiers import at_exit, exit_chances
from haltwise.analysis.result import Block, Result, Table, cell
from haltwise.analysis.splits import check_record, rows_for_test, subset
from haltwise.analysis.statistics import Groups, Interval
from haltwise.core.policy import Policy, check_is_policy
from haltwise.core.readouts import FittedGate
from haltwise.core.trajectories import Trajectories

CONFIDENCE_BINS = 15


@dataclass(frozen=True)
class ForcedExits(Result):
    """Every row stopped at loop 1, 2, ... T. Perplexity is for records of tokens."""

    accuracy: tuple[float, ...]
    loss: tuple[float, ...]
    perplexity: tuple[float | None, ...]
    calibration_error: tuple[float, ...]  # how far the top probability is from the accuracy that it has

    @classmethod
    def _of(cls, record: Trajectories) -> Self:
        loss = record.loss.mean(0, dtype=np.float64).tolist()
        errors = []
        for confidence, correct in zip(record.signal("top1").T, record.correct.T, strict=True):
            bins = (confidence * CONFIDENCE_BINS).astype(int).clip(0, CONFIDENCE_BINS - 1)
            errors.append(float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(record)))
        perplexities = tuple(perplexity(record, mean) for mean in loss)
        return cls(tuple(record.correct.mean(0).tolist()), tuple(loss), perplexities, tuple(errors))

    def _blocks(self) -> Iterator[Block]:
        columns: dict[str, list[str | None]] = {
            "accuracy": [f"{value:.1%}" for value in self.accuracy],
            "loss": [f"{value:.3f}" for value in self.loss],
            "perplexity": [cell(value, ",.1f") for value in self.perplexity],
            "calibration error": [f"{value:.3f}" for value in self.calibration_error],
        }
        shown = {name: cells for name, cells in columns.items() if any(cells)}
        rows = [(loop, *cells) for loop, cells in enumerate(zip(*shown.values(), strict=True), 1)]
        yield Table("Forced exits", ("loop", *shown), rows)


@dataclass(frozen=True)
class Oracle(Result):
    accuracy: float
    depth: float


@dataclass(frozen=True)
class Oracles(Result):
    """Rules that see the future, and so bound what any readout can do."""

    earliest_correct: Oracle  # or T, if no loop is right; lucky flips flatter it
    settled: Oracle  # the earliest loop from which the answer stays final

    @classmethod
    def _of(cls, record: Trajectories) -> Self:
        correct = record.correct
        earliest = np.where(correct.any(1), correct.argmax(1) + 1, record.loops)
        settled = record.loops + 1 - np.logical_and.accumulate(record.agrees[:, ::-1], 1).sum(1)
        return cls(*(Oracle(float(at_exit(correct, d).mean()), float(d.mean())) for d in (earliest, settled)))

    def _blocks(self) -> Iterator[Block]:
        oracles = {"earliest correct loop": self.earliest_correct, "answer stays final": self.settled}
        rows = [(name, f"{oracle.accuracy:.1%}", f"{oracle.depth:.2f}") for name, oracle in oracles.items()]
        yield Table("Oracles", ("oracle", "accuracy", "mean depth"), rows)


def perplexity(record: Trajectories, loss: float) -> float | None:
    with np.errstate(over="ignore"):
        return float(np.exp(loss)) if record.origin.unit == "token" else None


def majority_rate(record: Trajectories) -> float:
    """The accuracy of always giving the commonest label."""
    labels = record.labels if record.mask is None else np.where(record.mask, record.labels, -1)
    counts = np.unique(labels, axis=0 if labels.ndim > 1 else None, return_counts=True)[1]
    return float(counts.max() / len(record))


MOST_LEVELS = 40  # whole-number difficulties up to this many stay as they are: parity has 40
BINS = 10
COLLAPSED = 0.95  # of the exit mass on one loop


@dataclass(frozen=True)
class Level(Result):
    """The rows of one difficulty, or of one bin of difficulties. Tuples run over loops."""

    label: str
    difficulty: float  # the mean
    rows: int
    accuracy: tuple[float, ...]
    exit_mass: tuple[float, ...] | None
    signals: Mapping[str, tuple[float, ...]]  # means; NaN (None in JSON) where a signal is not defined


@dataclass(frozen=True)
class GateUse(Result):
    exit_mass: tuple[float, ...]  # the mean of q
    depth: float  # the mean of the expected depth under q
    depth_spread: float  # its standard deviation over rows: near 0 for a gate that ignores its input
    collapsed_at: int | None  # the loop that has nearly all of the mass


@dataclass(frozen=True)
class Baselines(Result):
    """A policy against two that spend the same mean depth without looking at the row."""

    policy: str
    accuracy: float
    depth: float
    mixed: float  # the accuracy of a random mix of the two neighbouring fixed depths
    shuffled: float  # the accuracy of the policy's own depths, dealt to the rows at random
    over_mixed: Interval
    over_shuffled: Interval

    @classmethod
    def _of(cls, record: Trajectories, policy: str, exits: NDArray) -> Self:
        """`exits` [N, T] is each row's chance of exiting at each loop. The baselines are expectations."""
        loops, shares = np.arange(1, record.loops + 1), exits.mean(0)
        depth, groups = float(shares @ loops), Groups(record.groups)
        ours = (exits * record.correct).sum(1)
        nulls = record.correct @ (1 - np.abs(loops - depth)).clip(min=0), record.correct @ shares
        mixed, shuffled = (float(null.mean()) for null in nulls)
        gains = (groups.interval(ours - null) for null in nulls)
        return cls(policy, float(ours.mean()), depth, mixed, shuffled, *gains)


@dataclass(frozen=True, repr=False)
class Evidence(Result):
    rows: int
    majority_rate: float  # the accuracy of always giving the commonest label
    forced_exits: ForcedExits
    oracles: Oracles
    overthinking: float  # the share of rows that are right at some loop and wrong at the last
    gate: GateUse | None
    by_difficulty: tuple[Level, ...]  # empty without difficulties
    ordering: Mapping[str, float | None]  # by signal, from -1 to 1: positive where harder looks harder
    nulls: tuple[Baselines, ...]  # one for each policy that was given or tuned

    def __repr__(self) -> str:
        return f"<Evidence from {self.rows:,} rows>"

    def _blocks(self) -> Iterator[Block]:
        yield from self.forced_exits._blocks()
        yield from self.oracles._blocks()
        loops = [f"loop {loop}" for loop, _ in enumerate(self.forced_exits.accuracy, 1)]
        if levels := self.by_difficulty:
            rows = [(level.label, level.rows, *(f"{a:.1%}" for a in level.accuracy)) for level in levels]
            yield Table("Forced exits by difficulty", ("difficulty", "rows", *loops), rows)
        if self.gate:
            masses = {level.label: level.exit_mass or () for level in levels} | {"all": self.gate.exit_mass}
            shares = [(label, *(f"{q:.1%}" for q in mass)) for label, mass in masses.items()]
            yield Table("The gate's exit mass", ("difficulty", *loops), shares)
        if self.ordering:
            orders = [(name, cell(value, "+.2f")) for name, value in self.ordering.items()]
            yield Table(
                "Difficulty ordering (+1: harder always looks harder)", ("signal", "Spearman"), orders
            )
        if self.nulls:
            yield Table(
                "Gain over the null baselines at the same mean depth (points, with 95% intervals)",
                ("policy", "accuracy", "mean depth", "over mixed fixed depths", "over shuffled depths"),
                [
                    (
                        n.policy,
                        f"{n.accuracy:.1%}",
                        f"{n.depth:.2f}",
                        n.over_mixed._points(),
                        n.over_shuffled._points(),
                    )
                    for n in self.nulls
                ],
            )


def evidence(record: Trajectories, *, policy: Policy | None = None) -> Evidence:
    """Describe a labelled record, which may be of a harder split. A `policy` meets the null baselines."""
    check_record(record, "record", exits=False)
    # The gate's signal is the running sum of its exit mass.
    mass = np.diff(record.signal("gate"), axis=1, prepend=0) if "gate" in record.readouts else None
    levels = tuple(_levels(record, mass))
    nulls: tuple[Baselines, ...] = ()
    if policy is not None:
        check_is_policy(policy)
        gates = [policy.readout] if isinstance(policy.readout, FittedGate) else []
        judged = subset(record, rows_for_test(record, gates))
        nulls = (Baselines._of(judged, str(policy), exit_chances(policy, judged)),)
    return Evidence(
        rows=len(record),
        majority_rate=majority_rate(record),
        forced_exits=ForcedExits._of(record),
        oracles=Oracles._of(record),
        overthinking=float((record.correct.any(1) & ~record.correct[:, -1]).mean()),
        gate=None if mass is None else _gate_use(mass),
        by_difficulty=levels,
        ordering={name: _ordering(record, levels, name) for name in record.readouts if len(levels) > 1},
        nulls=nulls,
    )


def difficulty_levels(difficulty: NDArray[np.float64]) -> tuple[list[str], NDArray[np.intp]]:
    """The levels' labels, easiest first, and each row's level. Many values go into bins of equal count."""
    values, levels = np.unique(difficulty, return_inverse=True)
    if len(values) <= (MOST_LEVELS if (values == values.round()).all() else BINS):
        return [f"{value:g}" for value in values], levels
    lows = np.unique(np.quantile(difficulty, np.arange(BINS) / BINS, method="higher"))
    highs = [*values[values.searchsorted(lows[1:]) - 1], values[-1]]
    labels = [f"{a:.4g}" if a == b else f"{a:.4g} to {b:.4g}" for a, b in zip(lows, highs, strict=True)]
    return labels, lows.searchsorted(difficulty, side="right") - 1


def _levels(record: Trajectories, mass: NDArray | None) -> Iterator[Level]:
    if record.difficulty is None:
        return
    labels, levels = difficulty_levels(record.difficulty)
    signals = {name: record.signal(name) for name in record.readouts}
    for level, label in enumerate(labels):
        rows = np.flatnonzero(levels == level)

        def means(values: NDArray, rows: NDArray = rows) -> tuple[float, ...]:
            return tuple(values.take(rows, 0).mean(0, dtype=np.float64).tolist())

        yield Level(
            label,
            float(record.difficulty[rows].mean()),
            len(rows),
            means(record.correct),
            None if mass is None else means(mass),
            {name: means(signal) for name, signal in signals.items()},
        )


def _ordering(record: Trajectories, levels: tuple[Level, ...], name: str) -> float | None:
    from scipy.stats import spearmanr  # slow to import, and nothing else needs it

    by_loop = np.array([level.signals[name] for level in levels], np.float32).T
    varying = [means for means in by_loop if np.isfinite(means).all() and np.ptp(means) > 0]
    if not varying:
        return None
    correlation = np.mean([spearmanr(np.arange(len(levels)), means).statistic for means in varying])
    return float(correlation if record.stops(name) == "below" else -correlation)


def _gate_use(mass: NDArray) -> GateUse:
    shares, depths = mass.mean(0, dtype=np.float64), mass @ np.arange(1, mass.shape[1] + 1)
    collapsed_at = int(shares.argmax()) + 1 if shares.max() >= COLLAPSED else None
    return GateUse(tuple(shares.tolist()), float(depths.mean()), float(depths.std()), collapsed_at)
