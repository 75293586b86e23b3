"""What an objective is given, and what it must say."""

import math
import re
from abc import abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, field_validator, model_validator
from torch import Tensor

from haltwise.core import losses
from haltwise.core.losses import GateKind
from haltwise.utils.config import Settings, omitted
from haltwise.utils.errors import InputError


class Outputs(NamedTuple):
    """What a network gave for a batch's M targets, at each of its T loops."""

    losses: Tensor  # [M, T] cross-entropy
    logits: Tensor  # [M, T, C]
    targets: Tensor  # [M, T], the same at every loop
    gate_logits: Tensor  # [M, T]; empty unless the objective needs a gate
    prior: Tensor  # [T]
    correct: Tensor  # [M, T]: whether all that stops together with the target is right


class Objective(Settings):
    """A recipe's [objective] table: a loss over the loops, and all that a study must know of it."""

    needs_gate: ClassVar[bool] = False
    detach_gate: ClassVar[bool] = False  # the gate cannot influence the backbone, not even through clipping
    own_readout: ClassVar[str | None] = None  # the readout that it trains; otherwise confidence is used
    is_baseline: ClassVar[bool] = False  # other objectives' runs are compared with this one's
    has_early_losses: ClassVar[bool] = True
    distils: ClassVar[bool] = False  # its targets are a teacher's probabilities, so it needs no labels
    needs_shared_loops: ClassVar[bool] = False  # it is wrong for layers that differ
    mixes_loops: ClassVar[bool] = False  # the model that it trains answers with ACT's mix of its loops
    # With `per_position`, each row freezes its positions at one of these. Without any, it is refused.
    freezes_at: ClassVar[tuple[float, ...]] = (0.5, 0.7, 0.9, 0.97, 0.99, 0.999, math.inf)
    # Its names, as formats of its settings and of the parts that `_named` adds. Empty ones follow its kind.
    label_format: ClassVar[str] = ""  # in a legend or a table, without the prior and β
    phrase_format: ClassVar[str] = "the {kind} model"  # what a sentence calls a model that it trained
    slug_format: ClassVar[str] = ""  # in the folder of a run, with the settings that it does not ignore
    prior_format: ClassVar[str] = "{prior_label}"

    kind: str
    """Chooses the objective."""
    prior: Literal["uniform"] | float | tuple[float, ...] = "uniform"
    """π, a distribution over the loops: `uniform`, a geometric rate λ such as 0.3, or T weights."""
    gate: Literal["linear", "mlp", "own"] = "linear"
    """The gate's network, `linear` or `mlp`. For your own model it is `own`."""
    beta: NonNegativeFloat = 0.1
    """β, which pulls a gate towards the prior."""
    last: float = Field(0.0, ge=0, lt=1)
    """The fraction of the prior's weight that is moved to the last loop."""
    sampling: float = Field(0.0, ge=0, le=1)
    """The exponent of sampled depth, for an objective without a gate. At 0 every loop is run."""
    smoothing: float = Field(0.0, ge=0, lt=1)
    """Label smoothing."""
    per_position: bool = omitted(False)
    """Whether each position is frozen in training, once it is confident or its own gate stops it."""

    @abstractmethod
    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Each target's loss [M] and, for the log, its distribution over exits [M, T] or [T]."""

    def prior_over(self, loops: int) -> Tensor:
        """π [T]."""
        prior = losses.prior(self.prior, loops) * (1 - self.last)
        prior[-1] += self.last
        return prior

    def reach(self, loops: int) -> list[float]:
        """The fraction of the training rows that run each loop."""
        sampling = 0 if "sampling" in self.ignored else self.sampling
        return losses.reach(self.prior_over(loops), sampling).tolist()

    def check_loops(self, loops: int) -> None:
        if isinstance(self.prior, tuple) and len(self.prior) != loops:
            raise InputError(f"objective.prior lists {len(self.prior)} weights, but model.loops is {loops}")
        if self.needs_gate and loops == 1:
            raise InputError('a gate has nothing to decide with one loop; set objective.kind = "fixed"')

    @property
    def exit_rule(self) -> str:
        """The readout by which its positions are meant to stop."""
        return self.own_readout or "top1"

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
        label = self._named(self.label_format or ("{kind}, {gate_label}" if self.needs_gate else "{kind}"))
        return f"{label}, per position" if self.per_position else label

    @property
    def phrase(self) -> str:
        return self._named(self.phrase_format)

    @property
    def slug(self) -> str:
        usual = "{kind}-{gate_slug}" if self.needs_gate else "{kind}-{prior_slug}"
        return self._named(self.slug_format or usual) + "-positions" * self.per_position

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

    @model_validator(mode="after")
    def _can_freeze(self) -> Self:
        if self.per_position and not self.freezes_at:
            raise ValueError(f"the objective {self.kind} freezes no position; leave per_position out")
        return self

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


def slug(value: Any) -> str:
    """A value as part of a folder's name."""
    return re.sub(r"[^\w.]+", "_", str(value)).strip("_.")[-60:]
