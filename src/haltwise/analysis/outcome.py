"""What a policy does on some rows, overall and by class. A certificate and an audit both report it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.evidence import difficulty_levels, majority_rate
from haltwise.analysis.frontiers import at_exit, work_at
from haltwise.analysis.losses import Losses, best_depth
from haltwise.analysis.metrics import BY_POSITION
from haltwise.analysis.risk import harm_rate
from haltwise.analysis.statistics import Groups
from haltwise.core.certificate import Outcome, Slice
from haltwise.core.labels import name_answer
from haltwise.core.policy import Policy

MOST_CLASSES = 30  # the commonest; a vocabulary has too many to list
MOST_COUNTED = 1024
WORST_CLASSES = 5


class Limit(NamedTuple):
    """A limit on the mean drop of all rows, or of one class's."""

    class_name: str | None
    drop: float
    rows: NDArray[np.bool_]


class Promise(NamedTuple):
    """What a policy is held to."""

    max_drop: float
    confidence: float
    max_class_drop: float | None = None

    def limits(self, losses: Losses) -> Iterator[Limit]:
        """The limit for all rows, and then any for each class."""
        yield Limit(None, self.max_drop, np.ones(len(losses), bool))
        if self.max_class_drop is not None and losses.classes is not None:
            for number in np.unique(losses.classes):
                name = name_answer(number, losses.record.class_names)
                yield Limit(name, self.max_class_drop, losses.classes == number)


def outcome(policy: Policy, losses: Losses, promise: Promise) -> Outcome:
    record = losses.record
    reference = losses.reference
    labelled = record.labelled
    depths = policy.depths(record)
    work = work_at(record, depths)
    groups = Groups(record.groups)
    kept = at_exit(losses.scores, depths)
    lost = at_exit(losses.drops, depths)
    full = float(losses.scores[:, -1].mean())
    majority = majority_rate(losses) if labelled else None
    classes: list[Slice] = []
    if losses.right_answers.ndim == 1 and not record.origin.loss:
        numbers, of_row = np.unique(losses.right_answers, return_inverse=True)
        names = [name_answer(number, record.class_names) for number in numbers]
        classes = _slices(names, of_row, lost, work, kept)
    levels: list[Slice] = []
    if record.difficulty is not None:
        levels = _slices(*difficulty_levels(record.difficulty), lost, work, kept)
    commonest = np.sort(np.argsort([-each.rows for each in classes], kind="stable")[:MOST_CLASSES])
    positions = losses.position_scores if labelled and losses.metric is not BY_POSITION else None
    better = _better_depth(losses, promise.max_drop)
    return Outcome(
        **promise._asdict(),
        policy=str(policy),
        against=reference.against,
        reference=reference.name,
        reference_depth=reference.depth if reference.against else None,
        by_position=losses.metric is BY_POSITION or None,
        task_loss=record.origin.loss,
        labelled=labelled,
        loops=record.loops,
        n=len(groups),
        rows=len(record),
        harmful_exits=int((lost > 0).sum()),
        rescued_exits=int((lost < 0).sum()),
        harm_rate=harm_rate(lost, groups),
        drop=float(groups.means(lost).mean()),
        changed_rate=float(groups.means(at_exit(losses.changes, depths)).mean()),
        depth=float(work.mean()),
        token_depth=float(np.average(work, weights=record.tokens)),
        accuracy=float(kept.mean()) if labelled else None,
        full_depth_accuracy=full if labelled else None,
        reference_accuracy=float(losses.reference_scores.mean()) if labelled and reference.against else None,
        position_accuracy=None if positions is None else float(at_exit(positions, depths).mean()),
        full_depth_position_accuracy=None if positions is None else float(positions[:, -1].mean()),
        majority_rate=majority,
        chance_warning=majority is not None and full <= majority,
        better_depth=better,
        better_depth_accuracy=better and float(losses.scores[:, better - 1].mean()),
        by_class=tuple(classes[index] for index in commonest),
        worst_classes=None if losses.classes is None else _worst(classes),
        by_difficulty=tuple(levels),
        answer_counts=None if losses.classes is None else _counts(at_exit(record.predictions, depths)),
        depth_counts=_counts(depths - 1),
    )


def _counts(numbers: NDArray) -> tuple[int, ...] | None:
    return tuple(np.bincount(numbers.astype(int)).tolist()) if numbers.max() < MOST_COUNTED else None


def _better_depth(losses: Losses, max_drop: float) -> int | None:
    """The best fixed depth, if the reference is the last loop and clearly less accurate."""
    if not losses.has_labels or losses.reference.against:
        return None
    depth = best_depth(losses.scores)
    if depth == losses.record.loops:
        return None
    gain = Groups(losses.record.groups).interval(-losses.drops[:, depth - 1])
    return depth if gain.low > 0 and gain.value > max_drop else None


def _slices(labels: Sequence[str], of_row: NDArray[np.intp], *values: NDArray) -> list[Slice]:
    counts = np.bincount(of_row)
    drop, depth, kept = ((np.bincount(of_row, each) / counts).tolist() for each in values)
    return [Slice(*fields) for fields in zip(labels, counts.tolist(), drop, depth, kept, strict=True)]


def _worst(classes: Sequence[Slice]) -> tuple[Slice, ...]:
    """A few more rows are imagined in each class, so that one lost row of one does not come first."""
    harmed = [each for each in classes if each.drop > 0]
    harmed.sort(key=lambda each: (each.loses_most, each.drop * each.rows / (each.rows + 5)), reverse=True)
    return tuple(harmed[:WORST_CLASSES])
