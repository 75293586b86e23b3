"""NVIDIA's Dory: input layers, a looped block and output layers, all with states on the unit sphere.

e = norm(input(embedding)), s_t = block(norm(s_{t-1}) + e), logits = head(norm(output(s_t))). The layers are
those of the normalised GPT (Loshchilov et al. 2024, arXiv:2410.01131), whose learned scales are stored
multiplied by `initializer_range`.
"""

import re
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from haltwise.models.hub import Config, Count
from haltwise.models.lm.attention import AttentionBackend, Rotary
from haltwise.models.lm.network import Network, embedding, run_layers, weight_count
from haltwise.models.lm.products import Linear, fast_linear
from haltwise.utils.config import Settings

LayerType = Literal["full_attention", "sliding_attention"]

RELEASED_LOOPS = 4  # the released model runs with 1 to 4, whatever its config's number is
_LAYER_COUNTS = {
    "num_hidden_layers": 36,
    "n_input_layers": 8,
    "n_output_layers": 8,
    "n_recurrent_layers": None,
}
# The released weights number the attention and the MLP of a layer as two blocks.
_BLOCK = re.compile(r"layers\.(\d+)\.(mixer|attn_alpha|mlp_alpha)\b")
_RENAMED = {"backbone": "model", "embeddings": "embed_tokens", "g_proj": "gate_proj"}


class Rope(Settings):
    rope_type: Literal["default"] = "default"
    rope_theta: PositiveFloat


class DoryConfig(Config):
    """The options of Dory's config.json, with transformers' defaults. A layer is attention with its MLP."""

    vocab_size: PositiveInt = 131_072
    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 7168
    num_hidden_layers: Count = 36
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt = 4
    head_dim: int = Field(256, gt=0, multiple_of=2)
    max_position_embeddings: PositiveInt = 8192
    initializer_range: PositiveFloat = 0.0177
    ngpt_alpha_init: float = 0.05
    tie_word_embeddings: bool = False
    sliding_window: PositiveInt = 1024
    layer_types: tuple[LayerType, ...] | None = None
    rope_parameters: dict[LayerType, Rope] | None = None
    n_input_layers: NonNegativeInt = 8
    n_recurrent_layers: Count | None = None
    n_output_layers: NonNegativeInt = 8
    n_recurrent_loops: Count = 2
    recurrent_kv_cache_mode: Literal["per_loop"] = "per_loop"
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @property
    def looped_layers(self) -> range:
        return range(self.n_input_layers, self.num_hidden_layers - self.n_output_layers)

    def window(self, layer: int) -> int | None:
        is_full = self.layer_types[layer] == "full_attention" if self.layer_types else layer % 4 == 3
        return None if is_full else self.sliding_window

    def rotary(self, kind: LayerType) -> Rotary:
        given = (self.rope_parameters or {}).get(kind)
        return Rotary(self.head_dim, given.rope_theta if given else 1e7 if kind == "full_attention" else 1e4)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if not self.looped_layers or self.n_recurrent_layers not in (None, len(self.looped_layers)):
            raise ValueError("the input, recurrent and output layers must add up to num_hidden_layers")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        return self

    @classmethod
    def standardise(cls, stored: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(kinds := stored.get("layer_types"), list) or "mlp" not in kinds:
            return stored
        counts = {key: stored.get(key, default) for key, default in _LAYER_COUNTS.items()}
        halved = {key: count // 2 for key, count in counts.items() if isinstance(count, int)}
        return stored | halved | {"layer_types": kinds[::2]}


def l2_norm(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _scales(size: int) -> nn.Parameter:
    return nn.Parameter(torch.ones(size))


class Attention(nn.Module):
    """Self-attention on queries and keys of length 1, with a gate on its output."""

    def __init__(self, config: DoryConfig, window: int | None) -> None:
        super().__init__()
        width = config.hidden_size
        size = config.head_dim
        inner = config.num_attention_heads * size
        shared = config.num_key_value_heads * size
        self.heads = (-1, size)
        self.window = window
        self.q_proj = Linear(width, inner)
        self.gate_proj = Linear(width, inner)
        self.k_proj = Linear(width, shared)
        self.v_proj = Linear(width, shared)
        self.o_proj = Linear(inner, width)
        self.sqk = _scales(inner)
        self.sqk_unit = size**0.5 / config.initializer_range
        self.s_gate = _scales(inner)
        self.s_gate_unit = width**0.25 / config.initializer_range

    def forward(self, x: Tensor, backend: AttentionBackend, cache_index: int) -> Tensor:
        rotate = (self.window and backend.rotate.local) or backend.rotate
        projections = self.q_proj, self.k_proj, self.v_proj
        queries, keys, values = (project(x).unflatten(-1, self.heads) for project in projections)
        queries = rotate(l2_norm(queries)) * (self.sqk * self.sqk_unit).square().view(self.heads)
        attended = backend.attend(cache_index, queries, rotate(l2_norm(keys)), values, self.window)
        gate = (self.gate_proj(x) * (self.s_gate * self.s_gate_unit).square()).sigmoid()
        return self.o_proj(l2_norm(attended.flatten(-2) * gate))


class MLP(nn.Module):
    def __init__(self, config: DoryConfig) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.intermediate_size
        self.gate_proj = Linear(width, inner)
        self.up_proj = Linear(width, inner)
        self.down_proj = Linear(inner, width)
        self.suv_gate = _scales(inner)
        self.suv_up = _scales(inner)
        self.unit = width**0.5

    def forward(self, x: Tensor) -> Tensor:
        gate = F.silu(self.gate_proj(x) * (self.suv_gate * self.unit))
        return self.down_proj(l2_norm(gate * self.up_proj(x) * (self.suv_up * self.unit)))


class Layer(nn.Module):
    """A decoder layer in which each branch moves the state a learned part of the way to its output."""

    def __init__(self, config: DoryConfig, index: int) -> None:
        super().__init__()
        self.self_attn = Attention(config, config.window(index))
        self.mlp = MLP(config)
        self.lambda_1 = _scales(config.hidden_size)
        self.lambda_2 = _scales(config.hidden_size)
        self.unit = config.ngpt_alpha_init / config.initializer_range

    def forward(self, x: Tensor, backend: AttentionBackend, cache_index: int) -> Tensor:
        x = l2_norm(x)
        x = l2_norm(
            x.lerp(l2_norm(self.self_attn(x, backend, cache_index)), (self.lambda_1 * self.unit).abs())
        )
        return x.lerp(l2_norm(self.mlp(x)), (self.lambda_2 * self.unit).abs())


class Parts(nn.Module):
    """The submodule that transformers calls `model`."""

    def __init__(self, config: DoryConfig) -> None:
        super().__init__()
        self.embed_tokens = embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))


class Head(nn.Module):
    """The output weights, unless they are the embeddings, and a scale for each token's logit."""

    def __init__(self, config: DoryConfig) -> None:
        super().__init__()
        shape = config.vocab_size, config.hidden_size
        self.weight = None if config.tie_word_embeddings else nn.Parameter(torch.zeros(shape))
        self.logit_scale = _scales(config.vocab_size)


class Dory(Network):
    """The Dory network. Its state is [s, e]."""

    config_class = DoryConfig
    options = ("loops",)
    config: DoryConfig

    def __init__(self, config: DoryConfig, *, loops: int | None = None) -> None:
        super().__init__()
        self.config = config
        self.width = config.hidden_size
        self.model = Parts(config)
        self.lm_head = Head(config)
        self.loops = loops or config.n_recurrent_loops
        self.context_length = config.max_position_embeddings
        self.kv_shape = (config.num_key_value_heads, config.head_dim)
        self.rotary = config.rotary("full_attention")
        self.rotary.local = config.rotary("sliding_attention")
        layers = list(self.model.layers)
        looped = config.looped_layers
        self.inputs = layers[: looped.start]
        self.outputs = layers[looped.stop :]
        self.block = layers[looped.start : looped.stop]
        self.layers_per_loop = len(looped)
        self.input_index = self.loops * self.layers_per_loop
        self.output_index = self.input_index + len(self.inputs)
        self.cache_layers = self.output_index + len(self.outputs)
        self.embed_cost = len(self.inputs) / len(looped)
        self.logits_cost = len(self.outputs) / len(looped)

    @property
    def embeddings(self) -> Tensor:
        return self.model.embed_tokens.weight

    @property
    def trained_loops(self) -> int:
        return max(self.loops, RELEASED_LOOPS)

    @property
    def loop_weights(self) -> float:
        return weight_count(*self.block)

    def embed(self, ids: Tensor, backend: AttentionBackend) -> Tensor:
        x = run_layers(self.inputs, self.model.embed_tokens(ids), backend, self.input_index)
        return torch.cat([x, l2_norm(x)], -1)

    def loop(self, state: Tensor, loop: int, backend: AttentionBackend) -> Tensor:
        x, embedded = state.split(self.width, -1)
        x = run_layers(self.block, l2_norm(x) + embedded, backend, (loop - 1) * self.layers_per_loop)
        return torch.cat([x, embedded], -1)

    def hidden(self, state: Tensor) -> Tensor:
        return state[..., : self.width]

    def features(self, state: Tensor, backend: AttentionBackend) -> Tensor:
        return l2_norm(run_layers(self.outputs, self.hidden(state), backend, self.output_index))

    def head(self, features: Tensor) -> Tensor:
        weight = self.lm_head.weight
        scale = self.lm_head.logit_scale.float() / self.config.initializer_range
        return fast_linear(features, self.embeddings if weight is None else weight).float() * scale

    def tensor_name(self, stored: str) -> str:
        def as_layer(found: re.Match[str]) -> str:
            layer, is_mlp = divmod(int(found[1]), 2)
            names = {
                "attn_alpha": "lambda_1",
                "mlp_alpha": "lambda_2",
                "mixer": "mlp" if is_mlp else "self_attn",
            }
            return f"layers.{layer}.{names[found[2]]}"

        return ".".join(_RENAMED.get(part, part) for part in _BLOCK.sub(as_layer, stored).split("."))

    def optional_tensors(self) -> dict[str, Tensor | None]:
        return {"lm_head.weight": self.embeddings} if self.lm_head.weight is None else {}
