"""The device and precision that suit this machine."""

import os
import platform
from typing import Literal, get_args

import torch
from torch.nn.attention import SDPBackend

from haltwise.errors import InputError, unknown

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
