"""The training objectives, one class each: how the losses of all loops become one loss."""

import re
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeFloat, field_validator, model_validator
from torch import Tensor

from haltwise.core import losses
from haltwise.core.losses import GateKind
from haltwise.utils.config import Registry, Settings
from haltwise.utils.errors import InputError


class Outputs(NamedTuple):
    """What a network gave for a batch's M targets, at each of its T loops."""

    losses: Tensor  # [M, T] cross-entropy
    logits: Tensor  # [M, T, C]
    targets: Tensor  # [M, T], the same at every loop
    gate_logits: Tensor  # [M, T]; empty unless the objective needs a gate
    prior: Tensor  # [T]
    correct: Tensor  # [M, T]: whether the whole answer that the target belongs to is right


class Objective(Settings):
    """A recipe's [objective] table: a loss over the loops, and all that a study must know of it."""

    needs_gate: ClassVar[bool] = False
    detach_gate: ClassVar[bool] = False  # the gate cannot influence the backbone, not even through clipping
    own_readout: ClassVar[str | None] = None  # the readout that it trains; otherwise confidence is used
    is_baseline: ClassVar[bool] = False  # other objectives' runs are compared with this one's
    has_early_losses: ClassVar[bool] = True
    distils: ClassVar[bool] = False  # its targets are a teacher's probabilities, so it needs no labels
    mixes_loops: ClassVar[bool] = False  # the model that it trains answers with ACT's mix of its loops

    kind: str
    prior: Literal["uniform"] | float | tuple[float, ...] = "uniform"  # a number is a geometric prior's λ
    gate: Literal["linear", "mlp", "own"] = "linear"  # a user's model brings its own
    beta: NonNegativeFloat = 0.1
    last: float = Field(0.0, ge=0, lt=1)  # the fraction of the prior's weight that moves to the last loop
    sampling: float = Field(0.0, ge=0, le=1)  # the exponent of sampled depth; at 0 every loop is run
    smoothing: float = Field(0.0, ge=0, lt=1)  # label smoothing

    @abstractmethod
    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Each target's loss [M] and, for the log, its distribution over exits [M, T] or [T]."""

    def prior_over(self, loops: int) -> Tensor:
        """π [T]."""
        prior = losses.prior(self.prior, loops) * (1 - self.last)
        prior[-1] += self.last
        return prior

    def check_loops(self, loops: int) -> None:
        if isinstance(self.prior, tuple) and len(self.prior) != loops:
            raise InputError(f"objective.prior lists {len(self.prior)} weights, but model.loops is {loops}")
        if self.needs_gate and loops == 1:
            raise InputError('a gate has nothing to decide with one loop; set objective.kind = "fixed"')

    @property
    def ignored(self) -> set[str]:
        """The settings that it does not use. A gate weighs every loop, so it cannot sample depth."""
        unused = {"sampling"} if self.needs_gate else {"gate", "beta"}
        return unused if self.has_early_losses else unused | {"prior", "last", "sampling"}

    @property
    def observed_fields(self) -> tuple[str, ...]:
        """What it asks a `LoopedModel` to observe. A detached gate is applied by the loss itself."""
        gate_input = "hidden" if self.detach_gate else "gate_logits"
        return ("logits", gate_input) if self.needs_gate else ("logits",)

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
        """The gate that haltwise must add to the model, if any."""
        return self.gate if self.needs_gate and self.gate != "own" else None

    @property
    def gate_label(self) -> str:
        return "MLP gate" if self.gate == "mlp" else f"{self.gate} gate"

    @property
    def gate_slug(self) -> str:
        return f"{self.gate}-{self.prior_slug}-beta{self.beta:g}"

    @property
    def prior_label(self) -> str:
        if isinstance(self.prior, tuple):
            shape = "weights " + ", ".join(f"{weight:g}" for weight in self.prior)
        else:
            shape = self.prior if isinstance(self.prior, str) else f"λ = {self.prior:g}"
        return f"{shape} plus {self.last:.0%} on the last depth" if self.last else shape

    @property
    def prior_slug(self) -> str:
        shape = f"lambda{self.prior}" if isinstance(self.prior, float) else slug(self.prior)
        return f"{shape}-last{self.last}" if self.last else shape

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


class Halt(Objective):
    """The fixed prior, with a gate that learns to say whether the answer is right, as in TRM."""

    needs_gate: ClassVar[bool] = True
    own_readout: ClassVar[str | None] = "halt"

    kind: str = "halt"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return losses.halt_loss(
            outputs.losses, outputs.gate_logits, outputs.correct, outputs.prior
        ), outputs.prior

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"beta"}

    @property
    def phrase(self) -> str:
        return "the halting-head model"

    @property
    def slug(self) -> str:
        return f"halt-{self.gate}-{self.prior_slug}"


class Act(Objective):
    """Adaptive Computation Time (Graves, 2016), as in the Universal Transformer. `tau` prices a loop."""

    needs_gate: ClassVar[bool] = True
    mixes_loops: ClassVar[bool] = True
    own_readout: ClassVar[str | None] = "act"

    kind: str = "act"
    tau: NonNegativeFloat = 0.01

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        _, logits, targets, gate_logits, *_ = outputs
        loss = losses.act_loss(logits, gate_logits, targets[:, 0], self.tau, smoothing=self.smoothing)
        return loss, losses.act_weights(gate_logits.detach())[0]

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"beta", "prior", "last"}

    @property
    def label(self) -> str:
        return f"ACT, {self.gate_label}, τ = {self.tau:g}"

    @property
    def phrase(self) -> str:
        return "the ACT model"

    @property
    def slug(self) -> str:
        return f"act-{self.gate}-tau{self.tau:g}"

    @property
    def prior_label(self) -> str:
        return "weights from its gate"


class LastLoop(Objective):
    """Only the last loop has a loss, as in ordinary training."""

    has_early_losses: ClassVar[bool] = False

    kind: str = "last"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return outputs.losses[:, -1], outputs.prior

    def prior_over(self, loops: int) -> Tensor:
        return torch.eye(loops)[-1]

    @property
    def label(self) -> str:
        return "ordinary training"

    @property
    def phrase(self) -> str:
        return "the ordinarily trained model"

    @property
    def slug(self) -> str:
        return "last"

    @property
    def prior_label(self) -> str:
        return "last loop only"


class Distillation(Objective):
    """The fixed prior, with the probabilities of the classifier that training starts from as the targets."""

    distils: ClassVar[bool] = True

    kind: str = "distil"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return losses.fixed_prior_loss(outputs.losses, outputs.prior), outputs.prior

    @property
    def label(self) -> str:
        return "distillation"

    @property
    def phrase(self) -> str:
        return "the distilled model"


OBJECTIVES = Registry[Objective](
    "kind", [FixedPrior, LearnedGate, DetachedGate, Halt, Act, LastLoop, Distillation], default="fixed"
)
AnyObjective = Annotated[Objective, OBJECTIVES]


def slug(value: Any) -> str:
    """A value as part of a folder's name."""
    return re.sub(r"[^\w.]+", "_", str(value)).strip("_.")[-60:]
