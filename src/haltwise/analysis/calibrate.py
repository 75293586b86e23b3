"""Choose a policy on validation data, and certify it (Learn then Test; Angelopoulos et al., 2021).

A selection split chooses the candidates, their order and each one's test. The other rows test them in that
order until one fails, and the cheapest before it is certified.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.candidates import Candidate, Chain, choose_chain, safest_depth
from haltwise.analysis.classes import singled_out, sparing
from haltwise.analysis.frontiers import WORTHWHILE, Sweep, Sweeper, at_exit
from haltwise.analysis.losses import (
    AgainstOption,
    Losses,
    Reference,
    best_depth,
    default_reference,
    fixed_reference,
    recorded_reference,
)
from haltwise.analysis.metrics import choose_metric
from haltwise.analysis.options import CONFIDENCE, MAX_DROP, Guarantee
from haltwise.analysis.outcome import Promise, outcome
from haltwise.analysis.risk import NO_BET, Bound, fewest_units
from haltwise.analysis.splits import (
    check_gates,
    check_rate,
    check_record,
    ensure_signals,
    rows_for_validation,
)
from haltwise.analysis.statement import percent, statement
from haltwise.analysis.statistics import ROUNDING, Groups
from haltwise.core.certificate import Calibration, Method
from haltwise.core.labels import name_answer
from haltwise.core.policy import Policy, certified_by, fitted_gates
from haltwise.core.readouts import FIXED, FittedGate, Readout
from haltwise.core.trajectories import Trajectories, mean_work, resolve, rows_fingerprint
from haltwise.utils.errors import InputError, log
from haltwise.utils.result import convert

SELECTION_FRACTION = 0.25
FEWEST_TO_JUDGE = 50  # rows or groups, to say whether more of them could help


def calibrate(
    val: Trajectories,
    *,
    max_drop: float = MAX_DROP,
    confidence: float = CONFIDENCE,
    against: AgainstOption = "last",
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
    `max_class_drop` bounds it in every class too; without it, a policy that singles out a class is passed
    over. `by_position` is as in `compare`.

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
    if max_class_drop is not None:
        _check_classes(val, max_class_drop, mean_depth)
    if mean_depth is not None and not 1 <= mean_depth <= val.loops:
        raise InputError(f"mean_depth must be from 1 to {val.loops}, not {mean_depth!r}")
    if isinstance(readouts, str | Readout):
        raise InputError('give readouts as a list, such as ["margin"]')
    readouts = val.readouts if readouts is None else readouts
    record = ensure_signals(val, readouts)
    losses = Losses.of(record, choose_metric(val, by_position), _reference(record, against)).held_out()
    losses = losses.take(rows_for_validation(losses.record, gates))
    candidates = [FIXED, *(resolve(record, getattr(each, "name", None) or each) for each in readouts), *gates]
    promise = Promise(max_drop, confidence, max_class_drop)
    selected = _selection_rows(losses, seed)
    if against == "best":
        depth = best_depth(losses.scores[selected])
        losses = replace(losses, reference=fixed_reference(losses.record, depth))
    if certify and mean_depth is None:
        policy, found = _certified(losses, candidates, promise, selected)
    else:
        policy = _uncertified(losses, candidates, promise, mean_depth)
        found = _calibration(policy, losses, promise, "uncertified" if mean_depth is None else "mean depth")
    found = replace(
        found,
        origin=val.origin,
        dtype=val.origin.dtype,
        reference_fingerprint=losses.reference.fingerprint,
        loss=losses.metric.name,
        rows_fingerprint=rows_fingerprint(val),
        rows_left_out=len(val) - len(losses),
        mean_depth_budget=mean_depth,
    )
    return certified_by(policy, replace(found, statement=statement(found)))


def expected_cost(val: Trajectories, limits: Guarantee, reference: Reference | None) -> float:
    """The cost in loops that `calibrate` is expected to certify, judged on its selection rows alone.

    So it may choose among models that were recorded on the same rows.
    """
    losses = Losses.of(val, choose_metric(val, None), reference).held_out()
    promise = Promise(limits.max_drop, limits.confidence, limits.max_class_drop)
    selected = _selection_rows(losses, 0)
    is_enough = len(Groups(losses.record.groups)) >= examples_needed(limits.max_drop, limits.confidence)
    full = float(mean_work(val)[-1])
    if not is_enough or _small_class(losses, promise, selected):
        return full
    readouts = [FIXED, *(resolve(val, name) for name in val.readouts)]
    return full - _plan(losses, readouts, promise, selected).chain.expected_saving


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


def _selection_rows(losses: Losses, seed: int) -> NDArray[np.bool_]:
    # Not `fit_gate`'s stream of random numbers, so that the two splits are unrelated.
    return Groups(losses.record.groups).sample(SELECTION_FRACTION, seed + 1)


def _reference(val: Trajectories, against: AgainstOption) -> Reference:
    """The best fixed depth is chosen later, so until then the last one stands for it."""
    if isinstance(against, Reference):
        return against
    if isinstance(against, Trajectories):
        return recorded_reference(val, against, "validation")
    if not isinstance(against, str) or against not in ("last", "best"):
        raise InputError(
            f'against must be "last", "best" or another model\'s record, not {against!r:.60}; '
            "Trajectories.load opens a file"
        )
    if against == "best" and (not val.labelled or val.origin.labels_from):
        raise InputError('against="best" needs true labels, to tell which fixed depth is the most accurate')
    return default_reference(val)


def _check_classes(val: Trajectories, max_class_drop: float, mean_depth: float | None) -> None:
    check_rate("max_class_drop", max_class_drop)
    if val.predictions.ndim > 2 or val.origin.unit in ("token", "candidate"):
        raise InputError(
            "max_class_drop needs one class for each row, and these are tokens or candidates, or have many"
        )
    if mean_depth is not None:
        raise InputError("mean_depth promises nothing about accuracy, so it cannot go with max_class_drop")


def _calibration(
    policy: Policy, losses: Losses, promise: Promise, method: Method, **more: Any
) -> Calibration:
    found = outcome(policy, losses, promise)
    return convert(found, Calibration, method=method, certified=method == "certified", **more)


class _Passed(NamedTuple):
    candidate: Candidate
    p_value: float | None  # None for the reference itself


class _Plan(NamedTuple):
    bounds: list[Bound]
    depth: int  # the fixed depth with which both chains begin
    chain: Chain
    fixed_chain: Chain  # of fixed depths alone


def _plan(
    losses: Losses, readouts: Sequence[Readout], promise: Promise, selected: NDArray[np.bool_]
) -> _Plan:
    """What to test, and how. Of the certifying rows it reads only how many there are."""
    selection = losses.take(selected, hidden=bool(fitted_gates(*readouts)))
    certifying = losses.take(~selected, hidden=False)
    bounds = []
    for limit in promise.limits(losses):
        own = np.flatnonzero(limit.rows[selected])
        planning = selection.take(own) if len(own) else selection
        bounds.append(Bound(limit.drop, 1 - promise.confidence, planning, certifying, limit.rows[~selected]))
    sweeps: Sequence[Sweep] = [*map(Sweeper(selection.record, drop=selection.drops).sweep, readouts)]
    if promise.max_class_drop is None:
        sweeps = sparing(selection, sweeps, promise.max_drop)
    if losses.record.origin.unit == "candidate":
        sweeps = [*map(_keeping_the_last_depth, sweeps)]
    reference = losses.reference
    depth = reference.depth or (safest_depth(bounds) if reference.against else losses.record.loops)
    return _Plan(bounds, depth, choose_chain(sweeps, bounds, depth), choose_chain(sweeps[:1], bounds, depth))


def _keeping_the_last_depth(sweep: Sweep) -> Sweep:
    """A sweep in which nothing is saved unless some rows run on, since only the last scores mean anything."""
    loops = len(sweep.cost)
    runs_on = (np.arange(loops)[:, None] == loops - 1) & (sweep.depth > 1)
    return replace(sweep, cost=np.where(runs_on, sweep.cost, np.maximum(sweep.cost, loops)))


def _certified(
    losses: Losses, readouts: Sequence[Readout], promise: Promise, selected: NDArray[np.bool_]
) -> tuple[Policy, Calibration]:
    record = losses.record
    own_depth = losses.reference.depth
    needed = examples_needed(promise.max_drop, promise.confidence)
    fallback = Policy.fixed(own_depth or record.loops)
    units = len(Groups(record.groups))
    if units < needed:
        obstacle = _obstacle(losses, readouts, promise) if units >= FEWEST_TO_JUDGE else None
        found = _calibration(fallback, losses, promise, "too few", examples_needed=needed, obstacle=obstacle)
        return fallback, found
    certifying = losses.take(~selected, hidden=bool(fitted_gates(*readouts)))
    untested: Method = "certified" if own_depth else "drifted"
    if obstacle := _small_class(losses, promise, selected):
        found = _calibration(
            fallback, certifying, promise, untested, examples_needed=needed, obstacle=obstacle
        )
        return fallback, found
    bounds, depth, chain, fixed_chain = _plan(losses, readouts, promise, selected)
    passed = _test_in_order(chain.candidates, bounds, certifying)
    fixed_passed = _test_in_order(fixed_chain.candidates, bounds, certifying)
    if not passed or not fixed_passed:  # both begin with the same fixed depth
        policy = Policy.fixed(depth)
        more = {"examples_needed": needed, "fixed_depth": depth}
        obstacle = _obstacle(losses, readouts, promise)
        return policy, _calibration(policy, certifying, promise, "drifted", obstacle=obstacle, **more)
    (chosen, p_value), spared = _cheapest(passed, losses, promise)
    (fixed, _), _ = _cheapest(fixed_passed, losses, promise)
    test = "harmful exits" if set(chosen.bets) == {NO_BET} else "net drop"
    saves_little = chosen.cost > WORTHWHILE * mean_work(record)[-1] and not spared
    return chosen.policy, _calibration(
        chosen.policy,
        certifying,
        promise,
        "certified",
        p_value=p_value,
        test=None if p_value is None else test,
        examples_needed=needed,
        fixed_depth=fixed.policy.max_depth,
        spared_class=spared,
        obstacle=_obstacle(losses, readouts, promise) if saves_little else None,
    )


def _small_class(losses: Losses, promise: Promise, selected: NDArray[np.bool_]) -> str | None:
    """A sentence, if some class has too few rows for its own limit."""
    for name, limit, rows in promise.limits(losses):
        count = len(Groups(losses.record.groups[rows & ~selected]))
        fewest = fewest_units(limit, 1 - promise.confidence)
        if name is not None and count < fewest:
            return (
                f"Class {name} has too few rows: a drop of at most {percent(limit)} in it needs {fewest:,} "
                f"to certify on, and it has {count:,}. Record more of it, or allow a larger max_class_drop."
            )
    return None


def _test_in_order(chain: Sequence[Candidate], bounds: Sequence[Bound], certifying: Losses) -> list[_Passed]:
    """The candidates before the first that fails, which are all certified at once.

    Each must pass every bound, so the bounds need not share the level (an intersection-union test).
    """
    passed = [_Passed(chain[0], None)] if certifying.reference.depth else []
    for candidate in chain[len(passed) :]:
        drop = at_exit(certifying.drops, candidate.policy.depths(certifying.record))
        p_value = max(bound.p_value(drop, bet) for bound, bet in zip(bounds, candidate.bets, strict=True))
        if p_value > bounds[0].level:
            break
        passed.append(_Passed(candidate, p_value))
    return passed


def _cheapest(passed: Sequence[_Passed], losses: Losses, promise: Promise) -> tuple[_Passed, str | None]:
    """The cheapest that singles out no class, or else the safest; and the class that this spares.

    Any of them may be taken, by any rule, so this one reads all the rows.
    """
    spared = None
    for each in sorted(passed, key=lambda each: each.candidate.cost):
        if each is passed[0] or promise.max_class_drop is not None:
            break
        number = singled_out(losses, each.candidate.policy, promise.max_drop)
        if number is None:
            break
        spared = name_answer(number, losses.record.class_names)
    return each, spared


def _uncertified(
    losses: Losses, readouts: Sequence[Readout], promise: Promise, mean_depth: float | None
) -> Policy:
    best = []
    for sweep, within in _sweeps(losses, readouts, promise):
        drop = sweep.means["drop"].ravel()
        cost = sweep.cost.ravel()
        if mean_depth is None:  # where none is within the limits, the most accurate comes nearest
            keys = ~within.ravel(), np.where(within.ravel(), cost, drop), np.where(within.ravel(), drop, cost)
        else:
            keys = cost > mean_depth + ROUNDING, drop, cost
        index = np.lexsort(keys[::-1])[0]
        best.append(([key[index] for key in keys], sweep.policy(index)))
    return min(best, key=lambda pair: pair[0])[1]


def _sweeps(
    losses: Losses, readouts: Sequence[Readout], promise: Promise
) -> Iterator[tuple[Sweep, NDArray[np.bool_]]]:
    """Each readout's sweep of the drop, and which of its points are within every limit on these rows."""
    # With groups, this is the drop over rows, where a certificate is about the mean over groups.
    parts = [(limit.drop, losses.take(np.flatnonzero(limit.rows))) for limit in promise.limits(losses)]
    (_, whole), *classes = ((limit, Sweeper(part.record, drop=part.drops)) for limit, part in parts)
    for readout in readouts:
        sweep = whole.sweep(readout)
        within = sweep.means["drop"] <= promise.max_drop + ROUNDING
        for limit, sweeper in classes:
            within &= sweeper.sweep(readout, sweep.thresholds).means["drop"] <= limit + ROUNDING
        yield sweep, within


def _obstacle(losses: Losses, readouts: Sequence[Readout], promise: Promise) -> str:
    """Why little or nothing was certified. More data can only confirm what looks good already."""
    points = [(each.depth[within], each.cost[within]) for each, within in _sweeps(losses, readouts, promise)]
    depth, cost = (np.concatenate(each).min(initial=np.inf) for each in zip(*points, strict=True))
    origin = losses.record.origin
    worthwhile = WORTHWHILE * mean_work(losses.record)[-1]
    accuracy = losses.scores.mean(0)
    wanted = losses.reference_scores.mean()
    measure = "accuracy" if losses.has_labels else "agreement"
    if cost <= worthwhile:
        return "Cheaper exits look good enough on these rows, so more data may certify one."
    if depth <= worthwhile:
        return (
            f"More data would not help: the exits that look good enough read the logits, which cost "
            f"{origin.logits_cost:.2g} {origin.step}s each time, and that uses up what they save."
        )
    if depth == np.inf:
        return (
            f"More data would not help: the model's {measure} is {accuracy.max():.1%} at its best depth, "
            f"against {wanted:.1%} for the reference."
        )
    early = accuracy[: max(np.count_nonzero(mean_work(losses.record) <= worthwhile), 1)]
    if wanted - early.max() <= promise.max_drop:
        return "More data would not help: the exits that save time cost some class more than max_class_drop."
    return (
        f"More data would not help: no readout saves a tenth of the {origin.step}s within that drop, even "
        f"uncertified. Up to {origin.step} {len(early)}, {measure} is at most {early.max():.1%}, against "
        f"{wanted:.1%}."
    )
