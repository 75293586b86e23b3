"""The objectives that weigh the loops in advance."""

from typing import ClassVar

import torch
from torch import Tensor

from haltwise.core import losses
from haltwise.training.objectives.base import Objective, Outputs


class FixedPrior(Objective):
    """Each loop's loss is weighted by the prior."""

    is_baseline: ClassVar[bool] = True
    label_format: ClassVar[str] = "fixed prior"
    phrase_format: ClassVar[str] = "the fixed-prior model"

    kind: str = "fixed"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return losses.fixed_prior_loss(outputs.losses, outputs.prior), outputs.prior


class LastLoop(Objective):
    """Only the last loop has a loss, as in ordinary training."""

    has_early_losses: ClassVar[bool] = False
    freezes_at: ClassVar[tuple[float, ...]] = ()
    label_format: ClassVar[str] = "ordinary training"
    phrase_format: ClassVar[str] = "the ordinarily trained model"
    slug_format: ClassVar[str] = "last"
    prior_format: ClassVar[str] = "last loop only"

    kind: str = "last"

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return outputs.losses[:, -1], outputs.prior

    def prior_over(self, loops: int) -> Tensor:
        return torch.eye(loops)[-1]

    @property
    def exit_rule(self) -> str:
        return "fixed"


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
