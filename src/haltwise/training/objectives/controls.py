"""The controls of a study: depths that are drawn by chance, and one depth for everything."""

from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from haltwise.training.objectives.priors import FixedPrior
from haltwise.utils.errors import InputError


class RandomDepths(FixedPrior):
    """The fixed prior, with positions that are frozen by chance."""

    is_baseline: ClassVar[bool] = False
    freezes_at: ClassVar[tuple[float, ...]] = (0.5, 0.7, 0.9, 1.0)  # the chance that one goes on
    label_format: ClassVar[str] = "random depths"
    phrase_format: ClassVar[str] = "the model with random depths"

    kind: str = "random"
    per_position: Literal[True] = True

    @property
    def exit_rule(self) -> str:
        return "random"


class FixedDepth(FixedPrior):
    """Ordinary training of the first `depth` loops. The later ones are not run."""

    is_baseline: ClassVar[bool] = False
    freezes_at: ClassVar[tuple[float, ...]] = ()
    label_format: ClassVar[str] = "fixed depth"
    phrase_format: ClassVar[str] = "the fixed-depth model"
    slug_format: ClassVar[str] = "depth{depth}"
    prior_format: ClassVar[str] = "loop {depth} only"

    kind: str = "depth"
    depth: PositiveInt = 1
    """The one loop whose answer is trained."""
    sampling: float = Field(1.0, ge=0, le=1)

    def prior_over(self, loops: int) -> Tensor:
        return torch.eye(loops)[self.depth - 1]

    def check_loops(self, loops: int) -> None:
        if self.depth > loops:
            raise InputError(f"objective.depth is {self.depth}, but model.loops is {loops}")

    @property
    def exit_rule(self) -> str:
        return "fixed"

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"prior", "last"}
