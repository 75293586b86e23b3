"""LayerSkip's layer dropout and exit loss (Elhoushi et al., 2024, arXiv:2404.16710), for a looped model."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from haltwise.training.objectives.priors import FixedPrior
from haltwise.utils.errors import InputError


class LayerSkip(FixedPrior):
    """Later exits weigh more, and later loops are dropped more often. Every exit is on at every step.

    All loops are one block, so an exit after some were dropped is an earlier exit. The expected loss under
    dropout is therefore a fixed prior, which is used here in place of sampling.
    """

    is_baseline: ClassVar[bool] = False
    needs_shared_loops: ClassVar[bool] = True
    freezes_at: ClassVar[tuple[float, ...]] = ()
    label_format: ClassVar[str] = "LayerSkip"
    phrase_format: ClassVar[str] = "the LayerSkip model"
    slug_format: ClassVar[str] = "layerskip"
    prior_format: ClassVar[str] = "LayerSkip's weights"

    kind: str = "layerskip"
    dropout: float = Field(0.1, ge=0, lt=1)
    """The chance that the last loop is dropped."""
    scale: PositiveFloat = 0.2
    """The scale of the early exits' weights."""

    def prior_over(self, loops: int) -> Tensor:
        index = torch.arange(loops, dtype=torch.float64)
        weights = self.scale * index * (index + 1) / 2
        weights[-1] = loops - 1 + weights[-2]
        dropped = self.dropout * (2 ** (index / (loops - 1)) - 1)
        ran = torch.eye(loops, dtype=torch.float64)[0]  # the chance of each depth so far; loop 1 always runs
        prior = weights[0] * ran
        for weight, chance in zip(weights[1:], dropped[1:], strict=True):
            ran = chance * ran + (1 - chance) * ran.roll(1)
            prior += weight * ran
        return (prior / weights.sum()).float()

    def check_loops(self, loops: int) -> None:
        if loops == 1:
            raise InputError('LayerSkip has nothing to skip with one loop; set objective.kind = "fixed"')

    @property
    def exit_rule(self) -> str:
        return "fixed"

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"prior", "last"}
