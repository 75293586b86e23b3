"""What a trajectory offers before any rule is applied: forced exits, and the oracles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from haltwise.analysis.result import Block, Result, Table, cell
from haltwise.analysis.sweep import at_exit
from haltwise.trajectories import Trajectories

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
