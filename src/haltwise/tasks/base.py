"""What every task gives: a Task is a recipe's settings for one, and a Dataset is rows to run a model on."""

import re
import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.core.labels import Labels, name_answer, to_numpy
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, digest


class Task(Settings):
    """A recipe's [task] table. `str` of a task names it in a report."""

    difficulty_name: ClassVar[str] = "difficulty"  # what its difficulty counts

    name: str
    """Chooses the task."""

    def __str__(self) -> str:
        return self.name

    @property
    def split_names(self) -> tuple[str, ...]:
        """The splits that a run records."""
        return ("validation", "test")

    @property
    def files(self) -> list[Path]:
        """The user's files that it reads. A run's folder is tied to their contents."""
        return []

    def describe(self) -> str:
        """What was read from the user's table, to be shown before training."""
        return ""

    @abstractmethod
    def dataset(self, split: str) -> "Dataset":
        """The rows of one of `split_names`."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Inputs for a model, with what else is known of each row. Every array has one entry for each row."""

    inputs: Any  # a list, or anything that an array of indices can index
    labels: Labels = field(default_factory=Labels)
    mask: Any = None  # [N, P]: the positions that count
    difficulty: Any = None
    ids: Any = None
    given_ids: Sequence[str] | None = None  # the file's own, which are printed beside the answers
    groups: Any = None  # rows that are not independent share one
    trained_on: NDArray[np.bool_] | None = None  # the rows that are known to have trained the model
    texts: Sequence[str] | None = None  # the inputs as the user wrote them, where they have been encoded
    position_names: tuple[str, ...] = ()  # where each position is a label of its own
    source: Json = field(default_factory=dict)  # fields of the record's Provenance, such as task and split

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: NDArray[np.int64]) -> Self:
        names = ("inputs", "mask", "difficulty", "ids", "given_ids", "groups", "trained_on", "texts")
        columns = {name: getattr(self, name) for name in names}
        taken: Json = {name: pick(values, rows) for name, values in columns.items() if values is not None}
        return replace(self, labels=self.labels.take(rows), **taken)

    def unlabelled(self) -> Self:
        return replace(self, labels=Labels(None, self.labels.class_names))

    def without_placeholders(self) -> Self:
        """For scoring: a position whose label means "no label" does not count."""
        labels, mask = self.labels.counted(self.mask)
        return replace(self, labels=labels, mask=mask)

    def parts(self, rows: int) -> Iterator[Self]:
        for start in range(0, len(self), rows):
            yield self if len(self) <= rows else self.take(np.arange(start, min(start + rows, len(self))))

    def sample(self, limit: int | None, seed: int) -> Self:
        """At most `limit` rows, in their own order. A larger limit keeps all that a smaller one kept."""
        if limit is None or limit >= len(self):
            return self
        return self.take(np.sort(seeded_order(range(len(self)), seed)[:limit]))

    def text(self, row: int) -> str:
        """A row's input, for a person to read."""
        given = (self.inputs if self.texts is None else self.texts)[row]
        return str(given.tolist() if hasattr(given, "tolist") else given)

    def answer(self, row: int, number: Any, mask: NDArray[np.bool_] | None = None) -> str:
        """A class number, or one for each position, as it reads for this row."""
        return name_answer(number, self.labels.class_names, mask)

    def answer_columns(self, row: int, number: Any, mask: NDArray[np.bool_] | None) -> Json:
        """An answer as `haltwise predict` prints it. `number` is None where there is none."""
        if number is None:
            return {"answer": None}
        is_number = not (self.labels.class_names or np.ndim(number))
        return {"answer": int(number) if is_number else self.answer(row, number, mask)}

    def fingerprint(self) -> str | list[str]:
        """A hash, or one for each row, of the inputs and of all that a record takes from them."""
        columns = (self.labels.numbers, self.mask, self.difficulty, self.ids, self.groups)
        arrays = (np.ascontiguousarray(to_numpy("a column", each)) for each in columns if each is not None)
        is_array = isinstance(self.inputs, np.ndarray | torch.Tensor)
        content = _hashable(self.inputs) if is_array else [self._content(row) for row in range(len(self))]
        return digest(content, *arrays, self.labels.class_names)

    def _content(self, row: int) -> str:
        return self.text(row) if self.texts is not None else _whole(self.inputs[row])


def _hashable(array: NDArray | torch.Tensor) -> Any:
    """An array's values, whatever its layout, its device or its dtype."""
    if isinstance(array, torch.Tensor):
        array = array.to_dense()
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    return [*map(_whole, array)] if array.dtype == object else np.ascontiguousarray(array)


def _whole(given: Any) -> str:
    """A row's input as text, with all the values of any array in it, and without any object's address."""
    if hasattr(given, "tolist"):
        return str(given.tolist())
    with np.printoptions(threshold=sys.maxsize):
        text = str(given)
    return text if isinstance(given, str) else re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def seeded_order(keys: Sequence[Any], seed: int) -> NDArray[np.intp]:
    """Indices in a random order. It comes from hashes, so no library's generator can change it."""
    return np.argsort([digest(seed, key) for key in keys])


def pick(inputs: Any, rows: NDArray[np.int64]) -> Any:
    """These rows of a list, or of anything that an array of indices can index."""
    return [inputs[row] for row in rows] if isinstance(inputs, list | tuple) else inputs[rows]


def split_dataset(data: Dataset, fraction: float, seed: int) -> dict[str, Dataset]:
    """A seeded validation split with this fraction of the groups, and a test split with the others."""
    groups, of_row = np.unique(data.groups, return_inverse=True)
    if len(groups) < 2:
        raise InputError(f"{data.source['task']}: validation and test need at least two different inputs")
    count = min(max(round(fraction * len(groups)), 1), len(groups) - 1)
    chosen = np.isin(of_row, seeded_order(groups.tolist(), seed)[:count])
    return {
        name: replace(data.take(np.flatnonzero(rows)), source=data.source | {"split": name, "seed": seed})
        for name, rows in {"validation": chosen, "test": ~chosen}.items()
    }


def as_rows(inputs: Any, what: str = "inputs") -> Any:
    """A program's list, array, tensor or Series, in a form that `pick` reads by position."""
    check_is_rows(inputs, what)
    if hasattr(inputs, "iloc"):  # a pandas Series, whose brackets look up its index
        return inputs.reset_index(drop=True)
    if hasattr(inputs, "to_pylist"):  # an Arrow array, whose brackets give Arrow's own scalars
        return inputs.to_pylist()
    if isinstance(inputs, list | tuple) or hasattr(inputs, "shape"):
        return inputs
    if isinstance(inputs, Sequence):
        return list(inputs)
    raise InputError(
        f"{what} must be a list, an array or a tensor with one entry for each row, not a "
        f"{type(inputs).__name__}; haltwise makes the batches itself"
    )


def check_is_rows(values: Any, what: str) -> None:
    """Refuse a container that gives something other than its rows when it is iterated over."""
    if isinstance(values, str | bytes):
        raise InputError(f"give a list of {what}, not one string")
    if hasattr(values, "columns") or isinstance(values, Mapping):
        raise InputError(
            f"give a list of {what}, not a {type(values).__name__}; take one of its columns, or make a list "
            f"of its rows"
        )
