"""A small builder of ONNX graphs, in which `g.Add(x, y)` adds a node and returns its output's name."""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from haltwise.utils.storage import digest

OPSET, IR_VERSION = 20, 9  # ONNX Runtime has run these since 1.17
FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL

Value = str  # the name of a tensor in the graph
Signature = dict[Value, tuple[int, Sequence[int | str] | None]]  # each value's type and shape


class Builder:
    """Collects nodes, and the constants that they share. An input that is not a name becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Value, onnx.TensorProto] = {}
        self._numbers = itertools.count()

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """The name of the node's output, or a list of them. The node has its first output's name."""
        names = [f"{operator}_{next(self._numbers)}" for _ in range(outputs)]
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, given, names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value: Any, name: str | None = None) -> Value:
        """Equal constants are stored once, and so are the weights of a layer that is looped."""
        array = np.asarray(value.numpy(force=True) if isinstance(value, Tensor) else value, order="C")
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = name or f"constant_{digest(array, array.shape, str(array.dtype))}"
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def branch(self, build: Callable[[], Sequence[Value]], types: Sequence[int]) -> onnx.GraphProto:
        """The nodes that `build` adds, as a subgraph that returns its values."""
        outer, self.nodes = self.nodes, []
        results = [self.Identity(each) for each in build()]  # a subgraph cannot return an outer value itself
        nodes, self.nodes = self.nodes, outer
        outputs = _declared({name: (kind, None) for name, kind in zip(results, types, strict=True)})
        return helper.make_graph(nodes, f"branch_{next(self._numbers)}", [], outputs)

    def call(self, function: onnx.GraphProto, *arguments: Value) -> list[Value]:
        """Copy in a graph that `trace` made, with these inputs. Returns its outputs."""
        names = {each.name: value for each, value in zip(function.input, arguments, strict=True)}
        names |= {each.name: self.constant(numpy_helper.to_array(each)) for each in function.initializer}
        for node in function.node:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            inputs = [name and names[name] for name in node.input]
            made = self.node(node.op_type, *inputs, outputs=len(node.output), **attributes)
            names.update(zip(node.output, made if node.output[1:] else [made], strict=True))
        return [names[each.name] for each in function.output]

    def model(self, inputs: Signature, outputs: Signature, results: Sequence[Value]) -> onnx.ModelProto:
        """The whole model, whose `outputs` have these values."""
        named = [
            helper.make_node("Identity", [value], [name], name)
            for name, value in zip(outputs, results, strict=True)
        ]
        graph = helper.make_graph(
            [*self.nodes, *named],
            "haltwise",
            _declared(inputs),
            _declared(outputs),
            list(self.constants.values()),
        )
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="haltwise",
        )


def trace(function: Callable[..., Any], examples: Sequence[Tensor]) -> onnx.GraphProto:
    """A function of tensors as an ONNX graph, by PyTorch's exporter. Their first axis may have any length."""

    class Traced(nn.Module):
        def forward(self, arguments: list[Tensor]) -> Any:
            return function(*arguments)

    arguments, shapes = [each.clone() for each in examples], [{0: torch.export.Dim("rows")}] * len(examples)
    with quietly():
        program = torch.onnx.export(
            Traced().eval(), (arguments,), dynamic_shapes=(shapes,), opset_version=OPSET, verbose=False
        )
    assert program
    return program.model_proto.graph


def with_local_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Move each matrix into the one subgraph that uses it. ONNX Runtime packs no outer weights."""
    graphs = [model.graph]
    for graph in graphs:  # the list grows
        graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    used = [{name for node in graph.node for name in node.input} for graph in graphs]
    for index, weight in reversed(list(enumerate(model.graph.initializer))):
        users = [number for number, names in enumerate(used) if weight.name in names]
        if len(weight.dims) == 2 and len(users) == 1 and users != [0]:
            graphs[users[0]].initializer.append(weight)
            del model.graph.initializer[index]
    return model


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporter and the quantiser, whose advice is for people who call them directly.

    No logger's level is enough: the exporter also warns, and prints a graph that it could not trace.
    """
    level = logging.root.manager.disable
    # Without a handler, the quantiser's first message installs one that prints all of haltwise's twice.
    handler = logging.NullHandler()
    logging.disable(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(level)


def _declared(values: Signature) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, kind, shape) for name, (kind, shape) in values.items()]
