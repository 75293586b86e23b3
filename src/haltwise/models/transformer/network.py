"""The looped Transformer: one causal block that is applied T times, with one head for all loops.

The default settings are the paper's.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from haltwise.core.losses import Gate, GateKind
from haltwise.core.protocols import at_targets
from haltwise.utils.config import Settings
from haltwise.utils.devices import compiled


class ModelSettings(Settings):
    loops: int = Field(6, ge=1, le=256)
    layers: int = Field(4, ge=1, le=256)
    heads: int = Field(4, ge=1)
    """The number of attention heads."""
    width: int = Field(512, ge=2, le=16_384)
    inner: int | None = Field(None, ge=1, le=65_536)
    """The MLP's width; by default four times `width`."""
    mlp: Literal["gelu", "swiglu"] = "gelu"
    """`gelu` or `swiglu`."""
    positions: Literal["learned", "rope"] = "learned"
    """The position encoding, `learned` or `rope`."""
    block: int = Field(32, ge=1, le=65_536)
    rope_base: PositiveFloat = 10_000.0
    """The base of RoPE's frequencies."""
    bias: bool = True
    """Whether the layers have biases."""
    tied: bool = True
    """Whether the output head is the embedding of the answers."""
    inject: bool = False
    """Whether the embedding is added again before each later loop."""
    norm_between: bool = False
    """Whether the next loop starts from the normalised state."""
    embedding_std: PositiveFloat = 0.02
    """The standard deviation of the first embeddings."""
    weight_std: PositiveFloat = 0.02
    """The standard deviation of the other first weights."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"the width, {self.width}, must be a multiple of the heads, {self.heads}")
        if self.positions == "rope" and self.width // self.heads % 2:
            raise ValueError(f"with RoPE, width / heads must be even, not {self.width // self.heads}")
        return self

    @property
    def mlp_dim(self) -> int:
        return self.inner or 4 * self.width


class Layer(nn.Module):
    """A pre-norm layer in three stages, so that early exit can `finish` the last token before the others."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        mlp_dim = settings.mlp_dim
        bias = settings.bias
        self.heads = settings.heads
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, mlp_dim, bias=bias)
        # `valve` is SwiGLU's gate_proj, under the name that checkpoints store. It is not fused with `up`,
        # because on a CPU joining the two halves' gradients costs more than a second matmul.
        self.valve = nn.Linear(width, mlp_dim, bias=bias) if settings.mlp == "swiglu" else None
        self.down = nn.Linear(mlp_dim, width, bias=bias)

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(self.attention_norm(x))

    def attend(self, qkv: Tensor, rope_cos_sin: Tensor | None, mask: Tensor | None) -> Tensor:
        """Map qkv [rows, L, 3D] to the output [rows, L, D]. Without a mask, a row is one causal sequence."""
        if rope_cos_sin is not None:
            qkv = apply_rope(qkv, rope_cos_sin)
        q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(-1, (3, self.heads, -1)).unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return attended.transpose(1, 2).flatten(2)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        return x + self.mlp(self.mlp_norm(x))

    def mlp(self, normed: Tensor) -> Tensor:
        up = self.up(normed)
        return self.down(F.gelu(up) if self.valve is None else F.silu(self.valve(normed)) * up)


class LoopedTransformer(nn.Module):
    """A looped Transformer whose possible answers are the first `classes` tokens of its vocabulary."""

    rope_cos_sin: Tensor | None  # RoPE's table of cosines and sines: see `_rope_table`

    def __init__(
        self, settings: ModelSettings, *, vocabulary: int, classes: int, gate: GateKind | None
    ) -> None:
        super().__init__()
        width = settings.width
        self.settings = settings
        self.classes = classes
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(settings.block, width) if settings.positions == "learned" else None
        rope_cos_sin = _rope_table(settings) if settings.positions == "rope" else None
        self.register_buffer("rope_cos_sin", rope_cos_sin, persistent=False)
        self.layers = nn.ModuleList(Layer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width, bias=settings.bias)
        self.unembedding = None if settings.tied else nn.Linear(width, classes, bias=False)
        self._initialise()
        # The gate is made last, so that a seed gives the same backbone with any gate or none.
        self.gate = Gate(gate, width, width) if gate else None

    def each_layer(self) -> Iterable[Layer]:
        return cast(Iterable[Layer], self.layers)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded = self.embedding(tokens)
        return embedded if self.position is None else embedded + self.position(positions)

    def loop(self, x: Tensor, rope_cos_sin: Tensor | None, mask: Tensor | None) -> Tensor:
        """Apply the block once, from h_{t-1} to h_t, both [rows, L, D]."""
        for layer in self.each_layer():
            x = layer.finish(x, layer.attend(layer.project(x), rope_cos_sin, mask))
        return self.leave_loop(x)

    def compile_loop(self) -> None:
        self.loop = compiled(self.loop, dynamic=False)  # type: ignore[method-assign]

    def leave_loop(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.settings.norm_between else x

    def hidden(self, x: Tensor) -> Tensor:
        """Return the normed output of a loop, which the head, the gate and the readouts read."""
        return x if self.settings.norm_between else self.norm(x)

    def head(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, (self.unembedding or self.embedding).weight[: self.classes])

    def unroll(
        self, tokens: Tensor, positions: Tensor, target_indices: Tensor, rows: Sequence[int] = ()
    ) -> Tensor:
        """Return hidden states [M, T, D] at M flat indices, for sequences packed into rows [rows, L].

        A position of 0 starts a new sequence, which sees nothing of those before it in its row.
        """
        x = embedded = self.embed(tokens, positions)
        rope_cos_sin = None if self.rope_cos_sin is None else self.rope_cos_sin[positions]
        mask = _packed_mask(positions)
        states = []
        for loop in range(self.settings.loops):
            if rows:
                x, embedded, mask = (each[: rows[loop]] for each in (x, embedded, mask))
                rope_cos_sin = None if rope_cos_sin is None else rope_cos_sin[: rows[loop]]
            x = self.loop(x + embedded if loop and self.settings.inject else x, rope_cos_sin, mask)
            states.append(at_targets(x, target_indices))
        return self.hidden(torch.stack(states, 1))

    def _initialise(self) -> None:
        """Initialise as GPT-2 does, with smaller weights for the projections onto the residual stream."""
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
    """Return the additive attention mask [rows, 1, L, L] that keeps each token within its sequence."""
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    return torch.where((distance >= 0) & (distance <= positions[..., None]), 0.0, -torch.inf)[:, None]


def _rope_table(settings: ModelSettings) -> Tensor:
    """Return RoPE's (cos, sin) [block, 3D/2, 2] for each pair of q, k and v. The angles of v are zero."""
    pairs = settings.width // settings.heads // 2
    if torch.get_default_device().type == "meta":  # where arithmetic would import PyTorch's compiler
        return torch.empty(settings.block, 3 * settings.width // 2, 2)
    frequencies = (settings.rope_base ** -(torch.arange(pairs) / pairs)).repeat(2 * settings.heads)
    angles = torch.arange(settings.block)[:, None] * F.pad(frequencies, (0, settings.width // 2))
    return torch.stack((angles.cos(), angles.sin()), -1)


def apply_rope(qkv: Tensor, rope_cos_sin: Tensor) -> Tensor:
    pairs = qkv.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses real arithmetic, but not complex
        (a, b) = pairs.unbind(-1)
        (cos, sin) = rope_cos_sin.unbind(-1)
        rotated = torch.stack((a * cos - b * sin, a * sin + b * cos), -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope_cos_sin))
    return rotated.flatten(-2).to(qkv.dtype)
