"""Mixture-of-Recursions (Bae et al., 2025, arXiv:2507.10524), with expert choice and with token choice.

The first and the last of its `loops` are blocks of their own, which every token passes. Those between are the
recursions of a shared one, in which a token attends only to the others that are still there.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from routed import Family, Routed, capacity, imitation_loss, router
from torch import Tensor, nn

from haltwise.models.registry import MODELS
from haltwise.models.tokens import Active, State

FIRST, SHARED, LAST = range(3)


@MODELS.register
class ExpertChoice(Family):
    """Each recursion picks its tokens from those of the one before."""

    method: ClassVar[str] = "Mixture-of-Recursions, expert choice"

    name: str = "mor-expert"
    loops: int = Field(6, ge=4, le=256)
    scale: PositiveFloat = 0.1  # of a recursion's output
    imitation: NonNegativeFloat = 0.001

    def build(self, **sizes: Any) -> "ExpertNetwork":
        return ExpertNetwork(self, **sizes)


@MODELS.register
class TokenChoice(Family):
    """Each token picks its number of recursions, once."""

    method: ClassVar[str] = "Mixture-of-Recursions, token choice"

    name: str = "mor-token"
    loops: int = Field(6, ge=4, le=256)
    balance: NonNegativeFloat = 0.1
    z_loss: NonNegativeFloat = 1e-5

    def build(self, **sizes: Any) -> "TokenNetwork":
        return TokenNetwork(self, **sizes)


class MiddleCycle(Routed):
    def __init__(self, settings: Family, **sizes: Any) -> None:
        super().__init__(settings, 3, **sizes)
        self.recursions = settings.loops - 2

    @abstractmethod
    def recur(self, state: State, recursion: int) -> State: ...

    def loop(self, state: State, loop: int) -> State:
        if 1 < loop < self.loops:
            return self.recur(state, loop - 1)
        everyone = Active(state["mask"])
        x = self.block(FIRST if loop == 1 else LAST, everyone.take(state["x"]), everyone)
        return self.updated(state, everyone, x)


class ExpertNetwork(MiddleCycle):
    def __init__(self, settings: ExpertChoice, **sizes: Any) -> None:
        super().__init__(settings, **sizes)
        self.routers = nn.ModuleList(router(settings.width) for _ in range(self.recursions))

    def recur(self, state: State, recursion: int) -> State:
        scores = self.routers[recursion - 1](state["x"])[..., 0]
        chosen = candidates = state.get("chosen", state["mask"])
        if recursion > 1:
            chosen = self.choose(scores, candidates, capacity(state, 1 - (recursion - 1) / self.recursions))
        active = Active(chosen)
        x = active.take(state["x"])
        x = x + self.settings.scale * active.take(scores).sigmoid()[:, None] * self.block(SHARED, x, active)
        loss = self.settings.imitation * imitation_loss(scores, chosen, candidates)
        return self.updated(state, active, x) | {"chosen": chosen, "extra_loss": state["extra_loss"] + loss}


class TokenNetwork(MiddleCycle):
    def __init__(self, settings: TokenChoice, **sizes: Any) -> None:
        super().__init__(settings, **sizes)
        self.router = router(settings.width, self.recursions)

    def other_routes(self) -> dict[str, Any]:
        """Its router is causal as it stands."""
        return {"random": super().other_routes()["random"]}

    def recur(self, state: State, recursion: int) -> State:
        state = state | self.assign(state) if recursion == 1 else state
        active = Active(state["mask"] & (state["depth"] >= recursion))
        x = self.block(SHARED, active.take(state["x"]), active)
        leaving = active.take(state["before"]) + active.take(state["weight"])[:, None] * x
        is_last = active.take(state["depth"])[:, None] == recursion
        return state | self.updated(state, active, leaving.where(is_last, x))

    def assign(self, state: State) -> State:
        logits = self.router(state["x"]).float()
        chances = logits.softmax(-1)
        choice = (torch.rand_like(chances) if self.route == "random" else chances).argmax(-1)
        weight = chances.gather(-1, choice[..., None])[..., 0]
        assigned = {"depth": choice + 1, "weight": weight, "before": state["x"].clone()}
        if self.training:  # this loss is the whole batch's
            assigned["extra_loss"] = self.router_loss(logits[state["mask"]]).expand(len(logits))
        return assigned

    def router_loss(self, logits: Tensor) -> Tensor:
        shares = F.one_hot(logits.argmax(1), self.recursions).float().mean(0)
        balancing = self.recursions * (shares * logits.softmax(1).mean(0)).sum()
        return self.settings.balance * balancing + self.settings.z_loss * logits.logsumexp(1).square().mean()
