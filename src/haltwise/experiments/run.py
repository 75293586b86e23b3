"""One run, stage by stage: train, record, time. A stage whose file exists is skipped."""

import hashlib
import shutil

import numpy as np
import torch

from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.trajectories import Trajectories, concatenate
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.jobs import job_for
from haltwise.experiments.plan import RunSettings
from haltwise.training.objectives import Objective
from haltwise.training.trainer import train
from haltwise.utils.devices import choose_dtype
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, import_extra
from haltwise.utils.progress import Advance
from haltwise.utils.storage import write_json


def check_run(settings: RunSettings, dtype: str) -> None:
    """Refuse now whatever would fail after work has begun."""
    if dtype == "float16":
        raise InputError("training in float16 would need loss scaling; use the dtype bfloat16 or float32")
    if settings.train.tensorboard:
        import_extra("tensorboard", "tensorboard")
    job_for(settings).check()


def data_fingerprint(settings: RunSettings) -> str | None:
    """Of the user's files that the run reads, if it reads any."""
    files, sha = job_for(settings).files, hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: sha)
    return sha.hexdigest()[:16] if files else None


def train_run(
    folder: RunFolder, distributed: Distributed, dtype: str, advance: Advance = lambda steps: None
) -> None:
    settings = folder.settings()
    if folder.model.exists():
        return
    if settings.train.batch < distributed.world_size:
        raise InputError(
            f"train.batch is {settings.train.batch}, too few examples for {distributed.world_size} processes"
        )
    torch.manual_seed(settings.seed)
    network, batches, save = job_for(settings).prepare(folder, distributed)
    train(
        Objective(network, settings.objective, settings.model.loops),
        batches,
        settings.train,
        state_file=folder.state,
        log_file=folder.log,
        distributed=distributed,
        dtype=choose_dtype(dtype, distributed.device),
        advance=advance,
    )
    if distributed.is_main:
        save(folder.scratch / "model")
        (folder.scratch / "model").rename(folder.model)
        folder.state.unlink()
        shutil.rmtree(folder.scratch, ignore_errors=True)  # Windows keeps a file that is still mapped
    distributed.barrier()


def record_run(folder: RunFolder, distributed: Distributed, dtype: str) -> None:
    """Each process records a share of each split, and the leader joins the shares."""
    job = job_for(folder.settings())
    missing = [split for split in job.task.split_names if not folder.record(split).exists()]
    distributed.barrier()
    record = job.recorder(folder, distributed.device, choose_dtype(dtype, distributed.device))
    for split in missing:
        everything = np.arange(len(job.task.split(split)))
        shares = [rows for rows in np.array_split(everything, distributed.world_size) if len(rows)]
        files = [
            folder.record(f"{split}.{rank}" if distributed.world_size > 1 else split)
            for rank in range(len(shares))
        ]
        # Gates are fitted and judged on hidden states, but never on the harder split's.
        hidden_bytes = 0 if split == "harder" else HIDDEN_BYTES // distributed.world_size
        if distributed.rank < len(shares):
            record(split, shares[distributed.rank], hidden_bytes).save(files[distributed.rank])
        distributed.barrier()
        if distributed.world_size > 1 and distributed.is_main:
            concatenate([Trajectories.load(file) for file in files]).save(folder.record(split))
            for file in files:
                file.unlink()


def time_run(folder: RunFolder, device: torch.device, dtype: str) -> None:
    if folder.untimed:
        timing = job_for(folder.settings()).time(folder, device, choose_dtype(dtype, device))
        write_json(folder.timing, "summary", timing)
