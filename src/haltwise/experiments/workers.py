"""Workers: a process for each core or GPU, or a Slurm job through submitit.

A worker is `python -m haltwise.experiments.workers SPEC`. Its outcome is read from its run's folder.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from haltwise.core.readouts import import_readout
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.job import Job
from haltwise.experiments.settings import EvaluationSettings, RunOptions, RunSettings
from haltwise.experiments.sources.registry import source_of
from haltwise.utils.devices import choose_device
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, import_extra, log
from haltwise.utils.imports import EXTENSIONS, import_object, reference_to
from haltwise.utils.progress import progress_hidden
from haltwise.utils.storage import Json, locked, write_text

POLL_SECONDS = 0.25
SLURM_MINUTES = 240
SLURM_REQUEUES = 20

Tick = Callable[[], None]


def launch_locally(specs: Sequence[Json], device: torch.device, workers: int, tick: Tick) -> None:
    """Run each spec in its own process, so that a crash spoils no other. `tick` is called meanwhile."""
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    workers = min(workers, len(specs))
    free = [f"cuda:{index % gpus}" if gpus else None for index in range(workers)]
    # The worker finds every module where this process does, and none in its own working folder besides.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in sys.path)}
    waiting = list(specs)
    running: dict[subprocess.Popen, tuple[Json, str | None]] = {}
    try:
        while waiting or running:
            while waiting and free:
                spec = waiting.pop(0)
                gpu = free.pop(0)
                spec = spec | {"gpu": gpu, "threads": max(1, torch.get_num_threads() // workers)}
                command = [sys.executable, "-P", "-m", __name__, json.dumps(spec)]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=environment)
                running[process] = spec, gpu
            time.sleep(POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                spec, gpu = running.pop(process)
                process.communicate()
                free.append(gpu)
                if process.returncode:
                    _note_lost(spec, f"its process ended with code {process.returncode}")
            tick()
    finally:
        for process in running:
            process.terminate()  # it saves its state first
        for process in running:
            process.wait()


def launch_on_slurm(specs: Sequence[Json], options: RunOptions, workers: int, tick: Tick, logs: Path) -> None:
    """Submit one job array. A job that meets its time limit is queued again, and resumes."""
    submitit = import_extra("submitit", "slurm")

    class Requeued(submitit.helpers.Checkpointable):  # type: ignore[name-defined]
        def __call__(self, spec: Json) -> None:
            work(spec | {"until": "time"})

    parameters = {"job_name": "haltwise", "time": SLURM_MINUTES, "array_parallelism": workers or len(specs)}
    parameters |= {"gpus_per_node": 1} if options.device == "cuda" else {}
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=SLURM_REQUEUES)
        executor.update_parameters(**parameters | dict(options.slurm or {}))
        jobs = executor.map_array(Requeued(), specs)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"could not submit to Slurm: {error}") from None
    log.info("submitted %d jobs to Slurm; their logs are in %s", len(jobs), logs)
    try:
        # A job's outcome is read from its run's folder, never from submitit's pickle of it.
        while not all(job.done() for job in jobs):
            time.sleep(4 * POLL_SECONDS)
            tick()
    except BaseException:
        for job in jobs:
            job.cancel(check=False)
        raise
    for spec, job in zip(specs, jobs, strict=True):
        # The rows of a lost shard are recorded by the job that follows the shards.
        if "shard" not in spec and not RunFolder(Path(spec["folder"])).analysis.exists():
            _note_lost(spec, f"its Slurm job ended early; see {job.paths.stderr}")


def work(spec: Json) -> None:
    """A worker's whole task: rebuild a job from its spec, and run it or record one shard of it."""
    path = Path(spec["folder"])
    lock = locked(path) if spec.get("lock") else nullcontext()
    with lock, RunFolder(path).failure_noted(), progress_hidden() if spec.get("quiet") else nullcontext():
        for reference in spec["extensions"]:
            import_object(reference, "extension")
        if spec.get("gpu"):
            torch.cuda.set_device(spec["gpu"])  # which is then what the device "cuda" means
        options = RunOptions(
            **spec["options"],
            readouts=[import_readout(reference) for reference in spec["readouts"]],
            baseline=spec["baseline"] and import_object(spec["baseline"], "baseline"),
        )
        settings = (RunSettings if spec["trains"] else EvaluationSettings).parse(spec["settings"])
        job = Job(source_of(settings, path, options))
        if "shard" in spec:
            job.claim()
            job.record_shard(job.unfinished_recordings(), *spec["shard"])
        else:
            job.run(Distributed(choose_device(options.device)), spec.get("until", "analyse"))


def specs_of(jobs: Sequence[Job], options: RunOptions) -> list[Json] | None:
    """What the jobs' workers are given. None if something of the user's exists only in this process."""
    code = [*EXTENSIONS, *(each.function for each in options.readouts), *filter(None, [options.baseline])]
    if not all(map(reference_to, code)) or any(job.source.is_in_memory for job in jobs):
        problem = (
            "a worker cannot import a model object, or code that is defined in a notebook or the main script"
        )
        if options.slurm is not None:
            raise InputError(f"{problem}; put it in a file, and name it as FILE.py:NAME")
        log.warning(f"{problem}, so all runs in this process")
        return None
    shared = {
        "options": {"device": options.device, "dtype": options.dtype, "batch_size": options.batch_size},
        "extensions": [reference_to(each) for each in EXTENSIONS],
        "readouts": [reference_to(each.function) for each in options.readouts],
        "baseline": options.baseline and reference_to(options.baseline),
    }
    return [
        shared
        | {"folder": str(job.folder.path.resolve()), "trains": job.source.trains}
        | {"settings": job.source.settings.model_dump(mode="json")}
        for job in jobs
    ]


def count_workers(options: RunOptions, *, one_for_each_core: bool) -> int:
    """How many jobs run at a time. On Slurm, 0 is no limit."""
    if options.slurm is not None:
        return 0 if options.workers is None else options.workers
    device = choose_device(options.device)
    if device.type == "cuda":
        return options.workers or torch.cuda.device_count()
    # PyTorch's own count of threads leaves out hyperthreads, and obeys OMP_NUM_THREADS.
    return options.workers or (torch.get_num_threads() if device.type == "cpu" and one_for_each_core else 1)


def launch(
    specs: Sequence[Json], options: RunOptions, workers: int, out: Path, tick: Tick = lambda: None
) -> None:
    if options.slurm is None:
        launch_locally(specs, choose_device(options.device), workers, tick)
    else:
        launch_on_slurm(specs, options, workers, tick, out / "slurm")


def _note_lost(spec: Json, cause: str) -> None:
    error = RunFolder(Path(spec["folder"])).error
    if not error.exists():
        write_text(error, f"{cause}\n")


def _exit_with_parent() -> None:
    """A worker that outlived a killed command would hold its run's lock against the next attempt."""
    os.read(0, 1)  # the parent writes nothing, so this returns when the parent is gone
    os._exit(1)


def worker_main(spec: Json) -> None:
    torch.set_num_threads(spec["threads"])
    try:
        work(spec)
    except (InputError, OSError) as error:  # not noted in the folder, which is locked or on a full disk
        sys.exit(f"haltwise: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    worker_main(json.loads(sys.argv[1]))
