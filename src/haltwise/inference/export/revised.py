"""The graph of a `Revised` encoder, whose revision is traced on top of the encoder's own graph."""

from collections.abc import Collection, Hashable
from functools import cache

import onnx
import torch

from haltwise.core.revised import Revised
from haltwise.inference.export.builder import Builder, Value, Values
from haltwise.inference.export.graph import GraphModel
from haltwise.inference.export.tracing import call, symbolic_len, trace


class RevisedGraph(GraphModel):
    """Its state is what the revision gives, in the order of `example`, and then the inner model's."""

    def __init__(self, inner: GraphModel, module: Revised) -> None:
        self.inner = inner
        self.module = module
        self.loops = inner.loops
        self.inputs = inner.inputs
        self.reads = [name for name in module.reads if name in inner.example]
        with torch.no_grad():
            self.example = module.revise({name: inner.example[name] for name in self.reads}, {}, 1)
        self._traced = cache(self._trace)

    def start(self, g: Builder) -> tuple[Values, Value]:
        return self.inner.start(g)

    def step(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> Values:
        count = len(self.example) if depth > 1 else 0
        inner = self.inner.step(g, state[count:], depth, self.reads)
        seen = self.inner.observe(g, inner, depth, self.reads)
        graph = self._traced(depth if depth in (1, self.loops) else 2)
        return [*call(g, graph, [*map(seen.__getitem__, self.reads), *state[:count]]), *inner]

    def step_key(self, depth: int) -> Hashable:
        return depth

    def observe(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> dict[str, Value]:
        return dict(zip(self.example, state, strict=False))

    def select(self, g: Builder, state: Values, depth: int, rows: Value) -> Values:
        count = len(self.example)
        return [
            *(g.Gather(each, rows) for each in state[:count]),
            *self.inner.select(g, state[count:], depth, rows),
        ]

    def _trace(self, depth: int) -> onnx.GraphProto:
        def revise(*given: torch.Tensor) -> dict[str, torch.Tensor]:
            seen = dict(zip(self.reads, given, strict=False))
            return self.module.revise(seen, dict(zip(self.example, given[len(seen) :], strict=False)), depth)

        examples = [self.inner.example[name] for name in self.reads]
        examples += self.example.values() if depth > 1 else ()
        with symbolic_len([self.module.revise]):
            return trace(f"{type(self.module).__name__}.revise", revise, examples)
