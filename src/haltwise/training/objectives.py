"""The training objectives, one class each, and the module that takes a batch to an objective's loss."""

import re
from abc import abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, field_validator, model_validator
from torch import Tensor, nn

from haltwise.core import losses
from haltwise.core.losses import GateKind
from haltwise.core.protocols import Trainable
from haltwise.training.batching import Batch
from haltwise.utils.config import Registry, Settings


class Outputs(NamedTuple):
    """What a network gave for a batch's M targets, at each of its T loops."""

    losses: Tensor  # [M, T] cross-entropy
    logits: Tensor  # [M, T, C]
    targets: Tensor  # [M, T], the same at every loop
    gate_logits: Tensor  # [M, T]; empty unless the objective needs a gate
    prior: Tensor  # [T]


class Objective(Settings):
    """A recipe's [objective] table: a loss over the loops, and all that a study must know of it."""

    needs_gate: ClassVar[bool] = False  # without one, the settings `gate` and `beta` are ignored
    detach_gate: ClassVar[bool] = False  # the gate cannot influence the backbone, not even through clipping
    own_readout: ClassVar[str | None] = None  # the readout that it trains; otherwise confidence is used
    is_baseline: ClassVar[bool] = False  # other objectives' runs are compared with this one's

    kind: str
    prior: Literal["uniform"] | float | tuple[float, ...] = "uniform"  # a number is a geometric prior's λ
    gate: GateKind = "linear"
    beta: NonNegativeFloat = 0.1

    @abstractmethod
    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Each target's loss [M] and, for the log, its distribution over exits [M, T] or [T]."""

    @property
    def label(self) -> str:
        """Its name in a legend or a table, without the prior and β."""
        return f"{self.kind}, {self.gate_label}" if self.needs_gate else self.kind

    @property
    def phrase(self) -> str:
        """What a sentence calls a model that it trained."""
        return f"the {self.kind} model"

    @property
    def slug(self) -> str:
        """Its name in the folder of a run, with the settings that it does not ignore."""
        return f"{self.kind}-{self.gate_slug if self.needs_gate else self.prior_slug}"

    @property
    def gate_kind(self) -> GateKind | None:
        return self.gate if self.needs_gate else None

    @property
    def gate_label(self) -> str:
        return "MLP gate" if self.gate == "mlp" else "linear gate"

    @property
    def gate_slug(self) -> str:
        return f"{self.gate}-{self.prior_slug}-beta{self.beta:g}"

    @property
    def prior_label(self) -> str:
        if isinstance(self.prior, tuple):
            return "weights " + ", ".join(f"{weight:g}" for weight in self.prior)
        return self.prior if isinstance(self.prior, str) else f"λ = {self.prior:g}"

    @property
    def prior_slug(self) -> str:
        return f"lambda{self.prior}" if isinstance(self.prior, float) else slug(self.prior)

    @field_validator("prior", mode="before")
    @classmethod
    def _is_a_prior(cls, prior: Any) -> Any:
        numbers = prior if isinstance(prior, list | tuple) else [prior]
        if prior != "uniform" and not all(isinstance(number, int | float) for number in numbers):
            raise ValueError(
                f'give "uniform", a geometric rate such as 0.3, or a list of weights, not {prior!r}'
            )
        if isinstance(prior, int | float) and not 0 < prior < 1:
            raise ValueError(f"a geometric rate lies strictly between 0 and 1, not {prior}")
        if numbers is prior and not (sum(prior) > 0 and min(prior) >= 0):
            raise ValueError("weights cannot be negative, and at least one must be positive")
        return prior


class FixedPrior(Objective):
    """Each loop's loss is weighted by the prior."""

    is_baseline: ClassVar[bool] = True

    kind: str = "fixed"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return losses.fixed_prior_loss(outputs.losses, outputs.prior), outputs.prior

    @property
    def label(self) -> str:
        return "fixed prior"

    @property
    def phrase(self) -> str:
        return "the fixed-prior model"


class LearnedGate(Objective):
    """Each loop's loss is weighted by a gate that is trained with the backbone, as in PonderNet."""

    needs_gate: ClassVar[bool] = True
    own_readout: ClassVar[str | None] = "gate"

    kind: str = "gate"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        loss = losses.ponder_loss(outputs.losses, outputs.gate_logits, outputs.prior, self.beta)
        return loss, losses.exit_log_probabilities(outputs.gate_logits.detach()).exp()

    @property
    def label(self) -> str:
        return self.gate_label

    @property
    def phrase(self) -> str:
        return "the learned-gate model"

    @property
    def slug(self) -> str:
        return self.gate_slug

    @model_validator(mode="after")
    def _gate_can_follow_prior(self) -> Self:
        if isinstance(self.prior, tuple) and 0 in self.prior:
            raise ValueError("a gate's KL from a prior with a zero is infinite; make every weight positive")
        return self


class DetachedGate(LearnedGate):
    """The backbone is trained with the fixed prior, and beside it a gate that cannot influence it."""

    detach_gate: ClassVar[bool] = True

    kind: str = "detached"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        gate_loss, exit_mass = super().loss(outputs._replace(losses=outputs.losses.detach()))
        return losses.fixed_prior_loss(outputs.losses, outputs.prior) + gate_loss, exit_mass

    @property
    def label(self) -> str:
        return f"detached {self.gate_label}"

    @property
    def phrase(self) -> str:
        return "the detached-gate model"

    @property
    def slug(self) -> str:
        return f"detached-{self.gate_slug}"


OBJECTIVES = Registry[Objective]("kind", [FixedPrior, LearnedGate, DetachedGate], default="fixed")


class LossModule(nn.Module):
    """A network with its objective, as one module from a batch to the loss, which DDP can wrap."""

    prior: Tensor

    def __init__(self, network: Trainable, objective: Objective, loops: int) -> None:
        super().__init__()
        self.network, self.objective = network, objective
        self.register_buffer("prior", losses.prior(objective.prior, loops), persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and for the log [3, T]: each loop's cross-entropy, accuracy and exit mass."""
        hidden = self.network.unroll(batch.tokens, batch.positions, batch.target_indices)  # [M, T, D]
        logits = self.network.head(hidden)
        targets = batch.targets[:, None].expand(hidden.shape[:2])
        flat = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        outputs = Outputs(flat.view_as(targets), logits, targets, self._gate_logits(hidden), self.prior)
        loss, exit_mass = self.objective.loss(outputs)
        with torch.no_grad():
            weights, answers = batch.weights[:, None], batch.answers[:, None]
            measures = (
                outputs.losses * weights,
                (logits.argmax(-1) == targets) * answers,
                exit_mass * answers,
            )
        return (loss * batch.weights).sum(), torch.stack(measures).sum(1)

    def clipped_together(self) -> list[list[nn.Parameter]]:
        """The groups of parameters whose gradients are clipped as one. A detached gate is its own group."""
        if not self.objective.detach_gate:
            return [list(self.parameters())]
        gate = list(self.network.gate.parameters())
        return [[parameter for parameter in self.parameters() if parameter not in set(gate)], gate]

    def _gate_logits(self, hidden: Tensor) -> Tensor:
        if not self.objective.needs_gate:
            return hidden.new_empty(0)
        with torch.autocast(hidden.device.type, enabled=False):
            return self.network.gate((hidden.detach() if self.objective.detach_gate else hidden).float())


def slug(value: Any) -> str:
    """A value as part of a folder's name."""
    return re.sub(r"[^\w.]+", "_", str(value)).strip("_.")[-60:]
