"""A looped Transformer on MANO, parity or a task file."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.analysis.compare import policy_at
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.plan import RunSettings
from haltwise.inference.sequence import SequenceModel, TaskMetadata
from haltwise.models import checkpoint
from haltwise.models.transformer.network import LoopedTransformer
from haltwise.tasks.file_task import FileTask
from haltwise.tasks.registry import SequenceTask
from haltwise.training.batching import Batch, PackedBatches
from haltwise.training.objectives import Trainable
from haltwise.training.trainer import should_compile
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError
from haltwise.utils.storage import read_json

TIMED_BATCHES, TIMED_REPEATS = 4, 5
TIMED_READOUTS = ("fixed", "entropy", "top1", "margin", "kl", "hidden_l2")


@dataclass(frozen=True)
class SequenceJob:
    settings: RunSettings
    task: SequenceTask

    @property
    def tokens_per_example(self) -> float:
        return self.task.mean_tokens

    @property
    def files(self) -> list[Path]:
        """Those of the user's that the run reads."""
        return [Path(self.task.path)] if isinstance(self.task, FileTask) else []

    def check(self) -> None:
        longest, block = self.task.longest, self.settings.model.block
        if longest > block:
            raise InputError(f"the longest example has {longest} tokens, but model.block is {block}")
        if isinstance(self.task, FileTask):
            self.task.split("train")  # a file may have too few rows to split

    def prepare(
        self, folder: RunFolder, distributed: Distributed
    ) -> tuple[Trainable, Callable[[int], Batch], Callable[[Path], None]]:
        """The network to train, each step's batch, and what saves the network in a folder."""
        settings, alphabet, gpu = self.settings, self.task.vocabulary(), distributed.device.type == "cuda"
        network = LoopedTransformer(
            settings.model,
            vocabulary=len(alphabet.symbols),
            classes=alphabet.classes,
            gate=settings.objective.gate_kind,
        )
        batches = PackedBatches(
            self.task.stream(settings.train.batch, settings.seed),
            gpu=gpu,
            static_shapes=gpu or should_compile(settings.train, distributed.device),
            rank=distributed.rank,
            processes=distributed.world_size,
        )
        about = TaskMetadata(task=self.task, alphabet=alphabet, seed=settings.seed).model_dump()
        return network, batches, lambda place: checkpoint.save(network, place, about)

    def recorder(
        self, folder: RunFolder, device: torch.device, dtype: torch.dtype
    ) -> Callable[[str, NDArray, int], Trajectories]:
        """What records some rows of a split, with hidden states up to a number of bytes."""
        model = SequenceModel(folder.model, device=device, dtype=dtype)
        return lambda split, rows, hidden_bytes: model._record_examples(
            self.task.split(split)[rows],
            task=str(self.task),
            split=split,
            groups=rows,
            hidden_bytes=hidden_bytes,
        )

    def time(self, folder: RunFolder, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """The run's policy, and in turns with it the operating points of the paper's Table 4."""
        model, examples = SequenceModel(folder.model, device=device, dtype=dtype), self.task.split("test")
        enough = examples.lengths.cumsum().searchsorted(TIMED_BATCHES * model._batch_tokens) + 1
        frontiers = read_json(folder.analysis, "summary")["frontiers"]
        wanted = TIMED_READOUTS if self.settings.objective.kind == "fixed" else ("gate",)
        names = [name for name in wanted if name in frontiers]
        policies = [
            Policy.load(folder.policy),
            *(policy_at(name, frontiers[name]["operating_point"]) for name in names),
        ]
        live = [model._live(policy, model._origin(), force=False) for policy in policies]
        own, *others = map(asdict, model._time(model._batches(examples[:enough], None), live, TIMED_REPEATS))
        return own | {"readouts": dict(zip(names, others, strict=True))}

    def overlap(self) -> float | None:
        """The share of test examples that a fixed training set has too. Short MANO expressions are few."""
        if not isinstance(self.task, FileTask) and self.task.data == "fresh":
            return None
        return float(np.isin(self.task.split("test").ids, self.task.split("train").ids).mean())
