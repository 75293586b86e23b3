"""The user's present model as a certificate's reference: the model itself, or a column of its answers."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.splits import class_numbers
from haltwise.core.arrays import as_ids
from haltwise.experiments.settings import RunOptions
from haltwise.inference.inputs.questions import Questions
from haltwise.inference.loading import load
from haltwise.inference.model import runner_of
from haltwise.inference.runner import Runner
from haltwise.tasks.base import Dataset
from haltwise.tasks.queries import Queries
from haltwise.tasks.tables.labels import NO_CLASS
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import digest

NAME = "your present model"


class PresentModel(Protocol):
    checked_rows: int | None  # how many it is tried on before any work; None is all

    @property
    def fingerprint(self) -> str | None:
        """That of its records, by which an audit knows it. A column has none."""

    @property
    def identity(self) -> str:
        """A hash that changes if its answers may have."""

    def answers(self, data: Dataset) -> NDArray[np.int64]:
        """For these rows, as they number their classes."""


def present_model(
    against: str, options: RunOptions, read_column: Callable[[str], Iterable[Dataset]]
) -> PresentModel:
    """What `against` names. `read_column` reads the task's files with a column as their labels."""
    is_model = "/" in against or ":" in against or Path(against).is_dir()
    with error_context("--against"):
        return (
            LoadedReference(against, options) if is_model else ColumnOfAnswers(against, read_column(against))
        )


class LoadedReference:
    """A model at its full depth. An export has a policy of its own, and answers under that."""

    checked_rows: int | None = 1

    def __init__(self, source: str, options: RunOptions) -> None:
        self.runner: Runner = runner_of(load(source, device=options.device))

    @property
    def fingerprint(self) -> str | None:
        return self.runner.fingerprint

    @cached_property
    def identity(self) -> str:
        policy = self.runner.backend.info.own_policy
        return digest(repr(self.runner.scope()), policy and policy.calibration, policy and str(policy))

    def answers(self, data: Dataset) -> NDArray[np.int64]:
        inputs = self.runner.inputs
        with error_context("--against"):
            if inputs.unit == "candidate" or isinstance(data, Queries):
                raise InputError("a model that ranks candidates is compared only with its own full depth")
            if isinstance(data, Questions) != (inputs.unit == "question"):
                raise InputError("this model takes another kind of input than the task has")
            rows = (
                data
                if isinstance(data, Questions)
                else inputs.from_program(Dataset(inputs=data.inputs), None, None)
            )
            numbers = class_numbers(data.labels.class_names, inputs.answer_names)
            if data.position_names not in ((), inputs.answer_names):
                numbers = None  # many labels must be in the same order
            if numbers is None:
                raise InputError(
                    f"this model's classes are {_listed(inputs.answer_names)}, and the task's are "
                    f"{_listed(data.labels.class_names)}; give its answers as a column of the table"
                )
            answers = self.runner.predict(rows).answers
            if (answers == NO_CLASS).any():
                raise InputError("this model's logits have a NaN for some rows, so it has no answer to them")
            return numbers(answers)


class ColumnOfAnswers:
    checked_rows: int | None = None
    fingerprint = None

    def __init__(self, column: str, files: Iterable[Dataset]) -> None:
        self.column = column
        self.by_row: dict[tuple[int, str], NDArray] = {}
        for data in files:
            if data.labels.numbers is None:
                raise InputError(f"the column {column} is empty")
            self.by_row |= zip(_keys(data), data.labels.numbers, strict=True)

    @cached_property
    def identity(self) -> str:
        return digest(np.array(list(self.by_row.values())))

    def answers(self, data: Dataset) -> NDArray[np.int64]:
        keys = _keys(data)
        lacking = [row for row, key in enumerate(keys) if key not in self.by_row]
        if lacking:
            raise InputError(
                f"--against: the column {self.column} has no answer for {len(lacking):,} held-out "
                f"rows, such as {data.ids[lacking[0]]}; fill it in, or take those rows out"
            )
        return np.array([self.by_row[key] for key in keys])


def _keys(data: Dataset) -> list[tuple[int, str]]:
    """With each row's input, since a user's ids may repeat."""
    return [(id_, data.text(row)) for row, id_ in enumerate(as_ids(data.ids).tolist())]


def _listed(names: Sequence[str] | None) -> str:
    return f"{', '.join(names or ()):.200}"
