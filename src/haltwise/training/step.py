"""One training step, which never waits for the device."""

import os
import shutil
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from haltwise.graphs import Graphed
from haltwise.training.batch import Batch
from haltwise.training.objective import Objective
from haltwise.training.optimiser import Optimiser
from haltwise.training.settings import TrainSettings

STEPS_TO_REPAY_COMPILING = 10_000  # on a GPU; a guess, and on a CPU compiling gains too little


def should_compile(settings: TrainSettings, device: torch.device) -> bool:
    if settings.compile != "auto":
        return settings.compile
    has_tools = find_spec("triton") is not None and shutil.which(os.environ.get("CC", "gcc")) is not None
    return device.type == "cuda" and settings.steps >= STEPS_TO_REPAY_COMPILING and has_tools


class Step:
    """Call it with a step's number and batch. It returns that batch's measures: see `Objective`."""

    def __init__(
        self, objective: Objective, settings: TrainSettings, dtype: torch.dtype, *, processes: int = 1
    ) -> None:
        self.objective, self.clip, self.dtype, self.processes = objective, settings.clip, dtype, processes
        self.device = objective.prior.device
        self.optimiser = Optimiser(objective, objective.network.layers, settings)
        self.clipped_together = objective.clipped_together()
        if should_compile(settings, self.device):
            objective.network.compile_loop()
        self.forward: nn.Module = DistributedDataParallel(objective) if processes > 1 else objective
        self.run: Callable[..., Tensor] = self._run
        if self.device.type == "cuda" and processes == 1:
            self.run = Graphed(self._run, self.device)

    def __call__(self, number: int, batch: Batch) -> Tensor:
        self.optimiser.prepare(number)
        return self.run(*batch.to(self.device))

    def _run(self, *batch: Tensor) -> Tensor:
        mixed = self.dtype != torch.float32
        with torch.autocast(
            self.device.type, self.dtype if mixed else None, enabled=mixed, cache_enabled=False
        ):
            loss, measures = self.forward(Batch(*batch))
        (loss * self.processes).backward()  # DDP averages, but the processes' losses are shares of a sum
        for parameters in self.clipped_together:
            nn.utils.clip_grad_norm_(parameters, self.clip)
        self.optimiser.step()
        self.objective.zero_grad()
        return measures
