"""A linear probe of each loop's hidden states, which tells an absent answer from an unread one."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from haltwise.analysis.statistics import Groups
from haltwise.core.trajectories import Trajectories, counted_positions
from haltwise.utils.progress import progress
from haltwise.utils.result import Result

MOST_ROWS = 8192
MOST_PRODUCTS = 5e10  # multiplications for all loops' Gram matrices: about a second
FEWEST_PER_CLASS = 5
RIDGES = torch.logspace(-3, 3, 7)  # times the number of rows
CLEARLY = 0.05  # the accuracy by which a probe must beat the head, or may trail it


@dataclass(frozen=True)
class Probe(Result):
    """Test accuracy by loop, of a probe fitted on validation rows and of the head, on the same rows."""

    accuracy: tuple[float, ...]
    head_accuracy: tuple[float, ...]
    unread: tuple[int, ...]  # the loops before T at which the probe clearly beats both the head and chance
    fitted_on: int  # rows, or positions where a row has many
    tested_on: int

    @property
    def is_able(self) -> bool:
        """Whether it finds the answer where the head does. If not, its failure elsewhere shows nothing."""
        return max(self.accuracy) >= max(self.head_accuracy) - 2 * CLEARLY


def probe(val: Trajectories, test: Trajectories) -> Probe | None:
    """None where the hidden states are missing, or too few for the number of classes."""
    if val.hidden is None or test.hidden is None or val.hidden.shape[1:] != test.hidden.shape[1:]:
        return None
    if val.hidden.ndim != val.predictions.ndim + 1:  # one state cannot answer for many positions
        return None
    width = val.hidden.shape[-1]
    budget = MOST_PRODUCTS / val.loops / width
    fitting = _Sample(val, int(max(budget / width, math.sqrt(budget))))
    testing = _Sample(test, MOST_ROWS)
    classes, targets = fitting.labels.unique(return_inverse=True)
    if not 2 <= len(classes) <= len(targets) / FEWEST_PER_CLASS:
        return None
    groups = Groups(test.groups[testing.rows])
    one_hot = F.one_hot(targets).float()
    guessed = (testing.labels == classes[targets.mode().values]).numpy()
    accuracy = []
    head = []
    unread = []
    with progress("fitting probes", val.loops) as advance:
        for loop in range(val.loops):
            weights, bias = ridge(fitting.hidden(loop), one_hot)
            ours = (classes[(testing.hidden(loop) @ weights + bias).argmax(1)] == testing.labels).numpy()
            theirs = testing.predictions(loop) == testing.labels.numpy()
            accuracy.append(float(ours.mean()))
            head.append(float(theirs.mean()))
            leads = (groups.interval(ours.astype(float) - rival).low for rival in (theirs, guessed))
            if loop < val.loops - 1 and min(leads) > CLEARLY:
                unread.append(loop + 1)
            advance(1)
    return Probe(tuple(accuracy), tuple(head), tuple(unread), len(targets), len(testing.rows))


def standardise_(features: Tensor) -> tuple[Tensor, Tensor]:
    """Standardise features [N, D] in place, and return the centre and the spread that they had."""
    centre = features.mean(0)
    spread = torch.linalg.vector_norm(features.sub_(centre), dim=0) / math.sqrt(len(features))
    # A coordinate that only rounding moves must not be magnified.
    spread = spread.where(spread > 1e-5 * centre.abs().clamp(min=1e-3), torch.inf)
    features.div_(spread)
    return centre, spread


def ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [D, C] and a bias [C] for features [N, D], with the ridge that leave-one-out error chooses."""
    count = len(features)
    x = features.clone()
    mean = targets.mean(0)
    centre, spread = standardise_(x)
    y = targets - mean
    # One decomposition of the smaller Gram matrix serves every ridge.
    is_wide = x.shape[1] > count
    squares, vectors = torch.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    squares, vectors = (each[..., squares > 1e-6 * squares.max().clamp(min=1)] for each in (squares, vectors))
    u = vectors if is_wide else x @ vectors / squares.sqrt()
    projected = u.T @ y
    leverage = u.square()

    def left_out_error(strength: Tensor) -> float:
        kept = squares / (squares + strength)
        residuals = y - u @ (kept[:, None] * projected)
        return float((residuals / (1 - 1 / count - leverage @ kept)[:, None]).square().sum())

    strength = min(RIDGES * count, key=left_out_error)
    weights = x.T @ (u @ (projected / (squares + strength)[:, None])) / spread[:, None]
    return weights, mean - centre @ weights


class _Sample:
    """A seeded sample of a record's rows that keep hidden states, or of their positions that count."""

    def __init__(self, record: Trajectories, most: int) -> None:
        places = np.argwhere(counted_positions(record)[record.hidden_rows])
        chosen = np.sort(np.random.default_rng(0).permutation(len(places))[: min(most, MOST_ROWS)])
        self.record = record
        self.indices, *self.positions = places[chosen].T
        self.rows = record.hidden_rows[self.indices]
        self.labels = torch.from_numpy(record.labels[self.rows, *self.positions])

    def hidden(self, loop: int) -> Tensor:
        assert self.record.hidden is not None
        return torch.from_numpy(self.record.hidden[self.indices, loop, *self.positions])

    def predictions(self, loop: int) -> NDArray[np.int32]:
        return self.record.predictions[self.rows, loop, *self.positions]
