"""The looped Transformer with an answer at every token, in which a frozen token costs next to nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.models.tokens import Active, FreezingModel, State, share
from haltwise.models.transformer.network import Layer, LoopedTransformer, apply_rope


class PositionTransformer(FreezingModel):
    """Later tokens still read a frozen one: each layer projects its last state to a key and a value, once."""

    def __init__(self, network: LoopedTransformer) -> None:
        super().__init__()
        self.network = network
        self.layers = network.layers
        self.gate = network.gate
        self.loops = network.settings.loops
        self.classes = network.classes
        matrices = sum(each.numel() for each in network.layers[0].parameters() if each.ndim == 2)
        self.freezing_cost = 2 * network.settings.width**2 / matrices  # of those projections, in loops

    def embed(self, tokens: Tensor) -> State:
        x = self.network.embed(tokens, torch.arange(tokens.shape[1], device=tokens.device))
        caches = {
            f"kv{index}": x.new_zeros(*tokens.shape, 2 * x.shape[2]) for index in range(len(self.layers))
        }
        injected = {"embedded": x.clone()} if self.network.settings.inject else {}
        return {"x": x, "ran": torch.zeros_like(tokens, dtype=torch.bool)} | caches | injected

    def loop(self, state: State, loop: int) -> State:
        running = state["running"]
        is_read = running.flip(1).cumsum(1).flip(1) > 0  # by itself or a later token
        active, frozen = Active(running), Active(state["ran"] & ~running & is_read)
        x, still = (self._input(state, tokens, loop) for tokens in (active, frozen))
        changes = {"ran": running}
        for index, layer in enumerate(self.network.each_layer()):
            queries, kv = self._rotated(layer.project(x), active).tensor_split([x.shape[1]], 1)
            cache = frozen.put(state[f"kv{index}"], self._rotated(_keys_and_values(layer, still), frozen))
            changes[f"kv{index}"] = cache = active.put(cache, kv)
            keys, values = cache.unflatten(2, (2, layer.heads, -1)).unbind(2)
            x = layer.finish(
                x, active.attend(queries.unflatten(1, (layer.heads, -1)), keys, values).flatten(1)
            )
        changes |= self.updated(state, active, self.network.leave_loop(x))
        return changes | {"work": changes["work"] + self.freezing_cost * share(frozen.mask, state)}

    def hidden(self, x: Tensor) -> Tensor:
        return self.network.hidden(x)

    def head(self, x: Tensor) -> Tensor:
        return self.network.head(self.hidden(x))

    def _input(self, state: State, tokens: Active, loop: int) -> Tensor:
        x = tokens.take(state["x"])
        return x + tokens.take(state["embedded"]) if loop > 1 and "embedded" in state else x

    def _rotated(self, projected: Tensor, tokens: Active) -> Tensor:
        """`projected` is qkv [M, 3D], or its last two thirds."""
        table = self.network.rope_cos_sin
        if table is None:
            return projected
        return apply_rope(projected, table[tokens.positions, -projected.shape[1] // 2 :])


def _keys_and_values(layer: Layer, x: Tensor) -> Tensor:
    width = x.shape[1]
    bias = layer.qkv.bias
    return F.linear(layer.attention_norm(x), layer.qkv.weight[width:], None if bias is None else bias[width:])
