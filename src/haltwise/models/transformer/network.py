"""The shape of a looped Transformer. The defaults are the paper's.

One causal block, applied T times, with one head for all loops.

A layer is split where it stops mixing positions (`project`, `attend`, `finish`), because the live
runtime finishes the answer position before the others.
"""

import math
from collections.abc import Iterable
from typing import Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from haltwise.core.losses import Gate, GateKind
from haltwise.utils.config import Settings


class ModelSettings(Settings):
    loops: int = Field(6, ge=1, le=256)
    layers: int = Field(4, ge=1, le=256)
    heads: int = Field(4, ge=1)
    width: int = Field(512, ge=2, le=16_384)
    inner: int | None = Field(None, ge=1, le=65_536)  # the MLP's width; four times `width` if not given
    mlp: Literal["gelu", "swiglu"] = "gelu"
    positions: Literal["learned", "rope"] = "learned"
    block: int = Field(32, ge=1, le=65_536)  # the longest input, in tokens
    rope_base: PositiveFloat = 10_000.0
    bias: bool = True
    tied: bool = True  # whether the head is the embedding of the answers
    inject: bool = False  # whether the embedding is added again before each later loop
    norm_between: bool = False  # whether the next loop starts from the normed state
    embedding_std: PositiveFloat = 0.02
    weight_std: PositiveFloat = 0.02

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"the width, {self.width}, must be a multiple of the heads, {self.heads}")
        if self.positions == "rope" and self.width // self.heads % 2:
            raise ValueError(
                f"rope turns pairs, so width / heads must be even, not {self.width // self.heads}"
            )
        return self

    @property
    def inner_width(self) -> int:
        return self.inner or 4 * self.width


class Layer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, inner, bias = settings.width, settings.inner_width, settings.bias
        self.heads = settings.heads
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, inner, bias=bias)
        # Not fused with `up`: on a CPU, joining the halves' gradients costs more than a second product.
        self.valve = nn.Linear(width, inner, bias=bias) if settings.mlp == "swiglu" else None
        self.down = nn.Linear(inner, width, bias=bias)

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(self.attention_norm(x))

    def attend(self, qkv: Tensor, turns: Tensor | None, mask: Tensor | None) -> Tensor:
        """[rows, L, 3D] to [rows, L, D]. Without a mask, each row is one causal sequence."""
        if turns is not None:
            qkv = _rotate(qkv, turns)
        q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(-1, (3, self.heads, -1)).unbind(2))
        return (
            F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2).flatten(2)
        )

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        normed = self.mlp_norm(x)
        inner = self.up(normed)
        return x + self.down(F.gelu(inner) if self.valve is None else F.silu(self.valve(normed)) * inner)


class LoopedTransformer(nn.Module):
    """The first `classes` tokens of the vocabulary are the possible answers."""

    turns: Tensor | None

    def __init__(
        self, settings: ModelSettings, *, vocabulary: int, classes: int, gate: GateKind | None
    ) -> None:
        super().__init__()
        width = settings.width
        self.settings, self.classes, self.gate_kind = settings, classes, gate
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(settings.block, width) if settings.positions == "learned" else None
        self.register_buffer(
            "turns", _turns(settings) if settings.positions == "rope" else None, persistent=False
        )
        self.layers = nn.ModuleList(Layer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width, bias=settings.bias)
        self.unembedding = None if settings.tied else nn.Linear(width, classes, bias=False)
        self._initialise()
        # Made last, so that a seed gives the same backbone with any gate or none.
        self.gate = Gate(gate, width, width) if gate else None

    def each_layer(self) -> Iterable[Layer]:
        return cast(Iterable[Layer], self.layers)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded = self.embedding(tokens)
        return embedded if self.position is None else embedded + self.position(positions)

    def loop(self, x: Tensor, turns: Tensor | None, mask: Tensor | None) -> Tensor:
        """h_{t-1} to h_t, both [rows, L, D]."""
        for layer in self.each_layer():
            x = layer.finish(x, layer.attend(layer.project(x), turns, mask))
        return self.leave_loop(x)

    def compile_loop(self) -> None:
        self.loop = torch.compile(self.loop, dynamic=False)  # type: ignore[method-assign]

    def leave_loop(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.settings.norm_between else x

    def hidden(self, x: Tensor) -> Tensor:
        """What the head, the gate and the readouts see of a loop's output."""
        return x if self.settings.norm_between else self.norm(x)

    def head(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, (self.unembedding or self.embedding).weight[: self.classes])

    def unroll(self, tokens: Tensor, positions: Tensor, target_indices: Tensor) -> Tensor:
        """Return hidden states [M, T, D] at M flat indices, for sequences packed into rows [rows, L].

        A position of 0 starts a new sequence, which sees nothing of those before it in its row.
        """
        x = embedded = self.embed(tokens, positions)
        turns = None if self.turns is None else self.turns[positions]
        mask = _packed_mask(positions)
        states = []
        for loop in range(self.settings.loops):
            x = self.loop(x + embedded if loop and self.settings.inject else x, turns, mask)
            states.append(x.flatten(0, 1).index_select(0, target_indices))
        return self.hidden(torch.stack(states, 1))

    def _initialise(self) -> None:
        """As GPT-2 does: what writes to the residual stream starts smaller."""
        settings = self.settings
        for name, module in self.named_modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=settings.embedding_std)
            elif isinstance(module, nn.Linear):
                shrink = math.sqrt(2 * settings.layers) if name.endswith(("out", "down")) else 1
                nn.init.normal_(module.weight, std=settings.weight_std / shrink)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)


def _packed_mask(positions: Tensor) -> Tensor:
    """[rows, 1, L, L], added to the attention scores: a token sees as far back as its position."""
    place = torch.arange(positions.shape[1], device=positions.device)
    distance = place[:, None] - place
    return torch.where((distance >= 0) & (distance <= positions[..., None]), 0.0, -torch.inf)[:, None]


def _turns(settings: ModelSettings) -> Tensor:
    """RoPE's (cos, sin) [block, 3D/2, 2] for each pair of q, k and v. Those of v turn by nothing."""
    pairs = settings.width // settings.heads // 2
    speeds = (settings.rope_base ** -(torch.arange(pairs) / pairs)).repeat(2 * settings.heads)
    angles = torch.arange(settings.block)[:, None] * F.pad(speeds, (0, settings.width // 2))
    return torch.stack((angles.cos(), angles.sin()), -1)


def _rotate(qkv: Tensor, turns: Tensor) -> Tensor:
    pairs = qkv.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses real arithmetic, but not complex
        (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).to(qkv.dtype)
