"""The audit, which tests whether a policy still holds on new records."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveInt
from scipy.special import betaincinv

from haltwise.analysis.certificate import Slice, cautions, describe
from haltwise.analysis.frontiers import at_exit
from haltwise.analysis.splits import check_rate, check_record, rows_for_test, subset
from haltwise.analysis.statistics import ROUNDING, Groups, fewest_units, p_value
from haltwise.core.policy import Policy, check_is_policy, depth_cap, fitted_gates
from haltwise.core.trajectories import Trajectories
from haltwise.utils.config import Settings
from haltwise.utils.errors import error_context, log
from haltwise.utils.result import Result, convert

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
    p_holds: float  # small if the rate is under `max_drop`
    p_broken: float  # small if it is over
    depth: float
    accuracy: float | None
    full_depth_accuracy: float | None
    by_class: tuple[Slice, ...]
    by_difficulty: tuple[Slice, ...]

    def __repr__(self) -> str:
        return f"<Audit: {self.verdict}>"


class _Claim(Settings):
    """What an audit reads of `policy.calibration`, which may come from a file."""

    max_drop: float = 0.01
    confidence: float = 0.95
    certified: bool = False
    labelled: bool = False
    changed_rate: float = Field(0.0, ge=0, le=1 + ROUNDING)
    n: PositiveInt = 1
    loops: PositiveInt | None = None


def audit(
    policy: Policy,
    record: Trajectories,
    *,
    max_drop: float | None = None,
    confidence: float | None = None,
    force: bool = False,
) -> Audit:
    """Test a policy on rows that did not calibrate it. Labels are optional.

    `max_drop` and `confidence` are by default the policy's own, or else 0.01 and 0.95. `force` allows
    a record of another model or prompt than the policy was calibrated for.
    """
    check_is_policy(policy)
    check_record(record, "record", labels=False)
    stored = policy.calibration or {}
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
    if policy.calibrated_for.labels_from and not record.origin.labels_from:
        log.warning(
            "the policy was certified against the classifier that this model was distilled from, but this "
            "audit is against the model's own full depth"
        )
    policy = Policy(policy.readout, policy.threshold, max_depth=policy.max_depth)
    record = subset(record, rows_for_test(record, fitted_gates(policy.readout)))
    seen, level = describe(policy, record, "uncertified", max_drop, confidence), 1 - confidence
    grouped = seen.n < seen.rows

    def p_over(limit: float) -> float:
        return p_value(1 - seen.harm_rate, seen.n, 1 - limit, grouped=grouped)

    p_holds, p_broken = p_value(seen.harm_rate, seen.n, max_drop, grouped=grouped), p_over(max_drop)
    limit, sure = f"{100 * max_drop:g}%", f"With {100 * confidence:g}% confidence"
    verdict: Verdict = "inconclusive"
    if policy == Policy.fixed(record.loops) and not record.origin.labels_from:
        verdict, reason = "holds", "The policy holds: it runs every loop."
    elif p_holds <= level:
        verdict, reason = "holds", f"The policy holds. {sure}, it loses at most {limit} on data like this."
    elif p_broken > level:
        fewest = fewest_units(max_drop, level)
        more = f"at least {fewest:,} are needed" if seen.n < fewest else "the rate is too near the limit"
        reason = f"Too few {seen.units} to tell whether it loses at most {limit}: {more}."
    elif claim.labelled and not record.labelled:
        # Changing a wrong answer does no harm, so such a policy was never held to this rate.
        changed = claim.changed_rate * claim.n
        usual = f"the {claim.changed_rate:.1%} at calibration"
        if p_over(float(betaincinv(changed + 1, max(claim.n - changed, 1e-9), confidence))) <= level:
            verdict, reason = "broken", f"The policy is broken: it changes clearly more answers than {usual}."
            reason += " The data has shifted, so calibrate again."
        else:
            reason = (
                f"This needs labels to tell. Over {limit} of answers change, but not clearly more than "
                f"{usual}, where labels showed which changes did no harm."
            )
    elif record.labelled and not claim.certified and _least_drop(policy, record) <= max_drop:
        reason = (
            f"Over {limit} of rows lose a right answer, but others gain one: the net drop may be within it."
        )
    else:
        verdict, reason = (
            "broken",
            f"The policy is broken. {sure}, it harms over {limit} of rows; calibrate again.",
        )
    harm = "lost a right answer" if record.labelled else "changed the answer"
    statement = (
        f"{reason} Here {policy} ran {seen.depth:.2f} of {record.loops} loops on average, and {harm} in "
        f"{seen.harmful_exits:,} of {seen.rows:,} rows."
    )
    statement = " ".join([statement, *cautions(seen, record.origin)])
    return convert(seen, Audit, statement=statement, verdict=verdict, p_holds=p_holds, p_broken=p_broken)


def _least_drop(policy: Policy, record: Trajectories) -> float:
    drops = record.correct[:, -1] - at_exit(record.correct, policy.depths(record))
    return Groups(record.groups).interval(drops).low
