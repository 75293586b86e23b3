"""Huginn (Geiping et al. 2025, arXiv:2502.05171): a prelude, a looped core and a coda.

e = prelude(embedding), s_t = core(adapter([s_{t-1}, e])), logits = head(norm(coda(norm(s_t)))).
"""

import math
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from haltwise.models.lm.attention import Context, Rotary
from haltwise.models.lm.config import Config, Count
from haltwise.models.lm.network import Network, RMSNorm, embedding, linear, weight_count

FIRST_STATE_DEVIATION = math.sqrt(2 / 5)


class HuginnConfig(Config):
    # Training settings, and sizes that follow from the others and are checked in the tensors' shapes.
    inert = (
        *("activation_checkpoint_impl", "init_orthogonal", "init_values", "mean_backprop_depth"),
        *("sampling_scheme", "test_time_noise_type", "effective_expected_depth", "head_dim", "n_layers"),
        *("num_key_value_heads", "padded_vocab_size", "padding_multiple", "tie_word_embeddings"),
    )

    vocab_size: PositiveInt
    n_embd: PositiveInt
    n_heads: PositiveInt
    intermediate_size: PositiveInt
    n_layers_in_prelude: Count
    n_layers_in_recurrent_block: Count
    n_layers_in_coda: Count
    mean_recurrence: Count
    block_size: PositiveInt = 4096
    rope_base: PositiveFloat = 50_000.0
    norm_eps: PositiveFloat = 1e-6
    tie_embeddings: Literal[True] = True
    qk_bias: Literal[True] = True
    bias: Literal[False] = False
    test_time_noise: Literal[0] = 0
    architecture_class_name: Literal["RecurrentGPT"] = "RecurrentGPT"
    block_class_name: Literal["SandwichBlock"] = "SandwichBlock"
    norm_class_name: Literal["RMSNorm_llama"] = "RMSNorm_llama"
    mlp_class_name: Literal["GatedMLP"] = "GatedMLP"
    nonlin_name: Literal["SiLU"] = "SiLU"
    injection_type: Literal["linear"] = "linear"
    state_init: Literal["like-init"] = "like-init"
    init_strategy: Literal["takase"] = "takase"  # it sets the scale of the embeddings and the first state

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.n_embd % (2 * self.n_heads):
            raise ValueError("n_embd must divide into heads of even size")
        return self

    @classmethod
    def standardise(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {"n_heads" if key == "num_attention_heads" else key: value for key, value in stored.items()}


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.Wqkv, self.proj = linear(width, 3 * width), linear(width, width)
        self.qk_bias = nn.Parameter(torch.zeros(2, 1, heads, width // heads))

    def forward(self, x: Tensor, context: Context, slot: int) -> Tensor:
        queries, keys, values = self.Wqkv(x).unflatten(-1, (3, *self.qk_bias.shape[2:])).unbind(-3)
        queries, keys = context.rotate(queries + self.qk_bias[0]), context.rotate(keys + self.qk_bias[1])
        return self.proj(context.attend(slot, queries, keys, values).flatten(-2))


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc, self.proj = linear(width, 2 * inner), linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.fc(x).chunk(2, -1)
        return self.proj(F.silu(gate) * up)


class Layer(nn.Module):
    """Unlike Ouro's, the second norm of each branch wraps the sum."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        width = config.n_embd
        self.attn, self.mlp = Attention(width, config.n_heads), MLP(width, config.intermediate_size)
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = (
            RMSNorm(width, config.norm_eps) for _ in range(4)
        )

    def forward(self, x: Tensor, context: Context, slot: int) -> Tensor:
        x = self.norm_2(x + self.attn(self.norm_1(x), context, slot))
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class Layers(nn.ModuleList):
    def __init__(self, config: HuginnConfig, count: int) -> None:
        super().__init__(Layer(config) for _ in range(count))

    def forward(self, x: Tensor, context: Context, first_slot: int) -> Tensor:
        for slot, layer in enumerate(self, first_slot):
            x = layer(x, context, slot)
        return x


class Parts(nn.Module):
    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.wte = embedding(config.vocab_size, config.n_embd)
        self.prelude = Layers(config, config.n_layers_in_prelude)
        self.adapter = linear(2 * config.n_embd, config.n_embd)
        self.core_block = Layers(config, config.n_layers_in_recurrent_block)
        self.coda = Layers(config, config.n_layers_in_coda)
        self.ln_f = RMSNorm(config.n_embd, config.norm_eps)


class Huginn(Network):
    """The state is [s, e], side by side as the adapter takes them. s_0 is zero unless there is a seed."""

    config_class, options = HuginnConfig, ("loops", "seed")
    config: HuginnConfig

    def __init__(self, config: HuginnConfig, *, loops: int | None = None, seed: int | None = None) -> None:
        super().__init__()
        self.config, self.seed, self.width = config, seed, config.n_embd
        self.transformer = parts = Parts(config)
        self.loops, self.context_length = loops or config.mean_recurrence, config.block_size
        self.entry_shape = (config.n_heads, self.width // config.n_heads)
        self.rotary = Rotary(self.entry_shape[1], config.rope_base, adjacent=True)
        self.slots_per_loop = len(parts.core_block)
        self.prelude_slot = self.loops * self.slots_per_loop
        self.coda_slot = self.prelude_slot + len(parts.prelude)
        self.slots = self.coda_slot + len(parts.coda)
        self.logits_cost = weight_count(parts.coda) / weight_count(parts.adapter, parts.core_block)

    @property
    def embeddings(self) -> Tensor:
        return self.transformer.wte.weight

    def embed(self, ids: Tensor, context: Context) -> Tensor:
        parts = self.transformer
        embedded = parts.prelude(parts.wte(ids) * math.sqrt(self.width), context, self.prelude_slot)
        if self.seed is None:
            return F.pad(embedded, (self.width, 0))
        # Only drafts that will be thrown away lie beyond the context.
        first = self._first_states[context.positions.clamp(max=self.context_length - 1)]
        return torch.cat([first.expand_as(embedded), embedded], -1)

    def loop(self, state: Tensor, loop: int, context: Context) -> Tensor:
        parts = self.transformer
        latent = parts.core_block(parts.adapter(state), context, (loop - 1) * self.slots_per_loop)
        return torch.cat([latent, state[..., self.width :]], -1)

    def hidden(self, state: Tensor) -> Tensor:
        return state[..., : self.width]

    def features(self, state: Tensor, context: Context) -> Tensor:
        parts = self.transformer
        return parts.ln_f(parts.coda(parts.ln_f(self.hidden(state)), context, self.coda_slot))

    def derived(self) -> dict[str, Tensor | None]:
        angles = torch.arange(self.context_length)[:, None] * self.rotary.frequencies
        return {"lm_head.weight": self.embeddings, "freqs_cis": torch.stack([angles.cos(), angles.sin()], -1)}

    @cached_property
    def _first_states(self) -> Tensor:
        """[context, D], normal and cut at 3σ. It depends on the position alone, and so not on the batch."""
        uniform = np.random.default_rng(self.seed).random((self.context_length, self.width), np.float32)
        within = math.erf(3 / math.sqrt(2))
        normal = math.sqrt(2) * ((2 * torch.from_numpy(uniform) - 1) * within).erfinv()
        return (FIRST_STATE_DEVIATION * normal).to(self.embeddings)
