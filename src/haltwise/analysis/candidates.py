"""The candidates for a certificate, and the order in which they are tested.

Testing stops at the first candidate that fails, so an unlucky early one loses all that follow. Hence the
candidates form a chain: each loosens the threshold or lowers the cap of the one before. No row then exits
later than it did, and a candidate seldom fails unless its successors would too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.frontiers import Sweep
from haltwise.analysis.risk import Bound
from haltwise.core.policy import Policy
from haltwise.core.readouts import FIXED

SIGNAL_COST = 0.05  # loops that a readout must save over fixed depth, which computes no signal
# A cap is one large step, and the best of many on the selection rows is often just the luckiest.
CAPPED_DISCOUNT = 0.9
LONG_SHOT = 0.25  # a chance to pass that is too small to give up the last depth for
TURNS = 16  # the thresholds, evenly spaced, at which a chain may turn to lower caps


class Candidate(NamedTuple):
    policy: Policy
    cost: float  # on the selection rows
    bets: tuple[float, ...]  # one for each bound


class Chain(NamedTuple):
    candidates: list[Candidate]
    expected_saving: float  # in loops, over the first candidate


def choose_chain(sweeps: Sequence[Sweep], bounds: Sequence[Bound], depth: int) -> Chain:
    """The chain that is expected to save most. It begins with fixed `depth`, and goes no deeper."""
    return max(
        (_best_chain(sweep, bounds, depth) for sweep in sweeps), key=lambda chain: chain.expected_saving
    )


def safest_depth(bounds: Sequence[Bound]) -> int:
    """The fixed depth likeliest to keep up with another model: the last, unless the model overthinks."""
    chance = np.prod([bound.forecast(FIXED, np.empty(0, np.float32)).chance[:, 0] for bound in bounds], 0)
    is_likelier = chance.max() > max(chance[-1] / CAPPED_DISCOUNT, LONG_SHOT)
    return int(chance.argmax()) + 1 if is_likelier else len(chance)


def chains(depth: int, columns: int) -> Iterator[NDArray[np.intp]]:
    """Chains as indices into a sweep's flattened arrays. The first lowers no cap beside a threshold."""
    indices = np.arange(depth * columns).reshape(depth, columns)
    if columns == 1:
        yield indices[::-1, 0]
        return
    yield indices[-1]
    # The strict thresholds come first, and leave something certified even if a cap then fails.
    for line in range(depth - 2, 0, -1):
        for turn in range(0, columns, -(-columns // TURNS)):
            yield np.concatenate([indices[-1, :turn], indices[line:, turn][::-1], indices[line, turn + 1 :]])


def _best_chain(sweep: Sweep, bounds: Sequence[Bound], depth: int) -> Chain:
    forecasts = [bound.forecast(sweep.readout, sweep.thresholds) for bound in bounds]
    chance = np.prod([each.chance for each in forecasts], 0).ravel()
    columns = sweep.cost.shape[1]
    cost = (sweep.cost + SIGNAL_COST * (np.arange(columns) > 0)).ravel()

    def expected_saving(chain: NDArray[np.intp]) -> float:
        reached = np.minimum.accumulate(chance[chain[1:]])
        return float(reached @ -np.diff(np.minimum.accumulate(cost[chain])))

    options = list(chains(depth, columns))
    savings = np.array([*map(expected_saving, options)])
    savings[1:] *= CAPPED_DISCOUNT
    candidates = [
        Candidate(sweep.policy(index), cost[index], tuple(each.bet.flat[index] for each in forecasts))
        for index in options[savings.argmax()]
    ]
    return Chain(candidates, float(savings.max()))
