"""Llama as a looped model, in which a "loop" is the layers up to the next exit, as in LayerSkip."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.lm.attention import AttentionBackend, CachedBackend
from haltwise.models.lm.config import DecoderConfig
from haltwise.models.lm.network import MLP, Attention, RMSNorm, Stack, StackNetwork, weight_count
from haltwise.models.lm.products import fast_linear
from haltwise.utils.errors import InputError

DEFAULT_EXITS = 6


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, backend: AttentionBackend, cache_index: int) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), backend, cache_index)
        return x + self.mlp(self.post_attention_layernorm(x))


class Lens(nn.Module):
    """An affine map from an exit's state to what the last layer would give, as in the tuned lens.

    See Belrose et al. 2023, arXiv:2303.08112. It starts as the identity, up to a scale that the final norm
    removes. Its input is normed, so that one learning rate suits every depth.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        x = F.rms_norm(x, x.shape[-1:], eps=1e-6)
        return x + fast_linear(x, self.weight) + self.bias


class Llama(StackNetwork):
    """The Llama network. All its exits share the model's final norm and head.

    With `lenses`, one for each exit but the last, the state is [the residual stream, its lens's output].
    """

    config_class = DecoderConfig
    options = ("exits",)
    is_looped = False

    def __init__(self, config: DecoderConfig, *, exits: Sequence[int] | None = None) -> None:
        self.layers = [Layer(config) for _ in range(config.num_hidden_layers)]
        super().__init__(config, Stack(config, self.layers))
        self.exits = _exit_layers(exits, len(self.layers))
        self.spans = [range(*ends) for ends in pairwise((0, *self.exits))]
        self.loops = len(self.exits)
        self.cache_layers = len(self.layers)
        self.width = config.hidden_size
        self.lenses = nn.ModuleList()

    def new_lenses(self) -> nn.ModuleList:
        return nn.ModuleList(Lens(self.width) for _ in self.exits[:-1])

    @property
    def depths(self) -> tuple[int, ...]:
        return self.exits

    @property
    def loop_weights(self) -> float:
        later = self.spans[1:] or self.spans
        return weight_count(self.layers[0]) * sum(map(len, later)) / len(later)

    def embed(self, ids: Tensor, backend: AttentionBackend) -> Tensor:
        embedded = super().embed(ids, backend)
        return torch.cat([embedded, embedded], -1) if self.lenses else embedded

    def loop(self, state: Tensor, loop: int, backend: AttentionBackend) -> Tensor:
        x = state[..., : self.width]
        for cache_index in self.spans[loop - 1]:
            x = self.layers[cache_index](x, backend, cache_index)
        if not self.lenses:
            return x
        return torch.cat([x, x if loop == self.loops else self.lenses[loop - 1](x)], -1)

    def hidden(self, state: Tensor) -> Tensor:
        return self.model.norm(state[..., -self.width :])

    def fill_skipped_kv(self, state: Tensor, loop: int, backend: CachedBackend) -> None:
        """Project the exit state to each skipped layer's keys and values, since no weights are shared."""
        for cache_index in self.spans[loop - 1]:
            layer = self.layers[cache_index]
            normed = layer.input_layernorm(state[..., : self.width])
            backend.write_kv(cache_index, *layer.self_attn.keys_and_values(normed, backend))

    def work(self, depth: int) -> float:
        return self.exits[depth - 1] * self.loops / self.cache_layers

    def cost(self, depth: int) -> float:
        layer = self.layers[0]
        work = self.work(depth)
        skipping = weight_count(layer.self_attn.k_proj, layer.self_attn.v_proj) / weight_count(layer)
        return work + skipping * (self.loops - work)


def _exit_layers(exits: Sequence[int] | None, layers: int) -> tuple[int, ...]:
    """Return the layers, counted from 1, after which a row may exit. They include the last layer."""
    if exits is None:
        return tuple(sorted({-(-layers * part // DEFAULT_EXITS) for part in range(1, DEFAULT_EXITS + 1)}))
    listed = list(exits) if hasattr(exits, "__iter__") else [None]
    if not all(isinstance(layer, Integral) and 1 <= int(layer) <= layers for layer in listed):
        raise InputError(f"exits must be a list of layer numbers from 1 to {layers}, not {exits!r:.80}")
    return tuple(sorted({*map(int, exits), layers}))
