"""Mixture-of-Depths (Raposo et al., 2024, arXiv:2404.02258): every other block takes only some tokens."""

from typing import Any, ClassVar

from pydantic import Field, NonNegativeFloat
from routed import Family, Routed, capacity, imitation_loss, router
from torch import nn

from haltwise.models.registry import MODELS
from haltwise.models.tokens import Active, State


@MODELS.register
class MixtureOfDepths(Family):
    """Its `loops` are blocks with weights of their own. A token that skips one may enter the next."""

    method: ClassVar[str] = "Mixture-of-Depths"

    name: str = "mod"
    capacity: float = Field(0.125, gt=0, le=1)
    imitation: NonNegativeFloat = 0.01  # the weight of the routers' loss, which the paper does not give

    def build(self, **sizes: Any) -> "DepthsNetwork":
        return DepthsNetwork(self, **sizes)


class DepthsNetwork(Routed):
    """A token that enters becomes x + sigmoid(score) × (block(x) - x), which is one reading of the paper."""

    def __init__(self, settings: MixtureOfDepths, **sizes: Any) -> None:
        super().__init__(settings, settings.loops, **sizes)
        self.routers = nn.ModuleList(router(settings.width) for _ in range(settings.loops // 2))

    def loop(self, state: State, loop: int) -> State:
        if loop % 2:
            everyone = Active(state["mask"])
            return self.updated(state, everyone, self.block(loop - 1, everyone.take(state["x"]), everyone))
        scores = self.routers[loop // 2 - 1](state["x"])[..., 0]
        chosen = self.choose(scores, state["mask"], capacity(state, self.settings.capacity))
        active = Active(chosen)
        x = active.take(state["x"])
        x = x + active.take(scores).sigmoid()[:, None] * (self.block(loop - 1, x, active) - x)
        loss = self.settings.imitation * imitation_loss(scores, chosen, state["mask"])
        return self.updated(state, active, x) | {"extra_loss": state["extra_loss"] + loss}
