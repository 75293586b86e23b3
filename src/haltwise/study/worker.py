"""What a worker does for one run. It is given the run's folder, and reads all else from there."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from haltwise.errors import InputError
from haltwise.hardware import choose_device
from haltwise.storage import write_text
from haltwise.study.folder import RunFolder, locked
from haltwise.study.results import analyse_run
from haltwise.study.run import record_run, time_run, train_run
from haltwise.team import Team


def work(path: str, device: str, dtype: str, *, timed: bool) -> None:
    """Take a run as far as it goes. `timed` is for a worker that has its hardware to itself."""
    folder, team = RunFolder(Path(path)), Team(choose_device(device))
    if team.device.index is not None:
        torch.cuda.set_device(team.device)
    with locked(folder.path), failure_noted(folder):
        train_run(folder, team, dtype)
        record_run(folder, team, dtype)
        analyse_run(folder)
        if timed:
            time_run(folder, team.device, dtype)


def work_as_child(path: str, device: str, dtype: str, threads: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    try:
        work(path, device, dtype, timed=False)
    except (InputError, OSError) as error:  # not noted in the folder, which is locked or on a full disk
        sys.exit(f"haltwise: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def failure_noted(folder: RunFolder) -> Iterator[None]:
    """Keep a failure in the run's folder, cause first, so that it stops no other run."""
    try:
        yield
    except Exception as error:
        foreseen = isinstance(error, InputError | OSError)
        note = f"{error}\n" if foreseen else f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"
        try:
            write_text(folder.error, note)
        except OSError:
            raise error from None  # a full disk must not hide what failed first


def _die_with_parent() -> None:
    """A worker that outlived a killed study would hold its run's lock against the next attempt."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
