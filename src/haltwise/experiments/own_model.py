"""The job that trains the user's own model, which a recipe names as FILE.py:NAME."""

from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from haltwise.core.act import ACT
from haltwise.experiments.training import Setup, TrainingJob
from haltwise.inference.model import own_runner
from haltwise.inference.own_model import OWN_WEIGHTS, new_module
from haltwise.inference.runner import Runner
from haltwise.inference.timing import seconds_of
from haltwise.models.registry import OwnModel
from haltwise.tasks.arrays import Arrays
from haltwise.tasks.base import Dataset
from haltwise.training.preparation import prepare_training
from haltwise.training.trainer import Step
from haltwise.utils.distributed import Distributed
from haltwise.utils.storage import Json, atomic

PROBED_STEPS = 4


class OwnModelJob(TrainingJob):
    """Its function is called anew for each run, after seeding. A run keeps the weights, and no code."""

    @property
    def task(self) -> Arrays:
        assert isinstance(self.settings.task, Arrays)
        return self.settings.task

    @property
    def model(self) -> OwnModel:
        assert isinstance(self.settings.model, OwnModel)
        return self.settings.model

    @property
    def files(self) -> list[Path]:
        code = Path(self.model.source.rpartition(":")[0])
        return [*super().files, *([code] if code.suffix == ".py" else [])]

    @cached_property
    def splits(self) -> dict[str, Dataset]:
        return self.task.splits(getattr(self._new(), "class_names", None))

    @cached_property
    def runner(self) -> Runner:
        module = self._new()
        load_model(module, self.folder.model / OWN_WEIGHTS)
        module.to(**self.placement)
        return own_runner(ACT(module) if self.settings.objective.mixes_loops else module)

    def dataset(self, split: str) -> Dataset:
        return self.splits[split]

    def check(self) -> None:
        super().check()
        self._training(self._new(), Distributed(torch.device("cpu")))
        self.unload()

    def setup(self, distributed: Distributed) -> Setup:
        module = self._new()
        return *self._training(module, distributed), partial(_save, module)

    def timed_rows(self) -> Dataset:
        return self.dataset("test").sample(self.runner.inputs.timed_rows, self.task.seed)

    def overlap(self) -> float:
        return float(np.isin(self.splits["test"].groups, self.splits["train"].groups).mean())

    def cost(self, flops_per_second: float) -> Json:
        """From a few real steps."""
        device, train = self.placement["device"], self.settings.train
        module, batches = self._training(self._new(), Distributed(device))
        step = Step(module.to(device), train, self.placement["dtype"])
        with FlopCounterMode(display=False) as counter:
            step(0, batches(0))
        seconds = median(seconds_of(partial(step, n, batches(n)), device) for n in range(PROBED_STEPS))
        return {
            "parameters": sum(weight.numel() for weight in module.parameters()),
            "tokens": train.steps * train.batch,
            "flops": float(counter.get_total_flops() * train.steps),
            "seconds": seconds * train.steps,
        }

    def unload(self) -> None:
        super().unload()
        vars(self).pop("splits", None)

    def _new(self) -> Any:
        return new_module(self.model.source, self.model.loops, self.settings.seed)

    def _training(self, module: Any, distributed: Distributed) -> tuple[Any, Any]:
        data, settings = self.splits["train"], self.settings
        return prepare_training(module, data, settings.objective, settings.train, settings.seed, distributed)


def _save(module: nn.Module, folder: Path) -> None:
    with atomic(folder / OWN_WEIGHTS) as temporary:
        save_model(module, str(temporary))
