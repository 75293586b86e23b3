"""The evidence that a calibrated policy carries, and the sentences that state its claim."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.evidence import difficulty_levels, majority_rate
from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.scores import (
    BY_POSITION,
    best_depth,
    changes,
    drops,
    is_by_position,
    position_scores,
    reference_scores,
    right_answers,
    scores,
)
from haltwise.analysis.statistics import ROUNDING, Groups
from haltwise.core.labels import name_answer
from haltwise.core.policy import Policy
from haltwise.core.record_format import Provenance
from haltwise.core.trajectories import Trajectories
from haltwise.utils.result import Result, optional

# "drifted" is for a reference outside the model, which not even its full depth is certified to keep up with.
Method = Literal["certified", "too few", "uncertified", "mean depth", "drifted"]
Test = Literal["harmful exits", "net drop"]
Reference = Literal["best", "record"]

MOST_CLASSES = 30  # the commonest; a vocabulary has too many to list
WORST_CLASSES = 5
FEWEST_LOST = 3  # rows, before a class is said to lose most of its accuracy


@dataclass(frozen=True)
class Promise:
    """What a policy is held to."""

    max_drop: float
    confidence: float
    max_class_drop: float | None = None
    against: Reference | None = None  # None is the last loop
    reference_depth: int | None = None  # the best fixed depth, where that is the reference

    def is_own(self, origin: Provenance) -> bool:
        """Whether the reference is a depth of this model, which then loses nothing and needs no test."""
        return self.against != "record" and not origin.labels_from

    def limits(self, record: Trajectories) -> Iterator[tuple[str | None, float, NDArray[np.bool_]]]:
        """The limit for all rows, then any for each class: the class's name, the limit, and its rows."""
        yield None, self.max_drop, np.ones(len(record), bool)
        if self.max_class_drop is not None:
            for number in np.unique(answers := right_answers(record)):
                yield name_answer(number, record.class_names), self.max_class_drop, answers == number


@dataclass(frozen=True)
class Slice(Result):
    """The rows of one class or difficulty."""

    label: str
    rows: int
    drop: float  # in accuracy or, without labels, the share of answers that change
    depth: float
    accuracy: float | None = optional()  # under the policy

    @property
    def loses_most(self) -> bool:
        return self.drop > (self.accuracy or 0) and self.drop * self.rows > FEWEST_LOST - 0.5


@dataclass(frozen=True)
class Calibration(Result):
    """A policy's certificate, whose JSON is `policy.calibration`. Figures are from the certifying rows."""

    method: Method
    certified: bool
    policy: str
    max_drop: float
    confidence: float
    labelled: bool
    loops: int
    n: int  # independent units: rows, or groups where rows share them
    rows: int
    harmful_exits: int  # rows that lose a right answer or, without labels, change their answer
    harm_rate: float  # the mean over units
    changed_rate: float  # of answers, for audits without labels
    depth: float
    token_depth: float
    accuracy: float | None
    full_depth_accuracy: float | None
    majority_rate: float | None
    chance_warning: bool  # full depth is no better than always giving the commonest label
    by_class: tuple[Slice, ...]  # by label or, without labels, by the answer at full depth
    by_difficulty: tuple[Slice, ...]
    p_value: float | None = None  # None for the reference itself, which needs no test
    examples_needed: int | None = None  # units in the whole record, for any exit to be certified
    fixed_depth: int | None = None  # the least that is certified, by a test of its own
    mean_depth_budget: float | None = None
    rows_left_out: int = 0  # for fitted gates: rows that fitted one, or that lack hidden states
    statement: str = ""
    test: Test | None = optional()  # which gave the p-value; where none is stored, it was of harmful exits
    rescued_exits: int | None = optional()  # rows that gain a right answer
    drop: float | None = optional()  # the net drop, as the mean over units
    against: Reference | None = optional()
    reference_depth: int | None = optional()
    reference_accuracy: float | None = optional()
    max_class_drop: float | None = optional()
    worst_classes: tuple[Slice, ...] | None = optional()  # those that lose most, worst first
    by_position: bool | None = (
        optional()
    )  # whether every accuracy is the fraction of positions that are right
    position_accuracy: float | None = optional()  # these two stand beside all-or-nothing accuracy
    full_depth_position_accuracy: float | None = optional()
    # The best fixed depth and its accuracy, where the last loop is the reference and clearly less accurate.
    better_depth: int | None = optional()
    better_depth_accuracy: float | None = optional()
    obstacle: str | None = optional()  # why little or nothing is certified, and whether more data could help

    @property
    def units(self) -> str:
        return "examples" if self.n == self.rows else "groups"


def describe(policy: Policy, record: Trajectories, method: Method, promise: Promise) -> Calibration:
    """What a policy does on a record, without the figures of a test."""
    depths, groups, labelled = policy.depths(record), Groups(record.groups), record.labelled
    kept, lost = at_exit(scores(record), depths), at_exit(drops(record), depths)
    full, majority = float(scores(record)[:, -1].mean()), majority_rate(record) if labelled else None
    classes: list[Slice] = []
    levels: list[Slice] = []
    if (answers := right_answers(record)).ndim == 1:
        numbers, of_row = np.unique(answers, return_inverse=True)
        names = [name_answer(number, record.class_names) for number in numbers]
        classes = _slices(names, of_row, lost, depths, kept)
    if record.difficulty is not None:
        levels = _slices(*difficulty_levels(record.difficulty), lost, depths, kept)
    commonest = np.sort(np.argsort([-each.rows for each in classes], kind="stable")[:MOST_CLASSES])
    positions = position_scores(record) if labelled and not is_by_position(record) else None
    better = _better_depth(record, promise) if labelled and not record.origin.labels_from else None
    return Calibration(
        **vars(promise),
        method=method,
        certified=method == "certified",
        policy=str(policy),
        labelled=labelled,
        loops=record.loops,
        n=len(groups),
        rows=len(record),
        harmful_exits=int((lost > 0).sum()),
        rescued_exits=int((lost < 0).sum()),
        harm_rate=float(groups.means(lost.clip(min=0)).mean()),
        drop=float(groups.means(lost).mean()),
        changed_rate=float(groups.means(at_exit(changes(record), depths)).mean()),
        depth=float(depths.mean()),
        token_depth=float(np.average(depths, weights=record.tokens)),
        accuracy=float(kept.mean()) if labelled else None,
        full_depth_accuracy=full if labelled else None,
        reference_accuracy=float(reference_scores(record).mean()) if labelled and promise.against else None,
        by_position=is_by_position(record) or None,
        position_accuracy=None if positions is None else float(at_exit(positions, depths).mean()),
        full_depth_position_accuracy=None if positions is None else float(positions[:, -1].mean()),
        better_depth=better,
        better_depth_accuracy=better and float(scores(record)[:, better - 1].mean()),
        majority_rate=majority,
        chance_warning=majority is not None and full <= majority,
        by_class=tuple(classes[index] for index in commonest),
        worst_classes=_worst(classes) if classes and record.origin.unit != "token" else None,
        by_difficulty=tuple(levels),
    )


def statement(found: Calibration, origin: Provenance) -> str:
    """What a policy promises, and what it does not, in sentences."""
    return " ".join(filter(None, [*_claim(found, origin), *cautions(found, origin)]))


def cautions(found: Calibration, origin: Provenance) -> Iterator[str]:
    if found.by_position:
        yield BY_POSITION
    if found.full_depth_accuracy is None:
        yield "Without labels, full-depth accuracy is unknown."
    elif origin.labels_from:
        yield f"Full depth gives the original classifier's answer to {found.full_depth_accuracy:.1%} of rows."
    else:
        yield f"Full-depth accuracy is {found.full_depth_accuracy:.1%} on those rows."
    if found.chance_warning:
        yield (
            f"Warning: that is no better than always giving the commonest label "
            f"({found.majority_rate:.1%}), so keeping it means little."
        )
    if found.better_depth:
        yield (
            f"Warning: that is a weak reference, since fixed depth {found.better_depth} scores "
            f"{found.better_depth_accuracy:.1%}. To keep that accuracy, calibrate with --against best."
        )
    if found.reference_accuracy is not None:
        yield f"The reference, {reference_name(found, origin)}, scores {found.reference_accuracy:.1%}."
    if (kept := found.position_accuracy) is not None and (full := found.full_depth_position_accuracy):
        is_worse = full - kept > found.max_drop
        yield (
            f"{'Warning: by' if is_worse else 'By'} position, the policy gets {kept:.1%} right and full "
            f"depth {full:.1%}.{' To bound that drop instead, use --by-position.' if is_worse else ''}"
        )
    if ruined := [each for each in found.worst_classes or () if each.loses_most]:
        listed = (f"{c.label} (from {(c.accuracy or 0) + c.drop:.0%} to {c.accuracy:.0%})" for c in ruined)
        yield (
            "Warning: "
            f"{'these classes lose most of their' if ruined[1:] else 'this class loses most of its'} "
            f"accuracy: {', '.join(listed)}. To bound the drop in every class, use --max-class-drop."
        )
    if found.n < found.rows and found.p_value is not None:
        yield f"The rows come in {found.n:,} groups, such as texts or duplicates, and each group counts once."
    if found.rows_left_out:
        yield f"{found.rows_left_out:,} rows were left out: they fitted a gate, or lack hidden states."
    if origin.unit == "token":
        yield (
            "This does not cover generation, where an early exit changes what later tokens see; haltwise "
            "calibrate-generation does."
        )


def counted_exits(found: Calibration, origin: Provenance, *, net: bool) -> str:
    """A phrase for the exits that lose something and, for the `net` drop, those that gain."""
    has_labels = found.labelled and not origin.labels_from
    harm = "changed the answer" if not has_labels else "lost a right answer"
    if found.by_position and has_labels:
        harm = "got fewer positions right"
    gained = f" and did better in {found.rescued_exits:,}" if net and found.rescued_exits else ""
    return f"{harm} in {found.harmful_exits:,} of {found.rows:,} rows{gained}"


def reference_name(found: Calibration, origin: Provenance) -> str:
    if found.against:
        return "the other model" if found.against == "record" else f"fixed depth {found.reference_depth}"
    return "the original classifier" if origin.labels_from else "full depth"


def percent(rate: float) -> str:
    return f"{100 * rate:g}%"


def points_of(rate: float) -> str:
    """A difference between two accuracies."""
    return f"{100 * rate:g} percentage point{'' if rate == 0.01 else 's'}"


def _claim(found: Calibration, origin: Provenance) -> Iterator[str | None]:
    uses = f'the policy "{found.policy}" runs {found.depth:.2f} of {found.loops} {origin.step}s on average'
    promise = f"a drop of at most {percent(found.max_drop)} with {percent(found.confidence)} confidence"
    reference, fallback = (
        reference_name(found, origin),
        "full depth" if found.depth == found.loops else found.policy,
    )
    if found.method == "too few":
        yield (
            f"Too few {found.units} to certify an early exit, so the policy is {fallback}: {promise} "
            f"needs at least {found.examples_needed:,} {found.units}, and there are {found.n:,}."
        )
        yield found.obstacle or "Record more (a record without labels will do), or allow a larger max_drop."
        return
    if found.method == "mean depth":
        yield (
            f"Uncertified: {uses}, the best on validation data within a budget of "
            f"{found.mean_depth_budget:g}. It promises nothing about accuracy."
        )
    elif found.method == "uncertified":
        is_within = (found.drop or 0) <= found.max_drop + ROUNDING or not found.against
        choice = "the cheapest" if is_within else "the most accurate, since none is"
        yield (
            f"Uncertified: {uses}, {choice} within {percent(found.max_drop)} of {reference} on "
            "validation data. On new data, such a choice often loses more."
        )
    elif found.method == "drifted":
        yield f"Uncertified: not even {fallback} could be certified against {reference}, for {promise}."
        if origin.labels_from and not found.against and found.fixed_depth:  # it was tested, and failed
            yield "Training changed the model's answers; --heads-only would keep them."
    elif found.p_value is None:
        yield (
            f"No {'earlier' if found.depth < found.loops else 'early'} exit that was tried could be "
            f"certified for {promise} on {found.n:,} {found.units} (a quarter of the record chose what to "
            f"try), so the policy is {fallback}."
        )
    else:
        bound = f"its accuracy is at most {points_of(found.max_drop)} below {reference}'s"
        if origin.labels_from and not found.against:
            bound = f"at most {percent(found.max_drop)} of its answers differ from {reference}'s"
        if found.max_class_drop:
            bound += f", and at most {points_of(found.max_class_drop)} in each class that these rows have"
        yield (
            f"Certified: {uses}. With {percent(found.confidence)} confidence, {bound}, on new data drawn "
            f"like the validation data. On the validation rows that were set aside to test it, it "
            f"{counted_exits(found, origin, net=found.test == 'net drop')} (p = {found.p_value:.2g}). "
            f"Stopping every row at the same depth needs {found.fixed_depth} "
            f"{origin.step}{'' if found.fixed_depth == 1 else 's'} for that guarantee."
        )
    yield found.obstacle


def _better_depth(record: Trajectories, promise: Promise) -> int | None:
    if promise.against or (depth := best_depth(scores(record))) == record.loops:
        return None
    gain = Groups(record.groups).interval(-drops(record)[:, depth - 1])
    return depth if gain.low > 0 and gain.value > promise.max_drop else None


def _slices(labels: Sequence[str], of_row: NDArray[np.intp], *values: NDArray) -> list[Slice]:
    counts = np.bincount(of_row)
    drop, depth, kept = ((np.bincount(of_row, each) / counts).tolist() for each in values)
    return [Slice(*fields) for fields in zip(labels, counts.tolist(), drop, depth, kept, strict=True)]


def _worst(classes: Sequence[Slice]) -> tuple[Slice, ...]:
    """A few more rows are imagined in each class, so that one lost row of one does not come first."""
    harmed = [each for each in classes if each.drop > 0]
    harmed.sort(key=lambda each: (each.loses_most, each.drop * each.rows / (each.rows + 5)), reverse=True)
    return tuple(harmed[:WORST_CLASSES])
