"""The device and precision that suit this machine.

CUDA graphs: replay a function's kernels without the Python that launched them.
"""

import gc
import os
import platform
from collections import Counter
from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from haltwise.utils.errors import InputError, unknown

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]

# For lengths that seldom repeat. cuDNN's kernel is left out, because it plans anew for every shape.
CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose_device(name: str | torch.device = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind = str(name).partition(":")[0]
    if kind not in available:
        raise unknown("device", str(name), get_args(DeviceName))
    if not available[kind]:
        raise InputError(f"PyTorch finds no {kind} device on this machine; use the device auto or cpu")
    return torch.device(name)


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """bfloat16 on GPUs that have it. On a CPU it can be tens of times slower than float32."""
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    name = dtype_name(name)
    if name not in get_args(DtypeName):
        raise unknown("dtype", name, get_args(DtypeName))
    return getattr(torch, name)


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cores() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"


def synchronize(device: torch.device) -> None:
    """Wait for queued work, so that a clock reading means something."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


WARM_UP_CALLS = 3

_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]  # with its inputs and its output


class Graphed:
    """Calls a function of tensors, recording one graph for each set of shapes that keeps coming back.

    The function must not wait for the device. Its result is valid only until the next call. The
    warm-up calls are real ones, so a function with effects, such as a training step, has them once.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device = function, device
        self.calls: Counter[tuple[torch.Size, ...]] = Counter()
        self.graphs: dict[tuple[torch.Size, ...], _Recording] = {}
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self.graphs:
            self.calls[shapes] += 1
            if self.calls[shapes] <= WARM_UP_CALLS:
                return self._warm_up(arguments)
            self.graphs[shapes] = self._record(arguments)
        graph, inputs, output = self.graphs[shapes]
        for fixed, argument in zip(inputs, arguments, strict=True):
            fixed.copy_(argument)
        graph.replay()
        return output

    def _warm_up(self, arguments: tuple[Tensor, ...]) -> Tensor:
        """On the stream that will record, where libraries then set up their workspaces."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            output = self.function(*arguments)
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return output

    def _record(self, arguments: tuple[Tensor, ...]) -> _Recording:
        gradients, collecting = torch.is_grad_enabled(), gc.isenabled()
        gc.disable()  # collecting a dead model's graphs in the middle would spoil this one
        try:
            # All graphs share the random generator's tensors. Made in inference mode, those would
            # refuse any later graph outside it, such as a training step's.
            with (
                torch.cuda.device(self.device),
                torch.inference_mode(False),
                torch.set_grad_enabled(gradients),
            ):
                graph, inputs = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
                with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
                    return graph, inputs, self.function(*inputs)
        finally:
            if collecting:
                gc.enable()
