"""Functions of tensors as ONNX graphs, by PyTorch's exporter, and their copying into a larger graph."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any
from unittest.mock import patch

import onnx
import torch
from onnx import helper, numpy_helper
from onnxscript.optimizer import optimize
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from haltwise.core.states import map_tensors, tensors_in
from haltwise.inference.export.builder import OPSET, Builder, Value, Values
from haltwise.inference.export.quantise import lookup, product
from haltwise.utils.errors import InputError

Axes = Sequence[Iterable[int]]  # for each tensor, those whose length may vary


def trace(
    what: str, function: Callable[..., Any], examples: Sequence[Tensor], axes: Axes | None = None
) -> onnx.GraphProto:
    """A function that returns tensors, as a graph. By default the first axes may have any length."""

    class Traced(nn.Module):
        def forward(self, arguments: list[Tensor]) -> list[Tensor]:
            return tensors_in(function(*arguments))

    arguments = [each.clone(memory_format=torch.contiguous_format) for each in examples]
    shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes or [[0]] * len(examples)]
    try:
        with quietly(), torch.no_grad():
            exported = torch.export.export(Traced(), (arguments,), dynamic_shapes=(shapes,), strict=False)
            program = torch.onnx.export(exported, opset_version=OPSET, verbose=False, optimize=False)
            assert program
            optimize(program.model)  # without PyTorch's own fusions, which get ModernBERT's rotations wrong
            program.model.graph.sort()  # an older optimiser leaves some nodes after their users
    except Exception as error:  # the function may be the user's, and fail in any way
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if "Constraints violated" in cause or "specializ" in cause:
            cause = "it takes the number of rows or positions as a Python number; use x.shape[0] and tensors"
        raise InputError(f"{what} cannot be exported to ONNX ({cause:.200})") from None
    graph = program.model_proto.graph
    if any(each.HasField("g") or node.domain for node in graph.node for each in node.attribute):
        raise InputError(f"{what} cannot be exported to ONNX (it has a branch, a loop or a custom operator)")
    return graph


def call(g: Builder, function: onnx.GraphProto, arguments: Values, *, quantises: bool = False) -> Values:
    """Copy in a graph that `trace` made, with these inputs. Returns its outputs."""
    names = {each.name: value for each, value in zip(function.input, arguments, strict=True)}
    names |= {each.name: g.constant(numpy_helper.to_array(each)) for each in function.initializer}
    types = {each.name: each.type for each in (*function.value_info, *function.output)}
    for node in function.node:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        inputs = [name and names[name] for name in node.input]
        made = _quantised(g, node.op_type, inputs, attributes) if quantises and g.int8 else None
        outputs = [made] if made else g.node(node.op_type, *inputs, outputs=len(node.output), **attributes)
        for old, new in zip(node.output, outputs, strict=True):
            names[old] = new
            if old in types and new not in g.constants:  # ONNX Runtime fuses nodes only if it knows these
                for axis in g.graph.value_info.add(name=new, type=types[old]).type.tensor_type.shape.dim:
                    axis.ClearField("dim_param")
    return [names[each.name] for each in function.output]


def operations(function: Callable[..., Any], examples: Sequence[Tensor]) -> Hashable:
    """All that a function does to these tensors. Functions that do the same can share one graph."""
    numbers = {id(each): number for number, each in enumerate(examples)}
    kept = list(examples)  # so that no id is used again
    done = []

    def described(value: Any) -> str:
        return repr(map_tensors(lambda each: numbers.get(id(each), f"weight {id(each)}"), value))

    class Noting(TorchFunctionMode):
        def __torch_function__(self, operation: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
            done.append((repr(operation), described([arguments, named])))
            kept.extend(tensors_in([arguments, named]))
            result = operation(*arguments, **named or {})
            for each in tensors_in(result):
                numbers[id(each)] = len(kept)
                kept.append(each)
            return result

    with Noting(), torch.no_grad():
        result = function(*examples)
    return (*done, described(tensors_in(result)))


@contextmanager
def symbolic_len(functions: Iterable[Any]) -> Iterator[None]:
    """In these functions' files, let `len` of a tensor stay unknown, as its `shape[0]` does."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    with ExitStack() as stack:
        for names in (getattr(function, "__globals__", {"len": None}) for function in functions):
            if "len" not in names:
                stack.enter_context(patch.dict(names, len=length))
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporter and the quantiser, whose advice is for people who call them directly.

    No logger's level is enough: the exporter also warns, and prints a graph that it could not trace.
    """
    level = logging.root.manager.disable
    # Without a handler, the quantiser's first message installs one that prints all of haltwise's twice.
    handler = logging.NullHandler()
    logging.disable(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(level)


def _quantised(g: Builder, operator: str, inputs: Values, attributes: dict[str, Any]) -> Value | None:
    """What stands for a node in int8, if it has a matrix of weights."""
    first, second, *_ = [*(_matrix(g, each) for each in inputs), None, None]
    if operator == "Transpose" and first is not None and attributes.get("perm") in (None, [1, 0]):
        return g.constant(first.T)
    if operator == "Gather" and first is not None and not attributes.get("axis"):
        return lookup(g, first, inputs[1])
    if operator == "MatMul" and second is not None:
        flat = product(g, g.Reshape(inputs[0], [-1, len(second)]), second)
        return g.Reshape(flat, g.Concat(g.Shape(inputs[0], end=-1), [second.shape[1]], axis=0))
    is_plain = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")
    if operator == "Gemm" and second is not None and is_plain:
        result = product(g, inputs[0], second.T if attributes.get("transB") else second)
        return g.Add(result, inputs[2]) if any(inputs[2:]) else result
    return None


def _matrix(g: Builder, value: Value) -> Any:
    array = g.constants.get(value)
    return array if array is not None and array.ndim == 2 and array.dtype == "float32" else None
