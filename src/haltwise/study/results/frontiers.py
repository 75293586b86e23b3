"""Single numbers from stored frontiers, defined even where no D@X is.

A curve is a frontier's `validation` or `test` columns. Its last point is full depth.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from haltwise.study.results.records import Json

TOLERANCE = 0.01  # accuracies this close count as the same

CONFIDENCE = ("entropy", "top1", "margin")
CONVERGENCE = ("kl", "logit_change", "hidden_l2", "hidden_rms", "hidden_cosine")
PONDER = ("fitted_linear_ponder", "fitted_mlp_ponder")
MARGINAL_UTILITY = ("fitted_linear_marginal_utility", "fitted_mlp_marginal_utility")


def shared_accuracy(*curves: Json) -> float:
    """An accuracy that all the curves reach: the tolerance under the lowest at full depth."""
    return max(min(curve["accuracy"][-1] for curve in curves) - TOLERANCE, 0)


def depth_needed(curve: Json, accuracy: float) -> float:
    """The least mean depth with this accuracy, mixing neighbouring points so that none is rounded up."""
    depths, accuracies = _rising(curve["depth"], curve["accuracy"])
    return float(np.interp(accuracy, accuracies, depths))


def saving(ours: Json, theirs: Json) -> float:
    """The share of their loops that ours saves on test data, at an accuracy that both frontiers reach."""
    accuracy = shared_accuracy(ours["test"], theirs["test"])
    return 1 - depth_needed(ours["test"], accuracy) / depth_needed(theirs["test"], accuracy)


def cheapest(analysis: Json, readouts: Iterable[str]) -> Json | None:
    """The frontier, among these, that needs the least depth on validation data."""
    present = [analysis["frontiers"][name] for name in readouts if name in analysis["frontiers"]]
    return min(
        present, key=lambda f: depth_needed(f["validation"], shared_accuracy(f["validation"])), default=None
    )


def area(analysis: Json, readout: str) -> float:
    """Validation accuracy, averaged over all budgets from 1 to T: it rewards early and accurate alike."""
    curve, fixed = (analysis["frontiers"][name]["validation"] for name in (readout, "fixed"))
    depths, accuracies = _rising([1, *curve["depth"]], [fixed["accuracy"][0], *curve["accuracy"]])
    return float(np.interp(np.linspace(1, analysis["loops"], 201), depths, accuracies).mean())


def _rising(depths: list[float], accuracies: list[float]) -> tuple[NDArray, NDArray]:
    """The points that are more accurate than every shallower one."""
    order = np.lexsort((np.negative(accuracies), depths))
    kept = order[np.diff(np.maximum.accumulate(np.take(accuracies, order)), prepend=-1) > 0]
    return np.take(depths, kept), np.take(accuracies, kept)
