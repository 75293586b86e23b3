"""One run, stage by stage: train, record, time. A stage whose file exists is skipped."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from haltwise.errors import InputError, import_extra
from haltwise.hardware import choose_dtype
from haltwise.models.transformer import checkpoint
from haltwise.models.transformer.network import LoopedTransformer
from haltwise.policy import Policy
from haltwise.progress import Advance
from haltwise.runtime.sequence import About, SequenceModel
from haltwise.storage import write_json
from haltwise.study.folder import RunFolder
from haltwise.study.plan import RunSettings
from haltwise.tasks.sequence import Listed
from haltwise.team import Team
from haltwise.training.batch import PackedBatches
from haltwise.training.loop import train
from haltwise.training.objective import Objective
from haltwise.training.step import should_compile
from haltwise.trajectories import HIDDEN_BYTES, Trajectories
from haltwise.trajectories.join import concatenate

TIMED_BATCHES = 8


def check_run(settings: RunSettings, dtype: str) -> None:
    """Refuse now whatever would fail after work has begun."""
    if dtype == "float16":
        raise InputError("training in float16 would need loss scaling; use the dtype bfloat16 or float32")
    if settings.train.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if settings.task.longest > settings.model.block:
        raise InputError(
            f"the longest example has {settings.task.longest} tokens, "
            f"but model.block is {settings.model.block}"
        )
    if isinstance(settings.task, Listed):
        settings.task.split("train")  # a file may have too few rows to split


def data_fingerprint(settings: RunSettings) -> str | None:
    if path := getattr(settings.task, "path", None):
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def train_run(folder: RunFolder, team: Team, dtype: str, advance: Advance = lambda steps: None) -> None:
    settings = folder.settings()
    if (folder.model / checkpoint.CONFIG).exists():
        return
    if settings.train.batch < team.size:
        raise InputError(f"train.batch is {settings.train.batch}, too few examples for {team.size} processes")
    task, alphabet, gpu = settings.task, settings.task.alphabet(), team.device.type == "cuda"
    torch.manual_seed(settings.seed)
    network = LoopedTransformer(
        settings.model,
        vocabulary=len(alphabet.symbols),
        classes=alphabet.classes,
        gate=settings.objective.gate_kind,
    )
    batches = PackedBatches(
        task.stream(settings.train.batch, settings.seed),
        gpu=gpu,
        steady=gpu or should_compile(settings.train, team.device),
        rank=team.rank,
        processes=team.size,
    )
    train(
        Objective(network, settings.objective, settings.model.loops),
        batches,
        settings.train,
        state_file=folder.state,
        log_file=folder.log,
        team=team,
        dtype=choose_dtype(dtype, team.device),
        advance=advance,
    )
    if team.leads:
        checkpoint.save(
            network, folder.model, About(task=task, alphabet=alphabet, seed=settings.seed).model_dump()
        )
        folder.state.unlink()
    team.wait()


def record_run(folder: RunFolder, team: Team, dtype: str) -> None:
    """Each process records a share of each split, and the leader joins the shares."""
    task = folder.settings().task
    missing = [split for split in task.split_names if not folder.record(split).exists()]
    team.wait()
    model = SequenceModel(folder.model, device=team.device, dtype=choose_dtype(dtype, team.device))
    for split in missing:
        examples = task.split(split)
        shares = [rows for rows in np.array_split(np.arange(len(examples)), team.size) if len(rows)]
        files = [folder.record(f"{split}.{rank}" if team.size > 1 else split) for rank in range(len(shares))]
        if team.rank < len(shares):
            rows = shares[team.rank]
            model._record_examples(
                examples[rows],
                task=str(task),
                split=split,
                groups=rows,
                hidden_bytes=HIDDEN_BYTES // team.size,
            ).save(files[team.rank])
        team.wait()
        if team.size > 1 and team.leads:
            concatenate([Trajectories.load(file) for file in files]).save(folder.record(split))
            for file in files:
                file.unlink()


def time_run(folder: RunFolder, device: torch.device, dtype: str) -> None:
    if folder.timing.exists() or not folder.policy.exists():
        return
    model = SequenceModel(folder.model, device=device, dtype=choose_dtype(dtype, device))
    examples = folder.settings().task.split("test")
    enough = examples.lengths.cumsum().searchsorted(TIMED_BATCHES * model._batch_tokens) + 1
    write_json(
        folder.timing, "summary", asdict(model.bench(examples[:enough], policy=Policy.load(folder.policy)))
    )


def overlap(settings: RunSettings) -> float | None:
    """The share of test examples that are also in a fixed training set. Short MANO expressions are few."""
    task = settings.task
    if getattr(task, "data", "fixed") == "fresh":
        return None
    return float(np.isin(task.split("test").ids, task.split("train").ids).mean())
