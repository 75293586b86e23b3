"""The evidence about one record: per-depth accuracy, the oracles, and how its gate and signals behave."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.frontiers import at_exit, exit_chances, work_at
from haltwise.analysis.losses import Losses
from haltwise.analysis.metrics import BY_POSITION, choose_metric
from haltwise.analysis.splits import check_record, rows_for_test
from haltwise.analysis.statistics import Groups, Interval
from haltwise.core.policy import Policy, check_is_policy, fitted_gates
from haltwise.core.trajectories import Trajectories, counted_positions, mean_work
from haltwise.utils.result import Result, data_frame, optional

CONFIDENCE_BINS = 15
MOST_LEVELS = 40  # whole-number difficulties up to this many stay as they are: parity has 40
BINS = 10
COLLAPSED = 0.95  # of the exit mass on one loop


@dataclass(frozen=True)
class ForcedExits(Result):
    """The results at each depth, with every row stopped at loop 1, 2, ... T. Perplexity is for tokens."""

    accuracy: tuple[float, ...]
    loss: tuple[float, ...]
    perplexity: tuple[float | None, ...]
    calibration_error: tuple[float, ...]  # how far the top probability is from the accuracy that it has
    # Where a row has many positions, `accuracy` is one of these two.
    whole_accuracy: tuple[float, ...] | None = optional()
    position_accuracy: tuple[float, ...] | None = optional()

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each loop."""
        return data_frame({"loop": range(1, len(self.loss) + 1), **self.to_json()})


def forced_exits(losses: Losses) -> ForcedExits:
    record = losses.record
    loss = record.loss.mean(0, dtype=np.float64).tolist()
    errors = []
    for confidence, correct in zip(record.signal("top1").T, record.correct.T, strict=True):
        bins = (confidence * CONFIDENCE_BINS).astype(int).clip(0, CONFIDENCE_BINS - 1)
        errors.append(float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(record)))
    perplexities = tuple(perplexity(record, mean) for mean in loss)
    positions = losses.position_scores
    both = () if positions is None else (record.correct, positions)
    accuracy, *beside = (tuple(each.mean(0).tolist()) for each in (losses.scores, *both))
    return ForcedExits(accuracy, tuple(loss), perplexities, tuple(errors), *beside)


@dataclass(frozen=True)
class Oracle(Result):
    accuracy: float
    depth: float


@dataclass(frozen=True)
class Oracles(Result):
    """Rules that see the future, and so bound what any readout can do."""

    earliest_correct: Oracle  # or T, if no loop is right; lucky flips flatter it
    settled: Oracle  # the earliest loop from which the answer stays final


def oracles(losses: Losses) -> Oracles:
    record = losses.record
    correct = losses.scores
    earliest = np.where(correct.any(1), correct.argmax(1) + 1, record.loops)
    depths = earliest, settled_depths(record)
    means = ((at_exit(correct, each).mean(), work_at(record, each).mean()) for each in depths)
    return Oracles(*(Oracle(float(accuracy), float(work)) for accuracy, work in means))


def settled_depths(record: Trajectories) -> NDArray[np.int64]:
    """[N]: the earliest loop from which each row's answer stays final."""
    return _final_from(record.agrees)


def _final_from(agrees: NDArray[np.bool_]) -> NDArray[np.int64]:
    """[N, T, ...] to [N, ...]: the earliest loop from which every answer agrees with the last."""
    return agrees.shape[1] + 1 - np.logical_and.accumulate(agrees[:, ::-1], 1).sum(1)


def perplexity(record: Trajectories, loss: float) -> float | None:
    with np.errstate(over="ignore"):
        return float(np.exp(loss)) if record.origin.unit == "token" else None


def majority_rate(losses: Losses) -> float:
    """The accuracy of always giving the commonest label."""
    record = losses.record
    if record.origin.loss:  # its score is built so that no constant answer does well
        return 0.0
    if losses.metric is BY_POSITION:
        counted = counted_positions(record)
        commonest = np.bincount(record.labels[counted]).argmax()
        return float((record.labels == commonest).mean(1, where=counted).mean())
    labels = record.labels if record.mask is None else np.where(record.mask, record.labels, -1)
    counts = np.unique(labels, axis=0 if labels.ndim > 1 else None, return_counts=True)[1]
    return float(counts.max() / len(record))


@dataclass(frozen=True)
class Level(Result):
    """The rows of one difficulty, or of one bin of difficulties. Tuples run over loops."""

    label: str
    difficulty: float  # the mean
    rows: int
    accuracy: tuple[float, ...]
    exit_mass: tuple[float, ...] | None
    signals: Mapping[str, tuple[float | None, ...]]  # means; NaN (None in JSON) where a signal is not defined


@dataclass(frozen=True)
class PositionLevel(Result):
    """The positions of one difficulty, or of one bin of difficulties."""

    label: str
    difficulty: float  # the mean
    positions: int
    depth: float  # the mean: see `depths_of_positions`
    accuracy: float  # at the last loop


@dataclass(frozen=True)
class GateUse(Result):
    """How a model's own gate spreads its exit distribution, q, over the loops."""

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


def baselines(losses: Losses, policy: str, exits: NDArray) -> Baselines:
    """The null baselines, as expectations. `exits` [N, T] is each row's chance of exiting at each loop."""
    loops = np.arange(1, losses.record.loops + 1)
    shares = exits.mean(0)
    depth = float((exits * losses.record.work).sum(1).mean())
    between = np.interp(depth, mean_work(losses.record), loops)  # the fixed depth of as much work
    groups = Groups(losses.record.groups)
    correct = losses.scores
    ours = (exits * correct).sum(1)
    nulls = correct @ (1 - np.abs(loops - between)).clip(min=0), correct @ shares
    mixed, shuffled = (float(null.mean()) for null in nulls)
    gains = (groups.interval(ours - null) for null in nulls)
    return Baselines(policy, float(ours.mean()), depth, mixed, shuffled, *gains)


@dataclass(frozen=True, repr=False)
class Evidence(Result):
    """What one labelled record shows before any threshold is chosen."""

    rows: int
    majority_rate: float  # the accuracy of always giving the commonest label
    forced_exits: ForcedExits
    oracles: Oracles
    overthinking: float  # the share of rows that are right at some loop and wrong at the last
    gate: GateUse | None
    by_difficulty: tuple[Level, ...]  # empty without difficulties
    ordering: Mapping[str, float | None]  # by signal, from -1 to 1: positive where harder looks harder
    nulls: tuple[Baselines, ...]  # one for each policy that was given or tuned
    positions: tuple[PositionLevel, ...] | None = optional()  # where each has a difficulty

    def __repr__(self) -> str:
        return f"<Evidence from {self.rows:,} rows>"

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each loop."""
        frame = self.forced_exits.to_pandas()
        return frame.assign(exit_mass=self.gate.exit_mass) if self.gate else frame


def evidence(
    record: Trajectories, *, policy: Policy | None = None, by_position: bool | None = None
) -> Evidence:
    """Describe a labelled record of any split. A `policy` is compared with null baselines.

    `by_position` is as in `compare`.
    """
    check_record(record, "record", exits=False)
    return evidence_of(Losses.of(record, choose_metric(record, by_position)), policy)


def evidence_of(losses: Losses, policy: Policy | None = None) -> Evidence:
    record = losses.record
    # The gate's signal is the running sum of its exit mass.
    mass = np.diff(record.signal("gate"), axis=1, prepend=0) if "gate" in record.readouts else None
    levels = tuple(_levels(losses, mass))
    nulls: tuple[Baselines, ...] = ()
    if policy is not None:
        check_is_policy(policy)
        tested = losses.take(rows_for_test(record, fitted_gates(policy.readout)))
        nulls = (baselines(tested, str(policy), exit_chances(policy, tested.record)),)
    return Evidence(
        rows=len(record),
        majority_rate=majority_rate(losses),
        forced_exits=forced_exits(losses),
        oracles=oracles(losses),
        overthinking=float(np.subtract(losses.scores.max(1), losses.scores[:, -1], dtype=float).mean()),
        gate=None if mass is None else _gate_use(mass),
        by_difficulty=levels,
        ordering={name: _ordering(record, levels, name) for name in record.readouts if len(levels) > 1},
        nulls=nulls,
        positions=position_levels(record),
    )


def depths_of_positions(record: Trajectories) -> NDArray[np.int64]:
    """[N, P]: where each was frozen or, if none was, the loop from which its answer stays final."""
    if record.position_depths is not None:
        return record.position_depths
    return _final_from(record.predictions == record.predictions[:, -1:])


def position_levels(record: Trajectories) -> tuple[PositionLevel, ...] | None:
    if record.position_difficulty is None:
        return None
    counted = counted_positions(record)
    labels, levels = difficulty_levels(record.position_difficulty[counted])
    counts = np.bincount(levels)
    is_right = record.predictions[:, -1] == record.labels
    measures = record.position_difficulty, depths_of_positions(record), is_right
    difficulty, depth, accuracy = (
        (np.bincount(levels, each[counted]) / counts).tolist() for each in measures
    )
    return tuple(map(PositionLevel, labels, difficulty, counts.tolist(), depth, accuracy))


def difficulty_levels(difficulty: NDArray[np.float64]) -> tuple[list[str], NDArray[np.intp]]:
    """The levels' labels, easiest first, and each row's level. Many values go into bins of equal count."""
    values, levels = np.unique(difficulty, return_inverse=True)
    if len(values) <= (MOST_LEVELS if (values == values.round()).all() else BINS):
        return [f"{value:g}" for value in values], levels
    lows = np.unique(np.quantile(difficulty, np.arange(BINS) / BINS, method="higher"))
    highs = [*values[values.searchsorted(lows[1:]) - 1], values[-1]]
    labels = [f"{a:.4g}" if a == b else f"{a:.4g} to {b:.4g}" for a, b in zip(lows, highs, strict=True)]
    return labels, lows.searchsorted(difficulty, side="right") - 1


def _levels(losses: Losses, mass: NDArray | None) -> Iterator[Level]:
    record = losses.record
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
            means(losses.scores),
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
    shares = mass.mean(0, dtype=np.float64)
    depths = mass @ np.arange(1, mass.shape[1] + 1)
    collapsed_at = int(shares.argmax()) + 1 if shares.max() >= COLLAPSED else None
    return GateUse(tuple(shares.tolist()), float(depths.mean()), float(depths.std()), collapsed_at)
