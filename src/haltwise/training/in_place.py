"""`haltwise.train`, which trains the user's own `LoopedModel` in place with the package's trainer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from haltwise.core.labels import PLACEHOLDERS, Labels, as_numbers
from haltwise.core.losses import NO_LABEL
from haltwise.core.protocols import LoopedModel, check_has_logits, check_protocol, modules_of
from haltwise.tasks.base import Dataset, by_position, pick
from haltwise.training import trainer
from haltwise.training.batching import RowBatches
from haltwise.training.loss_modules import LoopedLossModule
from haltwise.training.objectives import AnyObjective, Objective
from haltwise.training.optimisers import FREE_TO_CHANGE, TrainSettings
from haltwise.utils.config import Settings
from haltwise.utils.devices import choose_dtype, compiled
from haltwise.utils.distributed import Distributed, init_distributed
from haltwise.utils.errors import InputError
from haltwise.utils.progress import progress, progress_hidden
from haltwise.utils.result import Result, data_frame
from haltwise.utils.storage import Json, PathLike, check_out, locked, read_json, write_json

MANIFEST = "training.json"


@dataclass(frozen=True, repr=False)
class TrainingLog(Result):
    """The means over each interval of training. The last three have a value for each loop."""

    step: tuple[int, ...]
    seconds: tuple[float, ...]
    lr: tuple[float, ...]
    loss: tuple[Sequence[float], ...]
    accuracy: tuple[Sequence[float], ...]
    exit_mass: tuple[Sequence[float], ...]

    def __str__(self) -> str:
        by_loop = ", ".join(f"{each:.1%}" for each in self.accuracy[-1])
        return (
            f"Trained for {self.step[-1]:,} steps in {self.seconds[-1]:.0f} s. Training accuracy by loop: "
            f"{by_loop}"
        )

    def __repr__(self) -> str:
        return f"<{self}>"

    def _repr_html_(self) -> Any:
        return None  # a notebook then shows the text

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each interval and loop."""
        frame = data_frame(self.to_json()).assign(loop=[list(range(1, len(each) + 1)) for each in self.loss])
        return frame.explode([*trainer.MEASURES, "loop"], ignore_index=True).infer_objects()


class _Settings(Settings):
    seed: int
    objective: AnyObjective
    train: TrainSettings


def train(
    module: LoopedModel,
    inputs: Any,
    labels: Any,
    *,
    objective: str = "fixed",
    prior: str | float | Sequence[float] = "uniform",
    steps: int = 1000,
    batch_size: int = 64,
    lr: float = 1e-3,
    mask: Any = None,
    seed: int = 0,
    out: PathLike | None = None,
    dtype: str | torch.dtype = "float32",
    **options: Any,
) -> TrainingLog:
    """Train any `LoopedModel` in place, on the device that it is on, and leave it in eval mode.

    `labels` are [N], or [N, P] for many positions, of which those count that `mask` and the model's own mask
    keep, and whose label is not -1 or -100. The other `options` are a recipe's [objective] and [train]
    settings, such as `beta`, `sampling` and `weight_decay`. With a folder as `out`, the same call again
    resumes, or loads the finished weights. Under torchrun, the processes share each batch.
    """
    check_protocol(module)
    given: Json = {"kind": objective, "prior": prior}
    given |= {key: options.pop(key) for key in list(options) if key not in TrainSettings.model_fields}
    usual = {"warmup": steps // 20 if isinstance(steps, int) else 0, "weight_decay": 0.01, "compile": False}
    options = usual | options | {"steps": steps, "batch": batch_size, "lr": lr}
    settings = _Settings.parse({"seed": seed, "objective": given, "train": options})
    data = Dataset(
        inputs=by_position(inputs),
        labels=Labels.read(labels, getattr(module, "class_names", None)),
        mask=mask,
    )
    parts, folder = nn.ModuleList(modules_of(module)), None if out is None else Path(out)
    device = next(parts.parameters(), torch.empty(0)).device
    trainer.check_dtype(precision := choose_dtype(dtype, device))
    with init_distributed(device) as distributed, ExitStack() as stack:
        trainer.check_batch(settings.train, distributed)
        stack.callback(parts.eval)
        training = prepare_training(module, data, settings.objective, settings.train, seed, distributed)
        if not distributed.is_main:
            stack.enter_context(progress_hidden())
        elif folder:
            stack.enter_context(_claimed(folder, settings, data))
        distributed.barrier()
        entries = trainer.train(
            *training,
            settings.train,
            state_file=folder and folder / "state.safetensors",
            log_file=folder and folder / "log.jsonl",
            distributed=distributed,
            dtype=precision,
            advance=stack.enter_context(progress("training", steps)),
        )
    return TrainingLog(**{name: tuple(entry[name] for entry in entries) for name in entries[0]})


def prepare_training(
    module: LoopedModel,
    data: Dataset,
    objective: Objective,
    settings: TrainSettings,
    seed: int,
    distributed: Distributed,
) -> tuple[LoopedLossModule, RowBatches]:
    """What the trainer takes, after checking that this model can be trained so."""
    network, labels = _Trainable(module), _labels(data)
    _check(network, data.inputs, labels, objective, settings)
    batches = RowBatches(data.inputs, labels, settings.batch, seed, distributed)
    return LoopedLossModule(network.train(), objective), batches


class _Trainable(nn.Module):
    """A LoopedModel, which need not be a module itself, as the trainer sees it."""

    def __init__(self, module: LoopedModel) -> None:
        super().__init__()
        self.parts, self.heads, self.loops = nn.ModuleList(modules_of(module)), nn.ModuleList(), module.loops
        self.start, self.step, self.observe, self.select = (
            module.start,
            module.step,
            module.observe,
            module.select,
        )
        self._named = {name: getattr(module, name, None) for name in ("gate", "layers")}

    @property
    def gate(self) -> nn.Module | None:
        return each if isinstance(each := self._named["gate"], nn.Module) else None

    @property
    def layers(self) -> nn.Module:
        return each if isinstance(each := self._named["layers"], nn.Module) else nn.Identity()

    def compile_loop(self) -> None:
        self.step = compiled(self.step, dynamic=True)


def _labels(data: Dataset) -> NDArray[np.int64]:
    """Positions that the mask leaves out get no label."""
    inputs, numbers, mask = data.inputs, data.labels.numbers, data.mask
    if numbers is None or numbers.shape[:1] != (len(inputs),) or not len(inputs):
        raise InputError(
            f"training needs a label for each of the {len(inputs):,} inputs, and at least one input"
        )
    numbers = np.where(np.isin(numbers, PLACEHOLDERS), NO_LABEL, numbers)
    if mask is not None:
        if (mask := as_numbers("mask", mask)).shape != numbers.shape:
            raise InputError(
                f"the mask has the shape {list(mask.shape)}, but the labels have {list(numbers.shape)}"
            )
        numbers = np.where(mask, numbers, NO_LABEL)
    return numbers


def _check(
    network: _Trainable, inputs: Any, labels: NDArray, objective: Objective, settings: TrainSettings
) -> None:
    """Refuse what would fail later, from one loop on two rows."""
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(
            "the model has no weights to train: it must be an nn.Module, or hold some as attributes, and "
            "they must require gradients"
        )
    if objective.distils or settings.epochs:
        raise InputError(
            "distil and epochs apply only to haltwise finetune; choose another objective, or give steps"
        )
    if settings.optimiser == "muon" and not list(network.layers.parameters()):
        raise InputError(
            "Muon trains the shared block, so the model must have that as a module called layers"
        )
    objective.check_loops(network.loops)
    with torch.no_grad():
        state = network.eval().start(pick(inputs, np.arange(min(len(inputs), 2))))
        seen = network.observe(network.step(state, 1), ("logits", "hidden", "gate_logits"))
    _check_observation(seen, labels, objective, network.gate)


def _check_observation(
    seen: Mapping[str, Tensor], labels: NDArray, objective: Objective, gate: nn.Module | None
) -> None:
    check_has_logits(seen)
    if objective.needs_gate and "gate_logits" not in seen:
        raise InputError(
            f'the objective {objective.kind} needs a gate, but observe gave no "gate_logits". '
            "Add one, such as hw.losses.Gate, or use the objective fixed"
        )
    if objective.detach_gate and (gate is None or "hidden" not in seen):
        raise InputError(
            "the objective detached applies the gate itself, so the model must have a module called gate, "
            'and give its input as "hidden"'
        )
    logits = seen["logits"]
    if labels.shape[1:] != logits.shape[1:-1]:
        raise InputError(
            f"each label has shape {list(labels.shape[1:])}, but answers have {list(logits.shape[1:-1])}"
        )
    outside = (labels != NO_LABEL) & ((labels < 0) | (labels >= logits.shape[-1]))
    if outside.any() and "mask" not in seen:  # the model's own mask may leave them out
        raise InputError(
            f"the label {labels[outside][0]} is out of range for {logits.shape[-1]} classes; labels count "
            f"from 0, and {NO_LABEL} is no label"
        )


@contextmanager
def _claimed(folder: Path, settings: _Settings, data: Dataset) -> Iterator[None]:
    """Lock the folder, and refuse one whose saved state is of other settings or data."""
    check_out(folder, folder=True)
    free = {"train": set(FREE_TO_CHANGE)}
    manifest = {"settings": settings.model_dump(mode="json", exclude=free), "data": data.fingerprint()}
    with locked(folder):
        if not (file := folder / MANIFEST).exists():
            if taken := [name for name in ("state.safetensors", "log.jsonl") if (folder / name).exists()]:
                raise InputError(
                    f"{folder / taken[0]} exists but is not from haltwise.train; use another out"
                )
        elif (folder / "state.safetensors").exists() and (stored := read_json(file, "run")) != manifest:
            change = "settings" if stored.get("data") == manifest["data"] else "data"
            raise InputError(
                f"{folder} holds a training with other {change}; use another out, or delete the folder"
            )
        write_json(file, "run", manifest)
        yield
