"""Any `LoopedModel` whose input and state are tensors, as a graph. Each of its methods is traced."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import onnx
import torch
from torch import Tensor

from haltwise.core.protocols import LoopedModel, modules_of
from haltwise.core.readouts import Observation
from haltwise.core.states import map_tensors, tensors_in, with_tensors
from haltwise.inference.engine import FIELDS
from haltwise.inference.export.builder import INT64, Builder, Value, Values
from haltwise.inference.export.graph import GraphModel
from haltwise.inference.export.texts import TextFront, in_chunks
from haltwise.inference.export.tracing import call, operations, symbolic_len, trace
from haltwise.inference.inputs.texts import TextInputs
from haltwise.models.encoder.wrapped import WrappedEncoder
from haltwise.utils.errors import InputError

Pair = tuple[Any, Any]  # of examples with different sizes, which show the axes whose length may vary


class TracedModel(GraphModel):
    """The state's tensors pass through the graph. All else in it must follow from the depth alone."""

    def __init__(self, module: LoopedModel, batches: Pair) -> None:
        self.module = module
        self.loops = module.loops
        self.batches = batches
        self._graphs: dict[Hashable, onnx.GraphProto] = {}
        with torch.no_grad():
            depths = range(1, self.loops + 1)
            by_batch = [[*accumulate(depths, self._stepped, initial=module.start(each))] for each in batches]
            self.states: list[Pair] = list(zip(*by_batch, strict=True))  # after each depth, from 0
            self.example = _usable(module.observe(_copied(self.states[1][0]), FIELDS))
        if len({len(tensors_in(first)) for first, _ in self.states[1:]}) > 1:
            raise InputError(f"{self._name('step')} cannot be exported to ONNX: its state must not grow")

    def step(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> Values:
        graph = self._graph("step", partial(self._stepped, loop=depth), self.states[depth - 1])
        return call(g, graph, state, quantises=True)

    def step_key(self, depth: int) -> Hashable:
        return self._key(partial(self._stepped, loop=depth), self.states[depth - 1][0])

    def observe(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> dict[str, Value]:
        def shown(state: Any) -> list[Tensor]:
            seen = _usable(self.module.observe(state, tuple(each for each in fields if each != "mask")))
            return [seen[field] for field in fields]

        return dict(
            zip(fields, call(g, self._graph("observe", shown, self.states[depth]), state), strict=True)
        )

    def _graph(self, method: str, function: Callable[[Any], Any], examples: Pair) -> onnx.GraphProto:
        """A function of one argument, whose tensors are the graph's inputs."""
        key = self._key(function, examples[0])
        if key not in self._graphs:
            ours, theirs = map(tensors_in, examples)
            axes = [
                [axis for axis in range(one.ndim) if one.shape[axis] != other.shape[axis]]
                for one, other in zip(ours, theirs, strict=True)
            ]
            code = [getattr(self.module, method)]
            code += [part.forward for module in modules_of(self.module) for part in module.modules()]
            with symbolic_len(code):
                self._graphs[key] = trace(self._name(method), _flat(function, examples[0]), ours, axes)
        return self._graphs[key]

    def _key(self, function: Callable[[Any], Any], example: Any) -> Hashable:
        tensors = tensors_in(_copied(example))
        return operations(_flat(function, example), tensors), tuple(
            (each.shape, each.dtype) for each in tensors
        )

    def _stepped(self, state: Any, loop: int) -> Any:
        return self.module.step(_copied(state), loop)  # which may work in place

    def _name(self, method: str) -> str:
        return f"{type(self.module).__name__}.{method}"


class TracedArrays(TracedModel):
    """Its graph has the one input `inputs`, whose rows are like the examples'."""

    def __init__(self, module: LoopedModel, examples: Tensor) -> None:
        rows = torch.arange(7) % len(examples)
        super().__init__(module, (examples[rows[:5]], examples[rows]))
        kind = onnx.helper.np_dtype_to_tensor_dtype(examples.numpy().dtype)
        self.inputs = {"inputs": (kind, ["N", *examples.shape[1:]])}

    def start(self, g: Builder) -> tuple[Values, Value]:
        state = call(g, self._graph("start", self.module.start, self.batches), ["inputs"])
        return state, g.Range(0, g.Gather(g.Shape("inputs"), 0), 1)

    def select(self, g: Builder, state: Values, depth: int, rows: Value) -> Values:
        first, second = self.states[depth]
        examples = (first, torch.tensor([0, 2, 3])), (second, torch.tensor([1, 2, 4, 6]))
        graph = self._graph("select", lambda given: self.module.select(*given), examples)
        return call(g, graph, [*state, rows])


class TracedTexts(TracedModel):
    """A wrapped encoder. Its state is the tokens' ids, mask, types and hidden states, [N, L, ...] each."""

    def __init__(self, network: WrappedEncoder, inputs: TextInputs) -> None:
        batches = [
            inputs.tokenizer.encode(["a " * count for count in each])[0] for each in ((9, 5, 3), (11, 2))
        ]
        super().__init__(network, (batches[0], batches[1]))
        self.has_any_length = network.task.reads == "tokens"
        self.front = TextFront(inputs, has_types=network.has_types)
        self.inputs = self.front.inputs

    def start(self, g: Builder) -> tuple[Values, Value]:
        texts = self.front.texts(g)
        return [texts.ids, g.Cast(texts.is_real, to=INT64), texts.types], texts.order

    def step(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> Values:
        lengths = g.ReduceSum(state[1], [1], keepdims=0)
        run = super().step

        def chunk(start: Value, stop: Value) -> Values:
            longest = g.Gather(lengths, start)
            corners = g.Concat(start, [0], axis=0), g.Concat(stop, longest, axis=0)
            *_, x = run(g, [g.Slice(each, *corners) for each in state], depth, fields)
            spare = g.Sub(g.Shape(state[0], start=1), longest)
            return [g.Pad(x, g.Concat([0, 0, 0, 0], spare, [0], axis=0))]

        return [*state[:3], *in_chunks(g, lengths, 1, chunk)]

    def step_key(self, depth: int) -> Hashable:
        return depth

    def select(self, g: Builder, state: Values, depth: int, rows: Value) -> Values:
        return [g.Gather(each, rows) for each in state]


def _flat(function: Callable[[Any], Any], like: Any) -> Callable[..., Any]:
    return lambda *tensors: function(with_tensors(like, tensors))


def _copied(state: Any) -> Any:
    return map_tensors(Tensor.clone, state)


def _usable(seen: Observation) -> Observation:
    """The fields in the types that signals take."""
    names: Sequence[str] = [name for name in (*FIELDS, "mask") if name in seen]
    return {name: seen[name].bool() if name == "mask" else seen[name].float() for name in names}
