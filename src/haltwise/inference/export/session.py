"""A graph in ONNX Runtime, as it was exported or with its policy's constants changed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.utils.errors import InputError, import_extra

# The graph's constants.
THRESHOLD = "threshold"
PAST_CAP = "past_cap"  # whether rows go on past the policy's greatest depth
RECORDS = "records"  # whether the trails are filled
# Its values that are no outputs, but can be made so.
MASK = "mask"
TRAIL = "every_"  # before a field's name: a sequence, with that field at each depth


def import_runtime() -> ModuleType:
    """ONNX Runtime sends telemetry, unless it is told not to before it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnx")


def import_exporter() -> None:
    """Refuse, before any work, to go on without the packages that build a graph."""
    import_runtime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")


class Session:
    """It runs on the CPU, with as many threads as PyTorch has."""

    def __init__(
        self, graph: Path | bytes, constants: Mapping[str, Any] | None = None, shown: Sequence[str] = ()
    ) -> None:
        """`constants` replace the graph's own, and the values that are `shown` become further outputs."""
        runtime = import_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        # Otherwise idle threads spin, and take the cores from the tokenizer and from other sessions.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = _changed(graph, constants or {}, shown) if constants or shown else graph
        try:
            self.session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no narrower class
            raise InputError(f"ONNX Runtime cannot open the graph ({error}); export it again") from None
        inputs = (*self.session.get_inputs(), *self.session.get_overridable_initializers())
        self._names = [each.name for each in inputs]

    def run(self, feed: Mapping[str, NDArray]) -> list[Any]:
        """All its outputs. Inputs that it does not take are left out."""
        return self.session.run(None, {name: feed[name] for name in self._names})


def _changed(graph: Path | bytes, constants: Mapping[str, Any], shown: Sequence[str]) -> bytes:
    onnx = import_extra("onnx", "onnx")
    try:
        model = onnx.load_from_string(graph if isinstance(graph, bytes) else graph.read_bytes())
    except Exception as error:  # protobuf's, which is no dependency of haltwise's
        raise InputError(f"the graph is damaged ({error}); export it again") from None
    for constant in filter(lambda each: each.name in constants, model.graph.initializer):
        constant.CopyFrom(onnx.numpy_helper.from_array(np.asarray(constants[constant.name]), constant.name))
    for name in shown:
        model.graph.output.add(name=name)
    return model.SerializeToString()
