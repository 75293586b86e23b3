"""What all jobs that train a model share, and the job for a sequence task."""

import hashlib
import shutil
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from haltwise.analysis.compare import operating_policy
from haltwise.analysis.evidence import Evidence, evidence
from haltwise.core.losses import reach
from haltwise.core.policy import Policy
from haltwise.core.readouts import FIXED, READOUTS
from haltwise.core.trajectories import Trajectories, concatenate, without
from haltwise.experiments.analyse import analyse_records
from haltwise.experiments.folder import DELETE, RunFolder, check_file, differences
from haltwise.experiments.pipeline import Job, RunOptions
from haltwise.experiments.plan import RESULTS, RunSettings, changed_training, stored_settings
from haltwise.experiments.summary import (
    GenerationResult,
    KeptDiagnosis,
    LogEntry,
    RunAnalysis,
    RunTiming,
    read_result,
    write_result,
)
from haltwise.inference.inputs.sequences import SequenceInputs, TaskMetadata, sequence_runner
from haltwise.inference.runner import Runner
from haltwise.inference.timing import seconds_of
from haltwise.models import checkpoint
from haltwise.models.registry import ModelFamily
from haltwise.tasks.base import Dataset
from haltwise.tasks.sequence import SequenceTask
from haltwise.training.batching import PackedBatches
from haltwise.training.loss_modules import LossModule
from haltwise.training.trainer import check_batch, check_dtype, read_log, should_compile, train
from haltwise.utils.devices import choose_device, choose_dtype, describe, on_meta_device
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, error_context, import_extra, log
from haltwise.utils.progress import progress
from haltwise.utils.result import convert, from_json
from haltwise.utils.storage import Json, read_json, read_tensors, write_json

CURVE_POINTS = 40
TIMED_BATCHES = 4
REPEATS = 5
# Matrix products grow with the square of the width, and all else in a step with the width. On a CPU they take
# about as long as each other at this width, judging by steps at widths 64 and 512.
BALANCED_WIDTH = 200

# The network with its objective, each step's batch, and what saves the network in a folder.
Setup = tuple[LossModule, Callable[[int], Any], Callable[[Path], None]]


class TrainingJob(Job):
    """A run of a recipe. `recipe` is the hash of a built-in recipe's text, which its manifest keeps."""

    one_for_each_core, progress_name = True, "training"
    timed_readouts: ClassVar[Sequence[str] | None] = None  # beside the policy; by default the featured ones

    def __init__(
        self, settings: RunSettings, path: Path, options: RunOptions, recipe: str | None = None
    ) -> None:
        self.settings, self.folder, self.options, self.recipe = settings, RunFolder(path), options, recipe

    @abstractmethod
    def setup(self, distributed: Distributed) -> Setup: ...

    @abstractmethod
    def cost(self, flops_per_second: float) -> Json:
        """The run's parameters, tokens, FLOPs and estimated seconds, given the speed of matrix products."""

    @abstractmethod
    def overlap(self) -> float | None:
        """The fraction of test examples that the training set has too, if there is a fixed one."""

    @property
    def files(self) -> list[Path]:
        """The user's files that the run reads."""
        return self.settings.task.files

    @property
    def placement(self) -> Json:
        device = choose_device(self.options.device)
        return {"device": device, "dtype": choose_dtype(self.options.dtype, device)}

    @property
    def split_names(self) -> Sequence[str]:
        return self.settings.task.split_names

    def dataset(self, split: str) -> Dataset:
        return self.settings.task.dataset(split)

    def describe_data(self) -> str:
        """What was read from the user's table, to be shown before training."""
        return self.settings.task.describe()

    def check(self) -> None:
        check_dtype(self.options.dtype)
        if self.settings.train.tensorboard:
            import_extra("tensorboard", "tensorboard")

    def reserve(self) -> None:
        """Tie the folder to these settings, unless it holds results of others."""
        folder, settings = self.folder, self.settings.model_dump(mode="json")
        manifest = {"settings": settings, "dtype": self.options.dtype, "data": self._data_fingerprint()}
        if (stored := folder.claimed_for(RESULTS, "a run")) is None:
            shutil.rmtree(folder.scratch, ignore_errors=True)  # it may have been made for other settings
        else:
            # Read through today's classes, so that a key that was added since has its default.
            before = stored_settings(folder).model_dump(mode="json")
            changes = list(changed_training(before, settings).values())
            changes += [
                text for _, text in differences({"dtype": stored.get("dtype")}, {"dtype": self.options.dtype})
            ]
            if changes or stored.get("data") != manifest["data"]:
                raise InputError(
                    f"{folder.path} holds a run with other settings: "
                    f"{changes[0] if changes else 'its data has changed'}. Use another --out, or delete the "
                    "folder"
                )
            if self.settings.analysis.targets is None:  # the summary then finds its own
                before["analysis"].pop("targets", None)
            self._forget_analysis(dict(differences(before["analysis"], settings["analysis"], "analysis.")))
        write_json(folder.manifest, "run", manifest | ({"recipe": self.recipe} if self.recipe else {}))
        self._check_files()
        folder.error.unlink(missing_ok=True)

    def check_data(self) -> None:
        """Refuse files that are not those which the folder's model was trained on."""
        if missing := [path for path in self.files if not path.is_file()]:
            raise InputError(f"{missing[0]} is no longer there")
        if read_json(self.folder.manifest, "run").get("data") != self._data_fingerprint():
            raise InputError(f"{self.files[0]}, or another file that it was trained from, has changed")

    def prepare(self, distributed: Distributed) -> None:
        settings, folder = self.settings, self.folder
        if folder.model.exists():
            return
        check_batch(settings.train, distributed)
        torch.manual_seed(settings.seed)
        module, batches, save = self.setup(distributed)
        with progress("training", settings.train.steps) as advance:
            train(
                module,
                batches,
                settings.train,
                state_file=folder.state,
                log_file=folder.log,
                distributed=distributed,
                dtype=choose_dtype(self.options.dtype, distributed.device),
                advance=advance,
            )
        if distributed.is_main:
            save(folder.scratch / "model")
            (folder.scratch / "model").rename(folder.model)
            folder.state.unlink()
            shutil.rmtree(folder.scratch, ignore_errors=True)  # Windows keeps a file that is still mapped
        distributed.barrier()

    def analyse(self) -> None:
        folder = self.folder
        if folder.analysis.exists():
            return
        records, harder = folder.records(), folder.record("harder")
        analysis, policy = analyse_records(records, self.settings.analysis, data=self.dataset("test"))
        if policy:
            policy.save(folder.policy)
        entries = _log_entries(folder.log)
        more = {
            "harder": _beyond_training(records[1], Trajectories.load(harder)) if harder.exists() else None,
            "overlap": self.overlap(),
            "training": entries[:: -(len(entries) // CURVE_POINTS + 1)][::-1],  # evenly spaced, with the last
        }
        write_result(folder.analysis, convert(analysis, RunAnalysis, **more))

    def time(self) -> None:
        if self.folder.policy.exists() and not self.folder.timing.exists():
            write_result(self.folder.timing, self.measure())

    def measure(self) -> RunTiming:
        """Time the run's policy, and the operating points of its own readout or else of `timed_readouts`."""
        own = self.settings.objective.own_readout
        others = self.timed_readouts or [each.name for each in (FIXED, *READOUTS.values()) if each.featured]
        frontiers = read_result(self.folder.analysis, RunAnalysis).frontiers
        names = [name for name in ([own] if own else others) if name in frontiers]
        policies = [
            Policy.load(self.folder.policy),
            *(operating_policy(frontiers[name], self.runner.loops) for name in names),
        ]
        timing, *at_points = self.runner.time(self.timed_rows(), policies, repeats=REPEATS)
        return convert(timing, RunTiming, readouts=dict(zip(names, at_points, strict=True)))

    def timed_rows(self) -> Dataset:
        return self.dataset("test")

    def caution(self, has_ordinary: bool) -> str:
        """What a report must say of such runs, given whether its study has an ordinarily trained one."""
        return ""

    def spec(self) -> Json:
        return {"train": self.settings.model_dump(mode="json")}

    def unload(self) -> None:
        vars(self).pop("runner", None)

    def work(self) -> tuple[int, int]:
        return sum(entry["step"] for entry in read_log(self.folder.log, last=1)), self.settings.train.steps

    def _data_fingerprint(self) -> str | None:
        files, sha = self.files, hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: sha)
        return sha.hexdigest()[:16] if files else None

    def _forget_analysis(self, changes: dict[str, str]) -> None:
        folder = self.folder
        if changes and folder.analysis.exists():
            log.warning(
                "%s: %s, so its policy and analysis are made again", folder.path, "; ".join(changes.values())
            )
        for derived in (folder.timing, folder.generation, folder.analysis, folder.policy) if changes else ():
            derived.unlink(missing_ok=True)

    def _check_files(self) -> None:
        folder, analysed = self.folder, self.folder.analysis.exists()
        check_file(
            folder.state,
            partial(read_tensors, kind="training state"),
            "delete that file to train from the start",
        )
        if not analysed:
            if (folder.model / checkpoint.CONFIG).exists():
                check_file(folder.model, checkpoint.load, f"delete {folder.path} to train again")
            check_file(folder.log, _log_entries, "delete that file, which only the training curves need")
        # A run that has its analysis is skipped, whatever else it lacks.
        fix = "delete that file and analysis.json to have both made again" if analysed else DELETE
        for split in self.split_names:
            check_file(folder.record(split), Trajectories.load, fix)
        check_file(folder.policy, Policy.load, fix)
        kinds = RunAnalysis, KeptDiagnosis, RunTiming, GenerationResult
        for file, kind in zip(
            (folder.analysis, folder.diagnosis, folder.timing, folder.generation), kinds, strict=True
        ):
            check_file(file, partial(read_result, kind=kind))


class SequenceJob(TrainingJob):
    """Any model family on any sequence task."""

    @property
    def task(self) -> SequenceTask:
        assert isinstance(self.settings.task, SequenceTask)
        return self.settings.task

    @cached_property
    def runner(self) -> Runner[SequenceInputs]:
        return sequence_runner(self.folder.model, **self.placement)

    def check(self) -> None:
        super().check()
        longest, block = self.task.longest, self.settings.model.block
        if longest > block:
            raise InputError(f"the longest example has {longest} tokens, but model.block is {block}")
        if self.task.files:
            self.task.split("train")  # a file may have too few rows to split

    def setup(self, distributed: Distributed) -> Setup:
        settings, vocabulary, gpu = self.settings, self.task.vocabulary(), distributed.device.type == "cuda"
        architecture = checkpoint.Architecture(
            model=settings.model,
            vocabulary=len(vocabulary.symbols),
            classes=vocabulary.classes,
            gate=settings.objective.gate_kind,
            act=settings.objective.mixes_loops,
        )
        network = architecture.build()
        batches = PackedBatches(
            self.task.stream(settings.train.batch, settings.seed),
            gpu=gpu,
            static_shapes=gpu or should_compile(settings.train, distributed.device),
            rank=distributed.rank,
            world_size=distributed.world_size,
            pack=settings.model.packs_sequences,
            shuffle=bool(settings.objective.sampling),
        )
        about = TaskMetadata(task=self.task, alphabet=vocabulary, seed=settings.seed).model_dump()
        module = LossModule(network, settings.objective, settings.model.loops)
        return module, batches, partial(checkpoint.save, network, architecture, about)

    def timed_rows(self) -> Dataset:
        data = self.dataset("test")
        enough = (
            data.inputs.lengths.cumsum().searchsorted(TIMED_BATCHES * self.runner.inputs.batch_tokens) + 1
        )
        return data.take(np.arange(len(data))[:enough])

    def cost(self, flops_per_second: float) -> Json:
        return estimated_cost(self.settings, self.task.mean_tokens, flops_per_second)

    def overlap(self) -> float | None:
        if self.task.draws_fresh_data:
            return None
        return float(np.isin(self.task.split("test").ids, self.task.split("train").ids).mean())


def estimate_training(jobs: Sequence[TrainingJob]) -> Json:
    """Each run's size, and the seconds that it should take on this machine."""
    placement, costs = jobs[0].placement, list[Json]()
    side = 768 if placement["device"].type == "cpu" else 4096
    matrix = torch.ones(side, side, **placement)
    flops_per_second = 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, matrix.device) for _ in range(4))
    for job in jobs:
        named = {"name": job.folder.path.name, "steps": job.settings.train.steps}
        costs.append(named | job.cost(flops_per_second) | {"settings": job.settings.model_dump(mode="json")})
    totals = {key: sum(cost[key] for cost in costs) for key in ("flops", "seconds")}
    return {"runs": costs, **totals, "hardware": describe(matrix.device)}


def estimated_cost(settings: RunSettings, tokens_per_example: float, flops_per_second: float) -> Json:
    """The cost of training a model from its size alone."""
    model, train = settings.model, settings.train
    parameters, tokens = _block_parameters(model), round(train.steps * train.batch * tokens_per_example)
    loops = float(reach(settings.objective.prior_over(model.loops), settings.objective.sampling).sum())
    flops = 6.0 * parameters * round(loops, 4) * tokens  # two for each weight forwards, and four backwards
    seconds = flops / flops_per_second * (1 + BALANCED_WIDTH / model.width)
    return {"parameters": parameters, "tokens": tokens, "flops": flops, "seconds": seconds}


@cache
def _block_parameters(model: ModelFamily) -> int:
    with on_meta_device():
        block = model.build(vocabulary=2, classes=2, gate=None).layers
    return sum(weight.numel() for weight in block.parameters() if weight.ndim > 1)


def _log_entries(file: Path) -> tuple[LogEntry, ...]:
    try:
        with error_context(file):
            return tuple(from_json(LogEntry, entry) for entry in read_log(file))
    except ValueError:
        raise InputError(f"{file}: a line is not an entry of a training log") from None


def _beyond_training(test: Trajectories, harder: Trajectories) -> Evidence:
    """The harder split's evidence. Its ordering starts at the hardest trained level."""
    if test.difficulty is None or harder.difficulty is None:
        return evidence(harder)
    edge = without(test, "logits", "hidden").take(test.difficulty == test.difficulty.max())
    return replace(evidence(harder), ordering=evidence(concatenate([edge, harder])).ordering)
