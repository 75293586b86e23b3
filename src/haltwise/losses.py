"""The priors, the gate and each objective's loss, for your own training loop.

Stack what your model gives after each loop on the second axis: logits [N, T, C] or [N, T, P, C], and gate
logits [N, T]. Every loss has one value for each row, so take its mean.

    each = hw.losses.cross_entropy(logits, labels)  # [N, T]
    hw.losses.fixed_prior_loss(each, hw.losses.prior(0.3, loops=6)).mean().backward()
"""

from haltwise.core.act import ACT
from haltwise.core.losses import (
    Gate,
    act_loss,
    act_weights,
    cross_entropy,
    exit_log_probabilities,
    fixed_prior_loss,
    halt_loss,
    is_correct,
    marginal_utility_loss,
    ponder_loss,
    prior,
    reach,
)

__all__ = [
    "ACT",
    "Gate",
    "act_loss",
    "act_weights",
    "cross_entropy",
    "exit_log_probabilities",
    "fixed_prior_loss",
    "halt_loss",
    "is_correct",
    "marginal_utility_loss",
    "ponder_loss",
    "prior",
    "reach",
]
