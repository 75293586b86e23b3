"""The source that trains any model family on any sequence task."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from haltwise.experiments.sources.trained import POSITION_SETTINGS, Probe, Setup, TrainedModel
from haltwise.inference.inputs.sequences import TaskMetadata, sequence_runner
from haltwise.inference.runner import Runner
from haltwise.models import checkpoint
from haltwise.tasks.sequence import SequenceTask
from haltwise.training.batching import PackedBatches, streamed_rows
from haltwise.training.loss_modules import LoopedLossModule, LossModule
from haltwise.training.trainer import should_compile
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError

TIMED_BATCHES = 4


class SequenceTraining(TrainedModel):
    special_settings = POSITION_SETTINGS

    @property
    def task(self) -> SequenceTask:
        assert isinstance(self.settings.task, SequenceTask)
        return self.settings.task

    @property
    def training_rows(self) -> int | None:
        return None if self.task.draws_fresh_data else len(self.task.split("train"))

    @property
    def most_timed_rows(self) -> int:
        tokens = TIMED_BATCHES * self.runner.inputs.batch_tokens
        return int(tokens / self.dataset("test").inputs.lengths.mean()) + 1

    def open_model(self, device: torch.device, dtype: torch.dtype) -> Runner:
        return sequence_runner(self.folder.model, device=device, dtype=dtype)

    def check(self) -> None:
        super().check()
        longest = self.task.longest
        block = self.settings.model.block
        if longest > block:
            raise InputError(f"the longest example has {longest} tokens, but model.block is {block}")
        if self.task.answers_at_each_token:
            self.probe(1, Distributed(torch.device("cpu")))  # the family or the objective may not allow that
        elif self.settings.compares_positions or self.settings.model.method:
            raise InputError('for positions to stop apart, each needs an answer; set task.targets = "each"')
        if self.task.files:
            self.task.split("train")  # a file may have too few rows to split

    def setup(self, distributed: Distributed) -> Setup:
        return self._setup(self.settings.train.batch, distributed)

    def probe(self, batch: int, distributed: Distributed) -> Probe:
        module, batches, _ = self._setup(batch, distributed)
        return Probe(module, batches, self.task.mean_tokens)

    def overlap(self) -> float | None:
        if self.task.draws_fresh_data:
            return None
        return float(np.isin(self.task.split("test").ids, self.task.split("train").ids).mean())

    def _setup(self, batch: int, distributed: Distributed) -> Setup:
        settings = self.settings
        task = self.task
        vocabulary = task.vocabulary()
        architecture = checkpoint.Architecture(
            model=settings.model,
            vocabulary=len(vocabulary.symbols),
            classes=vocabulary.classes,
            gate=settings.objective.gate_kind,
            act=settings.objective.mixes_loops,
            halts_apart=settings.objective.mixes_loops and settings.objective.per_position,
        )
        network = architecture.build()
        about = TaskMetadata(task=task, alphabet=vocabulary, seed=settings.seed).model_dump()
        if "path" in about["task"]:  # the model's folder may be shared
            about["task"]["path"] = Path(about["task"]["path"]).name
        save = partial(checkpoint.save, network, architecture, about)
        stream = task.stream(batch, settings.seed)
        if task.answers_at_each_token:
            module = LoopedLossModule(settings.model.for_each_token(network), settings.objective)
            return Setup(module, streamed_rows(stream, settings.seed, distributed), save)
        gpu = distributed.device.type == "cuda"
        batches = PackedBatches(
            stream,
            gpu=gpu,
            static_shapes=gpu or should_compile(settings.train, distributed.device),
            rank=distributed.rank,
            world_size=distributed.world_size,
            pack=settings.model.packs_sequences,
            shuffle=bool(settings.objective.sampling),
        )
        return Setup(LossModule(network, settings.objective, settings.model.loops), batches, save)
