"""Record all depths of a set of questions in one pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from haltwise.errors import InputError
from haltwise.progress import Advance
from haltwise.readouts import Readout
from haltwise.runtime.batching import Batches
from haltwise.runtime.language.questions import choice_lengths
from haltwise.runtime.language.scoring import Scorer
from haltwise.runtime.record import unroll
from haltwise.storage import digest
from haltwise.tasks.choice.question import Question
from haltwise.trajectories import Recorder, describe_rows
from haltwise.trajectories.arrays import as_array, whole_numbers


@torch.inference_mode()
def record_questions(
    scorer: Scorer,
    questions: Sequence[Question],
    batches: Batches,
    given: Mapping[str, Any],
    readouts: Sequence[Readout],
    hidden_bytes: int,
    advance: Advance,
) -> Recorder:
    """`given` has the labels, difficulty, ids and groups that replace the questions' own, or None."""
    if not questions:
        raise InputError("there are no questions to record")
    # Ids and groups do not depend on a question's place, so the parts of a set can be joined.
    ids = [question.id or digest(question.text, question.choices) for question in questions]
    known = dict(given)
    for name, own in {
        "ids": lambda: ids,
        "groups": lambda: [question.group or id_ for question, id_ in zip(questions, ids, strict=True)],
        "labels": lambda: _all_or_none(questions, "answer"),
        "difficulty": lambda: _all_or_none(questions, "difficulty"),
    }.items():
        known[name] = own() if given[name] is None else given[name]
    labels = None if known["labels"] is None else _labels(known["labels"], questions)
    described = describe_rows(len(questions), known | {"tokens": batches.tokens})
    recorder = Recorder(described, readouts=readouts, hidden_bytes=hidden_bytes)
    for rows, inputs in batches:
        loops = list(unroll(scorer, inputs))
        recorder.add(rows, loops, None if labels is None else labels[rows])
        sums = torch.stack([seen["sums"] for seen in loops], 1).numpy(force=True)
        lengths = np.stack([choice_lengths(questions[row], sums.shape[-1]) for row in rows])
        recorder.store(rows, {"choice_sums": sums, "choice_lengths": lengths})
        advance(len(rows))
    return recorder


def _all_or_none(questions: Sequence[Question], name: str) -> list[Any] | None:
    values = [getattr(question, name) for question in questions]
    if all(value is None for value in values):
        return None
    if None in values:
        row = values.index(None)
        raise InputError(
            f"question {questions[row].id or row + 1} has no {name}, but others do; give all or none"
        )
    return values


def _labels(values: Any, questions: Sequence[Question]) -> torch.Tensor:
    labels = whole_numbers("labels", as_array("labels", values))
    if labels.shape != (len(questions),):
        raise InputError(f"there are {len(questions)} questions, but labels has shape {list(labels.shape)}")
    for row, (label, question) in enumerate(zip(labels, questions, strict=True)):
        if not 0 <= label < len(question.choices):
            raise InputError(
                f"question {question.id or row + 1} has the answer {label}, but its choices count from 0 to "
                f"{len(question.choices) - 1}"
            )
    return torch.from_numpy(labels)
