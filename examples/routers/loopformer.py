"""LoopFormer (Jeddi, Ciccone and Taati, 2026, arXiv:2602.11451): loops are steps from time 0 to time 1.

A budget of M loops takes M steps of 1 / M, so it is not the beginning of a longer run. The answer at each
depth therefore comes from a pass of its own, and the depth is chosen in advance.
"""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from routed import Family, Network
from torch import Tensor, nn

from haltwise.models.registry import MODELS
from haltwise.models.tokens import Active, State
from haltwise.training.objectives import OBJECTIVES, Objective, Outputs

FREQUENCIES = 128


@MODELS.register
class LoopFormer(Family):
    method: ClassVar[str] = "LoopFormer"
    reads_signals: ClassVar[bool] = False

    name: str = "loopformer"
    loops: int = Field(6, ge=2, le=256)
    consistency: NonNegativeFloat = 0.1  # the weight of the distance between a short pass and the long one

    def build(self, **sizes: Any) -> "LoopFormerNetwork":
        return LoopFormerNetwork(self, **sizes)


@OBJECTIVES.register
class Shortcut(Objective):
    """The long pass's loss, and some of the short one's, which a LoopFormer in training shows before it."""

    has_early_losses: ClassVar[bool] = False
    freezes_at: ClassVar[tuple[float, ...]] = ()
    slug_format: ClassVar[str] = "shortcut"
    prior_format: ClassVar[str] = "a long pass and a short one"

    kind: str = "shortcut"
    short: NonNegativeFloat = 0.1

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return outputs.losses[:, -1] + self.short * outputs.losses[:, 0], outputs.prior

    @property
    def exit_rule(self) -> str:
        return "fixed"


class LoopFormerNetwork(Network):
    def __init__(self, settings: LoopFormer, **sizes: Any) -> None:
        super().__init__(settings, 1, **sizes)
        width = settings.width
        self.time, self.step_size = (
            nn.Sequential(nn.Linear(2 * FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(2)
        )
        self.modulations = nn.ModuleList(nn.Linear(width, 4 * width) for _ in self.layers)
        for layer in self.layers:
            layer.attention_norm = layer.mlp_norm = nn.RMSNorm(width, elementwise_affine=False)

    def loop(self, state: State, loop: int) -> State:
        """It only counts, and `observe` then makes the pass. Training makes its two passes at once."""
        if not self.training:
            return {"work": state["work"] + 1}
        if loop > 1:
            return {}
        everyone, steps = Active(state["mask"]), short_schedule(self.loops)
        long, short = (self.run(state, each) for each in ([1 / self.loops] * self.loops, steps))
        distance = (self.hidden(short) - self.hidden(long).detach()).square().mean()
        return {
            "long": everyone.put(state["x"].clone(), long),
            "short": everyone.put(state["x"].clone(), short),
            "work": state["work"] + self.loops + len(steps),
            "extra_loss": (self.settings.consistency * distance).expand(len(state["x"])),
        }

    def step(self, state: State, loop: int) -> State:
        return super().step(state, loop) | {"budget": torch.full_like(state["work"], loop)}

    def observe(self, state: State, fields: Collection[str]) -> dict[str, Tensor]:
        budget = int(state["budget"][0])
        if self.training:
            x = state["long" if budget == self.loops else "short"]
        else:
            x = Active(state["mask"]).put(state["x"].clone(), self.run(state, [1 / budget] * budget))
        return {name: state[name] for name in ("mask", "work", "extra_loss")} | {"logits": self.head(x)}

    def run(self, state: State, steps: Sequence[float]) -> Tensor:
        """The packed tokens' states at time 1."""
        everyone, time = Active(state["mask"]), 0.0
        x = everyone.take(state["x"])
        for size in steps:
            condition = F.silu(self.time(sinusoids(time, x)) + self.step_size(sinusoids(size, x)))
            for layer, modulation in zip(self.layers, self.modulations, strict=True):
                attention_gate, mlp_gate, attention_scale, mlp_scale = modulation(condition).chunk(4)
                qkv = layer.qkv(layer.attention_norm(x) * (1 + attention_scale))
                x = x + attention_gate * layer.out(self.attend(layer, qkv, everyone))
                x = x + mlp_gate * layer.mlp(layer.mlp_norm(x) * (1 + mlp_scale))
            time += size
        return x


def sinusoids(value: float, like: Tensor) -> Tensor:
    angles = value * 10_000 ** -(torch.arange(FREQUENCIES, device=like.device) / FREQUENCIES)
    return torch.cat([angles.cos(), angles.sin()])


def short_schedule(loops: int) -> list[float]:
    """Fewer than `loops` steps that sum to 1. Each is drawn from the sizes that leave room for the others."""
    left, sizes = loops, []
    for later in reversed(range(int(torch.randint(1, loops, ())))):
        sizes.append(int(torch.randint(1, left - later + 1, ())) if later else left)
        left -= sizes[-1]
    return [size / loops for size in sizes]
