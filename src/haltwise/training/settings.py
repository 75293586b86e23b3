"""What is optimised, and how. The defaults are the paper's."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from haltwise.settings import Settings

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class ObjectiveSettings(Settings):
    """`fixed` weighs the loops by the prior, and `gate` by a gate that is trained with the backbone.

    `detached` trains the backbone as `fixed` does, and beside it a gate that cannot influence it.
    """

    kind: Literal["fixed", "gate", "detached"] = "fixed"
    prior: Literal["uniform"] | float | tuple[float, ...] = "uniform"  # a number is a geometric prior's λ
    gate: Literal["linear", "mlp"] = "linear"
    beta: NonNegativeFloat = 0.1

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

    @model_validator(mode="after")
    def _gate_can_follow_prior(self) -> Self:
        if self.kind != "fixed" and isinstance(self.prior, tuple) and 0 in self.prior:
            raise ValueError("a gate's KL from a prior with a zero is infinite; make every weight positive")
        return self

    @property
    def gate_kind(self) -> Literal["linear", "mlp"] | None:
        return None if self.kind == "fixed" else self.gate


class TrainSettings(Settings):
    steps: PositiveInt = 40_000
    batch: int = Field(1024, ge=1, le=1_000_000)  # examples in a step, over all processes
    optimiser: Literal["adamw", "muon"] = "adamw"  # Muon takes the block's matrices, AdamW the rest
    lr: PositiveFloat = 5e-4
    muon_lr: PositiveFloat = 6e-3
    betas: tuple[Decay, Decay] = (0.9, 0.98)
    weight_decay: NonNegativeFloat = 0.1
    clip: PositiveFloat = 1.0
    warmup: NonNegativeInt = 2_000
    decay: Literal["cosine", "linear"] = "cosine"
    decay_share: Share = 1.0  # the last part of the steps, over which the rate decays after the warm-up
    final_lr_share: Share = 0.1
    compile: bool | Literal["auto"] = "auto"
    log_every: PositiveInt = 100
    checkpoint_seconds: NonNegativeFloat = 60.0
    tensorboard: bool = False
