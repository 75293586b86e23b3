"""The source that trains the user's own model, which a recipe names as FILE.py:NAME."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import nn

from haltwise.core.act import as_trained
from haltwise.experiments.settings import RunSettings
from haltwise.experiments.sources.trained import POSITION_SETTINGS, Probe, Setup, TrainedModel
from haltwise.inference.backend import placement_of
from haltwise.inference.model import own_runner
from haltwise.inference.own_model import OWN_WEIGHTS, new_module
from haltwise.inference.runner import Runner
from haltwise.models.registry import OwnModel
from haltwise.tasks.arrays import Arrays
from haltwise.tasks.base import Dataset
from haltwise.training.preparation import prepare_training
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import Json, atomic


class OwnModelTraining(TrainedModel):
    """Its function is called anew for each run, after seeding. A run keeps the weights, and no code."""

    model_name = "own"
    task_name = "arrays"
    special_settings = ('objective.gate = "own"', *POSITION_SETTINGS)
    runs_users_code = True

    @classmethod
    def complete(cls, given: Json, folder: Path) -> RunSettings:
        """With the model's own gate and, by default, its number of loops. This imports its code."""
        model = given["model"]
        objective = given.get("objective", {})
        decided = [f"model.{key}" for key in model.keys() & {"layers", "width", "block"}]
        if isinstance(objective, dict):  # anything else is refused when the settings are parsed
            objective = {"gate": "own"} | objective
            decided += [] if objective["gate"] == "own" else ["objective.gate"]
        if decided:
            raise InputError(f"{min(decided)} is decided by your model's function; leave it out")
        with error_context("model"):
            source = OwnModel.parse(model).source
        source = str(folder / source) if ".py:" in source else source
        model = {"loops": new_module(source, None, 0).loops} | model | {"source": source}
        return super().complete(given | {"model": model, "objective": objective}, folder)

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

    @property
    def placement(self) -> Json:
        """The option dtype is training's mixed precision. A run certifies the weights that it keeps."""
        return super().placement | {"dtype": placement_of(self._new())[1]}

    def read_splits(self) -> dict[str, Dataset]:
        splits = self.task.splits(getattr(self._new(), "class_names", None))
        trained_on = np.isin(splits["test"].groups, splits["train"].groups)  # a test file may have such rows
        return splits | {"test": replace(splits["test"], trained_on=trained_on)}

    def open_model(self, device: torch.device, dtype: torch.dtype) -> Runner:
        module = _without_views(self._new())
        file = self.folder.model / OWN_WEIGHTS
        try:
            load_model(module, file)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{file}: does not hold this model's weights ({error!s:.200})") from None
        module.to(device, dtype)
        objective = self.settings.objective
        return own_runner(as_trained(module, act=objective.mixes_loops, apart=objective.per_position))

    def check(self) -> None:
        super().check()
        self.probe(self.settings.train.batch, Distributed(torch.device("cpu")))
        if self.overlap() == 1:
            raise InputError(f"{self.task.test}: all of its rows are training rows; give others, or no test")
        self.unload()

    def setup(self, distributed: Distributed) -> Setup:
        module = self._new()
        return Setup(*self._training(module, self.settings.train.batch, distributed), partial(_save, module))

    def probe(self, batch: int, distributed: Distributed) -> Probe:
        return Probe(*self._training(self._new(), batch, distributed), tokens=1)

    def overlap(self) -> float:
        trained_on = self.splits["test"].trained_on
        assert trained_on is not None
        return float(trained_on.mean())

    def _new(self) -> Any:
        return new_module(self.model.source, self.model.loops, self.settings.seed)

    def _training(self, module: Any, batch: int, distributed: Distributed) -> tuple[Any, Any]:
        settings = self.settings
        train = settings.train.model_copy(update={"batch": batch})
        return prepare_training(
            module, self.splits["train"], settings.objective, train, settings.seed, distributed
        )


def _save(module: nn.Module, folder: Path) -> None:
    with atomic(folder / OWN_WEIGHTS) as temporary:
        save_model(_without_views(module), str(temporary))


def _without_views(module: nn.Module) -> Any:
    """safetensors refuses a tensor that is part of a larger one, as a GRU's weights are on a GPU."""
    for each in (*module.parameters(), *module.buffers()):
        if each.layout == torch.strided and each.untyped_storage().nbytes() > each.nbytes:
            each.data = each.data.clone()
    return module
