"""The one pipeline. A job trains if it has anything to train, then records, analyses and times.

A stage whose file exists is skipped, and training and recording go on from their last save, so running a
job again resumes it.
"""

import math
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from haltwise.core.readouts import Readout
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.inference.recording import Recording
from haltwise.inference.runner import Baseline, Runner
from haltwise.tasks.base import Dataset
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, import_extra, log
from haltwise.utils.storage import Json


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How and where jobs run, which a recipe does not say."""

    device: str = "auto"
    dtype: str = "auto"
    workers: int | None = None
    slurm: Mapping[str, Any] | None = None  # options of submitit's executor; None runs on this machine
    batch_size: int | None = None
    readouts: Sequence[Readout] = ()  # the user's own, which are recorded too
    baseline: Baseline | None = None

    def __post_init__(self) -> None:
        for name, value in {"--workers": self.workers, "--batch-size": self.batch_size}.items():
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")
        if self.slurm is not None:
            import_extra("submitit", "slurm")
        if self.slurm and "time" in self.slurm:
            object.__setattr__(self, "slurm", {**self.slurm, "time": _minutes(self.slurm["time"])})


def _minutes(time: object) -> int:
    """A time limit in any of Slurm's forms, as the minutes that submitit needs to requeue a job."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time), re.ASCII)
    if found is None:
        raise InputError(f"Slurm's time must be minutes, or such as 24:00:00 or 2-12, not {time!r:.40}")
    parts = [int(part) for part in found[2].split(":")]
    units = (60, 1, 1 / 60) if found[1] or len(parts) == 3 else (1, 1 / 60)
    return math.ceil(24 * 60 * int(found[1] or 0) + sum(map(operator.mul, parts, units)))


class Job(ABC):
    """One model's way through the pipeline, in its own folder."""

    # Whether a CPU is shared between as many of these as it has cores, unless the user says otherwise.
    one_for_each_core: ClassVar[bool]
    progress_name: ClassVar[str]

    folder: RunFolder
    options: RunOptions

    @abstractmethod
    def check(self) -> None:
        """Refuse, before anything is written, whatever would fail after work has begun."""

    @abstractmethod
    def reserve(self) -> None:
        """Ready the locked folder for a new attempt, in the command's own process."""

    @abstractmethod
    def prepare(self, distributed: Distributed) -> None:
        """Train the model, or tie the folder to one that exists."""

    @property
    @abstractmethod
    def runner(self) -> Runner: ...

    @property
    @abstractmethod
    def split_names(self) -> Sequence[str]: ...

    @abstractmethod
    def dataset(self, split: str) -> Dataset: ...

    @abstractmethod
    def analyse(self) -> None:
        """Write the policy, and then the analysis, whose presence marks this stage as done."""

    @abstractmethod
    def time(self) -> None:
        """Write the timing, unless it is there. This needs an idle machine."""

    @abstractmethod
    def spec(self) -> Json | None:
        """What another process needs to rebuild this job, or None if it holds a live model."""

    @abstractmethod
    def unload(self) -> None:
        """Free the model's memory."""

    def work(self) -> tuple[int, int]:
        """The work done and the work in all, read from the folder: a worker may be on another machine."""
        return int(self.folder.analysis.exists()), 1


def run_job(job: Job, distributed: Distributed, *, timed: bool) -> None:
    """Take a job as far as it goes. `timed` is for a process that has its hardware to itself."""
    job.prepare(distributed)
    record_splits(job, distributed)
    job.analyse()
    if timed:
        job.time()


def record_splits(job: Job, distributed: Distributed) -> None:
    """Record the splits that have no file. Under torchrun, each process records a shard of them."""
    recordings = unfinished_recordings(job)
    if distributed.is_main:
        _announce(job, recordings)
    if distributed.world_size > 1:
        distributed.barrier()  # all have read the parts before any writes more
        record_shard(job, recordings, distributed.rank, distributed.world_size)
        distributed.barrier()
    for split in list(recordings) if distributed.is_main else ():
        recording = recordings.pop(split)  # so that one record at a time is in memory
        if distributed.world_size > 1:
            recording.resume(job.folder.record(split))
        recording.finish(job.folder.record(split))


def record_shard(job: Job, recordings: Mapping[str, Recording], rank: int, world_size: int) -> None:
    for split, recording in recordings.items():
        recording.save_shard(job.folder.record(split), rank, world_size)


def unfinished_recordings(job: Job) -> dict[str, Recording]:
    """The recording of each split that has no file, with the rows of its saved parts done."""
    recordings = {}
    for split in job.split_names:
        if not (file := job.folder.record(split)).exists():
            # Gates are fitted and tested on hidden states, but never on the harder split's.
            hidden_bytes = 0 if split == "harder" else HIDDEN_BYTES
            options = job.options.readouts, job.options.batch_size, hidden_bytes
            recordings[split] = job.runner.recording(job.dataset(split), *options)
            recordings[split].resume(file)
    return recordings


def _announce(job: Job, recordings: Mapping[str, Recording]) -> None:
    whole = [
        Trajectories.load(job.folder.record(split)) for split in job.split_names if split not in recordings
    ]
    total = sum(map(len, whole)) + sum(len(each.done) for each in recordings.values())
    left = sum(int((~each.done).sum()) for each in recordings.values())
    unit = (whole[0] if whole else next(iter(recordings.values()))).origin.unit
    log.info(f"{left:,} of {total:,} {unit}s are left to record")
