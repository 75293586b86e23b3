"""Choose a policy on validation data, and certify it (Learn then Test; Angelopoulos et al., 2021).

A selection split chooses the candidates, their order and each one's test. The other rows test them in that
order until one fails, and the cheapest before it is certified.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.candidates import Candidate, choose_chain, safest_depth
from haltwise.analysis.certificate import Calibration, Promise, describe, percent, statement
from haltwise.analysis.frontiers import WORTHWHILE, Sweep, Sweeper, at_exit
from haltwise.analysis.risk import NO_BET, Bound, fewest_units
from haltwise.analysis.scores import (
    Against,
    against_answers,
    best_depth,
    drops,
    reference_scores,
    scored,
    scores,
    use_positions,
)
from haltwise.analysis.splits import (
    check_gates,
    check_paired,
    check_rate,
    check_record,
    ensure_signals,
    rows_for_validation,
    subset,
)
from haltwise.analysis.statistics import ROUNDING, Groups
from haltwise.core.policy import Policy, fitted_gates
from haltwise.core.readouts import FIXED, FittedGate, Readout
from haltwise.core.trajectories import Trajectories, resolve
from haltwise.utils.errors import InputError, log

SELECTION_FRACTION = 0.25
FEWEST_TO_JUDGE = 50  # rows or groups, to say whether more of them could help


def calibrate(
    val: Trajectories,
    *,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    against: Against = "last",
    max_class_drop: float | None = None,
    by_position: bool | None = None,
    certify: bool = True,
    mean_depth: float | None = None,
    readouts: Sequence[str | Readout] | None = None,
    gates: Sequence[FittedGate] = (),
    seed: int = 0,
) -> Policy:
    """The cheapest policy that is certified to lose at most `max_drop` of accuracy.

    The drop is `against` the last loop, the "best" fixed depth, or another model's record of the same rows.
    `max_class_drop` bounds it in every class too. `by_position` is as in `compare`.

    Labels are optional. With too few examples the result is full depth. `policy.calibration` holds the
    evidence. Two options give up the guarantee: `certify=False` takes the cheapest point that looks
    good on `val`, and `mean_depth` the most accurate one within that budget.

    The candidates are fixed depth, `readouts` (by default all that the record holds) and `gates`.
    `seed` splits the record; a certificate holds for one seed fixed in advance, not the best of several.
    """
    check_record(val, "validation record", labels=False)
    check_rate("max_drop", max_drop, zero=not certify)
    check_rate("confidence", confidence)
    check_gates(gates)
    _check_reference(val, against)
    if max_class_drop is not None:
        _check_classes(val, max_class_drop, mean_depth)
    if mean_depth is not None and not 1 <= mean_depth <= val.loops:
        raise InputError(f"mean_depth must be from 1 to {val.loops}, not {mean_depth!r}")
    if isinstance(readouts, str | Readout):
        raise InputError('give readouts as a list, such as ["margin"]')
    readouts = val.readouts if readouts is None else readouts
    record = scored(ensure_signals(val, readouts), use_positions(val, by_position))
    if isinstance(against, Trajectories):
        record = against_answers(record, against.predictions[:, -1])
    record = rows_for_validation(record, gates)
    candidates = [FIXED, *(resolve(record, getattr(each, "name", None) or each) for each in readouts), *gates]
    promise = Promise(
        max_drop, confidence, max_class_drop, "record" if isinstance(against, Trajectories) else None
    )
    # Not `fit_gate`'s stream of random numbers, so that the two splits are unrelated.
    selected = Groups(record.groups).sample(SELECTION_FRACTION, seed + 1)
    if against == "best":
        depth = best_depth(scores(record)[selected])
        promise = replace(promise, against="best", reference_depth=depth)
        record = against_answers(record, record.predictions[:, depth - 1])
    if certify and mean_depth is None:
        policy, found = _certified(record, candidates, promise, selected)
    else:
        policy = _uncertified(record, candidates, promise, mean_depth)
        found = describe(policy, record, "uncertified" if mean_depth is None else "mean depth", promise)
    found = replace(found, mean_depth_budget=mean_depth, rows_left_out=len(val) - len(record))
    found = replace(found, statement=statement(found, val.origin))
    return replace(policy, calibrated_for=val.origin, calibration=found.to_json())


def examples_needed(max_drop: float, confidence: float) -> int:
    """The fewest rows or groups with which an early exit can be certified."""
    return math.ceil(fewest_units(max_drop, 1 - confidence) / (1 - SELECTION_FRACTION))


def warn_if_too_few(count: int, unit: str, max_drop: float, confidence: float) -> None:
    """Warn that so few validation rows or groups can certify nothing, before time is spent on them."""
    if count < (needed := examples_needed(max_drop, confidence)):
        allowed = (points / 100 for points in range(1, 51))
        least = next((drop for drop in allowed if examples_needed(drop, confidence) <= count), None)
        or_allow = f", or allow a drop of {least} or more" if least else ""
        log.warning(
            f"no early exit can be certified: --max-drop {max_drop} needs {needed:,} validation {unit}s, and "
            f"there are {count:,}. Add {unit}s{or_allow}; readouts are compared all the same"
        )


def _check_reference(val: Trajectories, against: Against) -> None:
    if isinstance(against, Trajectories):
        check_paired(val, against, "validation")
    elif not isinstance(against, str) or against not in ("last", "best"):
        raise InputError(
            f'against must be "last", "best" or another model\'s record, not {against!r:.60}; '
            "Trajectories.load opens a file"
        )
    elif against == "best" and (not val.labelled or val.origin.labels_from):
        raise InputError('against="best" needs true labels, to tell which fixed depth is the most accurate')


def _check_classes(val: Trajectories, max_class_drop: float, mean_depth: float | None) -> None:
    check_rate("max_class_drop", max_class_drop)
    if val.predictions.ndim > 2 or val.origin.unit == "token":
        raise InputError(
            "max_class_drop needs one class for each row, and these rows are tokens or have many"
        )
    if mean_depth is not None:
        raise InputError("mean_depth promises nothing about accuracy, so it cannot go with max_class_drop")


def _certified(
    val: Trajectories, readouts: Sequence[Readout], promise: Promise, selected: NDArray[np.bool_]
) -> tuple[Policy, Calibration]:
    needed, units = examples_needed(promise.max_drop, promise.confidence), len(Groups(val.groups))
    is_own = promise.is_own(val.origin)
    fallback = Policy.fixed(depth := promise.reference_depth or val.loops)
    if units < needed:
        found = replace(describe(fallback, val, "too few", promise), examples_needed=needed)
        obstacle = _obstacle(val, readouts, promise) if units >= FEWEST_TO_JUDGE else None
        return fallback, replace(found, obstacle=obstacle)
    fitted = bool(fitted_gates(*readouts))
    selection, certifying = (subset(val, rows, hidden=fitted) for rows in (selected, ~selected))
    bounds, lost = [], drops(certifying)
    for name, limit, rows in promise.limits(val):
        count, fewest = len(Groups(val.groups[rows & ~selected])), fewest_units(limit, 1 - promise.confidence)
        if name is not None and count < fewest:
            found = describe(fallback, certifying, "certified" if is_own else "drifted", promise)
            obstacle = (
                f"Class {name} has too few rows: a drop of at most {percent(limit)} in it needs {fewest:,} "
                f"to certify on, and it has {count:,}. Record more of it, or allow a larger max_class_drop."
            )
            return fallback, replace(found, examples_needed=needed, obstacle=obstacle)
        own = np.flatnonzero(rows[selected])
        planning = subset(selection, own) if len(own) else selection
        bounds.append(Bound(limit, 1 - promise.confidence, planning, certifying, rows[~selected]))

    def walk(chain: Sequence[Candidate]) -> tuple[Candidate, float | None]:
        """The cheapest candidate before the first that fails, with its p-value if it was tested.

        It must pass every bound, so the bounds need not share the level (an intersection-union test).
        """
        cheapest: tuple[Candidate, float | None] = chain[0], None
        for candidate in chain[is_own:]:
            drop = at_exit(lost, candidate.policy.depths(certifying))
            p = max(bound.p_value(drop, bet) for bound, bet in zip(bounds, candidate.bets, strict=True))
            if p > 1 - promise.confidence:
                break
            if candidate.cost < cheapest[0].cost or candidate is chain[0]:
                cheapest = candidate, p
        return cheapest

    sweeps = [*map(Sweeper(selection).sweep, readouts)]
    if promise.against == "record":
        depth = safest_depth(bounds)
    (chosen, p), (fixed, _) = (walk(choose_chain(each, bounds, depth)) for each in (sweeps, sweeps[:1]))
    found = describe(
        chosen.policy, certifying, "drifted" if p is None and not is_own else "certified", promise
    )
    found = replace(found, p_value=p, examples_needed=needed, fixed_depth=fixed.policy.max_depth)
    if p is not None:
        found = replace(found, test="harmful exits" if set(chosen.bets) == {NO_BET} else "net drop")
    if not found.certified or chosen.cost > WORTHWHILE * val.loops:
        found = replace(found, obstacle=_obstacle(val, readouts, promise))
    return chosen.policy, found


def _uncertified(
    val: Trajectories, readouts: Sequence[Readout], promise: Promise, mean_depth: float | None
) -> Policy:
    best = []
    for sweep, within in _sweeps(val, readouts, promise):
        drop, cost = sweep.means["drop"].ravel(), sweep.cost.ravel()
        if mean_depth is None:  # where none is within the limits, the most accurate comes nearest
            keys = ~within.ravel(), np.where(within.ravel(), cost, drop), np.where(within.ravel(), drop, cost)
        else:
            keys = cost > mean_depth + ROUNDING, drop, cost
        index = np.lexsort(keys[::-1])[0]
        best.append(([key[index] for key in keys], sweep.policy(index)))
    return min(best, key=lambda pair: pair[0])[1]


def _sweeps(
    val: Trajectories, readouts: Sequence[Readout], promise: Promise
) -> Iterator[tuple[Sweep, NDArray[np.bool_]]]:
    """Each readout's sweep of the drop, and which of its points are within every limit on these rows."""
    # With groups, this is the drop over rows, where a certificate is about the mean over groups.
    parts = [(limit, subset(val, np.flatnonzero(rows))) for _, limit, rows in promise.limits(val)]
    (_, whole), *classes = ((limit, Sweeper(part, drop=drops(part))) for limit, part in parts)
    for readout in readouts:
        sweep = whole.sweep(readout)
        within = sweep.means["drop"] <= promise.max_drop + ROUNDING
        for limit, sweeper in classes:
            within &= sweeper.sweep(readout, sweep.thresholds).means["drop"] <= limit + ROUNDING
        yield sweep, within


def _obstacle(val: Trajectories, readouts: Sequence[Readout], promise: Promise) -> str:
    """Why little or nothing was certified. More data can only confirm what looks good already."""
    points = [(sweep.depth[within], sweep.cost[within]) for sweep, within in _sweeps(val, readouts, promise)]
    depth, cost = (np.concatenate(each).min(initial=np.inf) for each in zip(*points, strict=True))
    step, worthwhile = val.origin.step, WORTHWHILE * val.loops
    accuracy, wanted = scores(val).mean(0), reference_scores(val).mean()
    measure = "accuracy" if val.labelled and not val.origin.labels_from else "agreement"
    if cost <= worthwhile:
        return "Cheaper exits look good enough on these rows, so more data may certify one."
    if depth <= worthwhile:
        return (
            f"More data would not help: the exits that look good enough read the logits, which cost "
            f"{val.origin.logits_cost:.2g} {step}s each time, and that uses up what they save."
        )
    if depth == np.inf:
        return (
            f"More data would not help: the model's {measure} is {accuracy.max():.1%} at its best depth, "
            f"against {wanted:.1%} for the reference."
        )
    early = accuracy[: max(int(worthwhile), 1)]
    if wanted - early.max() <= promise.max_drop:
        return "More data would not help: the exits that save time cost some class more than max_class_drop."
    return (
        f"More data would not help: no readout saves a tenth of the {step}s within that drop, even "
        f"uncertified. Up to {step} {len(early)}, {measure} is at most {early.max():.1%}, against "
        f"{wanted:.1%}."
    )
