"""The training loop: step, log, save, and go on from the last save."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from haltwise.errors import InputError
from haltwise.hardware import cores
from haltwise.progress import Advance
from haltwise.team import Team
from haltwise.training.batch import Batch
from haltwise.training.log import MEASURES, Log
from haltwise.training.objective import Objective
from haltwise.training.optimiser import schedule
from haltwise.training.settings import TrainSettings
from haltwise.training.state import Reached, restore_state, save_state
from haltwise.training.step import Step


def train(
    objective: Objective,
    batches: Callable[[int], Batch],
    settings: TrainSettings,
    *,
    state_file: Path,
    log_file: Path,
    team: Team,
    dtype: torch.dtype,
    advance: Advance = lambda steps: None,
) -> None:
    """Train in place. Ctrl-C or SIGTERM saves the state, then raises KeyboardInterrupt."""
    step = Step(objective.to(team.device), settings, dtype, processes=team.size)
    reached = (
        restore_state(state_file, step) if state_file.exists() else Reached(threads=torch.get_num_threads())
    )
    torch.set_num_threads(min(reached.threads, cores()))
    log = Log(log_file, list(reached.log), tensorboard=settings.tensorboard) if team.leads else None
    advance(reached.step)
    saved_at = time.monotonic()
    began = saved_at - reached.seconds
    # Summed on the device, and read only when logging or saving.
    measures, summed = torch.zeros(len(MEASURES), len(objective.prior), device=team.device), 0

    with _deferred_stop() as stop:
        for done in range(reached.step + 1, settings.steps + 1):
            measures += step(done - 1, batches(done - 1))
            summed += 1
            last = done == settings.steps
            if last or done % settings.log_every == 0:
                means = (team.total(measures) / summed).cpu()
                if not (means.isfinite().all() and _finite(objective)):
                    kept = f"; {state_file} keeps the last good state" if state_file.exists() else ""
                    raise InputError(f"the loss turned NaN by step {done:,}: lower train.lr{kept}")
                if log:
                    entry = {"step": done, "seconds": round(time.monotonic() - began, 2)}
                    entry["lr"] = settings.lr * schedule(settings, done - 1)
                    log.add(
                        entry | dict(zip(MEASURES, means.double().round(decimals=5).tolist(), strict=True))
                    )
                measures.zero_()
                summed = 0
            stopping = stop.is_set()
            due = last or stopping or time.monotonic() - saved_at >= settings.checkpoint_seconds
            if log and due and measures.isfinite().all() and _finite(objective):
                now = {"step": done, "seconds": time.monotonic() - began, "log": tuple(log.entries)}
                save_state(state_file, step, reached.model_copy(update=now))
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt
            advance(1)


def _finite(objective: Objective) -> bool:
    return bool(torch.nn.utils.get_total_norm(objective.parameters()).isfinite())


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
