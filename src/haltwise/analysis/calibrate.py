"""Choose a policy on validation data, and certify it (Learn then Test; Angelopoulos et al., 2021).

A selection split chooses which candidates to test, and in which order; the other rows certify them. The
test stops at the first candidate that fails, so an unlucky early one loses all that follow. Hence the
candidates form a chain: each loosens the threshold or lowers the cap of the one before. No row then exits
later than it did, and a candidate seldom fails unless its successors would too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from haltwise.analysis.certificate import Calibration, Method, describe, harmful, statement
from haltwise.analysis.frontiers import Sweep, Sweeper
from haltwise.analysis.splits import (
    check_gates,
    check_rate,
    check_record,
    ensure_signals,
    rows_for_validation,
    subset,
)
from haltwise.analysis.statistics import ROUNDING, Groups, fewest_units, most_harm, p_value
from haltwise.core.policy import Policy, fitted_gates
from haltwise.core.readouts import FIXED, FittedGate, Readout
from haltwise.core.trajectories import Trajectories, resolve
from haltwise.utils.errors import InputError, log

SELECTION_FRACTION = 0.25
WORTH_A_SIGNAL = 0.05  # loops that a readout must save over fixed depth, which computes no signal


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
    caps: bool = True,
) -> Policy:
    """The cheapest policy that is certified to lose at most `max_drop` of accuracy against full depth.

    Labels are optional. With too few examples the result is full depth. `policy.calibration` holds the
    evidence. Two options give up the guarantee: `certify=False` takes the cheapest point that looks
    good on `val`, and `mean_depth` the most accurate one within that budget.

    The candidates are fixed depth, `readouts` (by default all that the record holds) and `gates`.
    `seed` splits the record; a certificate holds for one seed fixed in advance, not the best of several.
    `caps=False` certifies no depth cap beside a threshold, which saves little and sometimes fails the test.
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
    usable = rows_for_validation(ensure_signals(val, readouts), gates)
    candidates = [FIXED, *(resolve(usable, getattr(each, "name", None) or each) for each in readouts), *gates]
    if certify and mean_depth is None:
        policy, found = _certified(usable, candidates, max_drop, confidence, seed, caps)
    else:
        policy = _uncertified(usable, candidates, max_drop, mean_depth)
        method: Method = "uncertified" if mean_depth is None else "mean depth"
        found = replace(describe(policy, usable, method, max_drop, confidence), mean_depth_budget=mean_depth)
    found = replace(found, rows_left_out=len(val) - len(usable))
    found = replace(found, statement=statement(found, val.origin))
    return replace(policy, calibrated_for=val.origin, calibration=found.to_json())


def examples_needed(max_drop: float, confidence: float) -> int:
    """The fewest rows or groups with which an early exit can be certified."""
    return math.ceil(fewest_units(max_drop, 1 - confidence) / (1 - SELECTION_FRACTION))


def warn_if_too_few(count: int, unit: str, max_drop: float, confidence: float) -> None:
    """Warn that so few validation rows or groups can certify nothing, before time is spent on them."""
    if count < (needed := examples_needed(max_drop, confidence)):
        drops = (percent / 100 for percent in range(1, 51))
        least = next((drop for drop in drops if examples_needed(drop, confidence) <= count), None)
        or_allow = f", or allow a drop of {least} or more" if least else ""
        log.warning(
            f"no early exit can be certified: --max-drop {max_drop} needs {needed:,} validation {unit}s, and "
            f"there are {count:,}. Add {unit}s{or_allow}; readouts are compared all the same"
        )


def _certified(
    val: Trajectories, readouts: Sequence[Readout], max_drop: float, confidence: float, seed: int, caps: bool
) -> tuple[Policy, Calibration]:
    groups, level = Groups(val.groups), 1 - confidence
    needed = examples_needed(max_drop, confidence)
    if len(groups) < needed:
        policy = Policy.fixed(val.loops)
        return policy, replace(describe(policy, val, "too few", max_drop, confidence), examples_needed=needed)
    # Not `fit_gate`'s stream of random numbers, so that the two splits are unrelated.
    chosen = groups.sample(SELECTION_FRACTION, seed + 1)
    fitted = bool(fitted_gates(*readouts))
    selection, certifying = (subset(val, rows, hidden=fitted) for rows in (chosen, ~chosen))
    count, sweeper = len(Groups(certifying.groups)), harm_sweeper(certifying)
    against_original = val.origin.labels_from is not None  # full depth then needs a test too

    def walk(chain: Chain) -> tuple[Policy, float | None]:
        """The cheapest candidate before the first that fails, and its p-value. Full depth needs none."""
        sweep = sweeper.sweep(chain.sweep.readout, chain.sweep.thresholds)
        passed: dict[int, float | None] = {chain.indices[0]: None}
        for index in chain.indices[0 if against_original else 1 :]:
            p = p_value(sweep.means["harm"].flat[index], count, max_drop, grouped=groups.shared)
            if p > level:
                break
            passed[index] = p
        cheapest = min(passed, key=lambda index: sweep.cost.flat[index])
        return sweep.policy(cheapest), passed[cheapest]

    passing_rate = (most_harm(count, max_drop, level, grouped=groups.shared) + 0.5) / count
    policy, p = walk(choose_chain(selection, readouts, passing_rate, caps))
    fixed, _ = walk(next(chains(sweeper.sweep(FIXED))))  # its order, T - 1 down to 1, needs no data
    found = describe(
        policy, certifying, "drifted" if against_original and p is None else "certified", max_drop, confidence
    )
    return policy, replace(found, p_value=p, examples_needed=needed, fixed_depth=fixed.max_depth)


def _uncertified(
    val: Trajectories, readouts: Sequence[Readout], max_drop: float, mean_depth: float | None
) -> Policy:
    sweeper = Sweeper(val, score=val.correct if val.labelled else val.agrees)
    best = []
    for sweep in map(sweeper.sweep, readouts):
        score, cost = sweep.means["score"].ravel(), sweep.cost.ravel()
        if mean_depth is None:
            allowed, first, second = score >= sweep.means["score"][-1, 0] - max_drop - ROUNDING, cost, -score
        else:
            allowed, first, second = cost <= mean_depth + ROUNDING, -score, cost
        index = np.lexsort((second, first, ~allowed))[0]
        best.append(((first[index], second[index]), sweep.policy(index)))
    return min(best, key=lambda pair: pair[0])[1]


class Chain(NamedTuple):
    """Candidates in the order in which they are tested."""

    sweep: Sweep
    indices: NDArray[np.intp]  # into the sweep's flattened arrays; the first is full depth


def harm_sweeper(record: Trajectories) -> Sweeper:
    """A sweeper of harm, as the certificate counts it: the mean over groups of each group's rate."""
    weights = Groups(record.groups).weights[:, None]
    return Sweeper(record, harm=harmful(record) * weights, changed=~record.agrees * weights)


def choose_chain(
    record: Trajectories, readouts: Sequence[Readout], passing_rate: float, caps: bool = True
) -> Chain:
    """The chain whose walk should save most, if a harm rate under `passing_rate` is what passes."""

    def expected_saving(chain: Chain) -> float:
        harm = np.maximum.accumulate(chain.sweep.means["harm"].flat[chain.indices[1:]]).clip(0, 1)
        # The chance that the true rate passes, given the harm seen here, under Jeffreys' prior.
        reached = betainc(len(record) * harm + 0.5, len(record) * (1 - harm) + 0.5, passing_rate)
        saving = float(reached @ -np.diff(np.minimum.accumulate(chain.sweep.cost.flat[chain.indices])))
        return saving if chain.sweep.readout is FIXED else saving - WORTH_A_SIGNAL

    sweeper = harm_sweeper(record)
    by_readout = (islice(chains(sweeper.sweep(readout)), None if caps else 1) for readout in readouts)
    return max((chain for each in by_readout for chain in each), key=expected_saving)


def chains(sweep: Sweep) -> Iterator[Chain]:
    """For each cap from T down: the plainly safe thresholds, caps down to that one, the other thresholds."""
    indices = np.arange(sweep.depth.size).reshape(sweep.depth.shape)
    if sweep.readout is FIXED:
        yield Chain(sweep, indices[::-1, 0])
        return
    # Plainly safe is the stricter half of those that change no answer here. Coming first, they leave
    # something certified even if a cap then fails.
    safe = int(np.logical_and.accumulate(sweep.means["changed"][-1, 1:] < ROUNDING).sum()) // 2
    for line in range(len(indices) - 1, 0, -1):
        steps = indices[-1, :safe], indices[line:, safe][::-1], indices[line, safe + 1 :]
        yield Chain(sweep, np.concatenate(steps))
