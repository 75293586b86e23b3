"""The objectives that train a gate."""

from typing import ClassVar, Self

from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from haltwise.core import losses
from haltwise.training.objectives.base import Objective, Outputs


class LearnedGate(Objective):
    """Each loop's loss is weighted by a gate that is trained with the backbone, as in PonderNet."""

    needs_gate: ClassVar[bool] = True
    own_readout: ClassVar[str | None] = "gate"
    label_format: ClassVar[str] = "{gate_label}"
    phrase_format: ClassVar[str] = "the learned-gate model"
    slug_format: ClassVar[str] = "{gate_slug}"

    kind: str = "gate"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        loss = losses.ponder_loss(outputs.losses, outputs.gate_logits, outputs.prior, self.beta)
        return loss, losses.exit_log_probabilities(outputs.gate_logits.detach()).exp()

    @model_validator(mode="after")
    def _gate_can_follow_prior(self) -> Self:
        if isinstance(self.prior, tuple) and 0 in self.prior:
            raise ValueError("a gate's KL from a prior with a zero is infinite; make every weight positive")
        return self


class DetachedGate(LearnedGate):
    """The backbone is trained with the fixed prior, and beside it a gate that cannot influence it."""

    detach_gate: ClassVar[bool] = True
    label_format: ClassVar[str] = "detached {gate_label}"
    phrase_format: ClassVar[str] = "the detached-gate model"
    slug_format: ClassVar[str] = "detached-{gate_slug}"

    kind: str = "detached"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        gate_loss, exit_mass = super().loss(outputs._replace(losses=outputs.losses.detach()))
        return losses.fixed_prior_loss(outputs.losses, outputs.prior) + gate_loss, exit_mass


class Halt(Objective):
    """The fixed prior, with a gate that learns to say whether the answer is right, as in TRM."""

    needs_gate: ClassVar[bool] = True
    own_readout: ClassVar[str | None] = "halt"
    phrase_format: ClassVar[str] = "the halting-head model"
    slug_format: ClassVar[str] = "halt-{gate}-{prior_slug}"

    kind: str = "halt"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return losses.halt_loss(
            outputs.losses, outputs.gate_logits, outputs.correct, outputs.prior
        ), outputs.prior

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"beta"}


class Act(Objective):
    """Adaptive Computation Time (Graves, 2016), as in the Universal Transformer. `tau` prices a loop."""

    needs_gate: ClassVar[bool] = True
    mixes_loops: ClassVar[bool] = True
    freezes_at: ClassVar[tuple[float, ...]] = (1 - losses.ACT_EPSILON,)
    own_readout: ClassVar[str | None] = "act"
    label_format: ClassVar[str] = "ACT, {gate_label}, τ = {tau:g}"
    phrase_format: ClassVar[str] = "the ACT model"
    slug_format: ClassVar[str] = "act-{gate}-tau{tau:g}"
    prior_format: ClassVar[str] = "weights from its gate"

    kind: str = "act"
    tau: NonNegativeFloat = 0.01
    """τ, the price of a loop."""

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        _, logits, targets, gate_logits, *_ = outputs
        loss = losses.act_loss(logits, gate_logits, targets[:, 0], self.tau, smoothing=self.smoothing)
        return loss, losses.act_weights(gate_logits.detach())[0]

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"beta", "prior", "last"}
