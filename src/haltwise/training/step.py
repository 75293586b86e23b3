"""One training step, which never waits for the device."""

import os
import shutil
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from haltwise.graphs import Graphed
from haltwise.training.batch import Batch
from haltwise.training.objective import Objective
from haltwise.training.optimiser import Optimiser
from haltwise.training.settings import TrainSettings

# Compiling takes about as long as this many steps gain from it; see the performance page.
STEPS_TO_REPAY_COMPILING = {"cpu": 5_000, "cuda": 2_000}


def should_compile(settings: TrainSettings, device: torch.device) -> bool:
    if settings.compile != "auto":
        return settings.compile
    repays = settings.steps >= STEPS_TO_REPAY_COMPILING.get(device.type, torch.inf)
    return repays and shutil.which(os.environ.get("CXX", "g++")) is not None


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
            self.run = Graphed(self._run)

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
