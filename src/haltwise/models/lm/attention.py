"""Rotary position embeddings (RoPE), and the backends that decide which tokens attend to which.

A layer computes queries, keys and values, and hands them to an `AttentionBackend`. One forward pass
therefore serves training (`CausalAttention`), scoring (a prefix tree) and generation (a KV cache).
"""

import math
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.models.lm.config import RopeScaling


class Rotary:
    """RoPE's frequencies. They are not a buffer, so casting a model leaves them in float32."""

    def __init__(
        self, head_size: int, base: float, scaling: RopeScaling | None = None, *, adjacent: bool = False
    ) -> None:
        frequencies = 1 / base ** (torch.arange(0, head_size, 2, device="cpu").float() / head_size)
        if scaling:
            unscaled: Tensor | float = 0.0
            if scaling.rope_type == "llama3":  # only low frequencies are scaled, with a ramp in between
                cycles = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
                low = scaling.low_freq_factor
                high = scaling.high_freq_factor
                unscaled = ((cycles - low) / (high - low)).nan_to_num().clamp(0, 1)
            frequencies = unscaled * frequencies + (1 - unscaled) * frequencies / scaling.factor
        self.frequencies = frequencies
        self.adjacent = adjacent
        # (a, b) becomes (a cos - b sin, b cos + a sin): the minus is the sine of a negated angle.
        self.signed = torch.stack([-frequencies, frequencies], int(adjacent)).flatten()
        self.local: Rotary | None = None  # that of the sliding-window layers, where they have their own


class Rotation:
    """Applies RoPE at the given positions [...] to queries or keys [..., heads, head size]."""

    def __init__(self, rotary: Rotary, positions: Tensor, dtype: torch.dtype) -> None:
        rotary.signed = rotary.signed.to(positions.device)
        angles = positions[..., None, None] * rotary.signed
        self.adjacent = rotary.adjacent
        self.cos = angles.cos()
        self.sin = angles.sin()
        if not self.adjacent:
            self.cos = self.cos.to(dtype)
            self.sin = self.sin.to(dtype)
        self.local = Rotation(rotary.local, positions, dtype) if rotary.local else None

    def __call__(self, x: Tensor) -> Tensor:
        if self.adjacent:  # Huginn pairs 2j with 2j + 1, and rotates in float32
            partners = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
            return (x * self.cos + partners * self.sin).to(x.dtype)
        return x * self.cos + x.roll(x.shape[-1] // 2, -1) * self.sin


class AttentionBackend(Protocol):
    """The positions of a batch's tokens, and the rule for which of them attend to which."""

    @property
    def positions(self) -> Tensor: ...

    @property
    def rotate(self) -> Rotation: ...

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        """Return the attention output. It and all three inputs are [B, S, heads, head size].

        `cache_index` is the layer's index in a KV cache, where a looped layer has one for every loop.
        With a sliding `window`, a token attends to that many positions, its own included.
        """


class CachedBackend(AttentionBackend, Protocol):
    """An attention backend with a KV cache, which can be filled for the layers that an exit skips."""

    def write_kv(self, cache_index: int, keys: Tensor, values: Tensor) -> None:
        """Store these tokens' keys and values without attending."""


class CausalAttention:
    """The backend for whole sequences that start at position 0, with no cache."""

    def __init__(self, rotary: Rotary, ids: Tensor, dtype: torch.dtype) -> None:
        self.positions = torch.arange(ids.shape[1], device=ids.device)[None]
        self.rotate = Rotation(rotary, self.positions, dtype)

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        if window is None:
            return attention(queries, keys, values, causal=True)
        distance = self.positions.T - self.positions
        return attention(queries, keys, values, (distance >= 0) & (distance < window))


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, *, causal: bool = False
) -> Tensor:
    """Compute attention on tensors [B, S, heads, head size]. Keys and values may have fewer heads."""
    shape = queries.shape
    key_heads = keys.shape[2]
    groups = shape[2] // key_heads
    if shape[1] == 1 and not causal:  # the heads of a group then stand in for S, and read their keys once
        by_head = queries.reshape(shape[0], key_heads, groups, shape[3])
        return _sdpa(by_head, keys, values, mask, False).reshape(shape)
    if groups > 1 and mask is not None and queries.is_cuda:
        # Before PyTorch 2.14, no fused CUDA kernel takes grouped queries together with a mask.
        keys = keys.repeat_interleave(groups, 2)
        values = values.repeat_interleave(groups, 2)
    return _sdpa(queries.transpose(1, 2), keys, values, mask, causal).transpose(1, 2)


def _sdpa(by_head: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """The queries and the result are [B, heads, S, head size]."""
    return F.scaled_dot_product_attention(
        by_head,
        keys.transpose(1, 2),
        values.transpose(1, 2),
        mask,
        is_causal=causal,
        enable_gqa=keys.shape[2] != by_head.shape[1],
    )


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask to an additive one, which attention would otherwise do in every layer."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
