"""`haltwise.train`, which trains the user's own `LoopedModel` in place with the package's trainer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from haltwise.core.labels import Labels
from haltwise.core.protocols import LoopedModel, check_protocol, modules_of
from haltwise.models.fingerprints import checksum
from haltwise.tasks.base import Dataset, as_rows
from haltwise.training import trainer
from haltwise.training.objectives import OBJECTIVES, AnyObjective
from haltwise.training.optimisers import FREE_TO_CHANGE, TrainSettings
from haltwise.training.preparation import prepare_training
from haltwise.training.sketches import is_redrawn, sketch
from haltwise.utils.config import Settings
from haltwise.utils.devices import choose_dtype, dtype_name
from haltwise.utils.distributed import init_distributed
from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.folders import Owner, claim
from haltwise.utils.progress import progress, progress_hidden
from haltwise.utils.result import Result, data_frame, optional
from haltwise.utils.storage import Json, PathLike, check_out, digest, locked, write_json

STATE = "state.safetensors"
LOG = "log.jsonl"
TRAINING = Owner("a training", "training.json", "run", (STATE, LOG))


@dataclass(frozen=True, repr=False)
class TrainingLog(Result):
    """The means over each interval of training. From `loss` on, there is a value for each loop."""

    step: tuple[int, ...]
    seconds: tuple[float, ...]
    lr: tuple[float, ...]
    loss: tuple[Sequence[float], ...]
    accuracy: tuple[Sequence[float], ...]
    exit_mass: tuple[Sequence[float], ...]
    work: tuple[Sequence[float], ...] | None = optional()  # where the model skips some of it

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
        by_loop = [name for name in (*trainer.MEASURES, "loop") if name in frame]
        return frame.explode(by_loop, ignore_index=True).infer_objects()


class _Settings(Settings):
    seed: NonNegativeInt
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

    With `per_position=True`, the model's `freeze_positions` stops each position once it is confident, at a
    threshold that is drawn for each row.
    """
    check_protocol(module)
    _check_options(options)
    given: Json = {"kind": objective, "prior": prior.tolist() if hasattr(prior, "tolist") else prior}
    given |= {key: options.pop(key) for key in list(options) if key not in TrainSettings.model_fields}
    usual = {"warmup": steps // 20 if isinstance(steps, int) else 0, "weight_decay": 0.01, "compile": False}
    options = usual | options | {"steps": steps, "batch": batch_size, "lr": lr}
    settings = _Settings.parse({"seed": seed, "objective": given, "train": options})
    data = Dataset(
        inputs=as_rows(inputs),
        labels=Labels.read(labels, getattr(module, "class_names", None)),
        mask=mask,
    )
    parts = nn.ModuleList(modules_of(module))
    folder = None if out is None else Path(out)
    device = next(parts.parameters(), torch.empty(0)).device
    precision = choose_dtype(dtype, device)
    trainer.check_dtype(precision)
    with init_distributed(device) as distributed, ExitStack() as stack:
        trainer.check_batch(settings.train, distributed)
        stack.callback(parts.eval)
        training = prepare_training(module, data, settings.objective, settings.train, seed, distributed)
        if not distributed.is_main:
            stack.enter_context(progress_hidden())
        elif folder:
            check_out(folder, folder=True)
            stack.enter_context(locked(folder))
            manifest = {
                "model": digest(module.loops, _structure(parts)),
                "data": data.fingerprint(),
                "settings": _deciding(settings, dtype_name(precision)),
            }
            _claim(folder, manifest, training[0])
        distributed.barrier()
        entries = trainer.train(
            *training,
            settings.train,
            state_file=folder and folder / STATE,
            log_file=folder and folder / LOG,
            distributed=distributed,
            dtype=precision,
            advance=stack.enter_context(progress("training", steps)),
        )
    return TrainingLog(**{name: tuple(entry[name] for entry in entries) for name in entries[0]})


def _check_options(options: Json) -> None:
    """A recipe's keys are options, but for those that an argument or the model itself stands for."""
    if "gate" in options:
        raise InputError("the gate is your model's own, such as a hw.losses.Gate; leave the option gate out")
    keys = {*TrainSettings.model_fields, *(key for each in OBJECTIVES.values() for key in each.model_fields)}
    known = keys - {"kind", "gate", "batch"} | {"objective", "batch_size", "mask", "seed", "out", "dtype"}
    for key in options.keys() - known:
        raise unknown("option", key, sorted(known))


def _structure(parts: nn.Module) -> Json:
    """What tells one model from another, whatever its weights are."""
    return {
        "modules": [(name, type(part).__name__) for name, part in parts.named_modules()],
        "weights": [(name, list(each.shape), each.requires_grad) for name, each in parts.named_parameters()],
    }


def _deciding(settings: _Settings, dtype: str | None) -> Json:
    """The settings that decide what is learned, as a manifest holds them."""
    return settings.model_dump(mode="json", exclude={"train": set(FREE_TO_CHANGE)}) | {"dtype": dtype}


def _claim(folder: Path, manifest: Json, module: nn.Module) -> None:
    """Tie the locked folder to this training. Its saved weights must be this model's, at an earlier step."""
    state = folder / STATE
    saved = trainer.saved_weights(state) if state.exists() else None
    weights = dict(module.named_parameters())
    buffers = {name: each for name, each in trainer.learnt(module).items() if name not in weights}
    start = {"weights": [*map(sketch, weights.values())], "buffers": checksum(buffers.values())}

    def is_saved(tensors: Mapping[str, Tensor]) -> bool:
        return all(
            saved and name in saved and torch.equal(each.cpu(), saved[name]) for name, each in tensors.items()
        )

    def changes(stored: Json) -> Iterator[str]:
        if saved is None:
            return
        stored = stored | {"settings": _stored_settings(stored, folder)}
        phrases = {"model": "another model", "data": "other data", "settings": "other settings"}
        yield from (phrase for key, phrase in phrases.items() if stored.get(key) != manifest[key])
        if not is_saved({name: each for name, each in weights.items() if not each.requires_grad}):
            yield "another model, whose frozen weights differ"
        if stored.get("start", start)["buffers"] != start["buffers"] and not is_saved(buffers):
            yield "another model, whose buffers differ"
        began = zip(stored.get("start", start)["weights"], start["weights"], strict=False)
        if not all(starmap(is_redrawn, began)) and not is_saved(weights):
            yield "another model, which began from other weights"

    stored = claim(folder, TRAINING, changes)
    began = stored.get("start", start) if stored and saved else start
    write_json(folder / TRAINING.manifest, "run", manifest | {"start": began})


def _stored_settings(stored: Json, folder: Path) -> Json:
    """A manifest's settings, in which each that its release did not write has its default."""
    given = stored.get("settings")
    with error_context(folder / TRAINING.manifest):
        if not isinstance(given, dict):
            raise InputError("settings is missing; restore that file, or delete its folder to train again")
        rest = {key: value for key, value in given.items() if key != "dtype"}
        return _deciding(_Settings.parse(rest), given.get("dtype"))
