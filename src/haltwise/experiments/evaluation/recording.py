"""Record a set of questions so that an interruption loses none that were finished.

Batches are cut from all the questions that remain, so they share beginnings just as in a single call.
Finished rows are saved as parts, which know their questions by id; a later sitting may therefore use
another device or batch size.
"""

import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from haltwise.core.arrays import as_ids
from haltwise.core.readouts import Readout
from haltwise.core.recorder import HIDDEN_BYTES, sample_groups
from haltwise.core.trajectories import Trajectories, concatenate
from haltwise.inference.engine import Batches
from haltwise.inference.language import LanguageModel
from haltwise.inference.scoring.scorer import record_questions
from haltwise.tasks.multiple_choice.questions import QuestionSet
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.progress import Advance

SECONDS_BETWEEN_SAVES = 20  # the most that a kill or a power cut can cost, besides the batch in hand


@dataclass(frozen=True)
class Recording:
    """One split on its way into `file`, which appears only when it is whole."""

    model: LanguageModel
    questions: QuestionSet
    file: Path
    readouts: Sequence[Readout]
    ids: NDArray[np.int64]  # [N]
    groups: NDArray[np.int64]  # [N]
    remaining: NDArray[np.int64]  # the rows that no part holds
    batches: Batches  # of the remaining rows

    @classmethod
    def prepare(
        cls,
        model: LanguageModel,
        questions: QuestionSet,
        file: Path,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
    ) -> "Recording":
        """Tokenise, and so check, all that is still to be recorded."""
        listed = questions.questions
        ids = as_ids([question.id for question in listed])
        groups = as_ids([question.group or question.id for question in listed])
        finished = np.full(len(ids), file.exists())
        for part in () if file.exists() else _read_parts(file):
            finished |= np.isin(ids, part.ids)
        remaining, columns = np.flatnonzero(~finished), max(len(question.choices) for question in listed)
        with error_context(questions.task):
            batches = model._batches(
                [listed[row] for row in remaining], batch_size, model._origin(questions), columns
            )
        return cls(model, questions, file, readouts, ids, groups, remaining, batches)

    def finish(self, advance: Advance, hidden_bytes: int = HIDDEN_BYTES) -> Trajectories:
        """`advance` is told of the tokens of finished questions."""
        if not self.file.exists():
            self._record_parts(advance, hidden_bytes)
            joined = concatenate(_read_parts(self.file))
            order = joined.ids.argsort()
            joined.take(order[joined.ids.searchsorted(self.ids, sorter=order)]).save(self.file)
        shutil.rmtree(_parts_folder(self.file), ignore_errors=True)
        return Trajectories.load(self.file)

    def record(self, batch: NDArray[np.int64]) -> Trajectories:
        """One of `batches`, given by its rows, with all of its hidden states."""
        rows = self.remaining[batch]
        inputs = [self.batches.inputs[row] for row in batch]
        recorder = record_questions(
            self.model.module,
            [self.questions.questions[row] for row in rows],
            Batches(inputs, self.batches.tokens[batch], 2**62, sys.maxsize),
            {"ids": self.ids[rows], "groups": self.groups[rows], "labels": None, "difficulty": None},
            self.readouts,
            sys.maxsize,
            lambda questions: None,
        )
        return Trajectories._recorded(recorder, self.model._origin(self.questions))

    def _record_parts(self, advance: Advance, hidden_bytes: int) -> None:
        unsaved: list[Trajectories] = []
        saved_at, sampled_ids = time.monotonic(), None
        try:
            for batch, _ in self.batches:
                made = self.record(batch)
                if sampled_ids is None and made.hidden is not None:  # now a row's size is known
                    sampled_ids = self.ids[sample_groups(self.groups, hidden_bytes / made.hidden[0].nbytes)]
                sampled = np.isin(made.ids, () if sampled_ids is None else sampled_ids)
                unsaved.append(concatenate([made.take(sampled), made._without("hidden").take(~sampled)]))
                if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    self._save_part(unsaved)
                    saved_at = time.monotonic()
                advance(int(made.tokens.sum()))
        finally:
            self._save_part(unsaved)

    def _save_part(self, unsaved: list[Trajectories]) -> None:
        """Named for its first row, so that saving it again after an interruption doubles nothing."""
        if unsaved:
            part = concatenate(unsaved)
            part.save(_parts_folder(self.file) / f"{int(part.ids[0]) % 2**64:016x}.safetensors")
            unsaved.clear()


def _parts_folder(file: Path) -> Path:
    return file.with_suffix(".parts")


def _read_parts(file: Path) -> list[Trajectories]:
    try:
        return [Trajectories.load(path) for path in sorted(_parts_folder(file).glob("*.safetensors"))]
    except InputError as error:
        raise InputError(f"{error}; delete that file to have its questions recorded again") from None
