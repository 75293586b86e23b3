"""Where jobs run: in this process, in a worker process for each core or GPU, or on Slurm through submitit.

A worker is `python -m haltwise.experiments.launch SPEC`. Its outcome is read from its run's folder.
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
from haltwise.experiments.evaluation import EvaluationJob
from haltwise.experiments.finetuning import FinetuningJob
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.lenses import LensJob
from haltwise.experiments.own_model import OwnModelJob
from haltwise.experiments.pipeline import (
    Job,
    RunOptions,
    record_shard,
    record_splits,
    run_job,
    unfinished_recordings,
)
from haltwise.experiments.plan import EvaluationSettings, RunSettings
from haltwise.experiments.text import TextJob
from haltwise.experiments.training import SequenceJob, TrainingJob
from haltwise.models.registry import PretrainedDecoder
from haltwise.tasks.arrays import Arrays
from haltwise.tasks.classification import Classification
from haltwise.tasks.text import Text
from haltwise.utils.devices import choose_device
from haltwise.utils.distributed import Distributed, init_distributed, world_size
from haltwise.utils.errors import InputError, import_extra, log
from haltwise.utils.imports import EXTENSIONS, import_object, reference_to
from haltwise.utils.progress import progress, progress_hidden
from haltwise.utils.storage import Json, locked, write_text

POLL_SECONDS = 0.25
SLURM_MINUTES = 240
SLURM_REQUEUES = 20

Tick = Callable[[], None]


def training_job(
    settings: RunSettings, path: Path, options: RunOptions, recipe: str | None = None
) -> TrainingJob:
    """The job for a run, which its kinds of model and task decide."""
    kinds: dict[type, type[TrainingJob]] = {
        PretrainedDecoder: LensJob,
        Text: TextJob,
        Classification: FinetuningJob,
        Arrays: OwnModelJob,
    }
    kind = kinds.get(type(settings.model)) or kinds.get(type(settings.task), SequenceJob)
    return kind(settings, path, options, recipe)


def run_study(jobs: Sequence[Job], out: Path, options: RunOptions) -> None:
    """Run the jobs that are not done. One that fails has its cause in its folder, and stops no other."""
    _refuse_torchrun()
    local, workers = options.slurm is None, _workers(jobs[0], options)
    for job in jobs:
        with locked(job.folder.path):
            job.reserve()
    # A Slurm job also times its run. On this machine, timing waits until the others have finished.
    pending = [job for job in jobs if not job.folder.analysis.exists() or (not local and _untimed(job))]
    log.info("%d of %d runs are left to do, in %s", len(pending), len(jobs), out)
    specs = _specs(pending, options) if jobs[0].one_for_each_core or workers > 1 or not local else None
    if pending and specs:
        done, total = (sum(each) for each in zip(*(job.work() for job in pending), strict=True))
        with progress(jobs[0].progress_name, total, done=done) as advance:

            def tick() -> None:
                nonlocal done
                before, done = done, sum(job.work()[0] for job in pending)
                advance(done - before)

            _launch([spec | {"lock": True, "quiet": True} for spec in specs], options, workers, tick, out)
    for number, job in enumerate(() if specs else pending, 1):
        log.info(f"{job.folder.path.name}, {number} of {len(pending)}")
        with locked(job.folder.path), job.folder.failure_noted():
            run_job(job, Distributed(choose_device(options.device)), timed=True)
        job.unload()
    for job in jobs:
        if (
            local
            and job.folder.analysis.exists()
            and not job.folder.error.exists()
            and (specs or job not in pending)
        ):
            with job.folder.failure_noted():
                job.time()
            job.unload()


def run_alone(job: Job) -> None:
    """Run one job, whose folder the caller has locked. Several workers share its recording."""
    _refuse_torchrun()
    options, folder, shards = job.options, job.folder, job.options.workers or 1
    job.reserve()
    recorded = all(folder.record(split).exists() for split in job.split_names)
    specs = _specs([job], options) if options.slurm is not None or (shards > 1 and not recorded) else None
    if specs and shards > 1 and not recorded:
        job.unload()
        parts = [specs[0] | {"shard": [rank, shards], "quiet": rank > 0} for rank in range(shards)]
        _launch(parts, options, shards, lambda: None, folder.path)
    if specs and options.slurm is not None and not folder.error.exists():
        _launch(specs, options, 1, lambda: None, folder.path)
    if cause := folder.cause_of_failure():
        raise ChildProcessError(f"{cause} (see {folder.error})")
    if options.slurm is None:
        run_job(job, Distributed(choose_device(options.device)), timed=True)


def train_alone(job: Job) -> bool:
    """Train and record one run, in this process or in each of torchrun's. Returns whether it is the main."""
    with (
        init_distributed(choose_device(job.options.device)) as distributed,
        locked(job.folder.path) if distributed.is_main else progress_hidden(),
    ):
        if distributed.is_main:
            job.reserve()
        distributed.barrier()
        job.prepare(distributed)
        record_splits(job, distributed)
    return distributed.is_main


def launch_locally(specs: Sequence[Json], device: torch.device, workers: int, tick: Tick) -> None:
    """Run each spec in its own process, so that a crash spoils no other. `tick` is called meanwhile."""
    gpus, workers = torch.cuda.device_count() if device.type == "cuda" else 0, min(workers, len(specs))
    free = [f"cuda:{index % gpus}" if gpus else None for index in range(workers)]
    # The worker finds every module where this process does, and none in its own working folder besides.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in sys.path)}
    waiting, running = list(specs), dict[subprocess.Popen, tuple[Json, str | None]]()
    try:
        while waiting or running:
            while waiting and free:
                spec, gpu = waiting.pop(0), free.pop(0)
                spec = spec | {"gpu": gpu, "threads": max(1, torch.get_num_threads() // workers)}
                command = [sys.executable, "-P", "-m", __name__, json.dumps(spec)]
                running[subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=environment)] = (
                    spec,
                    gpu,
                )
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
            work(spec | {"timed": True})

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
        job: Job
        if "evaluate" in spec:
            job = EvaluationJob(EvaluationSettings.parse(spec["evaluate"]), path, options)
        else:
            job = training_job(RunSettings.parse(spec["train"]), path, options)
        distributed = Distributed(choose_device(options.device))
        if "shard" in spec:
            job.prepare(distributed)
            record_shard(job, unfinished_recordings(job), *spec["shard"])
        else:
            run_job(job, distributed, timed=spec.get("timed", False))


def _specs(jobs: Sequence[Job], options: RunOptions) -> list[Json] | None:
    """What the jobs' workers are given. None if something of the user's exists only in this process."""
    code = [*EXTENSIONS, *(each.function for each in options.readouts), *filter(None, [options.baseline])]
    specs = [job.spec() for job in jobs]
    if not all(map(reference_to, code)) or None in specs:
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
        shared | (spec or {}) | {"folder": str(job.folder.path.resolve())}
        for job, spec in zip(jobs, specs, strict=True)
    ]


def _workers(job: Job, options: RunOptions) -> int:
    """How many jobs run at a time. On Slurm, 0 is no limit."""
    if options.slurm is not None:
        return 0 if options.workers is None else options.workers
    device = choose_device(options.device)
    if device.type == "cuda":
        return options.workers or torch.cuda.device_count()
    # PyTorch's own count of threads leaves out hyperthreads, and obeys OMP_NUM_THREADS.
    return options.workers or (
        torch.get_num_threads() if device.type == "cpu" and job.one_for_each_core else 1
    )


def _launch(specs: Sequence[Json], options: RunOptions, workers: int, tick: Tick, out: Path) -> None:
    if options.slurm is None:
        launch_locally(specs, choose_device(options.device), workers, tick)
    else:
        launch_on_slurm(specs, options, workers, tick, out / "slurm")


def _untimed(job: Job) -> bool:
    return job.folder.policy.exists() and not job.folder.timing.exists()


def _note_lost(spec: Json, cause: str) -> None:
    if not (error := RunFolder(Path(spec["folder"])).error).exists():
        write_text(error, f"{cause}\n")


def _refuse_torchrun() -> None:
    if world_size() > 1:
        raise InputError(
            "torchrun shares one training run between processes: use it with haltwise train, or with "
            "finetune and no grid"
        )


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
