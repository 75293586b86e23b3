"""The inputs of a model that was trained on a sequence task: strings such as "+ 1 * 2 3"."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch

from haltwise.core.act import as_trained
from haltwise.core.labels import Labels
from haltwise.core.policy import Policy
from haltwise.core.protocols import LoopedModel
from haltwise.core.trajectories import Trajectories
from haltwise.inference.backend import ModelInfo, TorchBackend
from haltwise.inference.engine import Batches
from haltwise.inference.inputs.base import BATCH_VALUES, Inputs, checked_mask
from haltwise.inference.recording import Recording
from haltwise.inference.runner import Runner
from haltwise.models import checkpoint
from haltwise.models.fingerprints import Fingerprints
from haltwise.tasks import file_task
from haltwise.tasks.base import Dataset, check_is_rows
from haltwise.tasks.options import ColumnOptions
from haltwise.tasks.registry import TASKS
from haltwise.tasks.sequence import NO_TARGET, Examples, SequenceTask, Vocabulary
from haltwise.tasks.tables.columns import Layout, named_columns
from haltwise.tasks.tables.reader import Table
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import digest, read_json


class TaskMetadata(Settings):
    """What a checkpoint says of its task."""

    task: Annotated[SequenceTask, TASKS]
    alphabet: Vocabulary
    seed: int


class SequenceInputs(Inputs):
    """The model's own task turns text into tokens. A limit keeps the first rows."""

    options = ColumnOptions
    timed_rows = None

    def __init__(self, folder: Path, about: TaskMetadata, block: int, batch_tokens: int) -> None:
        self.folder = folder
        self.own_task = _with_its_file(about.task, folder.resolve().with_name("run.json"))
        self.vocabulary = about.alphabet
        self.block = block
        self.batch_tokens = batch_tokens
        self.answer_names = self.vocabulary.class_names if about.task.named_answers else None

    def layout(self, options: ColumnOptions, policy: Policy | None) -> Layout:
        return replace(file_task.LAYOUT, remembered=named_columns(self.own_task))

    def from_table(self, table: Table, options: ColumnOptions, policy: Policy | None) -> Dataset:
        table, examples = file_task.from_table(table, self._tokens, self.vocabulary)
        data = self.own_task.as_dataset(examples, self.vocabulary, {"task": table.name})
        if not table.analysed and "answer" in table.columns:
            data = replace(data, labels=replace(data.labels, numbers=self.own_task.labels(examples)))
        return replace(data, texts=table.column("text", file_task.as_symbols))

    def from_program(self, data: Dataset, labels: Any, policy: Policy | None) -> Dataset:
        """Labels may be answers as `predict` gives them. A record holds their classes' numbers."""
        if np.iterable(labels) and all(isinstance(label, str) for label in labels):
            labels = [self.vocabulary.answer(str(label)) for label in labels]
        data = replace(data, labels=Labels.read(labels, self.answer_names))
        if isinstance(data.inputs, Examples):
            return data
        check_is_rows(data.inputs, "inputs")
        texts = list(data.inputs)
        sequences = []
        for number, text in enumerate(texts, start=1):
            with error_context(f"input {number}"):
                sequences.append(self._tokens(text))
        return replace(data, inputs=Examples.from_lists(sequences, [NO_TARGET] * len(texts)), texts=texts)

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        mask = checked_mask(data)
        return Batches.sized(data.inputs, data.inputs.lengths, self.batch_tokens, batch_size, mask=mask)

    def for_baseline(self, data: Dataset) -> list[str]:
        return [data.text(row) for row in range(len(data))]

    def limited(self, data: Dataset, options: ColumnOptions) -> Dataset:
        return data if options.limit is None else data.take(np.arange(len(data))[: options.limit])

    def splits(self, task: str, options: ColumnOptions) -> dict[str, Dataset]:
        if task != self.own_task.name:
            raise InputError(
                "this model is evaluated on the splits of its own task, so give --task "
                f"{self.own_task.name}; for a file, run haltwise record and then haltwise report"
            )
        return {split: self.task(task, split, options, None) for split in ("validation", "test")}

    def task(
        self, task: str | None, split: str | None, options: Any, policy: Policy | None, *, timed: bool = False
    ) -> Dataset:
        """A split of the model's own task, by default the test split; or the whole of a file."""
        own = self.own_task
        if task is None or task == own.name:
            if named_columns(options):
                raise InputError("columns can be named only in a file; give one as --task")
            if own.files and self._data_has_changed():
                raise InputError(
                    f"{own.files[0]}: has changed since the model was trained; give it as --task"
                )
            return self.limited(own.dataset(split or "test"), options)
        if not Path(task).suffix and not Path(task).exists():
            raise InputError(
                f"this model was trained on {own.name}; --task takes that, or a file, not {task!r}"
            )
        if split not in (None, "all"):
            log.warning(
                f"{task}: a file is recorded whole; for the model's own {split} split, leave out --task"
            )
        return super().task(task, None, options, policy, timed=timed)

    def recording(self, module: Any, data: Dataset, *arguments: Any) -> Recording:
        own = self.own_task
        is_fixed_set = data.source.get("split") == "train" and not own.draws_fresh_data
        has_its_file = own.files and own.files[0].is_file() and not data.source.get("split")
        if is_fixed_set or (has_its_file and not self._data_has_changed()):
            data = replace(data, trained_on=np.isin(data.inputs.ids, own.split("train").ids))
        return super().recording(module, data, *arguments)

    def _tokens(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"an input is a string of symbols, not {type(text).__name__}")
        tokens = self.own_task.encode(text, self.vocabulary)
        if len(tokens) > self.block:
            raise InputError(f"this takes {len(tokens)} tokens, and the model's block holds {self.block}")
        return tokens

    def _data_has_changed(self) -> bool:
        """Any new row in a task's file deals the splits anew, and so moves training rows into the others."""
        if self.own_task.vocabulary() != self.vocabulary:
            return True
        record = self.folder.parent / "test.safetensors"
        if not (record.with_name("run.json").exists() and record.exists()):
            log.warning(
                f"{self.own_task.files[0]}: away from its run's folder, the model cannot tell whether this "
                "file has changed; if it has, these splits may hold rows that it was trained on"
            )
            return False
        return set(Trajectories.load(record).ids) != set(self.own_task.split("test").ids)


def _with_its_file(task: SequenceTask, manifest: Path) -> SequenceTask:
    """A model's folder has only the name of its task's file, and its run says where that lies."""
    if not task.files or not manifest.is_file():
        return task
    path = read_json(manifest, "run").get("settings", {}).get("task", {}).get("path")
    return task.model_copy(update={"path": path}) if path else task


def sequence_runner(
    folder: Path, *, device: torch.device, dtype: torch.dtype, compile: bool = False
) -> Runner[SequenceInputs]:
    network, config = checkpoint.load(folder)
    with error_context(folder / checkpoint.CONFIG):
        about = TaskMetadata.parse(config.about)
        if not isinstance(about.task, SequenceTask):
            raise InputError(f"{about.task.name} is not a sequence task")
    module = _for_inference(network.to(device), config, about.task, dtype, compile)
    # Its own fingerprint covers every weight, and its vocabulary is its tokenizer.
    fingerprints = Fingerprints(config.fingerprint, tokenizer=digest(about.alphabet.symbols))
    info = ModelInfo(fingerprints=lambda: fingerprints, placement=(device, dtype))
    inputs = SequenceInputs(
        folder, about, config.model.block, BATCH_VALUES[device.type] // config.model.width
    )
    inputs.readouts = None if config.model.reads_signals else ()
    return Runner(TorchBackend(module, info), inputs)


def _for_inference(
    network: Any, config: checkpoint.Config, task: SequenceTask, dtype: torch.dtype, compile: bool
) -> LoopedModel:
    module: Any
    if task.answers_at_each_token:
        if compile:
            raise InputError("compile does not apply to a model with an answer at each token; leave it out")
        module = config.model.for_each_token(network).eval().requires_grad_(False)
        module.precision = dtype
    else:
        module = config.model.for_inference(network, dtype, compile=compile)
    return as_trained(module, act=config.act, apart=config.halts_apart)
