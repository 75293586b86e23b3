"""The guard for rare classes. A bound on the mean lets a small class bear nearly all of the loss."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import betainc

from haltwise.analysis.frontiers import Sweep, Sweeper, at_exit
from haltwise.analysis.losses import Losses
from haltwise.analysis.statistics import Groups
from haltwise.core.policy import Policy

MUCH = 0.1  # of a class's recall, or twice the budget where that is more
LEVEL = 0.05


def singled_out(losses: Losses, policy: Policy, max_drop: float) -> int | None:
    """A class that clearly bears more than its share of a policy's loss, and may lose much of its recall.

    Both must hold. Among many small classes any may lose much for all that its rows show, and a large class
    may bear all of a small loss.
    """
    drop = at_exit(losses.drops, policy.depths(losses.record))
    if losses.classes is None or not (drop > 0).any():
        return None
    groups = Groups(losses.record.groups)
    weights = 1 / groups.sizes[groups.of_row]  # so that each group counts once
    classes, of_row = np.unique(losses.classes, return_inverse=True)
    counts = np.bincount(of_row, weights)
    lost = np.bincount(of_row, weights * drop).clip(1e-9, counts - 1e-9)
    harm_rate = np.average(drop.clip(min=0), weights=weights)
    # Binomial tails: of losing this many at the rate of all rows, and of losing so few at a large rate.
    by_chance = betainc(lost, counts - lost + 1, harm_rate)
    despite_much = 1 - betainc(lost + 1, counts - lost, min(max(MUCH, 2 * max_drop), 1))
    at_risk = (by_chance < LEVEL / len(classes)) & (despite_much > LEVEL)
    return int(classes[at_risk][by_chance[at_risk].argmin()]) if at_risk.any() else None


def sparing(selection: Losses, sweeps: Sequence[Sweep], max_drop: float) -> Sequence[Sweep]:
    """Sweeps of the drop in which an exit saves nothing if it harms a class that the cheapest singles out.

    The chain of candidates is planned on these, so that it has cheap policies which spare that class.
    """
    costs = [np.where(sweep.means["drop"] <= max_drop, sweep.cost, np.inf) for sweep in sweeps]
    cost, best = min(zip(costs, sweeps, strict=True), key=lambda pair: pair[0].min())
    number = singled_out(selection, best.policy(int(cost.argmin())), max_drop)
    if number is None:
        return sweeps
    rare = selection.take(np.flatnonzero(selection.classes == number))
    sweeper = Sweeper(rare.record, drop=rare.drops)
    deepest = selection.record.loops
    harms = [sweeper.sweep(each.readout, each.thresholds).means["drop"] > MUCH / 2 for each in sweeps]
    return [
        replace(sweep, cost=np.where(harm, np.maximum(sweep.cost, deepest), sweep.cost))
        for sweep, harm in zip(sweeps, harms, strict=True)
    ]
