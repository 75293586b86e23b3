"""What the networks in this folder share: the Transformer's parts, and routers that pick some tokens."""

from copy import copy
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.registry import Transformer
from haltwise.models.tokens import Active, State, TokenModel
from haltwise.models.transformer.network import LoopedTransformer


class Family(Transformer):
    """Has the Transformer's settings, and is compared with one of the same size."""

    @property
    def size(self) -> tuple[Any, ...]:
        return "transformer", self.loops, self.layers, self.width

    def for_each_token(self, network: Any) -> TokenModel:
        return network


class Network(TokenModel):
    """An embedding, a head, and some blocks that each have the work of one of the Transformer's loops.

    It follows its paper, and so has no use for the settings `inject` and `norm_between`.
    """

    gate = None

    def __init__(self, settings: Family, blocks: int, **sizes: Any) -> None:
        super().__init__()
        deeper = settings.model_copy(update={"layers": blocks * settings.layers})
        self.settings, self.loops, self.classes = settings, settings.loops, sizes["classes"]
        self.parts = LoopedTransformer(deeper, **sizes)
        self.layers = self.parts.layers

    def embed(self, tokens: Tensor) -> State:
        x = self.parts.embed(tokens, torch.arange(tokens.shape[1], device=tokens.device))
        return {"x": x, "extra_loss": x.new_zeros(len(x))}

    def hidden(self, x: Tensor) -> Tensor:
        return self.parts.norm(x)

    def head(self, x: Tensor) -> Tensor:
        return self.parts.head(self.hidden(x))

    def block(self, index: int, x: Tensor, active: Active) -> Tensor:
        """One block on packed tokens [M, D], which attend only to each other, at their own positions."""
        for layer in self.layers_of(index) if len(active) else ():
            x = layer.finish(x, self.attend(layer, layer.project(x), active))
        return x

    def layers_of(self, block: int) -> list[Any]:
        return [*self.layers][block * self.settings.layers :][: self.settings.layers]

    def attend(self, layer: Any, qkv: Tensor, active: Active) -> Tensor:
        table = self.parts.rope_cos_sin
        rope = None if table is None else table[active.to_rows(active.positions)]
        return active.from_rows(layer.attend(active.to_rows(qkv), rope, None))


class Routed(Network):
    """One whose routers pick tokens. Top-k looks at later tokens, so only training uses it by default."""

    route = "causal"

    def other_routes(self) -> dict[str, Self]:
        """The same weights under other rules, which a study runs to judge the router."""
        routes = {"top-k, which sees later tokens": copy(self), "random": copy(self)}
        for variant, route in zip(routes.values(), ("top-k", "random"), strict=True):
            variant.route = route
        return routes

    def choose(self, scores: Tensor, candidates: Tensor, counts: Tensor) -> Tensor:
        """Which `candidates` [N, P] go on. Top-k takes each row's `counts` [N] highest `scores`."""
        if self.route == "causal" and not self.training:
            return candidates & (scores >= 0)
        scores = torch.rand_like(scores) if self.route == "random" else scores
        ranks = scores.masked_fill(~candidates, -torch.inf).argsort(1, descending=True).argsort(1)
        return candidates & (ranks < counts[:, None])


def router(width: int, choices: int = 1) -> nn.Linear:
    linear = nn.Linear(width, choices, bias=False)
    nn.init.normal_(linear.weight, std=0.02)
    return linear


def capacity(state: State, share: float) -> Tensor:
    """[N]: that share of each row's tokens, rounded down, and at least one."""
    return (share * state["mask"].sum(1) + 1e-4).long().clamp(min=1)


def imitation_loss(scores: Tensor, chosen: Tensor, candidates: Tensor) -> Tensor:
    """[N]: teaches a score's sign to say what top-k chose, so that the sign can stand in for it."""
    each = F.binary_cross_entropy_with_logits(scores.float(), chosen.float(), reduction="none")
    return (each * candidates).sum(1) / candidates.sum(1).clamp(min=1)
