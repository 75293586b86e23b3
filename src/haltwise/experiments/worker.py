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

from haltwise.experiments.folder import RunFolder, locked
from haltwise.experiments.results.run import analyse_run
from haltwise.experiments.run import record_run, time_run, train_run
from haltwise.utils.devices import choose_device
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError
from haltwise.utils.storage import write_text


def work(path: str, device: str, dtype: str, *, timed: bool) -> None:
    """Take a run as far as it goes. `timed` is for a worker that has its hardware to itself."""
    folder, distributed = RunFolder(Path(path)), Distributed(choose_device(device))
    if distributed.device.index is not None:
        torch.cuda.set_device(distributed.device)
    with locked(folder.path), failure_noted(folder):
        train_run(folder, distributed, dtype)
        record_run(folder, distributed, dtype)
        analyse_run(folder)
        if timed:
            time_run(folder, distributed.device, dtype)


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
