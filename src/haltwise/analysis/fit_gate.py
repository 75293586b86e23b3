"""Fit a new gate to a frozen trajectory, from the hidden states and losses in its record."""

from collections.abc import Callable
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from haltwise.analysis.splits import check_rate, check_record, row_keys
from haltwise.analysis.statistics import Groups
from haltwise.core import losses
from haltwise.core.losses import Gate, GateKind
from haltwise.core.readouts import FIXED, FittedGate, pool_positions
from haltwise.core.trajectories import Trajectories, stored_signals
from haltwise.utils.errors import InputError, unknown

GateObjective = Literal["ponder", "marginal_utility"]

# The gates that an analysis refits, by name.
REFITS = {
    f"fitted_{kind}_{objective}": (kind, objective)
    for kind in get_args(GateKind)
    for objective in get_args(GateObjective)
}

MOST_ROWS = 16_384
INNER_WIDTH = 32
STEPS = 400
BATCH_ROWS = 128
WEIGHT_DECAY = 0.1


def fit_gate(
    record: Trajectories,
    *,
    kind: GateKind = "linear",
    objective: GateObjective = "ponder",
    share: float = 0.5,
    prior: Literal["uniform"] | float = 0.3,
    beta: float = 0.1,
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
    if record.hidden is None:
        raise InputError("a gate is fitted to hidden states, which this record lacks; record them as hidden")
    indices = np.flatnonzero(Groups(record.groups[record.hidden_rows]).sample(share, seed))
    indices = np.sort(np.random.default_rng(seed).permutation(indices)[:MOST_ROWS])
    rows = record.hidden_rows[indices]
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        mask = None if record.mask is None else torch.from_numpy(record.mask[rows])
        loops = [torch.from_numpy(record.hidden[indices, loop]) for loop in range(record.loops - 1)]
        hidden = torch.stack([pool_positions(states, mask) for states in loops], 1)
        if not hidden.isfinite().all():
            raise InputError("the column 'hidden' has a NaN or inf; the record is damaged, so make it again")
        by_loop, weights = torch.from_numpy(record.loss[rows]), losses.prior(prior, record.loops)

        def loss(batch: Tensor, logits: Tensor) -> Tensor:
            logits = torch.nn.functional.pad(logits, (0, 1))  # the last loop decides nothing
            if objective == "ponder":
                return losses.ponder_loss(by_loop[batch], logits, weights, beta)
            return losses.marginal_utility_loss(by_loop[batch], logits)

        gate = _train(kind, hidden, loss)
    return FittedGate(name or f"fitted_{kind}_{objective}", gate, row_keys(record)[rows])


def fit_gates(record: Trajectories) -> list[FittedGate]:
    """All the `REFITS`, fitted on the same half of the record."""
    return [fit_gate(record, kind=kind, objective=objective) for kind, objective in REFITS.values()]


def _train(kind: GateKind, hidden: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> Gate:
    """Train a gate on hidden states [M, T - 1, D]. `loss` takes a batch's rows and its exit logits."""
    width = hidden.shape[-1]
    centre, spread = hidden.mean((0, 1)), hidden.std((0, 1), correction=0)
    # A coordinate that only rounding moves must not be magnified.
    spread = spread.where(spread > 1e-5 * centre.abs().clamp(min=1e-3), torch.inf)
    hidden.sub_(centre).div_(spread)
    gate = Gate(kind, width, INNER_WIDTH)
    rate = 0.03 * min(1, (64 / width) ** 0.5)  # Adam moves every weight, so wide inputs need smaller steps
    optimiser = torch.optim.AdamW(gate.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True)
    for step, batch in enumerate(torch.randint(len(hidden), (STEPS, BATCH_ROWS))):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1 - step / STEPS)
        loss(batch, gate(hidden.index_select(0, batch))).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    first = gate.requires_grad_(False).get_submodule("0")
    weight, bias = first.get_parameter("weight"), first.get_parameter("bias")
    bias.sub_(weight.div_(spread) @ centre)
    return gate
