"""Llama, read as a looped model: each "loop" is the layers up to the next exit, as in LayerSkip."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

from torch import Tensor, nn

from haltwise.models.lm.attention import CachedContext, Context
from haltwise.models.lm.config import DecoderConfig
from haltwise.models.lm.network import MLP, Attention, RMSNorm, Stack, StackNetwork, weight_count
from haltwise.utils.errors import InputError

DEFAULT_EXITS = 6


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config), MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, context: Context, slot: int) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, slot)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(StackNetwork):
    """Every exit goes through the model's one final norm and head."""

    config_class, options = DecoderConfig, ("exits",)

    def __init__(self, config: DecoderConfig, *, exits: Sequence[int] | None = None) -> None:
        self.layers = [Layer(config) for _ in range(config.num_hidden_layers)]
        super().__init__(config, Stack(config, self.layers))
        self.exits = _exits(exits, len(self.layers))
        self.spans = [range(*ends) for ends in pairwise((0, *self.exits))]
        self.loops, self.slots = len(self.exits), len(self.layers)

    @property
    def depths(self) -> tuple[int, ...]:
        return self.exits

    def loop(self, state: Tensor, loop: int, context: Context) -> Tensor:
        for slot in self.spans[loop - 1]:
            state = self.layers[slot](state, context, slot)
        return state

    def hidden(self, state: Tensor) -> Tensor:
        return self.model.norm(state)

    def skip(self, state: Tensor, loop: int, context: CachedContext) -> None:
        """Layers share no weights, so the exit state goes through each skipped layer's own K and V."""
        for slot in range(self.exits[loop - 1], self.slots):
            layer = self.layers[slot]
            context.write(slot, *layer.self_attn.entries(layer.input_layernorm(state), context))

    def work(self, depth: int) -> float:
        return self.exits[depth - 1] * self.loops / self.slots

    def cost(self, depth: int) -> float:
        layer, work = self.layers[0], self.work(depth)
        skipping = weight_count(layer.self_attn.k_proj, layer.self_attn.v_proj) / weight_count(layer)
        return work + skipping * (self.loops - work)


def _exits(exits: Sequence[int] | None, layers: int) -> tuple[int, ...]:
    """The numbers of the layers, from 1, after which a row may exit. The last layer is always one."""
    if exits is None:
        return tuple(sorted({-(-layers * part // DEFAULT_EXITS) for part in range(1, DEFAULT_EXITS + 1)}))
    listed = list(exits) if hasattr(exits, "__iter__") else [None]
    if not all(isinstance(layer, Integral) and 1 <= int(layer) <= layers for layer in listed):
        raise InputError(f"exits must be a list of layer numbers from 1 to {layers}, not {exits!r:.80}")
    return tuple(sorted({*map(int, exits), layers}))
