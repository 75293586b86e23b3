"""Choose a device and a dtype for this machine, and replay functions as CUDA graphs."""

import gc
import os
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltwise.utils.errors import InputError, log, unknown

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]

NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
        if name == "cpu":
            _warn_of_an_unused_gpu()
    kind = str(name).partition(":")[0]
    if kind not in available:
        raise unknown("device", str(name), get_args(DeviceName))
    if not available[kind]:
        raise InputError(f"PyTorch finds no {kind} device on this machine; use the device auto or cpu")
    return torch.device(name)


@cache
def _warn_of_an_unused_gpu() -> None:
    if NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cause = (
            f"PyTorch, built for CUDA {torch.version.cuda}, cannot use it"
            if torch.version.cuda
            else "this PyTorch was built without CUDA"
        )
        log.warning(f"running on the CPU: there is an NVIDIA driver, but {cause}. --device cpu silences this")


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """Resolve a dtype's name. "auto" is bfloat16 only on GPUs that support it: on a CPU it is slow."""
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
    """Count the cores that this process may use, which a scheduler can limit to fewer than there are."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} {'threads' if threads > 1 else 'thread'}"


def free_memory(device: torch.device) -> int:
    """The bytes of a CUDA device that this process can use, including those that PyTorch has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def synchronize(device: torch.device) -> None:
    """Wait for the work queued on the device, so that a clock reading includes it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def to_device(inputs: Any, device: torch.device) -> Any:
    """A batch of inputs, with any tensors that were on the CPU on this device."""
    if isinstance(inputs, list):
        return [to_device(each, device) for each in inputs] if device.type != "cpu" else inputs
    return inputs.to(device) if isinstance(inputs, Tensor) and inputs.is_cpu else inputs


@contextmanager
def varying_shapes() -> Iterator[None]:
    """Do without cuDNN's attention, which makes a plan for each new shape. Exits and lengths give many."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def on_meta_device() -> Iterator[None]:
    """Build modules whose weights have shapes, but no memory."""
    with torch.device("meta"), _SkipNormalInit():
        yield


class _SkipNormalInit(TorchFunctionMode):
    """On the meta device, drawing normal numbers imports PyTorch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is torch.nn.init.normal_ else func(*args, **kwargs or {})


def compiled(function: Callable[..., Any], *, dynamic: bool) -> Callable[..., Any]:
    """`torch.compile`, which goes on with the plain function if compiling fails."""
    from torch._dynamo.exc import TorchDynamoException  # slow to import, and what torch.compile raises

    current = torch.compile(function, dynamic=dynamic)

    def call(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except TorchDynamoException as error:
            log.warning(f"compiling failed, so the model runs eagerly: {_first_line(error)}")
            current = function
            return function(*arguments)

    return call


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


WARM_UP_CALLS = 3

_Capture = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]  # with its inputs and its output


class Graphed:
    """Wraps a function of tensors, and captures a CUDA graph for each set of shapes that recurs.

    The function must not synchronise with the device, and its result is valid only until the next call. The
    warm-up calls are real calls, so side effects, such as a training step's, happen once for each call.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.has_failed = False
        self.calls: Counter[tuple[torch.Size, ...]] = Counter()
        self.graphs: dict[tuple[torch.Size, ...], _Capture] = {}
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = tuple(argument.shape for argument in arguments)
        if self.has_failed:
            return self.function(*arguments)
        if shapes not in self.graphs:
            self.calls[shapes] += 1
            if self.calls[shapes] <= WARM_UP_CALLS:
                return self._warm_up(arguments)
            try:
                self.graphs[shapes] = self._capture(arguments)
            except RuntimeError as error:
                log.warning(f"a CUDA graph could not be captured, so none is used: {_first_line(error)}")
                self.has_failed = True
                return self.function(*arguments)
        graph, inputs, output = self.graphs[shapes]
        for static, argument in zip(inputs, arguments, strict=True):
            static.copy_(argument)
        graph.replay()
        return output

    def _warm_up(self, arguments: tuple[Tensor, ...]) -> Tensor:
        """Call the function on the capture stream, so that libraries set up their workspaces there."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            output = self.function(*arguments)
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return output

    def _capture(self, arguments: tuple[Tensor, ...]) -> _Capture:
        gradients = torch.is_grad_enabled()
        collecting = gc.isenabled()
        gc.disable()  # collecting a dead model's graphs in the middle would spoil this one
        try:
            # All graphs share the random generator's tensors. Made in inference mode, those would
            # refuse any later graph outside it, such as a training step's.
            with (
                torch.cuda.device(self.device),
                torch.inference_mode(False),
                torch.set_grad_enabled(gradients),
            ):
                graph = torch.cuda.CUDAGraph()
                inputs = [argument.clone() for argument in arguments]
                with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
                    return graph, inputs, self.function(*inputs)
        finally:
            if collecting:
                gc.enable()


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision in this dtype, or none for float32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
