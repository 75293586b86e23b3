"""The audit, which tests whether a policy still holds on new records."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.losses import Losses, Reference, default_reference, fixed_reference, recorded_reference
from haltwise.analysis.metrics import choose_metric
from haltwise.analysis.outcome import Limit, Promise, outcome
from haltwise.analysis.risk import BETS, betting_p_value, can_bet, fewest_units, harm_rate, has_rates, p_value
from haltwise.analysis.splits import check_rate, check_record, largest_shift, rows_for_test
from haltwise.analysis.statement import cautions, counted_exits, percent
from haltwise.analysis.statistics import Groups
from haltwise.core.certificate import Calibration, GenerationCertificate, Outcome, Test
from haltwise.core.labels import name_answer
from haltwise.core.policy import Policy, check_is_for_rows, check_is_policy, checked, fitted_gates
from haltwise.core.trajectories import Trajectories, scope_of
from haltwise.utils.errors import InputError
from haltwise.utils.result import convert

AuditVerdict = Literal["holds", "broken", "inconclusive"]


@dataclass(frozen=True, repr=False, kw_only=True)
class Audit(Outcome):
    """Whether a policy holds on a new record, with the figures behind that verdict."""

    verdict: AuditVerdict
    statement: str
    p_holds: float  # small if the drop is under `max_drop`
    p_broken: float  # small if it is over
    moved: bool = False  # whether the shares of its answers or depths clearly differ from the calibration's

    def __repr__(self) -> str:
        return f"<Audit: {self.verdict}>"


def audit_record(
    policy: Any,
    record: Trajectories,
    *,
    max_drop: float | None = None,
    confidence: float | None = None,
    against: object = None,
    by_position: bool | None = None,
    force: bool = False,
) -> Audit:
    """`haltwise.audit`, for a record."""
    check_is_policy(policy)
    check_record(record, "record", labels=False)
    check_is_for_rows(policy, "audited on a record")
    if isinstance(policy.certificate, GenerationCertificate):
        raise InputError(
            "this policy was certified on generated text, which a record does not show; to check it on new "
            "prompts, use haltwise generate --measure, or certify again"
        )
    claim = Calibration()
    if isinstance(policy.certificate, Calibration):
        claim = policy.certificate
        by_position = bool(claim.by_position) if by_position is None else by_position
    promise = Promise(
        claim.max_drop if max_drop is None else max_drop,
        claim.confidence if confidence is None else confidence,
        claim.max_class_drop,
    )
    check_rate("max_drop", promise.max_drop)
    check_rate("confidence", promise.confidence)
    reference = _reference(record, claim, against)
    checked(policy, replace(scope_of(record), reference=reference.fingerprint), force=force)
    policy = replace(policy, certificate=None)
    losses = Losses.of(record, choose_metric(record, by_position), reference).held_out()
    losses = losses.take(rows_for_test(losses.record, fitted_gates(policy.readout)))
    groups = Groups(losses.record.groups)
    test: Test = "harmful exits"
    if claim.test and record.labelled == claim.labelled and can_bet(losses, groups):
        test = claim.test
    seen = replace(outcome(policy, losses, promise), test=test, rows_left_out=len(record) - len(losses))
    lost = at_exit(losses.drops, policy.depths(losses.record))
    limits = list(promise.limits(losses))
    holds, broken = np.array([_p_values(losses, lost, limit, test) for limit in limits]).T
    # It holds if every limit does. Any one limit can break it, so those tests share the level.
    p_values = {"p_holds": float(holds.max()), "p_broken": min(float(broken.min()) * len(limits), 1)}
    found = convert(seen, Audit, verdict="holds", statement="", **p_values)
    if reference.depth and policy == Policy.fixed(reference.depth):
        verdict: AuditVerdict = "holds"
        reason = (
            f"The policy holds: it {'is the reference itself' if reference.against else 'never exits early'}."
        )
    else:
        net_drop = groups.interval(lost).low
        grouped = has_rates(losses, groups)
        verdict, reason = _judge(claim, found, limits[broken.argmin()], net_drop, grouped=grouped)
    doubtful = limits[holds.argmax()]
    if verdict == "inconclusive" and doubtful.class_name is not None:
        reason += f" The class in most doubt is {doubtful.class_name}, with {doubtful.rows.sum():,} rows."
    here = (
        f"Here {policy} ran {seen.depth:.2f} of {record.loops} {record.origin.step}s on average, and "
        f"{counted_exits(seen, record.origin)}."
    )
    moved = tuple(_moved(claim, seen, record))
    statement = " ".join([reason, here, *cautions(seen, record.origin), *_shift(claim, seen), *moved])
    return replace(found, verdict=verdict, statement=statement, moved=bool(moved))


def _reference(record: Trajectories, claim: Calibration, against: object) -> Reference:
    if isinstance(against, Reference):
        return against
    if isinstance(against, Trajectories):
        return recorded_reference(record, against, "audited")
    if against is not None and not (isinstance(against, str) and against == "last"):
        raise InputError(f'against must be "last" or another model\'s record, not {against!r:.60}')
    lacks_original = claim.origin.labels_from and not record.origin.labels_from
    if against is None and (claim.against == "record" or lacks_original):
        raise InputError(
            f"the policy was calibrated against another model ({claim.reference or 'its reference'}); give "
            'that model\'s record of these rows (against=, --against), or "last" to audit it against its '
            "own full depth"
        )
    if against is None and claim.reference_depth:
        return fixed_reference(record, min(claim.reference_depth, record.loops))
    return default_reference(record)


def _shift(claim: Calibration, seen: Outcome) -> Iterator[str]:
    """A policy can keep up with a reference that has itself collapsed."""
    noise = 1.5 * math.sqrt(1 / claim.n + 1 / seen.n)  # at least three standard errors of their difference
    for name, before, now in (
        ("full depth", claim.full_depth_accuracy, seen.full_depth_accuracy),
        ("the reference", claim.reference_accuracy, seen.reference_accuracy),
    ):
        is_comparable = bool(claim.by_position) == bool(seen.by_position)
        if is_comparable and before is not None and now is not None and before - now > noise + seen.max_drop:
            yield f"Warning: at calibration, {name} scored {before:.1%}, so this data is unlike that."


def _moved(claim: Calibration, seen: Outcome, record: Trajectories) -> Iterator[str]:
    """A certificate covers only data like its own, and these two shifts show without labels."""
    units = claim.n, seen.n
    before = claim.answer_counts
    now = seen.answer_counts
    if before and now and (shift := largest_shift(before, now, units)):
        yield (
            f"Warning: the classes' shares have moved. {name_answer(shift.place, record.class_names)} was "
            f"{shift.before:.1%} of the answers at calibration, and is {shift.after:.1%} here."
        )
    if (
        claim.depth_counts
        and seen.depth_counts
        and largest_shift(claim.depth_counts, seen.depth_counts, units)
    ):
        yield (
            f"Warning: the depths have moved, from a mean of {claim.depth:.2f} at calibration to "
            f"{seen.depth:.2f} here."
        )


def _p_values(losses: Losses, lost: NDArray, limit: Limit, test: Test) -> tuple[float, float]:
    """For the drop of some rows being under their limit, and for its being over."""
    groups = Groups(losses.record.groups[limit.rows])
    most = limit.drop
    if test == "net drop":
        drop = groups.means(lost[limit.rows])
        return betting_p_value(drop, most, BETS), betting_p_value(-drop, -most, BETS / (1 + most))
    harm = harm_rate(lost[limit.rows], groups)
    grouped = has_rates(losses, groups)
    under = p_value(harm, len(groups), most, grouped=grouped)
    over = p_value(1 - harm, len(groups), 1 - most, grouped=grouped)
    return under, over


def _judge(
    claim: Calibration, seen: Audit, worst: Limit, least_drop: float, *, grouped: bool
) -> tuple[AuditVerdict, str]:
    """`worst` is the limit that is likeliest to be broken, and `least_drop` the net drop's lower bound."""
    level = 1 - seen.confidence
    sure = f"With {percent(seen.confidence)} confidence"
    limit = percent(seen.max_drop)
    if seen.max_class_drop:
        limit += f" overall and {percent(seen.max_class_drop)} in each class"
    if seen.p_holds <= level:
        return "holds", f"The policy holds. {sure}, it loses at most {limit} on data like this."
    if seen.p_broken > level:
        cause = "the rate is too near the limit"
        if seen.n < (fewest := fewest_units(seen.max_drop, level)):
            cause = f"at least {fewest:,} are needed"
        elif seen.max_class_drop:
            cause = "a class has too few rows, or a rate is too near its limit"
        return "inconclusive", f"Too few {seen.units} to tell whether it loses at most {limit}: {cause}."
    if claim.labelled and not seen.labelled and not claim.origin.labels_from:
        return _judge_changes(claim, seen, grouped=grouped)
    if seen.labelled and not claim.certified and least_drop <= seen.max_drop:
        return "inconclusive", (
            f"Over {percent(seen.max_drop)} of rows lose a right answer, but others gain one: the net drop "
            "may be within it."
        )
    over = percent(worst.drop)
    excess = (
        f"harms over {over} of rows" if seen.test == "harmful exits" else f"loses over {over} of accuracy"
    )
    where = f" in class {worst.class_name}" if worst.class_name else ""
    return "broken", f"The policy is broken. {sure}, it {excess}{where}; calibrate again."


def _judge_changes(claim: Calibration, seen: Audit, *, grouped: bool) -> tuple[AuditVerdict, str]:
    """Changing a wrong answer does no harm, so a policy that had labels was never held to this rate."""
    changed = claim.changed_rate * claim.n
    usual = f"the {claim.changed_rate:.1%} at calibration"
    most = float(betaincinv(changed + 1, max(claim.n - changed, 1e-9), seen.confidence))
    if p_value(1 - seen.changed_rate, seen.n, 1 - most, grouped=grouped) <= 1 - seen.confidence:
        return "broken", (
            f"The policy is broken: it changes clearly more answers than {usual}. The data has shifted, so "
            "calibrate again."
        )
    return "inconclusive", (
        f"This needs labels to tell. Over {percent(seen.max_drop)} of answers change, but not clearly more "
        f"than {usual}, where labels showed which changes did no harm."
    )
