"""A model as Adaptive Computation Time runs it (Graves, 2016): its answer is a mix of its loops' answers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from haltwise.core.losses import ACT_EPSILON, weighted
from haltwise.core.positions import PositionExits, position_readout
from haltwise.core.protocols import LoopedModel
from haltwise.core.revised import Revised
from haltwise.utils.errors import InputError


def mix(values: Tensor, gate_logits: Tensor, mixed: Tensor, left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Take in one loop's logits or states. Returns the answer if ACT halts here, and the next two arguments.

    `mixed` is the earlier loops' weighted sum, and `left` the weight that they leave. They begin at 0 and 1.
    """
    halting = gate_logits.sigmoid()
    weight = halting.where(left - halting > ACT_EPSILON, left)
    return mixed + weighted(values, left), mixed + weighted(values, weight), left - weight


class ACT(Revised):
    """Wraps a `LoopedModel` that was trained with the objective `act`, for recording and for early exit.

    After each loop its logits are those that ACT would give if it halted there: the earlier loops have their
    halting probabilities as weights, and this one has the remainder. Once ACT has halted, they do not change.
    """

    reads = ("logits", "hidden", "gate_logits")

    def revise(
        self, seen: Mapping[str, Tensor], before: Mapping[str, Tensor], loop: int
    ) -> dict[str, Tensor]:
        if "gate_logits" not in seen:
            raise InputError('ACT needs a gate, but the model\'s observe gave no "gate_logits"')
        logits = seen["logits"].float()
        gate_logits = seen["gate_logits"].float()
        before = before or {"mixed": torch.zeros_like(logits), "left": torch.ones_like(gate_logits)}
        answer, mixed, left = mix(logits, gate_logits, before["mixed"], before["left"])
        return {**seen, "logits": answer, "mixed": mixed, "left": left}


def as_trained(module: LoopedModel, *, act: bool, apart: bool) -> LoopedModel:
    """The model itself, or with `act` its mix. With `apart`, each position is frozen where it halts."""
    if not act:
        return module
    return PositionExits(ACT(module), position_readout("act"), [1 - ACT_EPSILON]) if apart else ACT(module)
