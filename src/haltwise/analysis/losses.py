"""What an exit loses: one matrix of scores [N, T] against one reference. The statistics read nothing else."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.metrics import BY_POSITION, Metric
from haltwise.analysis.splits import paired_answers, subset
from haltwise.core.certificate import Against
from haltwise.core.trajectories import OWN_ANSWERS, Trajectories, untrained_rows
from haltwise.utils.errors import InputError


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
        """[N]: each row's class, unless rows are tokens or candidates, or have many answers."""
        has_one = self.right_answers.ndim == 1 and self.record.origin.unit not in ("token", "candidate")
        return self.right_answers if has_one else None

    @cached_property
    def scores(self) -> NDArray:
        """[N, T]."""
        return self.metric.score(self.record.predictions, self.right_answers, self.record)

    @cached_property
    def reference_scores(self) -> NDArray:
        """[N]."""
        return self.metric.score(self.reference.answers[:, None], self.right_answers, self.record)[:, 0]

    @cached_property
    def drops(self) -> NDArray:
        """[N, T]: what each exit loses against the reference. It is negative where the exit does better."""
        return np.subtract(self.reference_scores[:, None], self.scores, dtype=self._signed)

    @property
    def changes(self) -> NDArray:
        """[N, T]: how much of each exit's answer differs from full depth's."""
        predictions = self.record.predictions
        same = self.metric.score(predictions, predictions[:, -1], self.record)
        return np.subtract(1, same, dtype=self._signed)

    @property
    def position_scores(self) -> NDArray[np.float64] | None:
        """[N, T]: the fraction of each row's positions that are right. None where that is no measure."""
        has_positions = self.record.predictions.ndim > 2 and not self.record.origin.loss
        return replace(self, metric=BY_POSITION).scores if has_positions else None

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
