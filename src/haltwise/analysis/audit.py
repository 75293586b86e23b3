"""The audit, which tests whether a policy still holds on new records."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from scipy.special import betaincinv

from haltwise.analysis.certificate import (
    Calibration,
    Promise,
    Reference,
    Slice,
    Test,
    cautions,
    counted_exits,
    describe,
    percent,
)
from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.risk import BETS, betting_p_value, fewest_units, p_value
from haltwise.analysis.scores import against_answers, drops, is_by_position, scored, use_positions
from haltwise.analysis.splits import check_paired, check_rate, check_record, rows_for_test, subset
from haltwise.analysis.statistics import ROUNDING, Groups
from haltwise.core.policy import Policy, check_is_policy, depth_cap, fitted_gates
from haltwise.core.trajectories import Trajectories
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.result import Result, convert, optional

Verdict = Literal["holds", "broken", "inconclusive"]


@dataclass(frozen=True, repr=False)
class Audit(Result):
    """Whether a policy holds on a new record, with the figures behind that verdict."""

    verdict: Verdict
    statement: str
    policy: str
    max_drop: float
    confidence: float
    labelled: bool
    n: int  # independent units: rows, or groups where rows share them
    rows: int
    harmful_exits: int  # rows that lose a right answer or, without labels, change their answer
    harm_rate: float
    p_holds: float  # small if the drop is under `max_drop`
    p_broken: float  # small if it is over
    depth: float
    accuracy: float | None
    full_depth_accuracy: float | None
    by_class: tuple[Slice, ...]
    by_difficulty: tuple[Slice, ...]
    test: Test = "harmful exits"
    # These are as in `Calibration`.
    rescued_exits: int | None = optional()
    drop: float | None = optional()
    reference_accuracy: float | None = optional()
    max_class_drop: float | None = optional()
    worst_classes: tuple[Slice, ...] | None = optional()
    by_position: bool | None = optional()
    position_accuracy: float | None = optional()
    full_depth_position_accuracy: float | None = optional()

    def __repr__(self) -> str:
        return f"<Audit: {self.verdict}>"


class _Claim(Settings):
    """What an audit reads of `policy.calibration`, which may come from a file."""

    max_drop: float = 0.01
    confidence: float = 0.95
    certified: bool = False
    labelled: bool = False
    changed_rate: float = Field(0.0, ge=0, le=1 + ROUNDING)
    full_depth_accuracy: float | None = Field(None, ge=0, le=1 + ROUNDING)
    reference_accuracy: float | None = Field(None, ge=0, le=1 + ROUNDING)
    n: PositiveInt = 1
    loops: PositiveInt | None = None
    test: Test = "harmful exits"
    against: Reference | None = None
    reference_depth: PositiveInt | None = None
    max_class_drop: float | None = Field(None, gt=0, lt=1)
    by_position: bool = False


def audit(
    policy: Policy,
    record: Trajectories,
    *,
    max_drop: float | None = None,
    confidence: float | None = None,
    against: Literal["last"] | Trajectories | None = None,
    by_position: bool | None = None,
    force: bool = False,
) -> Audit:
    """Test a policy on rows that did not calibrate it, by the test that certified it. Labels are optional.

    The options are by default the policy's own; `max_drop` and `confidence` are otherwise 0.01 and 0.95. A
    policy that was calibrated `against` another model needs that model's record of these rows. `force`
    allows a record of another model or prompt than the policy was calibrated for.
    """
    check_is_policy(policy)
    check_record(record, "record", labels=False)
    stored = policy.calibration or {}
    if "generation" in stored:
        raise InputError(
            "this policy was certified on generated text, which a record does not show; to check it on new "
            "prompts, use haltwise generate --measure, or certify again"
        )
    with error_context("the policy's calibration"):
        claim = _Claim.parse({name: stored[name] for name in _Claim.model_fields if name in stored})
    max_drop = claim.max_drop if max_drop is None else max_drop
    confidence = claim.confidence if confidence is None else confidence
    check_rate("max_drop", max_drop)
    check_rate("confidence", confidence)
    depth_cap(policy, record.loops, record.origin, force=force)
    if claim.loops not in (None, record.loops):
        log.warning(
            f"the policy was calibrated on {claim.loops} loops and this record has {record.loops}, so its "
            "drop is measured against another full depth"
        )
    if policy.calibrated_for.labels_from and not record.origin.labels_from and against is None:
        log.warning(
            "the policy was certified against the classifier that this model was distilled from, but this "
            "audit is against the model's own full depth; give that classifier's record with --against"
        )
    if by_position is None and stored:
        by_position = claim.by_position
    promise = Promise(max_drop, confidence, claim.max_class_drop)
    record, promise = _with_reference(
        scored(record, use_positions(record, by_position)), promise, claim, against
    )
    policy = Policy(policy.readout, policy.threshold, max_depth=policy.max_depth)
    record = subset(record, rows_for_test(record, fitted_gates(policy.readout)))
    seen, lost = (
        describe(policy, record, "uncertified", promise),
        at_exit(drops(record), policy.depths(record)),
    )
    is_reference = policy == Policy.fixed(promise.reference_depth or record.loops)
    test = claim.test if record.labelled == claim.labelled else "harmful exits"
    limits = list(promise.limits(record))
    p_values = np.array([_p_values(record, lost, rows, limit, test) for _, limit, rows in limits])
    # It holds if every limit does. Any one limit can break it, so those tests share the level.
    p_holds, p_broken = float(p_values[:, 0].max()), min(float(p_values[:, 1].min()) * len(limits), 1)
    if is_reference and promise.is_own(record.origin):
        runs = "is the reference itself" if promise.against else "runs every loop"
        verdict, reason = "holds", f"The policy holds: it {runs}."
    else:
        name, limit, _ = limits[p_values[:, 1].argmin()]
        excess = f"over {percent(limit)} of {'rows' if test == 'harmful exits' else 'accuracy'}"
        excess = (
            f"{'harms' if test == 'harmful exits' else 'loses'} {excess}{f' in class {name}' if name else ''}"
        )
        verdict, reason = _judge(claim, seen, p_holds, p_broken, excess, record, lost)
    if verdict == "inconclusive" and (doubtful := limits[p_values[:, 0].argmax()])[0] is not None:
        reason += f" The class in most doubt is {doubtful[0]}, with {doubtful[2].sum():,} rows."
    here = (
        f"Here {policy} ran {seen.depth:.2f} of {record.loops} {record.origin.step}s on average, and "
        f"{counted_exits(seen, record.origin, net=test == 'net drop')}."
    )
    statement = " ".join([reason, here, *cautions(seen, record.origin), *_shift(claim, seen)])
    return convert(
        seen, Audit, statement=statement, verdict=verdict, p_holds=p_holds, p_broken=p_broken, test=test
    )


def _shift(claim: _Claim, seen: Calibration) -> Iterator[str]:
    """A policy can keep up with a reference that has itself collapsed."""
    noise = 1.5 * math.sqrt(1 / claim.n + 1 / seen.n)  # at least three standard errors of their difference
    for name, before, now in (
        ("full depth", claim.full_depth_accuracy, seen.full_depth_accuracy),
        ("the reference", claim.reference_accuracy, seen.reference_accuracy),
    ):
        is_comparable = claim.by_position == bool(seen.by_position)
        if is_comparable and before is not None and now is not None and before - now > noise + seen.max_drop:
            yield f"Warning: at calibration, {name} scored {before:.1%}, so this data is unlike that."


def _with_reference(
    record: Trajectories, promise: Promise, claim: _Claim, against: object
) -> tuple[Trajectories, Promise]:
    if isinstance(against, Trajectories):
        check_paired(record, against, "audited")
        return against_answers(record, against.predictions[:, -1]), replace(promise, against="record")
    if against is not None and not (isinstance(against, str) and against == "last"):
        raise InputError(f'against must be "last" or another model\'s record, not {against!r:.60}')
    if against is None and claim.against == "record":
        raise InputError(
            "the policy was calibrated against another model; give that model's record of these rows "
            '(against=, --against), or "last" to audit it against its own full depth'
        )
    if against is None and claim.reference_depth:
        depth = min(claim.reference_depth, record.loops)
        promise = replace(promise, against="best", reference_depth=depth)
        record = against_answers(record, record.predictions[:, depth - 1])
    return record, promise


def _p_values(
    record: Trajectories, lost: NDArray, rows: NDArray, limit: float, test: Test
) -> tuple[float, float]:
    """For the drop of these rows being under the limit, and for its being over."""
    groups = Groups(record.groups[rows])
    if test == "net drop":
        drop = groups.means(lost[rows])
        return betting_p_value(drop, limit, BETS), betting_p_value(-drop, -limit, BETS / (1 + limit))
    harm, grouped = (
        float(groups.means(lost[rows].clip(min=0)).mean()),
        groups.shared or is_by_position(record),
    )
    return p_value(harm, len(groups), limit, grouped=grouped), p_value(
        1 - harm, len(groups), 1 - limit, grouped=grouped
    )


def _judge(
    claim: _Claim,
    seen: Calibration,
    p_holds: float,
    p_broken: float,
    excess: str,
    record: Trajectories,
    lost: NDArray,
) -> tuple[Verdict, str]:
    level, limit, sure = (
        1 - seen.confidence,
        percent(seen.max_drop),
        f"With {percent(seen.confidence)} confidence",
    )
    if seen.max_class_drop:
        limit += f" overall and {percent(seen.max_class_drop)} in each class"
    if p_holds <= level:
        return "holds", f"The policy holds. {sure}, it loses at most {limit} on data like this."
    if p_broken > level:
        fewest = fewest_units(seen.max_drop, level)
        more = (
            f"at least {fewest:,} are needed"
            if seen.n < fewest
            else "a class has too few rows, or a rate is too near its limit"
            if seen.max_class_drop
            else "the rate is too near the limit"
        )
        return "inconclusive", f"Too few {seen.units} to tell whether it loses at most {limit}: {more}."
    if claim.labelled and not seen.labelled:
        # Changing a wrong answer does no harm, so such a policy was never held to this rate.
        changed, usual = claim.changed_rate * claim.n, f"the {claim.changed_rate:.1%} at calibration"
        most = float(betaincinv(changed + 1, max(claim.n - changed, 1e-9), seen.confidence))
        grouped = seen.n < seen.rows or bool(seen.by_position)
        if p_value(1 - seen.changed_rate, seen.n, 1 - most, grouped=grouped) <= level:
            return "broken", (
                f"The policy is broken: it changes clearly more answers than {usual}. The data has shifted, "
                "so calibrate again."
            )
        return "inconclusive", (
            f"This needs labels to tell. Over {percent(seen.max_drop)} of answers change, but not clearly "
            f"more than {usual}, where labels showed which changes did no harm."
        )
    if seen.labelled and not claim.certified and Groups(record.groups).interval(lost).low <= seen.max_drop:
        return "inconclusive", (
            f"Over {percent(seen.max_drop)} of rows lose a right answer, but others gain one: the net drop "
            "may be within it."
        )
    return "broken", f"The policy is broken. {sure}, it {excess}; calibrate again."
