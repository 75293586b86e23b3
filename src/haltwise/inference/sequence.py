"""A trained looped Transformer with its task, which turns text into its inputs."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from haltwise.core.policy import Policy
from haltwise.core.trajectories import Provenance, Trajectories
from haltwise.inference.model import Model, Predictions
from haltwise.models import checkpoint
from haltwise.models.transformer.live import LiveTransformer
from haltwise.tasks.file_task import FileTask, Input, to_examples
from haltwise.tasks.registry import SequenceTask
from haltwise.tasks.sequence import NO_TARGET, Examples, Vocabulary
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log

# A batch's tokens times the model's width. On a CPU this keeps a layer's activations in the cache.
BATCH_VALUES = {"cpu": 2**19, "cuda": 2**26, "mps": 2**22}


class TaskMetadata(Settings):
    """What a checkpoint says of its task."""

    task: Annotated[SequenceTask, Field(discriminator="name")]
    alphabet: Vocabulary
    seed: int


class SequenceModel(Model):
    """Inputs are strings, such as "+ 1 * 2 3". Answers are numbers, or a task file's own targets."""

    def __init__(
        self, folder: Path, *, device: torch.device, dtype: torch.dtype, compile: bool = False
    ) -> None:
        network, self._config = checkpoint.load(folder)
        with error_context(folder / checkpoint.CONFIG):
            about = TaskMetadata.parse(self._config.about)
        super().__init__(LiveTransformer(network.to(device), dtype, compile=compile))
        self._folder, self._task, self._alphabet = folder, about.task, about.alphabet
        self._batch_tokens = BATCH_VALUES[device.type] // network.settings.width

    def predict(
        self, inputs: Any, *, policy: Policy | None = None, batch_size: int | None = None, force: bool = False
    ) -> Predictions:
        found = super().predict(inputs, policy=policy, batch_size=batch_size, force=force)
        return Predictions(self._answers[found.answers], found.depths)

    def record(self, inputs: Any, *, labels: Any = None, **options: Any) -> Trajectories:
        """Labels may be answers as `predict` gives them. A record holds their classes' numbers."""
        if isinstance(labels, Sized) and np.iterable(labels) and isinstance(next(iter(labels), None), str):
            labels = [self._alphabet.answer(str(label)) for label in labels]
        elif labels is not None and not isinstance(inputs, Examples) and self._numerals_mislead:
            log.warning(
                "numbers as labels count this model's classes from 0, and are not its targets; give the "
                'targets as text, such as "10"'
            )
        return super().record(inputs, labels=labels, **options)

    def _record_examples(
        self, examples: Examples, *, task: str, split: str | None = None, **options: Any
    ) -> Trajectories:
        labels = None if examples.answers[0] == NO_TARGET else examples.answers
        record = self.record(
            examples, labels=labels, difficulty=examples.difficulty, ids=examples.ids, **options
        )
        source = {"task": task, "split": split, "seed": self._task.split_seed(split) if split else None}
        return replace(record, origin=record.origin.model_copy(update=source))

    def _examples(self, inputs: Sequence[Input]) -> Examples:
        return to_examples(inputs, self._tokens, self._alphabet)

    def _tokens(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"an input is a string of symbols, not {type(text).__name__}")
        tokens = self._task.encode(text, self._alphabet)
        if len(tokens) > self._config.model.block:
            raise InputError(
                f"this takes {len(tokens)} tokens, and the model's block holds {self._config.model.block}"
            )
        return tokens

    def _encode(self, inputs: Any) -> tuple[Examples, NDArray[np.int64]]:
        if not isinstance(inputs, Examples):
            inputs = self._examples(
                [Input(f"input {number}", text) for number, text in enumerate(inputs, start=1)]
            )
        return inputs, inputs.lengths

    def _origin(self) -> Provenance:
        return Provenance(model=self._config.fingerprint, unit="example")

    @property
    def _numerals_mislead(self) -> bool:
        classes = self._alphabet.symbols[: self._alphabet.classes]
        return any(name.isdigit() and name != str(number) for number, name in enumerate(classes))

    @cached_property
    def _answers(self) -> NDArray:
        classes = self._alphabet.classes
        return (
            np.array(self._alphabet.symbols[:classes])
            if isinstance(self._task, FileTask)
            else np.arange(classes)
        )
