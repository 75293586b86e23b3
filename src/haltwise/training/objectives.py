"""The three training objectives, as one module from a batch to its loss."""

from typing import Any, Literal, Protocol, Self

import torch
import torch.nn.functional as F
from pydantic import (
    NonNegativeFloat,
    field_validator,
    model_validator,
)
from torch import Tensor, nn

import haltwise.core.losses as halting
from haltwise.training.batching import Batch
from haltwise.utils.config import Settings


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


class Trainable(Protocol):
    """What training needs of a network, which is also an `nn.Module`."""

    layers: Any  # the shared block: Muon takes its matrices
    gate: Any  # hidden states to exit logits, or None

    def compile_loop(self) -> None:
        """Compile one pass through the block, which every loop then uses."""

    def unroll(self, tokens: Tensor, positions: Tensor, target_indices: Tensor) -> Tensor:
        """Hidden states [M, T, D] at the flat indices `target_indices`."""

    def head(self, hidden: Tensor) -> Tensor: ...


class Objective(nn.Module):
    prior: Tensor

    def __init__(self, network: Trainable, settings: ObjectiveSettings, loops: int) -> None:
        super().__init__()
        self.network, self.settings = network, settings
        self.register_buffer("prior", halting.prior(settings.prior, loops), persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and for the log [3, T]: each loop's cross-entropy, accuracy and exit mass."""
        hidden = self.network.unroll(batch.tokens, batch.positions, batch.target_indices)  # [M, T, D]
        logits = self.network.head(hidden)
        targets = batch.targets[:, None].expand(hidden.shape[:2])
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(
            targets
        )
        loss, exit_mass = self._weigh(losses, hidden)
        with torch.no_grad():
            weights, answers = batch.weights[:, None], batch.answers[:, None]
            measures = (losses * weights, (logits.argmax(-1) == targets) * answers, exit_mass * answers)
        return (loss * batch.weights).sum(), torch.stack(measures).sum(1)

    def _weigh(self, losses: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's loss [M], and its distribution over exits [M, T]."""
        kind, beta = self.settings.kind, self.settings.beta
        if kind == "fixed":
            return halting.fixed_prior_loss(losses, self.prior), self.prior
        with torch.autocast(hidden.device.type, enabled=False):
            gate_logits = self.network.gate((hidden if kind == "gate" else hidden.detach()).float())
        if kind == "gate":
            loss = halting.ponder_loss(losses, gate_logits, self.prior, beta)
        else:
            gate_loss = halting.ponder_loss(losses.detach(), gate_logits, self.prior, beta)
            loss = halting.fixed_prior_loss(losses, self.prior) + gate_loss
        return loss, halting.exit_log_probabilities(gate_logits.detach()).exp()

    def clipped_together(self) -> list[list[nn.Parameter]]:
        """A detached gate is clipped apart, or its gradient's norm would scale the backbone's step."""
        if self.settings.kind != "detached":
            return [list(self.parameters())]
        gate = list(self.network.gate.parameters())
        return [[parameter for parameter in self.parameters() if parameter not in set(gate)], gate]
