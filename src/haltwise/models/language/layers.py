"""The layers that the families share. Attributes are named as in the checkpoints."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.language.attention import Context
from haltwise.models.language.config import DecoderConfig

FEW_ROWS, LARGE_WEIGHT = 64, 2**16


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x Wᵀ. For the few rows of a generating batch, a CPU is quicker at (W xᵀ)ᵀ."""
    if x.is_cpu and 1 < x.numel() // x.shape[-1] <= FEW_ROWS and weight.numel() >= LARGE_WEIGHT:
        return (weight @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
    return F.linear(x, weight)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return Linear(inputs, outputs, bias=False)


def embedding(vocabulary: int, width: int) -> nn.Embedding:
    """Zeros, to be loaded or initialised: drawing random ones on the meta device takes seconds."""
    return nn.Embedding.from_pretrained(torch.zeros(vocabulary, width), freeze=False)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        # rms_norm works in float32 and casts back. The weight comes after the cast, as in the originals.
        return F.rms_norm(x, x.shape[-1:], eps=self.eps) * self.weight


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, size = config.hidden_size, config.head_size
        self.heads = (-1, size)
        self.q_proj = linear(width, config.num_attention_heads * size)
        self.k_proj = linear(width, config.key_heads * size)
        self.v_proj = linear(width, config.key_heads * size)
        self.o_proj = linear(config.num_attention_heads * size, width)

    def forward(self, x: Tensor, context: Context, slot: int) -> Tensor:
        queries = context.rotate(self.q_proj(x).unflatten(-1, self.heads))
        return self.o_proj(context.attend(slot, queries, *self.entries(x, context)).flatten(-2))

    def entries(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The keys and values, as a cache holds them."""
        keys, values = self.k_proj(x).unflatten(-1, self.heads), self.v_proj(x).unflatten(-1, self.heads)
        return context.rotate(keys), values


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
