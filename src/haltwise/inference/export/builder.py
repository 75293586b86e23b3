"""A small builder of ONNX graphs, in which `g.Add(x, y)` adds a node and returns its output's name."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from haltwise.utils.storage import digest

OPSET = 23  # the first with a fused Attention
IR_VERSION = 11
FLOAT = onnx.TensorProto.FLOAT
INT64 = onnx.TensorProto.INT64
BOOL = onnx.TensorProto.BOOL

Value = str  # the name of a tensor in the graph
Values = Sequence[Value]
Signature = dict[Value, tuple[int, Sequence[int | str] | None]]  # each value's type and shape


class Builder:
    """Collects nodes, and the constants that they share. An input that is not a name becomes a constant."""

    def __init__(self, *, int8: bool = False) -> None:
        self.int8 = int8  # whether the model's matrices and embeddings are to be quantised
        self.graph = onnx.GraphProto(name="haltwise")  # the one that gets new nodes, which may be a subgraph
        self.constants: dict[Value, np.ndarray] = {}
        self._numbers = itertools.count()

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int | None = None, **attributes: Any) -> Any:
        """The name of the node's output, or a list of that many `outputs`."""
        names = [self._name(operator) for _ in range(outputs or 1)]
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.graph.node.append(helper.make_node(operator, given, names, names[0], **attributes))
        return names if outputs else names[0]

    def constant(self, value: Any, name: str | None = None) -> Value:
        """Equal constants are stored once, and so are the weights of a layer that is looped."""
        if isinstance(value, Tensor):
            value = value.numpy(force=True)
        elif not isinstance(value, np.ndarray | np.generic) and np.asarray(value).dtype == float:
            value = np.float32(value)
        array = np.asarray(value, order="C")
        name = name or f"constant_{digest(array, array.shape, str(array.dtype))}"
        self.constants.setdefault(name, array)
        return name

    def named(self, value: Value, name: str) -> Value:
        self.graph.node.append(helper.make_node("Identity", [value], [name], name))
        return name

    def where_true(self, mask: Value) -> Value:
        """The indices at which a vector is true."""
        return self.Reshape(self.NonZero(mask), [-1])

    def choose(self, condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
        """The values of one of two branches, of which only that one runs."""
        branches = self._subgraph(then, []), self._subgraph(otherwise, [])
        count = len(branches[0].output)
        return self.node("If", condition, then_branch=branches[0], else_branch=branches[1], outputs=count)

    def switch(self, index: Value, branches: Sequence[Callable[[], Values]], first: int = 0) -> Values:
        """The values of one of many branches. They are halved, so that few are nested."""
        if len(branches) == 1:
            return branches[0]()
        half = len(branches) // 2
        return self.choose(
            self.Less(index, first + half),
            partial(self.switch, index, branches[:half], first),
            partial(self.switch, index, branches[half:], first + half),
        )

    def repeat(
        self, most: int | None, goes_on: Any, values: Values, body: Callable[[Value, Values], Values]
    ) -> Values:
        """A loop. `body` takes the turn's index and the values, and returns whether to go on and the next."""
        index, condition = self._name("turn"), self._name("goes_on")
        inner = [self._name("carried") for _ in values]
        inputs = _declared({index: (INT64, []), condition: (BOOL, [])})
        inputs += [onnx.ValueInfoProto(name=name) for name in inner]
        graph = self._subgraph(lambda: body(index, inner), inputs)
        return self.node(
            "Loop", "" if most is None else most, goes_on, *values, body=graph, outputs=len(values)
        )

    def model(self, inputs: Signature, outputs: Signature) -> onnx.ModelProto:
        """The whole model. Each matrix goes into the one subgraph that uses it, where it can be optimised."""
        model = helper.make_model(
            self.graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="haltwise",
        )
        model.graph.input.extend(_declared(inputs))
        model.graph.output.extend(_declared(outputs))
        graphs = [model.graph]
        for graph in graphs:  # the list grows
            graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        used = [{name for node in graph.node for name in node.input} for graph in graphs]
        for name, array in self.constants.items():
            users = [graph for graph, names in zip(graphs, used, strict=True) if name in names]
            if users:
                home = users[0] if len(users) == 1 and array.ndim == 2 and name not in inputs else model.graph
                home.initializer.append(numpy_helper.from_array(array, name))
        return model

    def _subgraph(
        self, build: Callable[[], Values], inputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        outer = self.graph
        self.graph = inner = onnx.GraphProto(name=self._name("subgraph"), input=inputs)
        for value in build():  # a subgraph cannot return an outer value itself
            inner.output.add(name=self.Identity(value))
        self.graph = outer
        return inner

    def _name(self, stem: str) -> Value:
        return f"{stem}_{next(self._numbers)}"


def _declared(values: Signature) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, kind, shape) for name, (kind, shape) in values.items()]
