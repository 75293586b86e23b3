"""The training state: all that the next step depends on. Batches depend on the step's number alone."""

from pathlib import Path

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from haltwise.errors import InputError, located
from haltwise.settings import Settings
from haltwise.storage import read_tensors, write_tensors
from haltwise.training.log import Entry
from haltwise.training.step import Step

_WEIGHTS, _OPTIMISER = "weights/", "optimiser/"


class Reached(Settings):
    step: NonNegativeInt = 0
    seconds: NonNegativeFloat = 0.0
    threads: PositiveInt  # sums round differently with another number, so a run keeps its own
    log: tuple[Entry, ...] = ()


def save_state(path: Path, step: Step, reached: Reached) -> None:
    weights = {_WEIGHTS + name: tensor for name, tensor in step.objective.named_parameters()}
    optimiser = {_OPTIMISER + name: tensor for name, tensor in step.optimiser.tensors().items()}
    write_tensors(path, "training state", weights | optimiser, reached.model_dump())


def restore_state(path: Path, step: Step) -> Reached:
    tensors, header = read_tensors(path, "training state")
    with located(path):
        for name, parameter in step.objective.named_parameters():
            if _WEIGHTS + name not in tensors or tensors[_WEIGHTS + name].shape != parameter.shape:
                raise InputError(f"the tensor {name} does not fit this run's model")
            parameter.data.copy_(tensors[_WEIGHTS + name])
        step.optimiser.restore({name.removeprefix(_OPTIMISER): tensor for name, tensor in tensors.items()})
        return Reached.parse(header)
