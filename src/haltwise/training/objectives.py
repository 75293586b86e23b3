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
    # Its names, as formats of its settings and of the parts that `_named` adds. Empty ones follow its kind.
    label_format: ClassVar[str] = ""  # in a legend or a table, without the prior and β
    phrase_format: ClassVar[str] = "the {kind} model"  # what a sentence calls a model that it trained
    slug_format: ClassVar[str] = ""  # in the folder of a run, with the settings that it does not ignore
    prior_format: ClassVar[str] = "{prior_label}"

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
    def gate_kind(self) -> GateKind | None:
        """The gate that haltwise must add to the model, if any."""
        return self.gate if self.needs_gate and self.gate != "own" else None

    @property
    def label(self) -> str:
        return self._named(self.label_format or ("{kind}, {gate_label}" if self.needs_gate else "{kind}"))

    @property
    def phrase(self) -> str:
        return self._named(self.phrase_format)

    @property
    def slug(self) -> str:
        return self._named(
            self.slug_format or ("{kind}-{gate_slug}" if self.needs_gate else "{kind}-{prior_slug}")
        )

    @property
    def prior_label(self) -> str:
        return self._named(self.prior_format)

    def _named(self, form: str) -> str:
        if isinstance(self.prior, tuple):
            prior_label = "weights " + ", ".join(f"{weight:g}" for weight in self.prior)
        else:
            prior_label = self.prior if isinstance(self.prior, str) else f"λ = {self.prior:g}"
        prior_slug = f"lambda{self.prior}" if isinstance(self.prior, float) else slug(self.prior)
        if self.last:
            prior_label += f" plus {self.last:.0%} on the last depth"
            prior_slug += f"-last{self.last}"
        return form.format(
            **dict(self),
            prior_label=prior_label,
            prior_slug=prior_slug,
            gate_label="MLP gate" if self.gate == "mlp" else f"{self.gate} gate",
            gate_slug=f"{self.gate}-{prior_slug}-beta{self.beta:g}",
        )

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
    label_format: ClassVar[str] = "fixed prior"
    phrase_format: ClassVar[str] = "the fixed-prior model"

    kind: str = "fixed"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return losses.fixed_prior_loss(outputs.losses, outputs.prior), outputs.prior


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
    own_readout: ClassVar[str | None] = "act"
    label_format: ClassVar[str] = "ACT, {gate_label}, τ = {tau:g}"
    phrase_format: ClassVar[str] = "the ACT model"
    slug_format: ClassVar[str] = "act-{gate}-tau{tau:g}"
    prior_format: ClassVar[str] = "weights from its gate"

    kind: str = "act"
    tau: NonNegativeFloat = 0.01

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        _, logits, targets, gate_logits, *_ = outputs
        loss = losses.act_loss(logits, gate_logits, targets[:, 0], self.tau, smoothing=self.smoothing)
        return loss, losses.act_weights(gate_logits.detach())[0]

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"beta", "prior", "last"}


class LastLoop(Objective):
    """Only the last loop has a loss, as in ordinary training."""

    has_early_losses: ClassVar[bool] = False
    label_format: ClassVar[str] = "ordinary training"
    phrase_format: ClassVar[str] = "the ordinarily trained model"
    slug_format: ClassVar[str] = "last"
    prior_format: ClassVar[str] = "last loop only"

    kind: str = "last"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return outputs.losses[:, -1], outputs.prior

    def prior_over(self, loops: int) -> Tensor:
        return torch.eye(loops)[-1]


class Auto(LastLoop):
    """Ordinary training, from which a fine-tuning makes the cheapest model that keeps up with it."""

    label_format: ClassVar[str] = "fine-tuned"
    phrase_format: ClassVar[str] = "the fine-tuned model"
    slug_format: ClassVar[str] = "auto"
    prior_format: ClassVar[str] = ""

    kind: str = "auto"


class Distillation(Objective):
    """The fixed prior, with the probabilities of the classifier that training starts from as the targets."""

    distils: ClassVar[bool] = True
    label_format: ClassVar[str] = "distillation"
    phrase_format: ClassVar[str] = "the distilled model"

    kind: str = "distil"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return losses.fixed_prior_loss(outputs.losses, outputs.prior), outputs.prior


OBJECTIVES = Registry[Objective](
    "kind", [FixedPrior, LearnedGate, DetachedGate, Halt, Act, LastLoop, Auto, Distillation], default="fixed"
)
AnyObjective = Annotated[Objective, OBJECTIVES]


def slug(value: Any) -> str:
    """A value as part of a folder's name."""
    return re.sub(r"[^\w.]+", "_", str(value)).strip("_.")[-60:]
