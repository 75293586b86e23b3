"""Priors, gates, exit distributions and their losses.

Loops are always the last axis. A prior says how much each loop's loss counts; a gate replaces that
fixed weighting by one that it chooses for each example, and so also decides which loops get trained.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GateKind = Literal["linear", "mlp"]

# Ouro's constants for the marginal-utility target.
UTILITY_SHARPNESS = 50.0
UTILITY_OF_NOTHING = 0.005


def prior(shape: Literal["uniform"] | float | Sequence[float], loops: int) -> Tensor:
    """π [T]: uniform, geometric with the rate λ given, or listed weights scaled to sum to 1."""
    if isinstance(shape, str):
        weights = torch.ones(loops, dtype=torch.float64)
    elif isinstance(shape, Sequence):
        weights = torch.tensor(shape, dtype=torch.float64)
    else:
        weights = (1 - shape) ** torch.arange(loops, dtype=torch.float64)
        weights[:-1] *= shape  # the last loop takes the whole tail
    return (weights / weights.sum()).float()


def reach(prior: Tensor, exponent: float) -> Tensor:
    """S [T], for sampled depth: the chance that an example runs each loop, from the prior's weight there on.

    Dividing a loop's loss by its S leaves the expected gradient as it was, at a mean cost of Σ S loops.
    """
    remaining = prior.flip(0).cumsum(0).flip(0)
    return (remaining / remaining[0]) ** exponent


class Gate(nn.Sequential):
    """g: hidden states [..., D] to exit logits [...], linear or a two-layer MLP."""

    def __init__(self, kind: GateKind, width: int, inner: int) -> None:
        if kind == "linear":
            super().__init__(nn.Linear(width, 1))
        else:
            super().__init__(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden).squeeze(-1)


def exit_log_probabilities(gate_logits: Tensor) -> Tensor:
    """log q [..., T]: go on past every earlier loop, then exit. The last loop takes the rest."""
    decisions = gate_logits[..., :-1].float()
    reached = F.pad(F.logsigmoid(-decisions).cumsum(-1), (1, 0))
    return reached + F.pad(F.logsigmoid(decisions), (0, 1))


def fixed_prior_loss(losses: Tensor, prior: Tensor) -> Tensor:
    """Σ π_t ℓ_t: [..., T] to [...]."""
    return (losses * prior).sum(-1)


def ponder_loss(losses: Tensor, gate_logits: Tensor, prior: Tensor, beta: float) -> Tensor:
    """Σ q_t ℓ_t + β KL(q ‖ π), the learned gate's objective: [..., T] to [...]."""
    log_q = exit_log_probabilities(gate_logits)
    return (log_q.exp() * (losses + beta * (log_q - prior.log()))).sum(-1)


def marginal_utility_loss(losses: Tensor, gate_logits: Tensor) -> Tensor:
    """Teach the gate to go on where one more loop lowers the loss: [..., T] to [...]."""
    gain = (losses[..., :-1] - losses[..., 1:]).clamp(min=0)
    go_on = torch.sigmoid(UTILITY_SHARPNESS * (gain - UTILITY_OF_NOTHING))
    return F.binary_cross_entropy_with_logits(-gate_logits[..., :-1], go_on, reduction="none").mean(-1)
