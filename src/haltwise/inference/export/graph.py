"""An encoder as a standard ONNX graph that exits early by itself.

It mirrors `models.encoder.network`, with tokens packed as [tokens, D]. Each depth takes only the rows that go
on. Where depths have their own weights, each is inside an `If` in the one before. A looped model's depths
stay in one graph, and run on empty tensors once all rows have exited, because ONNX Runtime shares packed
weights only within a graph.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from haltwise.core.act import mix
from haltwise.core.readouts import Readout, SignalTracker
from haltwise.inference.engine import LivePolicy
from haltwise.inference.export.builder import (
    FLOAT,
    INT64,
    Builder,
    Signature,
    Value,
    quietly,
    trace,
    with_local_weights,
)
from haltwise.inference.export.runner import PAST_CAP, THRESHOLD
from haltwise.models.encoder.checkpoint import EncoderCheckpoint
from haltwise.models.encoder.network import Layer
from haltwise.utils.errors import InputError

INPUTS: Signature = {"input_ids": (INT64, ["N", "L"]), "attention_mask": (INT64, ["N", "L"])}
MOST_DEPTHS = 30  # protobuf reads messages that are nested 100 deep, and each depth takes three


def exit_graph(checkpoint: EncoderCheckpoint, policy: LivePolicy, *, int8: bool = False) -> onnx.ModelProto:
    """The graph that gives each row's `logits` [N, C] and `depth` [N] under a policy."""
    if checkpoint.network.loops > MOST_DEPTHS:
        raise InputError(f"a model of over {MOST_DEPTHS} loops or layers cannot be exported")
    encoder = _Encoder(checkpoint, int8)
    results = _Exits(encoder, policy).from_depth(1, encoder.start(), ())
    return encoder.model({"logits": (FLOAT, ["N", encoder.classes]), "depth": (INT64, ["N"])}, results)


def recording_graph(checkpoint: EncoderCheckpoint, *, int8: bool = False) -> onnx.ModelProto:
    """The same arithmetic without exits, which gives `logits` [N, T, C] and `hidden` [N, T, D]."""
    encoder, depths = _Encoder(checkpoint, int8), []
    g, state = encoder.g, encoder.start()
    for depth in range(1, encoder.network.loops + 1):
        state = encoder.step(state, depth)
        depths.append([g.Unsqueeze(each, [1]) for each in encoder.observe(state, depth)])
    results = [g.Concat(*field, axis=1) for field in zip(*depths, strict=True)]
    return encoder.model({"logits": (FLOAT, ["N", "T", "C"]), "hidden": (FLOAT, ["N", "T", "D"])}, results)


class _Packing(NamedTuple):
    """Where each text's tokens lie among the packed ones, for n texts padded to the longest, L."""

    lengths: Value  # [n]
    starts: Value  # [n]
    mask: Value  # [n, L]
    tokens: Value  # [n, L]: the packed token at each place; padding repeats the last
    places: Value  # [tokens]: each packed token's place among the n * L
    bias: Value  # [n, 1, 1, L]: -inf for padding
    shares: Value  # [n, 1, L]: each token's weight in its text's mean


class _State(NamedTuple):
    x: Value  # [tokens, D]
    packing: _Packing
    act: Sequence[Value] = ()  # for a model that was trained with ACT, the three results of `mix`


class _Encoder:
    """The four methods of a `LoopedModel`, each of which adds its nodes to the graph."""

    def __init__(self, checkpoint: EncoderCheckpoint, int8: bool) -> None:
        assert checkpoint.exits
        self.g, self.network, self.int8 = Builder(), checkpoint.network, int8
        self.classes, self.takes_pairs = len(checkpoint.exits.class_names), checkpoint.exits.takes_pairs
        self.tokenizer, self.products = checkpoint.tokenizer, list[Value]()  # the layers' matrix products
        self.mix = self._trace_mix() if checkpoint.exits.act else None

    def start(self) -> _State:
        g, embeddings = self.g, self.network.embeddings
        is_real = g.Greater("attention_mask", 0)
        real = g.Cast(is_real, to=INT64)
        packed = lambda padded: g.Compress(padded, g.Reshape(is_real, [-1]))  # noqa: E731
        if (padding := embeddings.padding_id) is None:
            positions = g.CumSum(real, 1, exclusive=1)
        else:
            counts = g.Mul(real, g.Cast(g.Not(g.Equal("input_ids", padding)), to=INT64))
            positions = g.Add(g.Mul(g.CumSum(counts, 1), counts), padding)
        x = g.Gather(embeddings.words.weight, packed("input_ids"))
        x = g.Add(x, g.Gather(embeddings.positions.weight, packed(positions)))
        if embeddings.types is not None and (separator := self._separator()) is not None:
            passed = g.CumSum(g.Cast(g.Equal("input_ids", separator), to=INT64), 1, exclusive=1)
            types = g.Min(packed(passed), min(1, embeddings.types.num_embeddings - 1))
            x = g.Add(x, g.Gather(embeddings.types.weight, types))
        elif embeddings.types is not None:
            x = g.Add(x, embeddings.types.weight[0])
        x = self.apply(embeddings.projection, self.apply(embeddings.norm, x))
        return _State(x, self.pack(g.ReduceSum(real, [1], keepdims=0)))

    def pack(self, lengths: Value) -> _Packing:
        g = self.g
        starts, column = g.CumSum(lengths, 0, exclusive=1), g.Unsqueeze(lengths, [1])
        positions = g.Range(0, g.ReduceMax(lengths, keepdims=0), 1)
        mask = g.Less(positions, column)
        tokens = g.Add(g.Unsqueeze(starts, [1]), g.Min(positions, g.Sub(column, 1)))
        places = g.Reshape(g.NonZero(g.Reshape(mask, [-1])), [-1])
        bias = g.Where(g.Unsqueeze(mask, [1]), 0.0, -np.inf)
        return _Packing(lengths, starts, mask, tokens, places, g.Unsqueeze(bias, [1]), g.Softmax(bias))

    def select(self, state: _State, rows: Value) -> _State:
        g, (x, packing, act) = self.g, state
        kept = g.Compress(g.Gather(packing.tokens, rows), g.Reshape(g.Gather(packing.mask, rows), [-1]))
        packing = self.pack(g.Gather(packing.lengths, rows))
        return _State(g.Gather(x, kept), packing, [g.Gather(each, rows) for each in act])

    def step(self, state: _State, depth: int) -> _State:
        g, (x, packing, act) = self.g, state
        for index in self.network.config.layers_at(depth):
            layer = self.network.layers[index]
            assert isinstance(layer, Layer)
            x = self.apply(
                layer.attention_norm, g.Add(x, self._product(self._attend(layer, x, packing), layer.o_proj))
            )
            inner = self.apply(layer.activation, self._product(x, layer.up_proj))
            x = self.apply(layer.mlp_norm, g.Add(x, self._product(inner, layer.down_proj)))
        if self.mix:
            logits, hidden = self.observe(_State(x, packing), depth)
            before = act[1:] or (g.Expand(0.0, g.Shape(logits)), g.Expand(1.0, g.Shape(packing.lengths)))
            act = g.call(self.mix, logits, hidden, *before)
        return _State(x, packing, act)

    def observe(self, state: _State, depth: int) -> tuple[Value, Value]:
        """The logits and the mean hidden state."""
        g, network, (x, packing, act) = self.g, self.network, state
        hidden = g.Squeeze(g.MatMul(packing.shares, g.Gather(x, packing.tokens)), [1])
        if act:
            return act[0], hidden
        if network.classifier and (depth == network.loops or not network.heads):
            return self.apply(network.classifier, g.Gather(x, packing.starts)), hidden
        return self.apply(network.heads[min(depth, len(network.heads)) - 1], hidden), hidden

    def apply(self, module: nn.Module, x: Value) -> Value:
        g = self.g
        match module:
            case nn.Sequential():
                for part in module:
                    x = self.apply(part, x)
                return x
            case nn.Linear():
                return g.Gemm(x, module.weight.T, module.bias)
            case nn.LayerNorm():
                return g.LayerNormalization(x, module.weight, module.bias, epsilon=module.eps)
            case nn.GELU():
                return g.Gelu(x, approximate=module.approximate)
        return g.node({nn.ReLU: "Relu", nn.Tanh: "Tanh", nn.Identity: "Identity"}[type(module)], x)

    def model(self, outputs: Signature, results: Sequence[Value]) -> onnx.ModelProto:
        model = self.g.model(INPUTS, outputs, results)
        return with_local_weights(_quantised(model, self.products) if self.int8 else model)

    def _attend(self, layer: Layer, x: Value, packing: _Packing) -> Value:
        g, width = self.g, layer.q_proj.in_features
        size = width // layer.heads
        qkv = g.Gather(self._product(x, layer.q_proj, layer.k_proj, layer.v_proj), packing.tokens)
        qkv = g.Transpose(g.Reshape(qkv, [0, 0, 3 * layer.heads, size]), perm=[0, 2, 1, 3])
        q, k, v = g.node("Split", qkv, axis=1, num_outputs=3, outputs=3)  # [n, heads, L, size]
        scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), size**-0.5)
        mixed = g.Transpose(g.MatMul(g.Softmax(g.Add(scores, packing.bias)), v), perm=[0, 2, 1, 3])
        return g.Gather(g.Reshape(mixed, [-1, width]), packing.places)

    def _product(self, x: Value, *linears: nn.Linear) -> Value:
        """Linear layers side by side, as one matrix product."""
        g = self.g
        weight, bias = (torch.cat([getattr(each, name) for each in linears]) for name in ("weight", "bias"))
        if not self.int8:
            return g.Add(g.MatMul(x, weight.T), bias)
        # ONNX Runtime quantises a whole input by its range, so a text's answer would depend on its batch.
        # Each token is therefore scaled into [-1, 1], and an extra row pins the range to exactly that.
        scale = g.Max(g.ReduceMax(g.Abs(x), [1]), 1e-12)
        extra = g.Slice(
            np.r_[-1.0, 1, np.zeros(weight.shape[1] - 2)][None], [0], g.Shape(x, end=1)
        )  # unless x is empty
        pinned = g.Concat(g.Div(x, scale), extra, axis=0)
        self.products.append(g.MatMul(pinned, weight.T))
        return g.Add(g.Mul(g.Slice(self.products[-1], [0], [-1]), scale), bias)

    def _trace_mix(self) -> onnx.GraphProto:
        """ACT's `mix`, which here takes the hidden state and applies the gate itself."""
        gate, logits = self.network.gate, torch.zeros(3, self.classes)
        assert gate
        examples = logits, torch.zeros(3, self.network.config.hidden_size), logits, torch.ones(3)
        return trace(lambda logits, hidden, *before: mix(logits, gate(hidden), *before), examples)

    def _separator(self) -> int | None:
        """The token after which a pair's second text begins, since the graph is given no token types."""
        ids, types = self.tokenizer.encode([("a", "b")])[0][0].T
        return int(ids[types.argmax() - 1]) if self.takes_pairs and types.any() else None


class _Exits:
    """Adds a policy's decisions. The signal is traced from its one definition, in PyTorch."""

    def __init__(self, encoder: _Encoder, policy: LivePolicy) -> None:
        self.encoder, self.g, self.readout, self.cap = encoder, encoder.g, policy.readout, policy.cap
        with np.errstate(over="ignore"):
            self.threshold = self.g.constant(np.float32(policy.threshold), THRESHOLD) if self.readout else ""
        self._traced = cache(self._trace)

    def from_depth(self, depth: int, state: _State, history: Sequence[Value]) -> Sequence[Value]:
        """The logits and the depths of the rows that have come this far."""
        g, encoder = self.g, self.encoder
        state, is_final = encoder.step(state, depth), depth in (self.cap, encoder.network.loops)
        readout = self.readout if depth < self.cap else None
        if not is_final and not readout:
            return self.from_depth(depth + 1, state, ())
        logits, hidden = encoder.observe(state, depth)
        here = [logits, g.Expand(depth, g.Shape(state.packing.lengths))]
        if depth == encoder.network.loops:
            return here
        if not readout:  # the depths past the cap are kept for `bench`, and dropped when the graph is loaded
            return self._if(g.constant(False, PAST_CAP), partial(self.from_depth, depth + 1, state, ()), here)
        history = [*history, *g.call(self._traced(0), logits if readout.reads == "logits" else hidden)]
        if len(history) < readout.first_loop:
            return self.from_depth(depth + 1, state, history)
        compare = g.LessOrEqual if readout.stops == "below" else g.GreaterOrEqual
        stops = compare(*g.call(self._traced(len(history)), *history), self.threshold)
        rows = g.Reshape(g.NonZero(g.Not(stops)), [-1])

        def deeper() -> Sequence[Value]:
            past = [
                g.Gather(each, rows)
                for each in history[0 if readout.reads_all_loops or readout.has_state else 1 :]
            ]
            found = self.from_depth(depth + 1, encoder.select(state, rows), past)
            return [
                g.ScatterND(old, g.Unsqueeze(rows, [1]), new) for old, new in zip(here, found, strict=True)
            ]

        return (
            deeper()
            if encoder.network.config.is_looped
            else self._if(g.Greater(g.Size(rows), 0), deeper, here)
        )

    def _if(
        self, goes_on: Value, deeper: Callable[[], Sequence[Value]], here: Sequence[Value]
    ) -> Sequence[Value]:
        then, otherwise = (self.g.branch(build, (FLOAT, INT64)) for build in (deeper, lambda: here))
        return self.g.node("If", goes_on, then_branch=then, else_branch=otherwise, outputs=2)

    def _trace(self, loops: int) -> onnx.GraphProto:
        """The signal of this many loops' kept values; or for 0, what is kept of one loop."""
        readout, network = self.readout, self.encoder.network
        assert readout
        field = torch.zeros(
            3, self.encoder.classes if readout.reads == "logits" else network.config.hidden_size
        )
        keep = partial(_keep, readout, network.gate)
        try:
            if not loops:
                return trace(keep, [field])
            return trace(partial(_signal, readout), [keep(field)] * loops)
        except torch.onnx.errors.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(f"the signal {readout.name} cannot be exported to ONNX ({cause:.200})") from None


def _signal(readout: Readout, *kept: Tensor) -> Tensor:
    """The signal after these loops. A running state is worked out again from the first of them."""
    if not readout.has_state:
        return readout.function(*kept).float()
    tracker = SignalTracker(replace(readout, keep=None))
    *_, signal = (tracker.update({readout.reads: each}) for each in kept)
    assert signal is not None
    return signal


def _keep(readout: Readout, gate: nn.Module | None, field: Tensor) -> Tensor:
    value = gate(field) if gate and readout.reads == "gate_logits" else field
    return readout.keep(value, None) if readout.keep else value


def _quantised(model: onnx.ModelProto, products: list[Value]) -> onnx.ModelProto:
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder, quietly():
        # With 8 bits for a weight, products overflow on CPUs without VNNI, and so would void the certificate.
        options = {"per_channel": True, "reduce_range": True, "extra_options": {"EnableSubgraph": True}}
        quantize_dynamic(
            model, file := Path(folder, "model.onnx"), ["MatMul"], nodes_to_quantize=products, **options
        )
        return onnx.load(file)
