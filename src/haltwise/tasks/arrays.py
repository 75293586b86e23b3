"""The data for a user's own model: a table, an .npz file of arrays, or a file with one input on each line."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt

from haltwise.core.arrays import read_npz
from haltwise.core.labels import PLACEHOLDERS, Labels, positions_of
from haltwise.tasks.base import Dataset, Task, split_dataset
from haltwise.tasks.options import TableOptions
from haltwise.tasks.tables.cells import as_difficulty, as_label, as_text, checked, is_empty
from haltwise.tasks.tables.columns import Layout, named_columns
from haltwise.tasks.tables.labels import (
    NO_CLASS,
    Classes,
    describe_rows,
    find_classes,
    missing_marks,
    read_labels,
)
from haltwise.tasks.tables.reader import Table, read_table
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import UTF8, digest

ARRAYS = ("inputs", "labels", "mask", "difficulty", "groups", "ids", "class_names")
HELD_OUT = 0.15

Names = Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class ArrayLayout(Layout):
    """A label may be a list, with a class for each position."""

    def label(self, cell: Any) -> Any:
        return tuple(map(self.label, cell)) if isinstance(cell, list) else as_label(cell)


LAYOUT = ArrayLayout(own_names={"text": ("input", "text"), "answer": ("label", "target", "answer")})


class Arrays(Task):
    """A recipe's data for the user's own model. 15% is held out for validation, and as much for the test."""

    name: str = "arrays"
    path: str
    test: str | None = None
    text_column: str | None = None
    answer_column: str | None = None
    classes: tuple[str, ...] = ()
    encoding: str = UTF8
    seed: NonNegativeInt = 0
    """Decides the splits."""

    def __str__(self) -> str:
        return Path(self.path).name

    @property
    def files(self) -> list[Path]:
        return [Path(each) for each in (self.path, self.test) if each]

    def describe(self) -> str:
        if is_npz(self.files[0]):
            return ""
        table = read_table(self.files[0], LAYOUT, self)
        labels = (" ".join(map(str, each)) if isinstance(each, tuple) else each for each in table.labels())
        return describe_rows(table, labels if len(table.different_labels) < len(table) / 2 else None)

    def dataset(self, split: str) -> Dataset:
        return self.splits(None)[split]

    def splits(self, class_names: Names) -> dict[str, Dataset]:
        options = TableOptions.parse(self.model_dump(include=set(TableOptions.model_fields)))
        rest = self._read(self.files[0], options, class_names)
        if self.test:
            test = self._read(self.files[1], options, rest.labels.class_names)
        else:
            test, rest = split_dataset(rest, HELD_OUT, self.seed).values()
        fraction = HELD_OUT if self.test else HELD_OUT / (1 - HELD_OUT)
        validation, train = split_dataset(rest, fraction, self.seed).values()
        splits = {"train": train, "validation": validation, "test": test}
        return {name: replace(data, source=data.source | {"split": name}) for name, data in splits.items()}

    def _read(self, file: Path, options: TableOptions, class_names: Names) -> Dataset:
        if is_npz(file):
            data = from_npz(file, options, class_names, analysed=True)
        else:
            table = read_table(file, LAYOUT, options)
            with error_context(table):
                data = from_table(table, options, class_names)
        if data.labels.numbers is None:
            raise InputError(f"{file}: has no labels, and a study needs them")
        return data


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def from_table(table: Table, options: TableOptions, class_names: Names) -> Dataset:
    """A table's cells, as they are. `class_names` are the model's own, if it has any."""
    table, labels = _read_labels(table, options.classes, class_names)
    data = Dataset(inputs=table.column("text", checked), labels=labels, source={"task": table.name})
    if not table.analysed:
        return data
    columns = {
        "difficulty": _full_column(table, "difficulty", as_difficulty),
        "ids": _full_column(table, "id", as_text),
        "groups": _full_column(table, "group", as_text),
    }
    return _identified(replace(data, **columns))  # type: ignore[arg-type]


def from_npz(file: Path, options: TableOptions, class_names: Names, *, analysed: bool) -> Dataset:
    """The arrays of an .npz file. For analysis, a row without a label is left out."""
    with error_context(file):
        if named_columns(options):
            raise InputError("has arrays, and no columns to name")
        data = _from_arrays(read_npz(str(file), ARRAYS), options.classes, class_names)
    given_ids = None if data.ids is None else [*map(str, data.ids.tolist())]
    data = _identified(replace(data, given_ids=given_ids, source={"task": file.name}))
    if data.labels.numbers is None:
        return data
    absent = np.isin(data.labels.numbers, PLACEHOLDERS)
    if absent.all():
        return data.without_placeholders()
    if absent.ndim > 1 or not (analysed and absent.any()):
        return data
    log.warning(f"{file}: rows with no label are left out: {absent.sum():,}, the first at {absent.argmax()}")
    return data.take(np.flatnonzero(~absent))


def _identified(data: Dataset) -> Dataset:
    """With an id and a group for each row. Equal inputs are not independent."""
    if data.groups is None:
        content = data.inputs.numpy() if isinstance(data.inputs, torch.Tensor) else map(repr, data.inputs)
        data = replace(data, groups=[digest(each) for each in content])
    return data if data.ids is not None else replace(data, ids=np.arange(len(data)))


def _from_arrays(arrays: dict[str, Any], given_names: Sequence[str], own_names: Names) -> Dataset:
    if "inputs" not in arrays:
        raise InputError("has no array named inputs; save it with np.savez(path, inputs=..., labels=...)")
    inputs = arrays.pop("inputs")
    stored_names = arrays.pop("class_names", own_names)
    if not inputs.ndim or not len(inputs):
        raise InputError("inputs has no rows")
    for name, array in arrays.items():
        if array.shape[:1] != inputs.shape[:1] or (name not in ("labels", "mask") and array.ndim != 1):
            raise InputError(f"{name} has shape {list(array.shape)}, but there are {len(inputs):,} inputs")
    if inputs.dtype.kind == "U":
        inputs = inputs.tolist()
    elif inputs.dtype.kind in "biuf":
        # NumPy's default is float64, and a model's is float32.
        dtype = np.float32 if inputs.dtype == np.float64 else inputs.dtype.newbyteorder("=")
        inputs = torch.from_numpy(np.ascontiguousarray(inputs, dtype))
    else:
        raise InputError(f"inputs must hold numbers or strings, not {inputs.dtype}")
    labels = Labels.read(arrays.pop("labels", None), given_names or stored_names)
    return Dataset(inputs=inputs, labels=labels, **arrays)


def _read_labels(table: Table, given: tuple[str, ...], own: Names) -> tuple[Table, Labels]:
    """--classes may also name the logits of a model that calls them something else, or nothing."""
    names = Labels.read(None, own if set(given) <= set(own or ()) else given).class_names
    if _has_positions(table.different_labels, names):
        return _read_positions(table, names)
    if names:
        table, numbers = read_labels(table, Classes(names), given)
        return table, Labels(_array(numbers), names, by_name=True)
    labels = set(table.different_labels)
    digits = table.class_names or tuple(labels - missing_marks(labels))
    if table.class_names or (all(map(str.isdecimal, digits)) and not (digits and "-1" in labels)):
        table, numbers = read_labels(table, Classes(digits))
        if numbers and not table.class_names:
            numbers = [number if number == NO_CLASS else int(digits[number]) for number in numbers]
        return table, Labels(_array(numbers))
    names = find_classes(table)
    log.warning(
        f"{table}: the model has no class_names, so its logits are taken to be in the labels' sorted order "
        f"({', '.join(names):.80}); give --classes if they are not"
    )
    return _read_labels(table, (), names)


def _has_positions(labels: Sequence[Any], names: Names) -> bool:
    if any(isinstance(label, tuple) for label in labels):
        return True
    filled = [label for label in labels if label not in missing_marks([label])]
    if not names or not filled or set(filled) & set(names):
        return False
    return set(positions_of(filled[0])) <= set(names)


def _read_positions(table: Table, names: Names) -> tuple[Table, Labels]:
    """Labels with a class for each position: lists, or strings of class names."""
    cells = table.labels()
    has_one = [bool(cell) and (isinstance(cell, tuple) or not missing_marks([cell])) for cell in cells]
    labels = Labels.read([cell for cell, has in zip(cells, has_one, strict=True) if has] or None, names)
    if table.analysed:
        return table.leaving_out(has_one, "label"), labels
    if labels.numbers is None:
        return table, labels
    numbers = np.full((len(table), *labels.numbers.shape[1:]), NO_CLASS)
    numbers[has_one] = labels.numbers
    return table, replace(labels, numbers=numbers)


def _array(numbers: Iterable[int] | None) -> Any:
    return None if numbers is None else np.array(numbers, np.int64)


def _full_column(table: Table, role: str, convert: Callable[[Any], Any]) -> list[Any] | None:
    """A column that has no empty cell, or None for one that is absent or empty throughout."""
    empty = table.column(role, is_empty)
    if all(empty):
        return None
    if any(empty):
        place = table.rows[empty.index(True)].place
        raise InputError(f"{place}: the {table.columns[role]} is empty; fill it in, or remove the row")
    return table.column(role, convert)
