"""The two tests that a policy's drop in accuracy is within a limit, and the chance that it will pass them.

The test of harmful exits counts the answers that an exit loses. It is the stronger one where they are rare,
or the rows are few. The test of the net drop also credits the answers that an exit puts right. It bets on
each unit that the drop is under the limit: if it is not, the winnings have a mean of at most 1, so their
reciprocal is a p-value (Waudby-Smith and Ramdas, 2024). A unit is a row, or a group with its rows' mean.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, logsumexp, ndtr, rel_entr

from haltwise.analysis.frontiers import Sweeper
from haltwise.analysis.losses import Losses
from haltwise.analysis.statistics import Groups
from haltwise.core.policy import Policy, live_readout
from haltwise.core.readouts import Readout

BETS = np.array([0.01, 0.02, 0.035, 0.06, 0.1, 0.15, 0.22, 0.3, 0.4, 0.5, 0.65, 0.8, 0.95])
WORTH_A_BET = 0.01  # the chance that a bet must add: few harmful exits say more than a small net drop does
NO_BET = 0.0  # stands for the test of harmful exits


def p_value(rate: float, count: int, limit: float, *, grouped: bool) -> float:
    """Small if `rate`, a mean over `count` independent units, shows that the true rate is under `limit`.

    A unit is harmed or not (binomial), or is `grouped` and has a rate of its own (Hoeffding-Bentkus).
    """
    if not count:
        return 1.0
    tail = float(bdtr(min(max(math.ceil(count * rate - 1e-6), 0), count), count, float(limit)))
    if not grouped:
        return tail
    rate = min(max(rate, 0), limit)
    divergence = rel_entr(rate, limit) + rel_entr(1 - rate, 1 - limit)
    return min(math.exp(-count * divergence), math.e * tail)


def betting_p_value(drop: NDArray, limit: float, bets: Sequence[float] | NDArray) -> float:
    """Small if the units' drops, each at most 1, have a true mean under `limit`. The bets share the stake."""
    values, counts = np.unique(drop, return_counts=True)
    winnings = np.log1p(np.outer(bets, limit - values.astype(float))) @ counts
    return math.exp(min(math.log(len(bets)) - logsumexp(winnings), 0))


def most_harm(count: int, limit: float, level: float, *, grouped: bool) -> int:
    """The most harmful units of `count` that still give a p-value of at most `level`, or -1."""
    fails = lambda harmful: p_value(harmful / count, count, limit, grouped=grouped) > level  # noqa: E731
    return bisect_left(range(count), True, key=fails) - 1


def fewest_units(limit: float, level: float) -> int:
    """How many rows or groups it takes to certify anything, even if none is harmed."""
    return math.ceil(math.log(level) / math.log1p(-limit))


def has_rates(losses: Losses, groups: Groups) -> bool:
    """Whether a unit can be harmed in part, so that the binomial test does not apply."""
    return groups.shared or losses.metric.is_fractional


def harm_rate(drop: NDArray, groups: Groups) -> float:
    """The mean over units of what the rows lose, for drops [N]. What other rows gain is not credited."""
    return float(groups.means(drop.clip(min=0)).mean())


def can_bet(losses: Losses, groups: Groups) -> bool:
    """Whether the net drop is worth testing. Where a unit is only harmed or not, no test beats the count."""
    return losses.has_labels or has_rates(losses, groups)


def unplanned_p_value(drop: NDArray, limit: float, losses: Losses) -> float:
    """The p-value of some rows' drops [N], where no other rows have chosen between the two tests."""
    groups = Groups(losses.record.groups)
    counted = p_value(harm_rate(drop, groups), len(groups), limit, grouped=has_rates(losses, groups))
    if not can_bet(losses, groups):
        return counted
    return min(2 * counted, 2 * betting_p_value(groups.means(drop), limit, BETS), 1)


class Tested(NamedTuple):
    """What a policy did when it was really run."""

    policy: Policy
    p_value: float
    loss: float
    work: float  # in loops, without the head


def cheapest_to_pass(
    chain: Iterable[Policy],
    test: Callable[[Policy], Tested],
    confidence: float,
    full: float,
    logits_cost: float,
) -> Tested | None:
    """Run policies, safest first, until one fails. Gives the cheapest before it, if under `full` work."""

    def cost(tested: Tested) -> float:
        return with_heads(tested.policy, tested.work, logits_cost)

    passed = takewhile(lambda tested: tested.p_value <= 1 - confidence, map(test, chain))
    return min((tested for tested in passed if cost(tested) < full), key=cost, default=None)


def with_heads(policy: Policy, work: float, logits_cost: float) -> float:
    """A policy's cost in loops. A readout of the logits runs the head after each loop."""
    readout = live_readout(policy)
    return work + (logits_cost * (work - 1) if readout and readout.reads == "logits" else 0)


class Forecast(NamedTuple):
    """For each candidate of a sweep: its chance to pass, and the bet that gives it that chance."""

    chance: NDArray[np.float64]
    bet: NDArray[np.float64]


class Bound:
    """A limit on the mean drop of some rows, planned on the selection split and tested on the rest."""

    def __init__(
        self, limit: float, level: float, selection: Losses, certifying: Losses, rows: NDArray
    ) -> None:
        """`selection` has only this bound's rows; `rows` says which of `certifying` are its."""
        self.limit = limit
        self.level = level
        self.rows = rows
        self.groups = Groups(certifying.record.groups[rows])
        self.has_rates = has_rates(certifying, self.groups)
        self._may_bet = can_bet(certifying, self.groups)
        planning = Groups(selection.record.groups)
        lost = selection.drops
        weights = planning.weights[:, None]
        self._sweeper = Sweeper(
            selection.record, harm=lost.clip(min=0) * weights, rescue=-lost.clip(max=0) * weights
        )
        self._planned = len(planning)
        # How far one changed answer moves its unit's mean: 1 for a row, less for a token or a position.
        self._step = 1.0
        if self.has_rates and lost.any():
            spread = sum(planning.means(column).var() for column in lost.T)
            self._step = float(np.clip(spread / (np.abs(lost) * weights).mean(0).sum(), 1e-3, 1))

    def p_value(self, drop: NDArray, bet: float) -> float:
        """The p-value of a policy that has these drops [N] on the certifying record."""
        drop = drop[self.rows]
        if bet != NO_BET:
            return betting_p_value(self.groups.means(drop), self.limit, [bet])
        return p_value(harm_rate(drop, self.groups), len(self.groups), self.limit, grouped=self.has_rates)

    def forecast(self, readout: Readout, thresholds: NDArray[np.float32]) -> Forecast:
        """By normal approximations, in which the selection rows and the certifying rows both add noise."""
        sweep = self._sweeper.sweep(readout, thresholds)
        count = len(self.groups)
        step = self._step
        # Changed answers for each unit. Few rows may show no harm by luck, so half a harmful one is added.
        harm = sweep.means["harm"].clip(min=0) / step + 0.5 / self._planned
        rescue = sweep.means["rescue"].clip(min=0) / step
        # An exit that seems to beat the reference is usually lucky, so two standard errors of its lead go.
        rescue -= (rescue - harm).clip(0, 2 * np.sqrt((harm + rescue) / self._planned))
        noise = math.sqrt(1 / self._planned + 1 / count)
        # The half is a continuity correction, so it is half of one changed answer, not of a whole group.
        allowed = (most_harm(count, self.limit, self.level, grouped=self.has_rates) / step + 0.5) / count
        # A count's root has a steady variance.
        counting = 2 * (math.sqrt(max(allowed, 0)) - np.sqrt(harm)) / noise
        stake = (1 + BETS * self.limit)[:, None, None]
        lose, win = (np.log1p(sign * step * BETS[:, None, None] / stake) for sign in (-1, 1))
        growth = np.log(stake) + harm * lose + rescue * win
        betting = (growth + math.log(self.level) / count) / np.sqrt(harm * lose**2 + rescue * win**2) / noise
        counted = ndtr(counting)
        bet = ndtr(betting.max(0))
        pays = (bet > counted + WORTH_A_BET) & self._may_bet
        return Forecast(np.where(pays, bet, counted), np.where(pays, BETS[betting.argmax(0)], NO_BET))
