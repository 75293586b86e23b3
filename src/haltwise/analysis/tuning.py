"""Tune readouts to a mean-depth budget on validation data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.findings import exit_chances
from haltwise.analysis.rows import tuning_rows
from haltwise.analysis.statistics import ROUNDING
from haltwise.analysis.sweep import Sweep, Sweeper, rising
from haltwise.policy import AnyReadout, Policy
from haltwise.readouts import FittedGate
from haltwise.trajectories import Trajectories


@dataclass(frozen=True)
class Mix:
    """One policy, or two that rows draw at random, so that a mean depth is met exactly."""

    readout: AnyReadout
    policies: tuple[Policy, ...]
    shares: tuple[float, ...]
    accuracy: float  # on the rows that it was tuned on

    @property
    def gates(self) -> list[FittedGate]:
        return [self.readout] if isinstance(self.readout, FittedGate) else []

    def exit_chances(self, record: Trajectories) -> NDArray[np.float64]:
        """[N, T]. Using the expectation keeps the draw's noise out of every comparison."""
        parts = zip(self.policies, self.shares, strict=True)
        return np.sum([share * exit_chances(policy, record) for policy, share in parts], 0)


class Tuner:
    """Holds the validation sweeps of a record's readouts and fitted gates."""

    def __init__(
        self, val: Trajectories, readouts: Sequence[AnyReadout], gates: Sequence[FittedGate]
    ) -> None:
        self.stored = _sweeps(val, readouts)
        # Fitted gates have fewer rows to be tuned on, so their rivals are swept on those rows too.
        self.held_out = _sweeps(tuning_rows(val, gates), [*readouts, *gates]) if gates else {}

    def depth_needed(self, tolerance: float) -> float:
        """The least mean depth within `tolerance` of full depth. The model's own gate has no say in it."""
        depths = []
        for readout, sweep in (self.held_out | self.stored).items():
            accuracy = sweep.means["accuracy"]
            if readout not in ("gate", "halt"):
                depths.append(sweep.depth[accuracy >= accuracy[-1, 0] - tolerance - ROUNDING].min())
        return float(min(depths))

    def tune(self, readout: AnyReadout, budget: float) -> Mix:
        return _mix(self.stored.get(readout) or self.held_out[readout], budget)

    def best(self, budget: float) -> Mix:
        def winner(sweeps: dict[AnyReadout, Sweep]) -> Mix:
            return max((_mix(sweep, budget) for sweep in sweeps.values()), key=lambda mix: mix.accuracy)

        if self.held_out and (fitted := winner(self.held_out)).gates:
            return fitted
        return winner(self.stored)


def _sweeps(val: Trajectories, readouts: Sequence[AnyReadout]) -> dict[AnyReadout, Sweep]:
    sweeper = Sweeper(val, accuracy=val.correct)
    return {readout: sweeper.sweep(readout) for readout in readouts}


def _mix(sweep: Sweep, budget: float) -> Mix:
    """Mix the two neighbours of the budget on the frontier's concave envelope, or take its last point.

    Neighbours on the frontier itself would favour a readout whose grid happens to be finer there.
    """
    depth, accuracy = sweep.depth.ravel(), sweep.means["accuracy"].ravel()
    frontier = rising(depth, accuracy)
    below, above = frontier[depth[frontier] <= budget], frontier[depth[frontier] > budget]
    if len(above):
        shares = (budget - depth[below, None]) / (depth[above] - depth[below, None])
        mixed = accuracy[below, None] + shares * (accuracy[above] - accuracy[below, None])
        low, high = np.unravel_index(mixed.argmax(), mixed.shape)
        if share := float(shares[low, high]):
            policies = sweep.policy(below[low]), sweep.policy(above[high])
            return Mix(sweep.readout, policies, (1 - share, share), float(mixed[low, high]))
    return Mix(sweep.readout, (sweep.policy(below[-1]),), (1.0,), float(accuracy[below[-1]]))
