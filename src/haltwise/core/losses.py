"""Priors, gates, exit distributions and their losses.

A prior says how much each loop's loss counts; a gate replaces that fixed weighting by one that it chooses for
each example, and so also decides which loops get trained. Loops are the last axis of losses and of gate
logits, and the second axis of logits.
"""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.utils.errors import InputError, unknown

GateKind = Literal["linear", "mlp"]

NO_LABEL = -100  # PyTorch's ignore_index
ACT_EPSILON = 0.01  # ACT halts once its probabilities sum to within this of 1

# Ouro's constants for the marginal-utility target.
UTILITY_SHARPNESS = 50.0
UTILITY_OF_NOTHING = 0.005


def prior(shape: Literal["uniform"] | float | Sequence[float] | Tensor, loops: int) -> Tensor:
    """π [T]: uniform, geometric with the rate λ given, or listed weights scaled to sum to 1."""
    shape = shape.tolist() if isinstance(shape, Tensor | np.ndarray) else shape
    if isinstance(shape, Sequence) and shape != "uniform" and (isinstance(shape, str) or len(shape) != loops):
        raise InputError(f'a prior is "uniform", a geometric rate, or {loops} weights, not {shape!r}')
    if not isinstance(shape, Sequence) and not 0 < shape <= 1:
        raise InputError(f"a geometric rate lies between 0 and 1, not {shape}")
    if isinstance(shape, str):
        weights = torch.ones(loops, dtype=torch.float64)
    elif isinstance(shape, Sequence):
        weights = torch.tensor(shape, dtype=torch.float64)
    else:
        weights = (1 - shape) ** torch.arange(loops, dtype=torch.float64)
        weights[:-1] *= shape  # the last loop takes the whole tail
    if not (weights.min() >= 0 and weights.sum() > 0):
        raise InputError(f"a prior's weights cannot be negative, and one must be positive, unlike {shape}")
    return (weights / weights.sum()).float()


def reach(prior: Tensor, exponent: float) -> Tensor:
    """S [T], for sampled depth: the chance that an example runs each loop, from the prior's weight there on.

    Dividing a loop's loss by its S leaves the expected gradient as it was, at a mean cost of Σ S loops.
    """
    remaining = prior.flip(0).cumsum(0).flip(0)
    return (remaining / remaining[0]) ** exponent


class Gate(nn.Sequential):
    """g: hidden states [..., D] to exit logits [...], linear or a two-layer MLP."""

    def __init__(self, kind: GateKind, width: int, inner: int | None = None) -> None:
        if kind == "linear":
            super().__init__(nn.Linear(width, 1))
        elif kind == "mlp":
            super().__init__(nn.Linear(width, inner or width), nn.GELU(), nn.Linear(inner or width, 1))
        else:
            raise unknown("kind of gate", kind, get_args(GateKind))

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden).squeeze(-1)


def exit_log_probabilities(gate_logits: Tensor) -> Tensor:
    """log q [..., T]: go on past every earlier loop, then exit. The last loop takes the rest."""
    decisions = gate_logits[..., :-1].float()
    reached = F.pad(F.logsigmoid(-decisions).cumsum(-1), (1, 0))
    return reached + F.pad(F.logsigmoid(decisions), (0, 1))


def cross_entropy(
    logits: Tensor, labels: Tensor, mask: Tensor | None = None, *, smoothing: float = 0
) -> Tensor:
    """ℓ [N, T], for logits [N, T, C] and labels [N], or the mean over positions for [N, T, P, C] and [N, P].

    A position counts if `mask` [N, P] keeps it and its label is not -1 or -100.
    """
    targets = _targets(logits, labels, mask)
    flat = F.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), reduction="none", label_smoothing=smoothing
    )
    each = flat.view_as(targets)
    return each if each.ndim == 2 else each.sum(2) / (targets != NO_LABEL).sum(2).clamp(min=1)


def is_correct(logits: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """[N, T]: whether the whole answer is right. The arguments are those of `cross_entropy`."""
    targets = _targets(logits, labels, mask)
    right = (logits.argmax(-1) == targets) | (targets == NO_LABEL)
    return right if right.ndim == 2 else right.all(2)


def _targets(logits: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
    if labels.shape != logits.shape[:1] + logits.shape[2:-1]:
        raise InputError(
            f"logits must be [N, T, C] for labels [N], or [N, T, P, C] for [N, P], not {list(logits.shape)} "
            f"for {list(labels.shape)}"
        )
    if labels.is_floating_point():
        raise InputError(f"labels must be class numbers of an integer dtype, not {labels.dtype}")
    labels = labels.long()
    counts = labels != -1 if mask is None else (labels != -1) & mask.bool()
    return labels.where(counts, NO_LABEL)[:, None].expand(logits.shape[:-1])


def _check_gate(gate_logits: Tensor, *shapes: torch.Size) -> None:
    """Broadcasting would let a gate's last axis of size 1 pass, and give a wrong loss."""
    if gate_logits.shape not in shapes:
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise InputError(f"the gate's logits must have the shape {wanted}, not {list(gate_logits.shape)}")


def fixed_prior_loss(losses: Tensor, prior: Tensor) -> Tensor:
    """Σ π_t ℓ_t: [..., T] to [...]."""
    return (losses * prior.to(losses.device)).sum(-1)


def ponder_loss(losses: Tensor, gate_logits: Tensor, prior: Tensor, beta: float) -> Tensor:
    """Σ q_t ℓ_t + β KL(q ‖ π), the learned gate's objective: [..., T] to [...]."""
    _check_gate(gate_logits, losses.shape)
    log_q = exit_log_probabilities(gate_logits)
    return (log_q.exp() * (losses + beta * (log_q - prior.to(losses.device).log()))).sum(-1)


def halt_loss(losses: Tensor, gate_logits: Tensor, correct: Tensor, prior: Tensor) -> Tensor:
    """The fixed prior's loss, plus half that of a gate that predicts `correct` (TRM): [..., T] to [...]."""
    _check_gate(gate_logits, losses.shape)
    predicting = F.binary_cross_entropy_with_logits(gate_logits.float(), correct.float(), reduction="none")
    return fixed_prior_loss(losses, prior) + predicting.mean(-1) / 2


def act_weights(gate_logits: Tensor) -> tuple[Tensor, Tensor]:
    """ACT's weights [..., T], which sum to 1, and its ponder cost [...] (Graves, 2016).

    It halts at the first loop N where the halting probabilities sum to 0.99, or at T. The loops before N have
    those as weights, and N has the remainder R. The cost is N + R.
    """
    halting = gate_logits.float().sigmoid()
    before = F.pad(halting[..., :-1].cumsum(-1) < 1 - ACT_EPSILON, (0, 1))  # the loops before N
    remainder = 1 - (halting * before).sum(-1)
    passed = before.sum(-1)
    weights = (halting * before).scatter(-1, passed[..., None], remainder[..., None])
    return weights, passed + 1 + remainder


def act_loss(
    logits: Tensor,
    gate_logits: Tensor,
    labels: Tensor,
    tau: float,
    mask: Tensor | None = None,
    *,
    smoothing: float = 0,
) -> Tensor:
    """[N]: the cross-entropy of the logits mixed by `act_weights`, plus τ times the ponder cost.

    With a linear head, mixing the logits is the same as mixing the states. `gate_logits` are [N, T], or
    [N, T, P] if each position halts by itself.
    """
    _check_gate(gate_logits, logits.shape[:2], logits.shape[:-1])
    weights, cost = act_weights(gate_logits.movedim(1, -1))
    mixed = weighted(logits.float(), weights.movedim(-1, 1)).sum(1, keepdim=True)
    if cost.ndim == 2:
        counts = _targets(mixed, labels, mask)[:, 0] != NO_LABEL
        cost = (cost * counts).sum(1) / counts.sum(1).clamp(min=1)
    return cross_entropy(mixed, labels, mask, smoothing=smoothing)[:, 0] + tau * cost


def weighted(logits: Tensor, weights: Tensor) -> Tensor:
    """Logits times weights for their leading axes. A choice that a row lacks keeps its -inf."""
    lacking = logits.isneginf()
    scaled = logits.masked_fill(lacking, 0) * weights.reshape(
        *weights.shape, *[1] * (logits.ndim - weights.ndim)
    )
    return scaled.masked_fill(lacking, -torch.inf)


def marginal_utility_loss(losses: Tensor, gate_logits: Tensor) -> Tensor:
    """Teach the gate to go on where one more loop lowers the loss: [..., T] to [...]."""
    _check_gate(gate_logits, losses.shape)
    gain = (losses[..., :-1] - losses[..., 1:]).clamp(min=0)
    go_on = torch.sigmoid(UTILITY_SHARPNESS * (gain - UTILITY_OF_NOTHING))
    return F.binary_cross_entropy_with_logits(-gate_logits[..., :-1], go_on, reduction="none").mean(-1)
