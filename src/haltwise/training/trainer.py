"""The trainer: one step, the log, the saved state, and the loop that runs them and resumes.

The state holds all that the next step depends on, since a batch depends on its step's number alone.
"""

import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from haltwise.training.batching import Batch, RowBatch
from haltwise.training.loss_modules import LossModule
from haltwise.training.optimisers import Optimiser, TrainSettings, schedule
from haltwise.utils.config import Settings
from haltwise.utils.devices import Graphed, cores, dtype_name, varying_shapes
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, error_context, import_extra
from haltwise.utils.progress import Advance
from haltwise.utils.storage import read_tensors, write_tensors, write_text

Entry = dict[str, Any]

MEASURES = ("loss", "accuracy", "exit_mass", "work")  # only some models report the last


class Log:
    """The training log, a JSON line at intervals. A resumed run starts it again from its saved `entries`."""

    def __init__(self, path: Path | None, entries: list[Entry], *, tensorboard: bool) -> None:
        self.path = path
        self.entries = entries
        self.board = None
        if path is None:
            return
        write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries))
        if tensorboard:
            import_extra("tensorboard", "tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(
                path.parent / "tensorboard", purge_step=entries[-1]["step"] + 1 if entries else 0
            )

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if self.path is None:
            return
        try:
            with self.path.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise OSError(f"{self.path}: could not be written ({error.strerror})") from None
        if self.board:
            for name in MEASURES:
                for loop, value in enumerate(entry.get(name, ()), start=1):
                    self.board.add_scalar(f"{name}/loop {loop}", value, entry["step"])
            self.board.flush()


def read_log(path: Path, *, last: int = 0) -> list[Entry]:
    """The whole lines so far, or the `last` of them. Another process may be writing one more."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines[-last:]]


STEPS_TO_REPAY_COMPILING = 10_000  # on a GPU; a guess, and on a CPU compiling gains too little


def should_compile(settings: TrainSettings, device: torch.device) -> bool:
    if settings.compile != "auto":
        return settings.compile
    has_tools = find_spec("triton") is not None and shutil.which(os.environ.get("CC", "gcc")) is not None
    return device.type == "cuda" and settings.steps >= STEPS_TO_REPAY_COMPILING and has_tools


def check_dtype(dtype: str | torch.dtype) -> None:
    if dtype_name(dtype) == "float16":
        raise InputError("training in float16 would need loss scaling; use the dtype bfloat16 or float32")


def check_batch(settings: TrainSettings, distributed: Distributed) -> None:
    if settings.batch < distributed.world_size:
        raise InputError(
            f"train.batch is {settings.batch}, too few examples for {distributed.world_size} processes"
        )


class Step:
    """One training step. With static shapes, it never waits for the device.

    Call it with a step's number and batch. It returns that batch's measures: see `LossModule`.
    """

    def __init__(
        self, module: LossModule, settings: TrainSettings, dtype: torch.dtype, *, world_size: int = 1
    ) -> None:
        self.module = module
        self.clip = settings.clip
        self.dtype = dtype
        self.world_size = world_size
        self.device = module.prior.device
        self.optimiser = Optimiser(module, module.network.layers, settings, module.new_parameters())
        self.clipped_together = module.clipped_together()
        if should_compile(settings, self.device):
            module.network.compile_loop()
        self.forward: nn.Module = module
        if world_size > 1:
            self.forward = DistributedDataParallel(module, find_unused_parameters=not module.static_shapes)
        self.graphed = None
        if self.device.type == "cuda" and world_size == 1 and module.static_shapes:
            self.graphed = Graphed(lambda *tensors: self._run(Batch(*tensors)), self.device)

    @varying_shapes()
    def __call__(self, number: int, batch: Batch | RowBatch) -> Tensor:
        self.optimiser.prepare(number)
        batch = batch.to(self.device)
        return self.graphed(*batch) if self.graphed and isinstance(batch, Batch) else self._run(batch)

    def _run(self, batch: Batch | RowBatch) -> Tensor:
        self.module.zero_grad()  # first, since a capture that failed leaves gradients behind
        mixed = self.dtype != torch.float32
        with torch.autocast(
            self.device.type, self.dtype if mixed else None, enabled=mixed, cache_enabled=False
        ):
            loss, measures = self.forward(batch)
        (loss * self.world_size).backward()  # DDP averages, but the processes' losses are shares of a sum
        for parameters in self.clipped_together:
            nn.utils.clip_grad_norm_(parameters, self.clip)
        self.optimiser.step()
        self.module.zero_grad()
        return measures


_WEIGHTS = "weights/"
_OPTIMISER = "optimiser/"


class TrainProgress(Settings):
    """How far a run has come, as its saved state records it."""

    step: NonNegativeInt = 0
    seconds: NonNegativeFloat = 0.0
    threads: PositiveInt  # sums round differently with another number, so a run keeps its own
    log: tuple[Entry, ...] = ()


def save_state(path: Path, step: Step, progress: TrainProgress) -> None:
    weights = {_WEIGHTS + name: tensor for name, tensor in learnt(step.module).items()}
    optimiser = {_OPTIMISER + name: tensor for name, tensor in step.optimiser.tensors().items()}
    write_tensors(path, "training state", weights | optimiser, progress.model_dump())


def learnt(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that a checkpoint would hold, such as a batch norm's statistics."""
    stored = module.state_dict()
    return dict(module.named_parameters()) | {
        name: each for name, each in module.named_buffers() if name in stored
    }


def saved_weights(path: Path) -> dict[str, Tensor]:
    """A saved state's tensors, by the names that `learnt` gives."""
    tensors, _ = read_tensors(path, "training state")
    return {name.removeprefix(_WEIGHTS): each for name, each in tensors.items() if name.startswith(_WEIGHTS)}


def restore_state(path: Path, step: Step) -> TrainProgress:
    tensors, header = read_tensors(path, "training state")
    with error_context(path):
        for name, parameter in learnt(step.module).items():
            if _WEIGHTS + name not in tensors or tensors[_WEIGHTS + name].shape != parameter.shape:
                raise InputError(f"the tensor {name} does not fit this run's model")
            parameter.data.copy_(tensors[_WEIGHTS + name])
        step.optimiser.restore({name.removeprefix(_OPTIMISER): tensor for name, tensor in tensors.items()})
        return TrainProgress.parse(header)


def train(
    module: LossModule,
    batches: Callable[[int], Batch | RowBatch],
    settings: TrainSettings,
    *,
    state_file: Path | None,
    log_file: Path | None,
    distributed: Distributed,
    dtype: torch.dtype,
    advance: Advance = lambda steps: None,
) -> list[Entry]:
    """Train in place, and return the log. Ctrl-C or SIGTERM saves the state and raises KeyboardInterrupt."""
    step = Step(module.to(distributed.device), settings, dtype, world_size=distributed.world_size)
    progress = (
        restore_state(state_file, step)
        if state_file and state_file.exists()
        else TrainProgress(threads=torch.get_num_threads())
    )
    torch.set_num_threads(min(progress.threads, cores()))
    log = Log(log_file if distributed.is_main else None, list(progress.log), tensorboard=settings.tensorboard)
    advance(progress.step)
    saved_at = time.monotonic()
    began = saved_at - progress.seconds
    # Summed on the device, and read only when logging or saving.
    measures = torch.zeros((), device=distributed.device)
    summed = 0

    with _deferred_stop() as stop:
        for done in range(progress.step + 1, settings.steps + 1):
            measures = measures + step(done - 1, batches(done - 1))
            summed += 1
            last = done == settings.steps
            if last or done % settings.log_every == 0:
                means = (distributed.all_reduce(measures) / summed).cpu()
                if not (means.isfinite().all() and _finite(module)):
                    kept = (
                        f"; {state_file} keeps the last good state"
                        if state_file and state_file.exists()
                        else ""
                    )
                    raise InputError(f"the loss turned NaN by step {done:,}: lower train.lr{kept}")
                entry = {"step": done, "seconds": round(time.monotonic() - began, 2)}
                entry["lr"] = settings.lr * schedule(settings, done - 1)
                log.add(entry | dict(zip(MEASURES, means.double().round(decimals=5).tolist(), strict=False)))
                measures.zero_()
                summed = 0
            stopping = distributed.any(stop.is_set())  # a signal reaches each process at its own time
            due = last or stopping or time.monotonic() - saved_at >= settings.checkpoint_seconds
            if state_file and distributed.is_main and due and measures.isfinite().all() and _finite(module):
                now = {"step": done, "seconds": time.monotonic() - began, "log": tuple(log.entries)}
                save_state(state_file, step, progress.model_copy(update=now))
                saved_at = time.monotonic()
            if stopping:
                distributed.barrier()
                raise KeyboardInterrupt
            advance(1)
    return log.entries


def _finite(module: LossModule) -> bool:
    return bool(torch.nn.utils.get_total_norm(module.parameters()).isfinite())


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a request, so that the step under way ends whole."""
    stop = threading.Event()
    # A handler of someone else's stays: submitit's ignores SIGTERM, so as to requeue a preempted job.
    usual = (signal.SIG_DFL, signal.default_int_handler)
    in_charge = threading.current_thread() is threading.main_thread()
    signals = [
        each for each in (signal.SIGINT, signal.SIGTERM) if in_charge and signal.getsignal(each) in usual
    ]
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
