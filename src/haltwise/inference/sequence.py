"""The runner of a model that was trained on a sequence task, whose inputs are strings such as "+ 1 * 2 3"."""

from collections.abc import Sized
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch

from haltwise.core.act import ACT
from haltwise.core.labels import Labels
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.inference.engine import Batches
from haltwise.inference.runner import Runner
from haltwise.models import checkpoint
from haltwise.tasks.base import Dataset, check_is_rows
from haltwise.tasks.file_task import Input, read_inputs, to_examples
from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.tasks.registry import TASKS
from haltwise.tasks.sequence import Examples, SequenceTask, Vocabulary
from haltwise.tasks.stream import InputFile
from haltwise.tasks.table import placeholders
from haltwise.utils.config import Settings, allow_only
from haltwise.utils.errors import InputError, error_context, log

# A batch's tokens times the model's width. On a CPU this keeps a layer's activations in the cache.
BATCH_VALUES = {"cpu": 2**19, "cuda": 2**26, "mps": 2**22}


class TaskMetadata(Settings):
    """What a checkpoint says of its task."""

    task: Annotated[SequenceTask, TASKS]
    alphabet: Vocabulary
    seed: int


class SequenceRunner(Runner):
    """Runs a checkpoint with its task, which turns text into tokens. A limit keeps the first rows."""

    timed_rows = None
    knows_tokens = reads_tables_in_parts = True

    def __init__(
        self, folder: Path, *, device: torch.device, dtype: torch.dtype, compile: bool = False
    ) -> None:
        network, self.config = checkpoint.load(folder)
        with error_context(folder / checkpoint.CONFIG):
            about = TaskMetadata.parse(self.config.about)
            if not isinstance(about.task, SequenceTask):
                raise InputError(f"{about.task.name} is not a sequence task")
        self.folder, self.task, self.vocabulary = folder, about.task, about.alphabet
        module = self.config.model.for_inference(network.to(device), dtype, compile=compile)
        super().__init__(
            ACT(module) if self.config.act else module,
            self.vocabulary.class_names if self.task.named_answers else None,
        )
        self.placement = device, dtype
        self.batch_tokens = BATCH_VALUES[device.type] // self.config.model.width

    @property
    def device(self) -> torch.device:
        return self.placement[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.placement[1]

    @property
    def fingerprint(self) -> str:
        return self.config.fingerprint

    def dataset(self, inputs: Any, *, labels: Any = None, **columns: Any) -> Dataset:
        """Labels may be answers as `predict` gives them. A record holds their classes' numbers."""
        if isinstance(labels, Sized) and np.iterable(labels) and isinstance(next(iter(labels), None), str):
            labels = [self.vocabulary.answer(str(label)) for label in labels]
        elif labels is not None and not isinstance(inputs, Examples) and self._numerals_mislead:
            log.warning(
                "labels that are numbers are taken as class numbers, counted from 0, which differ from this "
                'model\'s targets; give the targets as text, such as "10"'
            )
        if not isinstance(inputs, Examples):
            check_is_rows(inputs, "inputs")
            rows = [Input(f"input {number}", text) for number, text in enumerate(inputs, start=1)]
            columns["texts"] = [row.text for row in rows]
            inputs = to_examples(rows, self._tokens, self.vocabulary)
        return Dataset(inputs=inputs, labels=Labels.read(labels, self.answer_names), **columns)

    def read_file(self, file: InputFile, options: QuestionOptions, policy: Policy | None) -> Dataset:
        rows = read_inputs(file, options.encoding, analysed=options.analysed)[: self._limit(options)]
        absent = {None, *placeholders(self.vocabulary.class_names)}
        if lacking := [row for row in rows if row.target in absent]:
            if len(lacking) < len(rows):
                log.warning(f"{file}: {lacking[0].place} has no target, so none are read")
            rows = [row._replace(target=None) for row in rows]
        with error_context(file or "standard input"):
            examples = to_examples(rows, self._tokens, self.vocabulary)
        data = self.task.as_dataset(examples, self.vocabulary, {"task": file.name if file else None})
        return replace(data, texts=[row.text for row in rows])

    def read_splits(self, task: str, options: QuestionOptions) -> dict[str, Dataset]:
        if task != self.task.name:
            raise InputError(
                f"this model is evaluated on the splits of its own task, so give --task {self.task.name}; "
                "for a file, run haltwise record and then haltwise report"
            )
        return {split: self.read(task, split, options, None) for split in ("validation", "test")}

    def read(
        self, task: str | None, split: str | None, options: QuestionOptions, policy: Policy | None
    ) -> Dataset:
        """A split of the model's own task, by default the test split; or the whole of a file."""
        if task is None or task == self.task.name:
            if self.task.files and self._data_has_changed():
                raise InputError(
                    f"{self.task.files[0]}: has changed since the model was trained; give it as --task"
                )
            data = self.task.dataset(split or "test")
            return data.take(np.arange(len(data))[: self._limit(options)])
        if not Path(task).suffix and not Path(task).exists():
            raise InputError(
                f"this model was trained on {self.task.name}; --task takes that, or a file, not {task!r}"
            )
        if split not in (None, "all"):
            log.warning(
                f"{task}: a file is recorded whole; for the model's own {split} split, leave out --task"
            )
        return self.read_file(Path(task), options, policy)

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        return Batches.sized(data.inputs, data.inputs.lengths, self.batch_tokens, batch_size)

    def plain_inputs(self, data: Dataset) -> list[str]:
        return [data.text(row) for row in range(len(data))]

    def _limit(self, options: QuestionOptions) -> int | None:
        allow_only(options, ["limit", "encoding"], "to a model trained on a sequence task")
        return options.limit

    def _tokens(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"an input is a string of symbols, not {type(text).__name__}")
        tokens, most = self.task.encode(text, self.vocabulary), self.config.model.block
        if len(tokens) > most:
            raise InputError(f"this takes {len(tokens)} tokens, and the model's block holds {most}")
        return tokens

    @property
    def _numerals_mislead(self) -> bool:
        return any(
            name.isdigit() and name != str(number) for number, name in enumerate(self.vocabulary.class_names)
        )

    def _data_has_changed(self) -> bool:
        """Any new row in a task's file deals the splits anew, and so moves training rows into the others."""
        if self.task.vocabulary() != self.vocabulary:
            return True
        manifest, record = (self.folder.parent / name for name in ("run.json", "test.safetensors"))
        if not (manifest.exists() and record.exists()):
            log.warning(
                f"{self.task.files[0]}: away from its run's folder, the model cannot tell whether this file "
                "has changed; if it has, these splits may hold rows that it was trained on"
            )
            return False
        return set(Trajectories.load(record).ids) != set(self.task.split("test").ids)
