"""Start a study's workers: on this machine, one for each core or GPU, or on Slurm through submitit."""

import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from haltwise.experiments.folder import RunFolder
from haltwise.experiments.worker import work, work_as_child
from haltwise.utils.errors import InputError, import_extra, log
from haltwise.utils.storage import write_text

POLL_SECONDS = 1.0
SLURM_MINUTES = 240
SLURM_REQUEUES = 20


def launch_locally(
    folders: Sequence[RunFolder],
    device: torch.device,
    dtype: str,
    workers: int | None,
    tick: Callable[[], None],
) -> None:
    """Each run gets a process of its own, so even a crash spoils no other. `tick` is called meanwhile."""
    # PyTorch's own count of threads leaves out hyperthreads, and obeys OMP_NUM_THREADS.
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    workers = min(workers or gpus or (torch.get_num_threads() if device.type == "cpu" else 1), len(folders))
    free = [f"cuda:{slot % gpus}" if gpus else device.type for slot in range(workers)]
    waiting, running = list(folders), dict[BaseProcess, tuple[RunFolder, str]]()
    try:
        while waiting or running:
            while waiting and free:
                folder, place = waiting.pop(0), free.pop(0)
                arguments = (str(folder.path), place, dtype, max(1, torch.get_num_threads() // workers))
                child = multiprocessing.get_context("spawn").Process(target=work_as_child, args=arguments)
                child.start()
                running[child] = folder, place
            wait([process.sentinel for process in running], POLL_SECONDS)
            for process in [process for process in running if not process.is_alive()]:
                folder, place = running.pop(process)
                free.append(place)
                _note_if_lost(folder, f"its process ended with code {process.exitcode}")
            tick()
    finally:
        for process in running:
            process.terminate()  # training saves its state first
        for process in running:
            process.join()


def launch_on_slurm(
    folders: Sequence[RunFolder],
    device: str,
    dtype: str,
    workers: int | None,
    tick: Callable[[], None],
    *,
    logs: Path,
    options: Mapping[str, Any],
) -> None:
    """One job array. A job that meets its time limit is queued again, and goes on from its last save."""
    submitit = import_extra("submitit", "slurm")

    class Job(submitit.helpers.Checkpointable):  # type: ignore[name-defined]
        def __call__(self, path: str) -> None:
            work(path, device, dtype, timed=True)

    parameters = {"job_name": "haltwise", "time": SLURM_MINUTES, "array_parallelism": workers or len(folders)}
    parameters |= {"gpus_per_node": 1} if device == "cuda" else {}
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=SLURM_REQUEUES)
        executor.update_parameters(**parameters | dict(options))
        jobs = executor.map_array(Job(), [str(folder.path.resolve()) for folder in folders])
    except (RuntimeError, ValueError) as error:
        raise InputError(f"could not submit to Slurm: {error}") from None
    log.info("submitted %d jobs to Slurm; their logs are in %s", len(jobs), logs)
    try:
        # A job's outcome is read from its run's folder, never from submitit's pickle of it.
        while not all(job.done() for job in jobs):
            time.sleep(POLL_SECONDS)
            tick()
    except BaseException:
        for job in jobs:
            job.cancel(check=False)
        raise
    for folder, job in zip(folders, jobs, strict=True):
        _note_if_lost(folder, f"its Slurm job ended early; see {job.paths.stderr}")


def _note_if_lost(folder: RunFolder, cause: str) -> None:
    if not folder.analysis.exists() and not folder.error.exists():
        write_text(folder.error, f"{cause}\n")
