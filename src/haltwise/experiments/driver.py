"""The one driver, which runs jobs here, in worker processes or on Slurm."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from haltwise.experiments.job import Job, Stage
from haltwise.experiments.settings import RunOptions
from haltwise.experiments.workers import count_workers, launch, specs_of
from haltwise.utils.devices import choose_device
from haltwise.utils.distributed import Distributed, init_distributed, world_size
from haltwise.utils.errors import InputError, log
from haltwise.utils.progress import progress, progress_hidden
from haltwise.utils.storage import locked


def run(jobs: Sequence[Job], out: Path, options: RunOptions, *, until: Stage = "time") -> bool:
    """Take the jobs through a stage, and return whether this is the process that may report on them.

    A job whose folder is `out` runs alone, and raises what goes wrong. One of a study, whose folder is in
    `out`, notes its failure there and stops no other.
    """
    is_alone = jobs[0].folder.path == out
    if world_size() > 1 and not (is_alone and jobs[0].source.trains and options.slurm is None):
        raise InputError(
            "torchrun shares one training run between processes: use it with haltwise train, or with "
            "finetune and no grid"
        )
    with ExitStack() as stack:
        # A cluster's login node may lack the device that its jobs get.
        device = choose_device(options.device if options.slurm is None else "cpu")
        distributed = stack.enter_context(init_distributed(device))
        stack.enter_context(locked(out) if distributed.is_main else progress_hidden())
        for job in jobs if distributed.is_main else ():
            with ExitStack() if is_alone else locked(job.folder.path):
                if job.source.trains:
                    job.claim()
                job.folder.error.unlink(missing_ok=True)
        distributed.barrier()
        if is_alone:
            _run_alone(jobs[0], options, distributed, until)
        else:
            _run_study(jobs, out, options, distributed)
    return distributed.is_main


def _run_alone(job: Job, options: RunOptions, distributed: Distributed, until: Stage) -> None:
    """Several workers share the recording of a model that exists."""
    folder = job.folder
    is_recorded = all(folder.record(split).exists() for split in job.source.split_names)
    shards = 1 if job.source.trains or is_recorded else options.workers or 1
    specs = specs_of([job], options) if shards > 1 or options.slurm is not None else None
    if specs and shards > 1:
        job.source.unload()
        parts = [specs[0] | {"shard": [rank, shards], "quiet": rank > 0} for rank in range(shards)]
        launch(parts, options, shards, folder.path)
    if specs and options.slurm is not None and not folder.error.exists():
        launch(specs, options, 1, folder.path)
    if cause := folder.cause_of_failure():
        raise ChildProcessError(f"{cause} (see {folder.error})")
    if options.slurm is None:
        job.run(distributed, until)


def _run_study(jobs: Sequence[Job], out: Path, options: RunOptions, distributed: Distributed) -> None:
    """A Slurm job also times its run. On this machine, timing waits until the workers have finished."""
    is_local = options.slurm is None
    pending = [job for job in jobs if _is_pending(job, with_timing=not is_local)]
    log.info(f"{len(pending)} of {len(jobs)} runs are left to do, in {out}")
    trains = jobs[0].source.trains
    workers = count_workers(options, one_for_each_core=trains)
    specs = specs_of(pending, options) if trains or workers > 1 or not is_local else None
    if specs:
        done, total = map(sum, zip(*(job.source.work() for job in pending), strict=True))
        with progress("training" if trains else "evaluating", total, done=done) as advance:

            def tick() -> None:
                nonlocal done
                before = done
                done = sum(job.source.work()[0] for job in pending)
                advance(done - before)

            launch([spec | {"lock": True, "quiet": True} for spec in specs], options, workers, out, tick)
    for job in jobs if is_local else ():
        if job.folder.error.exists():
            continue
        if job in pending and not specs:
            log.info(f"{job.folder.path.name}, {pending.index(job) + 1} of {len(pending)}")
        with locked(job.folder.path), job.folder.failure_noted():
            job.run(distributed, "time")
        job.source.unload()


def _is_pending(job: Job, *, with_timing: bool) -> bool:
    """A model that exists may have changed, which only loading it can show."""
    folder = job.folder
    is_untimed = folder.policy.exists() and not folder.timing.exists()
    return not job.source.trains or not folder.analysis.exists() or (with_timing and is_untimed)
