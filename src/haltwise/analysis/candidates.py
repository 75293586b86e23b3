"""Choose what to certify, and in which order, from rows that the certificate does not use.

The walk stops at the first candidate that fails, so an unlucky early one loses all that follow. Hence
the candidates form a chain: each loosens the threshold or lowers the cap of the one before. No row
then exits later than it did, and a candidate seldom fails unless its successors would too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from haltwise.analysis.statistics import ROUNDING, Groups
from haltwise.analysis.sweep import Sweep, Sweeper
from haltwise.policy import AnyReadout
from haltwise.trajectories import Trajectories

WORTH_A_SIGNAL = 0.05  # loops that a readout must save over fixed depth, which computes no signal


class Chain(NamedTuple):
    sweep: Sweep
    places: NDArray[np.intp]  # into the sweep's flattened arrays; the first is full depth


def harmful(record: Trajectories) -> NDArray[np.bool_]:
    """[N, T]: exits that lose a right answer or, without labels, change the answer."""
    return record.correct[:, -1:] & ~record.correct if record.labelled else ~record.agrees


def harm_sweeper(record: Trajectories) -> Sweeper:
    """Rates here are means over groups of each group's rate, as in the certificate."""
    weights = Groups(record.groups).weights[:, None]
    return Sweeper(record, harm=harmful(record) * weights, changed=~record.agrees * weights)


def choose_chain(record: Trajectories, readouts: Sequence[AnyReadout], passing_rate: float) -> Chain:
    """The chain whose walk should save most, if a harm rate under `passing_rate` is what passes."""

    def expected_saving(chain: Chain) -> float:
        harm = np.maximum.accumulate(chain.sweep.means["harm"].flat[chain.places[1:]]).clip(0, 1)
        # The chance that the true rate passes, given the harm seen here, under Jeffreys' prior.
        reached = betainc(len(record) * harm + 0.5, len(record) * (1 - harm) + 0.5, passing_rate)
        saving = float(reached @ -np.diff(np.minimum.accumulate(chain.sweep.cost.flat[chain.places])))
        return saving if chain.sweep.readout is None else saving - WORTH_A_SIGNAL

    sweeper = harm_sweeper(record)
    return max(
        (chain for readout in readouts for chain in chains(sweeper.sweep(readout))), key=expected_saving
    )


def chains(sweep: Sweep) -> Iterator[Chain]:
    """For each cap: the plainly safe thresholds, then caps down to that one, then the other thresholds."""
    places = np.arange(sweep.depth.size).reshape(sweep.depth.shape)
    if sweep.readout is None:
        yield Chain(sweep, places[::-1, 0])
        return
    # Plainly safe is the stricter half of those that change no answer here. Coming first, they leave
    # something certified even if a cap then fails.
    safe = int(np.logical_and.accumulate(sweep.means["changed"][-1, 1:] < ROUNDING).sum()) // 2
    for line in range(len(places) - 1, 0, -1):
        steps = places[-1, :safe], places[line:, safe][::-1], places[line, safe + 1 :]
        yield Chain(sweep, np.concatenate(steps))
