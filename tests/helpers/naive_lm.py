"""Slow, plain decoders: the fast ones must do exactly what these do."""

import torch
from helpers.tiny_lm import all_logits

from haltwise.core.policy import live_readout
from haltwise.core.readouts import SignalTracker, should_stop
from haltwise.models.lm.attention import Rotation
from haltwise.models.lm.llama import Llama


def uncached(model, prompt, count):
    """Greedy tokens, each from a whole pass over the text so far."""
    ids = model._tokenizer.encode([prompt])[0].tolist()
    for _ in range(count):
        ids.append(int(all_logits(model._network, ids)[-1, -1].argmax()))
    return ids[-count:]


class OneByOne:
    """Decodes one token at a time. An exit fills no cache: missing keys and values are made when read."""

    def __init__(self, network):
        self.network, self.tokens = network, []  # each token's KV by cache index, and its exit state

    @torch.no_grad()
    def feed(self, token, policy=None):
        network, readout = self.network, policy and live_readout(policy)
        self.positions = torch.tensor([[len(self.tokens)]])
        self.rotate = Rotation(network.rotary, self.positions, torch.float32)
        self.tokens.append(own := {"rotate": self.rotate})
        state, tracker = network.embed(torch.tensor([[token]]), self), readout and SignalTracker(readout)
        for depth in range(1, ((policy and policy.max_depth) or network.loops) + 1):
            state = network.loop(state, depth, self)
            own |= {"depth": depth, "state": state}
            seen = {
                "logits": network.head(network.features(state, self))[0],
                "hidden": network.hidden(state)[0],
            }
            if network.has_gate:
                seen["gate_logits"] = network.gate(seen["hidden"])
            signal = tracker and tracker.update(seen)
            if signal is not None and should_stop(signal, readout.stops, policy.threshold):
                break
        return seen["logits"][0], depth

    def attend(self, cache_index, queries, keys, values, window=None):
        self.tokens[-1][cache_index] = (keys, values)
        cached = zip(
            *(self.cached_kv(token, cache_index) for token in self.tokens[-(window or 0) :]), strict=True
        )
        repeats = queries.shape[2] // keys.shape[2]
        keys, values = (torch.cat(part, 1)[0].repeat_interleave(repeats, 1) for part in cached)
        weights = (torch.einsum("hd,shd->hs", queries[0, 0], keys) / keys.shape[-1] ** 0.5).softmax(-1)
        return torch.einsum("hs,shd->hd", weights, values)[None, None]

    def cached_kv(self, token, cache_index):
        if cache_index in token:
            return token[cache_index]
        if isinstance(self.network, Llama):
            layer = self.network.model.layers[cache_index]
            x, attention = layer.input_layernorm(token["state"][..., : self.network.width]), layer.self_attn
            shape = (1, 1, *self.network.kv_shape)
            return token["rotate"](attention.k_proj(x).view(shape)), attention.v_proj(x).view(shape)
        layers = self.network.layers_per_loop
        return token[(token["depth"] - 1) * layers + cache_index % layers]


def with_exits(model, prompt, count, policy):
    """Greedy tokens and their depths."""
    decoder = OneByOne(model._network)
    *_, (logits, depth) = map(decoder.feed, model._tokenizer.encode([prompt])[0].tolist())
    ids, depths = [int(logits.argmax())], [depth]
    while len(ids) < count:
        logits, depth = decoder.feed(ids[-1], policy)
        ids, depths = [*ids, int(logits.argmax())], [*depths, depth]
    return ids, depths
