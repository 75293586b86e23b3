"""What an exit scores, as a whole answer or position by position, and the reference that it is held to.

Both travel with a record as extra columns, so that every subset of its rows is scored alike.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from haltwise.core.trajectories import Trajectories, columns_of, with_columns, without
from haltwise.utils.errors import InputError

Against = Literal["last", "best"] | Trajectories

BY_POSITION = "Accuracy here is the fraction of a row's positions that are right."
NEARLY_NONE = 0.01  # with fewer rows entirely right, all-or-nothing accuracy tells no loops apart


def scores(record: Trajectories) -> NDArray:
    """[N, T]: whether each exit is right or, by position, the fraction of its positions that are.

    Without labels, the answer at full depth counts as right.
    """
    if "scores" in columns_of(record):
        return columns_of(record)["scores"]
    return record.correct if record.labelled else record.agrees


def drops(record: Trajectories) -> NDArray:
    """[N, T]: what each exit loses against the reference. It is negative where the exit does better."""
    return np.subtract(reference_scores(record)[:, None], scores(record), dtype=_signed(record))


def reference_scores(record: Trajectories) -> NDArray:
    """[N]. By default the last loop's; but where a classifier's answers are the labels, that classifier's."""
    if "reference" in columns_of(record):
        return columns_of(record)["reference"]
    return np.ones(len(record), bool) if record.origin.labels_from else scores(record)[:, -1]


def changes(record: Trajectories) -> NDArray:
    """[N, T]: how much of each exit's answer differs from full depth's."""
    same = _matches(record, record.predictions, record.predictions[:, -1], is_by_position(record))
    return np.subtract(1, same, dtype=_signed(record))


def position_scores(record: Trajectories) -> NDArray[np.float64] | None:
    """[N, T]: the fraction of each row's positions that are right. None where a row has one answer."""
    if record.predictions.ndim == 2:
        return None
    return _matches(record, record.predictions, right_answers(record), by_position=True)


def right_answers(record: Trajectories) -> NDArray:
    return record.labels if record.labelled else record.predictions[:, -1]


def is_by_position(record: Trajectories) -> bool:
    return "scores" in columns_of(record) and scores(record).dtype != bool


def use_positions(val: Trajectories, by_position: bool | None) -> bool:
    """Whether to score by position: as asked, or else only where hardly any row is ever entirely right."""
    if by_position is not None:
        return by_position
    if val.predictions.ndim == 2 or not val.labelled:
        return False
    return bool(val.correct.mean(0).max() < NEARLY_NONE)


def scored(record: Trajectories, by_position: bool) -> Trajectories:
    """The record as an analysis scores it."""
    if not by_position:
        return without(record, "scores")
    if (fractions := position_scores(record)) is None:
        raise InputError("accuracy by position needs many positions in a row, and these rows have one answer")
    return with_columns(record, scores=fractions)


def against_answers(record: Trajectories, answers: NDArray) -> Trajectories:
    """The record with these answers, [N] or [N, P], as the reference. Without labels, they count as right."""
    by_position = is_by_position(record)
    if record.labelled:
        return with_columns(
            record, reference=_matches(record, answers[:, None], record.labels, by_position)[:, 0]
        )
    ours = _matches(record, record.predictions, answers, by_position)
    return with_columns(record, scores=ours, reference=np.ones(len(record), bool))


def best_depth(by_loop: NDArray) -> int:
    """The best depth for scores [N, T]. An earlier one must beat the last by a standard error."""
    gains = np.subtract(by_loop, by_loop[:, -1:], dtype=np.float32)
    leads = gains.mean(0) - gains.std(0) / np.sqrt(len(gains))
    return len(leads) - int(leads[::-1].argmax())


def _signed(record: Trajectories) -> type:
    return np.float64 if is_by_position(record) else np.int8


def _matches(record: Trajectories, predictions: NDArray, answers: NDArray, by_position: bool) -> NDArray:
    """Predictions [N, T] or [N, T, P] against answers [N] or [N, P], as [N, T]."""
    same = predictions == answers[:, None]
    if same.ndim == 2:
        return same
    counted = True if record.mask is None else record.mask[:, None]
    return same.mean(2, where=counted) if by_position else same.all(2, where=counted)
