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

from haltwise.models.hub import Config, Count
from haltwise.models.lm.attention import AttentionBackend, Rotary
from haltwise.models.lm.network import Network, RMSNorm, embedding, run_layers, weight_count
from haltwise.models.lm.products import Linear

FIRST_STATE_STD = math.sqrt(2 / 5)


class HuginnConfig(Config):
    # Training settings, and sizes that follow from the others and are checked in the tensors' shapes.
    ignored_keys = (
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
            raise ValueError("RoPE needs heads of even size, so n_embd must be a multiple of 2 * n_heads")
        return self

    @classmethod
    def standardise(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {"n_heads" if key == "num_attention_heads" else key: value for key, value in stored.items()}


class Attention(nn.Module):
    """Self-attention with one fused projection, and a bias on queries and keys before RoPE."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.Wqkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)
        self.qk_bias = nn.Parameter(torch.zeros(2, 1, heads, width // heads))

    def forward(self, x: Tensor, backend: AttentionBackend, cache_index: int) -> Tensor:
        queries, keys, values = self.Wqkv(x).unflatten(-1, (3, *self.qk_bias.shape[2:])).unbind(-3)
        queries, keys = backend.rotate(queries + self.qk_bias[0]), backend.rotate(keys + self.qk_bias[1])
        return self.proj(backend.attend(cache_index, queries, keys, values).flatten(-2))


class MLP(nn.Module):
    def __init__(self, width: int, mlp_dim: int) -> None:
        super().__init__()
        self.fc = Linear(width, 2 * mlp_dim)
        self.proj = Linear(mlp_dim, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.fc(x).chunk(2, -1)
        return self.proj(F.silu(gate) * up)


class Layer(nn.Module):
    """A decoder layer in which, unlike in Ouro, each branch's second norm follows the residual sum."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        width = config.n_embd
        self.attn = Attention(width, config.n_heads)
        self.mlp = MLP(width, config.intermediate_size)
        norms = (RMSNorm(width, config.norm_eps) for _ in range(4))
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = norms

    def forward(self, x: Tensor, backend: AttentionBackend, cache_index: int) -> Tensor:
        x = self.norm_2(x + self.attn(self.norm_1(x), backend, cache_index))
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class Layers(nn.ModuleList):
    def __init__(self, config: HuginnConfig, count: int) -> None:
        super().__init__(Layer(config) for _ in range(count))

    def forward(self, x: Tensor, backend: AttentionBackend, first_cache_index: int) -> Tensor:
        return run_layers(self, x, backend, first_cache_index)


class Parts(nn.Module):
    """The submodule that Huginn's checkpoints call `transformer`."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.wte = embedding(config.vocab_size, config.n_embd)
        self.prelude = Layers(config, config.n_layers_in_prelude)
        self.adapter = Linear(2 * config.n_embd, config.n_embd)
        self.core_block = Layers(config, config.n_layers_in_recurrent_block)
        self.coda = Layers(config, config.n_layers_in_coda)
        self.ln_f = RMSNorm(config.n_embd, config.norm_eps)


class Huginn(Network):
    """The Huginn network. Its state is [s, e], as the adapter takes it. Without a seed, s_0 is zero."""

    config_class = HuginnConfig
    options = ("loops", "seed")
    config: HuginnConfig

    def __init__(self, config: HuginnConfig, *, loops: int | None = None, seed: int | None = None) -> None:
        super().__init__()
        self.config = config
        self.seed = seed
        self.width = config.n_embd
        self.transformer = parts = Parts(config)
        self.loops = loops or config.mean_recurrence
        self.context_length = config.block_size
        self.kv_shape = (config.n_heads, self.width // config.n_heads)
        self.rotary = Rotary(self.kv_shape[1], config.rope_base, adjacent=True)
        self.layers_per_loop = len(parts.core_block)
        self.prelude_index = self.loops * self.layers_per_loop
        self.coda_index = self.prelude_index + len(parts.prelude)
        self.cache_layers = self.coda_index + len(parts.coda)
        self.embed_cost = weight_count(parts.prelude) / self.loop_weights
        self.logits_cost = weight_count(parts.coda) / self.loop_weights

    @property
    def embeddings(self) -> Tensor:
        return self.transformer.wte.weight

    @property
    def loop_weights(self) -> float:
        return weight_count(self.transformer.adapter, self.transformer.core_block)

    def embed(self, ids: Tensor, backend: AttentionBackend) -> Tensor:
        parts = self.transformer
        embedded = parts.prelude(parts.wte(ids) * math.sqrt(self.width), backend, self.prelude_index)
        if self.seed is None:
            return F.pad(embedded, (self.width, 0))
        return torch.cat([self._first_states[backend.positions].expand_as(embedded), embedded], -1)

    def loop(self, state: Tensor, loop: int, backend: AttentionBackend) -> Tensor:
        parts = self.transformer
        latent = parts.core_block(parts.adapter(state), backend, (loop - 1) * self.layers_per_loop)
        return torch.cat([latent, state[..., self.width :]], -1)

    def hidden(self, state: Tensor) -> Tensor:
        return state[..., : self.width]

    def features(self, state: Tensor, backend: AttentionBackend) -> Tensor:
        parts = self.transformer
        return parts.ln_f(parts.coda(parts.ln_f(self.hidden(state)), backend, self.coda_index))

    def optional_tensors(self) -> dict[str, Tensor | None]:
        angles = torch.arange(self.context_length)[:, None] * self.rotary.frequencies
        return {"lm_head.weight": self.embeddings, "freqs_cis": torch.stack([angles.cos(), angles.sin()], -1)}

    @cached_property
    def _first_states(self) -> Tensor:
        """The random s_0 [context, D], a normal truncated at 3σ. It is drawn by position, not by batch."""
        uniform = np.random.default_rng(self.seed).random((self.context_length, self.width), np.float32)
        within = math.erf(3 / math.sqrt(2))
        normal = math.sqrt(2) * ((2 * torch.from_numpy(uniform) - 1) * within).erfinv()
        return (FIRST_STATE_STD * normal).to(self.embeddings)
