"""Choose a policy on validation data, and certify it (Learn then Test; Angelopoulos et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haltwise.analysis.candidates import Chain, chains, choose_chain, harm_sweeper
from haltwise.analysis.certificate import Calibration, Method, describe
from haltwise.analysis.rows import check_gates, check_rate, check_record, holding, part, tuning_rows
from haltwise.analysis.statistics import ROUNDING, Groups, fewest_units, most_harm, p_value
from haltwise.analysis.sweep import Sweeper
from haltwise.errors import InputError
from haltwise.policy import AnyReadout, Policy, by_name
from haltwise.readouts import FittedGate, Readout
from haltwise.trajectories import Trajectories

CHOOSING_SHARE = 0.25


def calibrate(
    val: Trajectories,
    *,
    max_drop: float = 0.01,
    confidence: float = 0.95,
    certify: bool = True,
    mean_depth: float | None = None,
    readouts: Sequence[str | Readout] | None = None,
    gates: Sequence[FittedGate] = (),
    seed: int = 0,
) -> Policy:
    """The cheapest policy that is certified to lose at most `max_drop` of accuracy against full depth.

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
    if mean_depth is not None and not 1 <= mean_depth <= val.loops:
        raise InputError(f"mean_depth must be from 1 to {val.loops}, not {mean_depth!r}")
    if isinstance(readouts, str | Readout):
        raise InputError('give readouts as a list, such as ["margin"]')
    readouts = val.readouts if readouts is None else readouts
    candidates = [None, *map(by_name, readouts), *gates]
    usable = tuning_rows(holding(val, readouts), gates)
    if certify and mean_depth is None:
        policy, found = _certified(usable, candidates, max_drop, confidence, seed)
    else:
        policy = _uncertified(usable, candidates, max_drop, mean_depth)
        method: Method = "uncertified" if mean_depth is None else "mean depth"
        found = replace(describe(policy, usable, method, max_drop, confidence), mean_depth_budget=mean_depth)
    found = replace(found, rows_left_out=len(val) - len(usable))
    return replace(policy, calibrated_for=val.origin, calibration=found._stated(val.origin).to_json())


def examples_needed(max_drop: float, confidence: float) -> int:
    """With fewer rows or groups than this, no early exit can be certified."""
    return math.ceil(fewest_units(max_drop, 1 - confidence) / (1 - CHOOSING_SHARE))


def _certified(
    val: Trajectories, readouts: Sequence[AnyReadout], max_drop: float, confidence: float, seed: int
) -> tuple[Policy, Calibration]:
    groups, level = Groups(val.groups), 1 - confidence
    needed = examples_needed(max_drop, confidence)
    if len(groups) < needed:
        policy = Policy.fixed(val.loops)
        return policy, replace(describe(policy, val, "too few", max_drop, confidence), examples_needed=needed)
    # Not `fit_gate`'s stream of random numbers, so that the two splits are unrelated.
    chosen = groups.sample(CHOOSING_SHARE, seed + 1)
    fitted = any(isinstance(readout, FittedGate) for readout in readouts)
    choosing, certifying = (part(val, rows, hidden=fitted) for rows in (chosen, ~chosen))
    count, sweeper = len(Groups(certifying.groups)), harm_sweeper(certifying)

    def walk(chain: Chain) -> tuple[Policy, float | None]:
        """The cheapest candidate before the first that fails, and its p-value. Full depth needs none."""
        sweep = sweeper.sweep(chain.sweep.readout, chain.sweep.thresholds)
        passed: dict[int, float | None] = {chain.places[0]: None}
        for place in chain.places[1:]:
            p = p_value(sweep.means["harm"].flat[place], count, max_drop, grouped=groups.shared)
            if p > level:
                break
            passed[place] = p
        cheapest = min(passed, key=lambda place: sweep.cost.flat[place])
        return sweep.policy(cheapest), passed[cheapest]

    passing_rate = (most_harm(count, max_drop, level, grouped=groups.shared) + 0.5) / count
    policy, p = walk(choose_chain(choosing, readouts, passing_rate))
    fixed, _ = walk(next(chains(sweeper.sweep(None))))  # its order, T - 1 down to 1, needs no data
    found = describe(policy, certifying, "certified", max_drop, confidence)
    return policy, replace(found, p_value=p, examples_needed=needed, fixed_depth=fixed.max_depth)


def _uncertified(
    val: Trajectories, readouts: Sequence[AnyReadout], max_drop: float, mean_depth: float | None
) -> Policy:
    sweeper = Sweeper(val, score=val.correct if val.labelled else val.agrees)
    best = []
    for sweep in map(sweeper.sweep, readouts):
        score, cost = sweep.means["score"].ravel(), sweep.cost.ravel()
        if mean_depth is None:
            allowed, first, second = score >= sweep.means["score"][-1, 0] - max_drop - ROUNDING, cost, -score
        else:
            allowed, first, second = cost <= mean_depth + ROUNDING, -score, cost
        place = np.lexsort((second, first, ~allowed))[0]
        best.append(((first[place], second[place]), sweep.policy(place)))
    return min(best, key=lambda pair: pair[0])[1]
