"""A whole study, or one run, from a recipe to its files. The same call again goes on where it stopped."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from haltwise.experiments.damage import check_run_files
from haltwise.experiments.folder import RunFolder, check_summary, locked
from haltwise.experiments.launch import launch_locally, launch_on_slurm
from haltwise.experiments.plan import Run, plan_runs
from haltwise.experiments.recipe import Recipe
from haltwise.experiments.results.summary import summarise
from haltwise.experiments.run import check_run, data_fingerprint, record_run, time_run, train_run
from haltwise.experiments.worker import failure_noted
from haltwise.reporting.files import write_report
from haltwise.training.trainer import read_log
from haltwise.utils.devices import choose_device
from haltwise.utils.distributed import init_distributed, world_size
from haltwise.utils.errors import InputError, error_context, import_extra, log
from haltwise.utils.progress import Advance, progress


def checked_runs(recipe: Recipe, dtype: str) -> list[Run]:
    runs = plan_runs(recipe)
    with error_context(recipe.source):
        for run in runs:
            check_run(run.settings, dtype)
    return runs


def conduct_study(
    recipe: Recipe,
    runs: list[Run],
    out: Path,
    *,
    device: str,
    dtype: str,
    workers: int | None,
    slurm: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Returns the summary. A run that fails is listed there, with its cause."""
    if world_size() > 1:
        raise InputError("torchrun shares one run between processes: use it with haltwise train")
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}")
    if slurm is not None:
        import_extra("submitit", "slurm")  # before any folder is made
    here = choose_device(device) if slurm is None else None
    folders = [RunFolder(out / run.name) for run in runs]
    with locked(out):
        check_summary(out, "study")
        for run, folder in zip(runs, folders, strict=True):
            with locked(folder.path):
                folder.claim(run.settings, dtype=dtype, data=data_fingerprint(run.settings))
                check_run_files(folder)
                folder.error.unlink(missing_ok=True)
        # A Slurm job also times its run, if that has a policy. Here, timing waits for an idle machine.
        pending = [each for each in folders if not each.analysis.exists() or (here is None and each.untimed)]
        log.info("%s: %d of %d runs to do, in %s", recipe.name, len(pending), len(runs), out)
        if pending:
            steps = sum(folder.settings().train.steps for folder in pending)
            with progress("training", steps, done=(done := _steps_done(pending))) as advance:
                tick = _follow(pending, done, advance)
                if here is None:
                    launch_on_slurm(
                        pending, device, dtype, workers, tick, logs=out / "slurm", options=slurm or {}
                    )
                else:
                    launch_locally(pending, here, dtype, workers, tick)
        for folder in folders:
            if here is not None:  # only now, when the machine is idle
                with failure_noted(folder):
                    time_run(folder, here, dtype)
        summary = summarise(out, recipe, runs)
        write_report(out)
    return summary


def conduct_run(run: Run, out: Path, *, device: str, dtype: str) -> bool:
    """Train and record one run, in this process or in each of torchrun's. Returns whether this one led."""
    folder = RunFolder(out)
    with (
        init_distributed(choose_device(device)) as distributed,
        locked(out) if distributed.is_main else nullcontext(),
    ):
        if distributed.is_main:
            folder.claim(run.settings, dtype=dtype, data=data_fingerprint(run.settings))
            check_run_files(folder)
        distributed.barrier()
        watch = (
            progress("training", run.settings.train.steps)
            if distributed.is_main
            else nullcontext(lambda steps: None)
        )
        with watch as advance:
            train_run(folder, distributed, dtype, advance)
        record_run(folder, distributed, dtype)
    return distributed.is_main


def _follow(folders: Sequence[RunFolder], done: int, advance: Advance) -> Callable[[], None]:
    """Workers may be on other machines, so their progress is read from their logs."""

    def tick() -> None:
        nonlocal done
        now = _steps_done(folders)
        advance(now - done)
        done = now

    return tick


def _steps_done(folders: Sequence[RunFolder]) -> int:
    return sum(entry["step"] for folder in folders for entry in read_log(folder.log, last=1))
