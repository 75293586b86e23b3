"""What an exit loses: one matrix of scores [N, T] against one reference. The statistics read nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.splits import paired_answers, subset
from haltwise.core.certificate import Against
from haltwise.core.trajectories import OWN_ANSWERS, Trajectories, untrained_rows
from haltwise.utils.errors import InputError

NEARLY_NONE = 0.01  # with fewer rows entirely right, all-or-nothing accuracy tells no loops apart


class Metric(NamedTuple):
    """A score from 0 to 1 for each row and depth."""

    name: str
    # From predictions [N, T] or [N, T, P], answers [N] or [N, P], and the mask [N, P] if there is one.
    score: Callable[[NDArray, NDArray, NDArray | None], NDArray]
    is_fractional: bool


def _all_right(predictions: NDArray, answers: NDArray, mask: NDArray | None) -> NDArray[np.bool_]:
    same = predictions == answers[:, None]
    return same if same.ndim == 2 else same.all(2, where=True if mask is None else mask[:, None])


def _share_right(predictions: NDArray, answers: NDArray, mask: NDArray | None) -> NDArray[np.float64]:
    if predictions.ndim == 2:
        raise InputError("accuracy by position needs many positions in a row, and these rows have one answer")
    return (predictions == answers[:, None]).mean(2, where=True if mask is None else mask[:, None])


ACCURACY = Metric("accuracy", _all_right, is_fractional=False)
BY_POSITION = Metric("accuracy by position", _share_right, is_fractional=True)


def choose_metric(val: Trajectories, by_position: bool | None) -> Metric:
    """By position as asked, or else only where hardly any row is ever entirely right."""
    if by_position is None and val.predictions.ndim > 2 and val.labelled:
        by_position = bool(val.correct.mean(0).max() < NEARLY_NONE)
    return BY_POSITION if by_position else ACCURACY


@dataclass(frozen=True)
class Reference:
    """What a certificate compares with: a depth of the model itself, or another model."""

    name: str
    answers: NDArray  # [N] or [N, P]
    depth: int | None = None  # where it is the model itself, which loses nothing there and needs no test
    fingerprint: str | None = None  # of another model
    against: Against | None = None  # as a certificate stores it


def default_reference(record: Trajectories) -> Reference:
    """The last loop; but where a classifier's answers are the labels, that classifier."""
    if record.origin.labels_from not in (None, OWN_ANSWERS):
        return Reference("the original classifier", record.labels, fingerprint=record.origin.labels_from)
    return Reference("full depth", record.predictions[:, -1], depth=record.loops)


def fixed_reference(record: Trajectories, depth: int) -> Reference:
    return Reference(f"fixed depth {depth}", record.predictions[:, depth - 1], depth=depth, against="best")


def recorded_reference(record: Trajectories, other: Trajectories, role: str) -> Reference:
    """Another model at full depth, from its record of the same rows."""
    answers = paired_answers(record, other, role)
    return Reference("the other model", answers, fingerprint=other.origin.model, against="record")


AgainstOption = Literal["last", "best"] | Trajectories | Reference


@dataclass(frozen=True)
class Losses:
    """A record's rows, scored. Without labels, the reference's answers count as right."""

    record: Trajectories
    metric: Metric
    reference: Reference

    @classmethod
    def of(cls, record: Trajectories, metric: Metric, reference: Reference | None = None) -> Self:
        return cls(record, metric, reference or default_reference(record))

    def __len__(self) -> int:
        return len(self.record)

    @property
    def has_labels(self) -> bool:
        """Whether the right answers are true labels, so that an exit may do better than the reference."""
        return self.record.labelled and not self.record.origin.labels_from

    @property
    def right_answers(self) -> NDArray:
        return self.record.labels if self.record.labelled else self.reference.answers

    @property
    def classes(self) -> NDArray | None:
        """[N]: each row's class, unless rows are tokens or have many answers."""
        has_one = self.right_answers.ndim == 1 and self.record.origin.unit != "token"
        return self.right_answers if has_one else None

    @cached_property
    def scores(self) -> NDArray:
        """[N, T]."""
        return self.metric.score(self.record.predictions, self.right_answers, self.record.mask)

    @cached_property
    def reference_scores(self) -> NDArray:
        """[N]."""
        return self.metric.score(self.reference.answers[:, None], self.right_answers, self.record.mask)[:, 0]

    @cached_property
    def drops(self) -> NDArray:
        """[N, T]: what each exit loses against the reference. It is negative where the exit does better."""
        return np.subtract(self.reference_scores[:, None], self.scores, dtype=self._signed)

    @property
    def changes(self) -> NDArray:
        """[N, T]: how much of each exit's answer differs from full depth's."""
        predictions = self.record.predictions
        same = self.metric.score(predictions, predictions[:, -1], self.record.mask)
        return np.subtract(1, same, dtype=self._signed)

    @property
    def position_scores(self) -> NDArray[np.float64] | None:
        """[N, T]: the fraction of each row's positions that are right. None where a row has one answer."""
        return replace(self, metric=BY_POSITION).scores if self.record.predictions.ndim > 2 else None

    def take(self, rows: NDArray, *, hidden: bool = True) -> Self:
        """These ascending rows, given as indices or a mask."""
        record = subset(self.record, rows, hidden=hidden)
        if record is self.record:
            return self
        reference = replace(self.reference, answers=self.reference.answers[rows])
        return replace(self, record=record, reference=reference)

    def held_out(self) -> Self:
        """Without the rows that are known to have trained the model, which would flatter it."""
        rows = untrained_rows(self.record)
        if not len(rows):
            raise InputError("the model was trained on all of these rows; record others, which are new to it")
        return self.take(rows)

    @property
    def _signed(self) -> type:
        return np.float64 if self.metric.is_fractional else np.int8


def best_depth(by_loop: NDArray) -> int:
    """The best depth for scores [N, T]. An earlier one must beat the last by a standard error."""
    gains = np.subtract(by_loop, by_loop[:, -1:], dtype=np.float32)
    leads = gains.mean(0) - gains.std(0) / np.sqrt(len(gains))
    return len(leads) - int(leads[::-1].argmax())
