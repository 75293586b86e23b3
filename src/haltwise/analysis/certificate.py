"""The evidence that a calibrated policy carries, and the sentences that state its claim."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.evidence import difficulty_levels, majority_rate
from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.statistics import Groups
from haltwise.core.labels import name_answer
from haltwise.core.policy import Policy
from haltwise.core.record_format import Provenance
from haltwise.core.trajectories import Trajectories
from haltwise.utils.result import Result


def harmful(record: Trajectories) -> NDArray[np.bool_]:
    """[N, T]: exits that lose a right answer or, without labels, change the answer.

    Where the labels are an original classifier's answers, that is the reference, not the last loop.
    """
    if record.origin.labels_from:
        return ~record.correct
    return record.correct[:, -1:] & ~record.correct if record.labelled else ~record.agrees


Method = Literal["certified", "too few", "uncertified", "mean depth", "drifted"]

MOST_CLASSES = 30  # the commonest; a vocabulary has too many to list


@dataclass(frozen=True)
class Slice(Result):
    """The rows of one class or difficulty. The guarantee is for all rows together, not for a slice."""

    label: str
    rows: int
    drop: float  # in accuracy or, without labels, the share of answers that change
    depth: float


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
    p_value: float | None = None  # None for full depth, which needs no test
    examples_needed: int | None = None  # units in the whole record, for any exit to be certified
    fixed_depth: int | None = None  # the least that is certified, by a test of its own
    mean_depth_budget: float | None = None
    rows_left_out: int = 0  # for fitted gates: rows that fitted one, or that lack hidden states
    statement: str = ""

    @property
    def units(self) -> str:
        return "examples" if self.n == self.rows else "groups"


def statement(found: Calibration, origin: Provenance) -> str:
    """What a policy promises, and what it does not, in sentences."""
    return " ".join([_claim(found, origin), *cautions(found, origin)])


def _claim(found: Calibration, origin: Provenance) -> str:
    uses = f"{found.policy} runs {found.depth:.2f} of {found.loops} {origin.step}s on average"
    promise = f"a drop of at most {100 * found.max_drop:g}% with {100 * found.confidence:g}% confidence"
    if found.method == "too few":
        return (
            f"Too few {found.units} to certify an early exit, so the policy is full depth: {promise} "
            f"needs at least {found.examples_needed:,} {found.units}, and there are {found.n:,}. Record "
            "more (a record without labels will do), or allow a larger max_drop."
        )
    if found.method == "mean depth":
        return (
            f"Uncertified: {uses}, the best on validation data within a budget of "
            f"{found.mean_depth_budget:g}. It promises nothing about accuracy."
        )
    if found.method == "uncertified":
        return (
            f"Uncertified: {uses}, the cheapest within {100 * found.max_drop:g}% of full depth on "
            "validation data. On new data, such a choice often loses more."
        )
    if found.method == "drifted":
        return (
            "Uncertified: training changed the model, so that even full depth cannot be certified to keep "
            f"the original classifier's answers with {promise}. Use --heads-only, or allow a larger "
            "max_drop."
        )
    fixed = f"Tested separately, the least certified fixed depth is {found.fixed_depth}."
    if found.p_value is None:
        return (
            f"No early exit that was tried could be certified for {promise} on {found.n:,} {found.units} "
            "(a quarter of the record chose what to try), so the policy is full depth. "
            f"More {found.units} or a larger max_drop may allow one. {fixed}"
        )
    harm = "lost a right answer" if found.labelled and not origin.labels_from else "changed the answer"
    bound = f"its accuracy is at most {100 * found.max_drop:g}% below full depth's"
    if origin.labels_from:
        bound = f"at most {100 * found.max_drop:g}% of its answers differ from the original classifier's"
    return (
        f"Certified: {uses}. With {100 * found.confidence:g}% confidence, {bound}, on new {found.units} "
        f"drawn like these. It {harm} "
        f"in {found.harmful_exits:,} of {found.rows:,} rows (p = {found.p_value:.2g}). {fixed}"
    )


def cautions(found: Calibration, origin: Provenance) -> Iterator[str]:
    if found.full_depth_accuracy is None:
        yield "Without labels, full-depth accuracy is unknown."
    elif origin.labels_from:
        yield f"Full depth gives the original classifier's answer to {found.full_depth_accuracy:.1%} of rows."
    else:
        yield f"Full-depth accuracy is {found.full_depth_accuracy:.1%}."
    if found.chance_warning:
        yield (
            f"Warning: that is no better than always giving the commonest label "
            f"({found.majority_rate:.1%}), so keeping it means little."
        )
    if found.n < found.rows and found.p_value is not None:
        yield f"The bound is on the mean over groups ({found.n:,} here), each weighing the same."
    if found.rows_left_out:
        yield f"{found.rows_left_out:,} rows were left out: they fitted a gate, or lack hidden states."
    if origin.unit == "token":
        yield (
            "This does not cover generation: every token here saw a full-depth context, which tokens "
            "after an actual early exit do not."
        )


def describe(
    policy: Policy, record: Trajectories, method: Method, max_drop: float, confidence: float
) -> Calibration:
    """What a policy does on a record, without the figures of a test."""
    depths, groups, labelled = policy.depths(record), Groups(record.groups), record.labelled
    score = record.correct if labelled else record.agrees
    kept, harm = at_exit(score, depths), at_exit(harmful(record), depths)
    drops, full = score[:, -1] - kept, float(score[:, -1].mean())
    majority = majority_rate(record) if labelled else None
    by_class: list[Slice] = []
    by_difficulty: list[Slice] = []
    if (answers := record.labels if labelled else record.predictions[:, -1]).ndim == 1:
        classes, of_row = np.unique(answers, return_inverse=True)
        names = [name_answer(number, record.class_names) for number in classes]
        by_class = _slices(names, of_row, drops, depths, MOST_CLASSES)
    if record.difficulty is not None:
        by_difficulty = _slices(*difficulty_levels(record.difficulty), drops, depths)
    return Calibration(
        method=method,
        certified=method == "certified",
        policy=str(policy),
        max_drop=max_drop,
        confidence=confidence,
        labelled=labelled,
        loops=record.loops,
        n=len(groups),
        rows=len(record),
        harmful_exits=int(harm.sum()),
        harm_rate=float((harm * groups.weights).mean()),
        changed_rate=float((at_exit(~record.agrees, depths) * groups.weights).mean()),
        depth=float(depths.mean()),
        token_depth=float(np.average(depths, weights=record.tokens)),
        accuracy=float(kept.mean()) if labelled else None,
        full_depth_accuracy=full if labelled else None,
        majority_rate=majority,
        chance_warning=majority is not None and full <= majority,
        by_class=tuple(by_class),
        by_difficulty=tuple(by_difficulty),
    )


def _slices(
    labels: Sequence[str], of_row: NDArray[np.intp], drops: NDArray, depths: NDArray, most: int | None = None
) -> list[Slice]:
    counts = np.bincount(of_row)
    drop, depth = (np.bincount(of_row, values) / counts for values in (drops, depths))
    shown = np.sort(np.argsort(-counts, kind="stable")[:most])
    return [Slice(labels[i], int(counts[i]), float(drop[i]), float(depth[i])) for i in shown]
