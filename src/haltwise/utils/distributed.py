"""Distributed training under `torchrun`. Without it, the same calls work for a single process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LONGEST_WAIT = timedelta(days=1)  # for the main process, which tokenises a corpus alone


@dataclass(frozen=True)
class Distributed:
    """This process's device and rank, with collectives that do nothing in a single process."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    # A group on the CPU, for waiting and for flags. NCCL's would time out, and make the GPU synchronise.
    control: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this process writes the run's files."""
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier(self.control)

    def any(self, flag: bool) -> bool:
        """Whether the flag is true in any process."""
        if self.world_size == 1:
            return flag
        count = torch.tensor(int(flag))
        dist.all_reduce(count, group=self.control)
        return bool(count)


def world_size() -> int:
    launched = dist.is_available() and dist.is_torchelastic_launched()
    return int(os.environ.get("WORLD_SIZE", 1)) if launched else 1


@contextmanager
def init_distributed(device: torch.device) -> Iterator[Distributed]:
    """Join the process group that `torchrun` started, if any, and leave it on exit."""
    if dist.is_available() and dist.is_initialized():  # the user's own program has joined it
        yield _joined(device)
        return
    if world_size() == 1:
        yield Distributed(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield _joined(device)
    finally:
        dist.destroy_process_group()


def _joined(device: torch.device) -> Distributed:
    control = dist.new_group(timeout=LONGEST_WAIT, backend="gloo")
    return Distributed(device, dist.get_rank(), dist.get_world_size(), control)
