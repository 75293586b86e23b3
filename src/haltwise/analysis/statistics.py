"""Means and their intervals. The group, not the row, is the independent unit throughout."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray

from haltwise.utils.result import Result

RESAMPLES = 2000
ROUNDING = 1e-9  # lets a rate that equals its limit count as meeting it


@dataclass(frozen=True)
class Interval(Result):
    """A mean, with its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


@dataclass(frozen=True)
class Spread(Result):
    """A mean and standard deviation over the `n` seeds that have a value."""

    mean: float | None
    sd: float | None
    n: int


def spread(values: Iterable[float | None]) -> Spread:
    found = [value for value in values if value is not None]
    return Spread(fmean(found) if found else None, stdev(found) if found[1:] else None, len(found))


class Groups:
    """The groups of a record's rows, which are its independent units."""

    def __init__(self, groups: NDArray[np.int64]) -> None:
        _, self.of_row, self.sizes = np.unique(groups, return_inverse=True, return_counts=True)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def shared(self) -> bool:
        return len(self.sizes) < len(self.of_row)

    @property
    def weights(self) -> NDArray[np.float64]:
        """[N]: weighs rows so that their mean is the mean over groups of each group's mean."""
        return len(self.of_row) / len(self) / self.sizes[self.of_row]

    def means(self, values: NDArray) -> NDArray:
        """[N] to each group's mean."""
        return np.bincount(self.of_row, values) / self.sizes if self.shared else values

    def sample(self, share: float, seed: int) -> NDArray[np.bool_]:
        """[N]: the rows of a seeded fraction of the groups, rounded up."""
        ranks = np.random.default_rng(seed).permutation(len(self))
        return (ranks < share * len(self))[self.of_row]

    def interval(self, values: NDArray) -> Interval:
        """The mean of values [N] over rows. Give differences between two policies for a paired interval."""
        sums = np.bincount(self.of_row, values)
        # Groups of one size and sum are interchangeable, so a resample is a count of each kind:
        # a million independent rows cost no more than a hundred.
        span = 4 * np.abs(sums).max() + 1
        kinds, counts = np.unique(self.sizes * span + sums, return_counts=True)
        sizes = np.round(kinds / span)
        drawn = np.random.default_rng(0).multinomial(len(self), counts / len(self), RESAMPLES)
        low, high = np.quantile(drawn @ (kinds - sizes * span) / (drawn @ sizes), [0.025, 0.975])
        # Resampling cannot show what the sample lacks: an event unseen in n groups may have rate 3/n.
        unseen = 3 / len(self)
        mean = float(sums.sum() / len(values))
        return Interval(mean, min(float(low), mean - unseen), max(float(high), mean + unseen))
