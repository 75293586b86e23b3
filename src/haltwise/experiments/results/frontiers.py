"""Single numbers from stored frontiers, defined even where no D@X is."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.frontiers import pareto_indices
from haltwise.utils.storage import Json

TOLERANCE = 0.01  # accuracies this close count as the same

CONFIDENCE = ("entropy", "top1", "margin")
CONVERGENCE = ("kl", "logit_change", "hidden_l2", "hidden_rms", "hidden_cosine")
PONDER = ("fitted_linear_ponder", "fitted_mlp_ponder")
MARGINAL_UTILITY = ("fitted_linear_marginal_utility", "fitted_mlp_marginal_utility")

Split = Literal["validation", "test"]


@dataclass(frozen=True)
class Curve:
    """A frontier from loop 1 to full depth. Between two points, rows draw one or the other at random.

    Any readout may exit all rows at loop 1, so one whose loosest threshold overshoots is not charged for it.
    """

    depth: NDArray[np.float64]
    accuracy: NDArray[np.float64]

    @classmethod
    def of(cls, analysis: Json, readout: str, split: Split) -> Self:
        points, fixed = (analysis["frontiers"][name][split] for name in (readout, "fixed"))
        return cls(np.r_[1.0, points["depth"]], np.r_[fixed["accuracy"][0], points["accuracy"]])

    def depth_needed(self, accuracy: float | None = None) -> float:
        """The least mean depth with this accuracy; by default, within the tolerance of full depth."""
        depths, accuracies = self._pareto()
        return float(np.interp(shared_accuracy(self) if accuracy is None else accuracy, accuracies, depths))

    def area(self) -> float:
        """Accuracy, averaged over all budgets from 1 to T: it rewards early and accurate alike."""
        return float(np.interp(np.linspace(1, self.depth[-1], 201), *self._pareto()).mean())

    def _pareto(self) -> tuple[NDArray, NDArray]:
        kept = pareto_indices(self.depth, self.accuracy)
        return self.depth[kept], self.accuracy[kept]


def shared_accuracy(*curves: Curve) -> float:
    """An accuracy that all the curves reach: the tolerance under the lowest at full depth."""
    return max(float(min(curve.accuracy[-1] for curve in curves)) - TOLERANCE, 0)


def saving(ours: Curve, theirs: Curve) -> float:
    """The share of their loops that ours saves, at an accuracy that both reach."""
    accuracy = shared_accuracy(ours, theirs)
    return 1 - ours.depth_needed(accuracy) / theirs.depth_needed(accuracy)


def cheapest(analysis: Json, readouts: Iterable[str]) -> Curve | None:
    """The test curve of the readout, among these, that needs the least depth on validation data."""
    present = [name for name in readouts if name in analysis["frontiers"]]
    chosen = min(
        present, key=lambda name: Curve.of(analysis, name, "validation").depth_needed(), default=None
    )
    return None if chosen is None else Curve.of(analysis, chosen, "test")
