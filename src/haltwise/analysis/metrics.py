"""What an answer is worth: one function for each task, which gives a score for every row and depth."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.core.contest import IN_TOP
from haltwise.core.entities import entity_ends
from haltwise.core.trajectories import Trajectories, counted_positions
from haltwise.utils.errors import InputError

NEARLY_NONE = 0.01  # with fewer rows entirely right, all-or-nothing accuracy tells no loops apart


class Metric(NamedTuple):
    """A score for each row and depth, whose mean over any group is from 0 to 1."""

    name: str
    # From predictions [N, T] or [N, T, P], the right answers [N] or [N, P], and their record.
    score: Callable[[NDArray, NDArray, Trajectories], NDArray]
    is_fractional: bool


def _all_right(predictions: NDArray, answers: NDArray, record: Trajectories) -> NDArray[np.bool_]:
    same = predictions == answers[:, None]
    return same if same.ndim == 2 else same.all(2, where=counted_positions(record)[:, None])


def _share_right(predictions: NDArray, answers: NDArray, record: Trajectories) -> NDArray[np.float64]:
    if predictions.ndim == 2:
        raise InputError("accuracy by position needs many positions in a row, and these rows have one answer")
    return (predictions == answers[:, None]).mean(2, where=counted_positions(record)[:, None])


def _label_f1(predictions: NDArray, answers: NDArray, record: Trajectories) -> NDArray[np.float64]:
    """A position is a label, which is 1 where the text has it."""
    ours = predictions == 1
    theirs = answers[:, None] == 1
    return _f1(ours & theirs, ours, theirs)


def _entity_f1(predictions: NDArray, answers: NDArray, record: Trajectories) -> NDArray[np.float64]:
    assert record.class_names
    mask = counted_positions(record)
    theirs = entity_ends(answers, record.class_names, mask)
    by_depth = (entity_ends(each, record.class_names, mask) for each in predictions.swapaxes(0, 1))
    return np.stack([_f1((ours == theirs) & (ours >= 0), ours >= 0, theirs >= 0) for ours in by_depth], 1)


def _top_kept(predictions: NDArray, answers: NDArray, record: Trajectories) -> NDArray[np.float64]:
    """A row is a candidate. Each of the top ones that is lost weighs so that its group loses that share."""
    is_top = answers == IN_TOP
    _, group = np.unique(record.groups, return_inverse=True)
    weights = np.bincount(group) / np.bincount(group, is_top).clip(min=1)
    return 1 - (is_top[:, None] & (predictions != IN_TOP)) * weights[group, None]


def _f1(shared: NDArray, ours: NDArray, theirs: NDArray) -> NDArray[np.float64]:
    """Two empty sets agree."""
    total = ours.sum(-1) + theirs.sum(-1)
    return np.where(total, 2 * shared.sum(-1) / total.clip(min=1), 1.0)


ACCURACY = Metric("accuracy", _all_right, is_fractional=False)
BY_POSITION = Metric("accuracy by position", _share_right, is_fractional=True)
# By the name that a record's origin gives.
OF_TASKS = {
    "label F1": Metric("label F1", _label_f1, is_fractional=True),
    "entity F1": Metric("entity F1", _entity_f1, is_fractional=True),
    "top k": Metric("top k", _top_kept, is_fractional=True),
    "top label": Metric("top label", _top_kept, is_fractional=True),
}


def choose_metric(val: Trajectories, by_position: bool | None) -> Metric:
    """The task's own. Without one, by position as asked, or where hardly any row is ever entirely right."""
    if val.origin.loss:
        if by_position:
            raise InputError(f"this task is scored by its {val.origin.loss}, and not by position")
        return OF_TASKS[val.origin.loss]
    if by_position is None and val.predictions.ndim > 2 and val.labelled:
        by_position = bool(val.correct.mean(0).max() < NEARLY_NONE)
    return BY_POSITION if by_position else ACCURACY
