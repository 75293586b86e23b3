"""The graph of the encoders that haltwise runs itself. It mirrors `models.encoder.network`.

It is built by hand, which makes it faster than a traced one in two ways. Tokens are packed as [tokens, D], so
that padding costs no matrix products. And the last layer computes only the token that the classifier reads.
"""

from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from haltwise.core.readouts import Observation
from haltwise.inference.export.builder import FLOAT, INT64, Builder, Value, Values
from haltwise.inference.export.graph import GraphModel
from haltwise.inference.export.quantise import lookup, product
from haltwise.inference.export.texts import TextFront, in_chunks
from haltwise.inference.inputs.texts import TextInputs
from haltwise.models.encoder.network import Encoder, Layer


class _Packing(NamedTuple):
    """Where each text's tokens lie among the packed ones, for n texts padded to the longest, L."""

    starts: Value  # [n]
    mask: Value  # [n, L]
    tokens: Value  # [n, L]: the packed token at each place; padding repeats the last
    places: Value  # [tokens]: each packed token's place among the n * L


class EncoderGraph(GraphModel):
    """Its state is the texts' lengths, those of the pairs' first texts, the tokens' states and a summary."""

    def __init__(self, network: Encoder, inputs: TextInputs, example: Observation) -> None:
        self.network = network
        self.loops = network.loops
        self.example = example
        self.reads = network.task.reads
        self.has_any_length = self.reads == "tokens"
        self.front = TextFront(inputs, has_types=network.config.type_vocab_size > 1)
        self.inputs = self.front.inputs

    def start(self, g: Builder) -> tuple[Values, Value]:
        embeddings = self.network.embeddings
        texts = self.front.texts(g)
        real = g.Cast(texts.is_real, to=INT64)
        if (padding := embeddings.padding_id) is None:
            positions = g.CumSum(real, 1, exclusive=1)
        else:
            counts = g.Mul(real, g.Cast(g.Not(g.Equal(texts.ids, padding)), to=INT64))
            positions = g.Add(g.Mul(g.CumSum(counts, 1), counts), padding)
        tables = {embeddings.words: texts.ids, embeddings.positions: positions, embeddings.types: texts.types}
        kept = g.Reshape(texts.is_real, [-1])
        parts = [
            lookup(g, each.weight.numpy(), g.Compress(ids, kept)) for each, ids in tables.items() if each
        ]
        x = _apply(g, embeddings.projection, _apply(g, embeddings.norm, g.Sum(*parts)))
        splits = texts.lengths
        if self.reads == "pair":
            separators = g.GatherElements(texts.ids, g.Unsqueeze(g.Sub(texts.lengths, 1), [1]), axis=1)
            splits = g.Add(g.ArgMax(g.Cast(g.Equal(texts.ids, separators), to=FLOAT), axis=1, keepdims=0), 1)
        return [texts.lengths, splits, x], texts.order

    def step(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> Values:
        lengths, splits, packed, *_ = state
        offsets = g.Concat([0], g.CumSum(lengths, 0), axis=0)
        *earlier, last = (self._layer_at(index) for index in self.network.config.layers_at(depth))

        def chunk(start: Value, stop: Value) -> Values:
            x = g.Slice(packed, g.Gather(offsets, start), g.Gather(offsets, stop))
            x = g.Reshape(x, [-1, self.network.width])  # so that ONNX Runtime knows its shape
            own = g.Slice(lengths, start, stop)
            for layer in earlier:
                x = _layer(g, layer, x, own)
            if self._is_cut_short(depth, fields):
                return [_first_tokens(g, last, x, _pack(g, own))] * 2
            x = _layer(g, last, x, own)
            if self.reads == "pair":
                return [x, _pair_summary(g, x, own, g.Slice(splits, start, stop))]
            return [x, _mean(g, x, own)]

        return [lengths, splits, *in_chunks(g, lengths, 2, chunk)]

    def step_key(self, depth: int) -> Hashable:
        return self.network.config.layers_at(depth), self._ends_in_classifier(depth)

    def observe(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> dict[str, Value]:
        network = self.network
        lengths, _, x, summary = state
        head = network.head_at(depth)
        seen = {"hidden": summary}
        if self.reads == "tokens":
            width = g.Gather(g.Shape("input_ids"), 1)
            positions = g.Range(0, width, 1)
            ends = g.Unsqueeze(g.Sub(lengths, 1), [1])
            after_first = g.GreaterOrEqual(positions, g.Cast(g.Greater(ends, 1), to=INT64))
            seen["mask"] = g.And(after_first, g.Less(positions, g.Max(ends, 1)))
            seen["logits"] = g.Gather(_apply(g, head or network.tagger, x), _pack(g, lengths, width).tokens)
        elif head:
            seen["logits"] = _apply(g, head, summary)
        else:
            first = x if self._is_cut_short(depth, fields) else g.Gather(x, g.CumSum(lengths, 0, exclusive=1))
            seen["logits"] = _apply(g, network.classifier, first)
        if network.task.problem_type:
            seen["logits"] = g.Pad(g.Unsqueeze(seen["logits"], [2]), [0, 0, 1, 0, 0, 0])
        if "gate_logits" in fields:
            seen["gate_logits"] = g.Squeeze(_apply(g, network.gate, summary), [1])
        return seen

    def select(self, g: Builder, state: Values, depth: int, rows: Value) -> Values:
        lengths, splits, x, summary = state
        packing = _pack(g, lengths)
        kept = g.Compress(g.Gather(packing.tokens, rows), g.Reshape(g.Gather(packing.mask, rows), [-1]))
        return [g.Gather(lengths, rows), g.Gather(splits, rows), g.Gather(x, kept), summary]  # soon replaced

    def _ends_in_classifier(self, depth: int) -> bool:
        """A looped model's last turn stays like the others, with which it shares its weights."""
        return depth == self.loops and not self.network.head_at(depth) and not self.network.config.is_looped

    def _is_cut_short(self, depth: int, fields: Collection[str]) -> bool:
        """Whether this depth gives only each text's first token."""
        return self._ends_in_classifier(depth) and set(fields) == {"logits"}

    def _layer_at(self, index: int) -> Layer:
        layer = self.network.layers[index]
        assert isinstance(layer, Layer)
        return layer


def _pack(g: Builder, lengths: Value, width: Value | None = None) -> _Packing:
    starts = g.CumSum(lengths, 0, exclusive=1)
    column = g.Unsqueeze(lengths, [1])
    positions = g.Range(0, width or g.Gather(lengths, 0), 1)
    mask = g.Less(positions, column)
    tokens = g.Add(g.Unsqueeze(starts, [1]), g.Min(positions, g.Sub(column, 1)))
    return _Packing(starts, mask, tokens, g.where_true(g.Reshape(mask, [-1])))


def _alone_or_packed(
    g: Builder, lengths: Value, alone: Callable[[], Value], packed: Callable[[_Packing], Value]
) -> Value:
    """One text needs no packing, whose many small nodes would slow it by a tenth."""
    return g.choose(g.Equal(g.Size(lengths), 1), lambda: [alone()], lambda: [packed(_pack(g, lengths))])[0]


def _layer(g: Builder, layer: Layer, x: Value, lengths: Value) -> Value:
    qkv = _linear(g, x, layer.q_proj, layer.k_proj, layer.v_proj)

    def attend(padded: Value, *bias: Value) -> Value:
        parts = g.node("Split", padded, axis=2, num_outputs=3, outputs=3)  # [n, L, D] each
        mixed = g.Attention(*parts, *bias, q_num_heads=layer.heads, kv_num_heads=layer.heads)
        return g.Reshape(mixed, [-1, layer.o_proj.in_features])

    def packed(packing: _Packing) -> Value:
        bias = g.Where(g.Unsqueeze(packing.mask, [1, 2]), 0.0, -np.inf)
        bias = g.Expand(bias, g.Concat(g.Shape(packing.mask, start=1), [1], axis=0))  # [n, 1, L, L]
        return g.Gather(attend(g.Gather(qkv, packing.tokens), bias), packing.places)

    mixed = _alone_or_packed(g, lengths, lambda: attend(g.Unsqueeze(qkv, [0])), packed)
    return _after_attention(g, layer, x, mixed)


def _mean(g: Builder, x: Value, lengths: Value) -> Value:
    def packed(packing: _Packing) -> Value:
        shares = g.Softmax(g.Where(g.Unsqueeze(packing.mask, [1]), 0.0, -np.inf))
        return g.Squeeze(g.MatMul(shares, g.Gather(x, packing.tokens)), [1])

    return _alone_or_packed(g, lengths, lambda: g.ReduceMean(x, [0]), packed)


def _pair_summary(g: Builder, x: Value, lengths: Value, splits: Value) -> Value:
    packing = _pack(g, lengths)
    positions = g.Range(0, g.Gather(lengths, 0), 1)
    in_first = g.Less(positions, g.Unsqueeze(splits, [1]))
    parts = g.And(in_first, g.Equal(positions, 0)), in_first, g.Xor(packing.mask, in_first)
    marks = g.Cast(g.Concat(*(g.Unsqueeze(each, [1]) for each in parts), axis=1), to=FLOAT)  # [n, 3, L]
    shares = g.Div(marks, g.Max(g.ReduceSum(marks, [2]), 1.0))
    return g.Flatten(g.MatMul(shares, g.Gather(x, packing.tokens)))


def _first_tokens(g: Builder, layer: Layer, x: Value, packing: _Packing) -> Value:
    """The layer's output [n, D] for each text's first token.

    With one query, no token needs a key or a value: the query is carried back through the keys' matrix, and
    the values' matrix is applied after the mixing. The keys' bias moves all scores alike, and drops out.
    """
    width = layer.q_proj.in_features
    by_head = layer.heads, width // layer.heads
    keys = layer.k_proj.weight.unflatten(0, by_head) / by_head[1] ** 0.5  # [heads, size, D]
    values = layer.v_proj.weight.unflatten(0, by_head).mT
    swap = {"perm": [1, 0, 2]}
    first = g.Gather(x, packing.starts)
    padded = g.Gather(x, packing.tokens)  # [n, L, D]
    query = g.Transpose(g.Reshape(_linear(g, first, layer.q_proj), [-1, *by_head]), **swap)
    scores = g.MatMul(g.Transpose(g.MatMul(query, keys), **swap), g.Transpose(padded, perm=[0, 2, 1]))
    shares = g.Softmax(g.Where(g.Unsqueeze(packing.mask, [1]), scores, -np.inf))  # [n, heads, L]
    mixed = g.Transpose(g.MatMul(g.Transpose(g.MatMul(shares, padded), **swap), values), **swap)
    return _after_attention(g, layer, first, g.Add(g.Reshape(mixed, [-1, width]), layer.v_proj.bias))


def _after_attention(g: Builder, layer: Layer, x: Value, mixed: Value) -> Value:
    x = _apply(g, layer.attention_norm, g.Add(x, _linear(g, mixed, layer.o_proj)))
    inner = _apply(g, layer.activation, _linear(g, x, layer.up_proj))
    return _apply(g, layer.mlp_norm, g.Add(x, _linear(g, inner, layer.down_proj)))


def _linear(g: Builder, x: Value, *linears: nn.Linear) -> Value:
    """A layer's linear maps side by side, as one matrix product."""
    weight, bias = (torch.cat([getattr(each, name) for each in linears]) for name in ("weight", "bias"))
    return g.Add(product(g, x, weight.T.numpy()), bias)


def _apply(g: Builder, module: nn.Module | None, x: Value) -> Value:
    """A small module, in float32."""
    match module:
        case nn.Sequential():
            for part in module:
                x = _apply(g, part, x)
            return x
        case nn.Linear():
            return g.Gemm(x, module.weight.T, module.bias)
        case nn.LayerNorm():
            return g.LayerNormalization(x, module.weight, module.bias, epsilon=module.eps)
        case nn.GELU():
            return g.Gelu(x, approximate=module.approximate)
    operators: dict[type, str] = {nn.ReLU: "Relu", nn.Tanh: "Tanh", nn.Identity: "Identity"}
    return g.node(operators[type(module)], x)
