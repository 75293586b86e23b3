"""Fit a new gate to a frozen trajectory, from the hidden states and losses in its record."""

from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F

from haltwise.analysis.probe import standardise_
from haltwise.analysis.splits import check_rate, check_record, row_keys
from haltwise.analysis.statistics import Groups
from haltwise.core import losses
from haltwise.core.losses import Gate, GateKind
from haltwise.core.readouts import FIXED, FittedGate, pool_positions
from haltwise.core.trajectories import Trajectories, stored_signals
from haltwise.utils.errors import InputError, unknown
from haltwise.utils.progress import progress

GateObjective = Literal["ponder", "marginal_utility"]

# The gates that an analysis refits, by name.
REFITS = {
    f"fitted_{kind}_{objective}": (kind, objective)
    for kind in get_args(GateKind)
    for objective in get_args(GateObjective)
}

SHARE = 0.5
PRIOR = 0.3
BETA = 0.1
MOST_ROWS = 16_384
INNER_WIDTH = 32
STEPS = 400
BATCH_ROWS = 128
FEWEST_BATCH_ROWS = 4
BATCH_VALUES = 2**20  # a deep and wide model gets fewer rows in a batch, so that fitting takes seconds
WEIGHT_DECAY = 0.1


def fit_gate(
    record: Trajectories,
    *,
    kind: GateKind = "linear",
    objective: GateObjective = "ponder",
    share: float = SHARE,
    prior: Literal["uniform"] | float = PRIOR,
    beta: float = BETA,
    seed: int = 0,
    name: str | None = None,
) -> FittedGate:
    """A gate fitted on a seeded `share` of the groups that keep hidden states.

    It remembers those rows: `compare`, `diagnose` and `calibrate` tune it on the others, and refuse to
    test it on them. Give `share=1` for a record that is set aside for fitting. `prior` (a geometric
    rate, or "uniform") and `beta` belong to the ponder objective.
    """
    for what, value, known in (("kind of gate", kind, GateKind), ("objective", objective, GateObjective)):
        if value not in get_args(known):
            raise unknown(what, str(value), get_args(known))
    check_record(record, "record")
    check_rate("share", share, one=True)
    if prior != "uniform":
        check_rate("prior", prior)
    if not 0 <= beta < np.inf:
        raise InputError(f"beta must be 0 or more, not {beta!r}")
    if name in (FIXED.name, *stored_signals(record)):
        raise InputError(f"the name {name!r} belongs to another readout; choose a different one")
    return _Fitter(record, share, seed).fit(kind, objective, prior, beta, name)


def fit_gates(record: Trajectories) -> list[FittedGate]:
    """All the `REFITS`, fitted on the same half of the record."""
    check_record(record, "record")
    gates = []
    with progress("fitting gates", len(REFITS)) as advance:
        fitter = _Fitter(record, SHARE, 0)
        for kind, objective in REFITS.values():
            gates.append(fitter.fit(kind, objective, PRIOR, BETA, None))
            advance(1)
    return gates


class _Fitter:
    """Fits gates to the standardised hidden states [M, T - 1, D] of a seeded share of a record's groups."""

    @torch.inference_mode(False)
    def __init__(self, record: Trajectories, share: float, seed: int) -> None:
        if record.hidden is None:
            raise InputError(
                "a gate is fitted to hidden states, which this record lacks; record them as hidden"
            )
        indices = np.flatnonzero(Groups(record.groups[record.hidden_rows]).sample(share, seed))
        indices = np.sort(np.random.default_rng(seed).permutation(indices)[:MOST_ROWS])
        rows = record.hidden_rows[indices]
        mask = None if record.mask is None else torch.from_numpy(record.mask[rows])
        hidden = torch.empty(len(rows), record.loops - 1, record.hidden.shape[-1], dtype=torch.float32)
        for loop in range(record.loops - 1):
            hidden[:, loop] = pool_positions(torch.from_numpy(record.hidden[indices, loop]), mask)
        self.centre, self.spread = standardise_(hidden.flatten(0, 1))
        if not self.centre.isfinite().all():
            raise InputError("the column 'hidden' has a NaN or inf; the record is damaged, so make it again")
        self.hidden = hidden
        self.losses = torch.from_numpy(record.loss[rows])
        self.seed = seed
        self.keys = row_keys(record)[rows]

    def fit(
        self,
        kind: GateKind,
        objective: GateObjective,
        prior: Literal["uniform"] | float,
        beta: float,
        name: str | None,
    ) -> FittedGate:
        count, loops, width = self.hidden.shape
        # Adam moves every weight, so wide inputs need smaller steps.
        rate = 0.03 * min(1, (64 / width) ** 0.5)
        rows = min(max(BATCH_VALUES // (loops * width), FEWEST_BATCH_ROWS), BATCH_ROWS)
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            gate = Gate(kind, width, INNER_WIDTH)
            weights = losses.prior(prior, loops + 1)
            optimiser = torch.optim.AdamW(gate.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True)
            for step, batch in enumerate(torch.randint(count, (STEPS, rows))):
                optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1 - step / STEPS)
                # The last loop decides nothing.
                logits = F.pad(gate(self.hidden.index_select(0, batch)), (0, 1))
                if objective == "ponder":
                    loss = losses.ponder_loss(self.losses[batch], logits, weights, beta)
                else:
                    loss = losses.marginal_utility_loss(self.losses[batch], logits)
                loss.mean().backward()
                optimiser.step()
                optimiser.zero_grad()
            first = gate.requires_grad_(False).get_submodule("0")
            weight, bias = first.get_parameter("weight"), first.get_parameter("bias")
            bias.sub_(weight.div_(self.spread) @ self.centre)
        return FittedGate(name or f"fitted_{kind}_{objective}", gate, self.keys)
