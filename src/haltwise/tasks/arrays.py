"""The data for a user's own model: a table, an .npz file of arrays, or a file with one input on each line."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt

from haltwise.core.arrays import read_npz
from haltwise.core.labels import PLACEHOLDERS, Labels
from haltwise.core.losses import NO_LABEL
from haltwise.tasks.base import Dataset, Task, seeded_order
from haltwise.tasks.file_task import TABLES, read_inputs
from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.tasks.stream import InputFile, Stream
from haltwise.tasks.table import Row, as_difficulty, as_label, as_text, column_name, placeholders, read_table
from haltwise.utils.config import allow_only, flag, omitted
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.storage import UTF8, Json, digest

ARRAYS = ("inputs", "labels", "mask", "difficulty", "groups", "ids", "class_names")
# For each option that names a column, the names that are looked for without it.
COLUMNS = {
    "text_column": ("input", "text"),
    "answer_column": ("label", "target", "answer"),
    "difficulty_column": ("difficulty",),
    "id_column": ("id",),
}
HELD_OUT = 0.15
_GROUP = "group"
_FOR_ANY_FILE = ("limit", "seed", "validation_fraction", "classes", "encoding")


class Arrays(Task):
    """A recipe's data for the user's own model. 15% is held out for validation, and as much for the test."""

    name: str = "arrays"
    path: str
    test: str | None = None  # a file of test rows, in place of held-out ones
    text_column: str | None = None
    answer_column: str | None = None
    encoding: str = omitted(UTF8)
    seed: NonNegativeInt = 0

    def __str__(self) -> str:
        return Path(self.path).name

    @property
    def files(self) -> list[Path]:
        return [Path(each) for each in (self.path, self.test) if each]

    def dataset(self, split: str) -> Dataset:
        return self.splits(None)[split]

    def splits(self, class_names: Sequence[str] | None) -> dict[str, Dataset]:
        options = QuestionOptions.parse(
            self.model_dump(include={"text_column", "answer_column", "encoding", "seed"}, exclude_none=True)
        )
        read = [read_dataset(self.files[0], options, class_names)]
        read += [read_dataset(file, options, read[0].labels.class_names) for file in self.files[1:]]
        for file, data in zip(self.files, read, strict=True):
            if data.labels.numbers is None:
                raise InputError(f"{file}: has no labels, and a study needs them")

        def held_out(data: Dataset, fraction: float) -> Iterable[Dataset]:
            return split_dataset(data, options.model_copy(update={"validation_fraction": fraction})).values()

        test, rest = read[::-1] if self.test else held_out(read[0], HELD_OUT)
        validation, train = held_out(rest, HELD_OUT if self.test else HELD_OUT / (1 - HELD_OUT))
        splits = {"train": train, "validation": validation, "test": test}
        return {name: replace(data, source=data.source | {"split": name}) for name, data in splits.items()}


def read_dataset(
    file: InputFile, options: QuestionOptions, class_names: Sequence[str] | None, usual: Json | None = None
) -> Dataset:
    """Every row of a file, or of standard input. `class_names` are the model's own, if it has any.

    `usual` replaces some of the `COLUMNS`.
    """
    suffix, names = file.suffix.lower() if file else "", options.classes or class_names
    if suffix in TABLES:
        assert file
        allow_only(options, [*_FOR_ANY_FILE, *COLUMNS], "to your own model")
        data = _from_table(file, options, names, COLUMNS | (usual or {}))
    else:
        allow_only(options, _FOR_ANY_FILE, f"to {file or 'standard input'}, which has no columns")
        if file and suffix == ".npz":
            with error_context(file):
                data = _from_arrays(read_npz(str(file), ARRAYS), options.classes, class_names)
        else:
            data = Dataset(
                inputs=[row.text for row in read_inputs(file, options.encoding)],
                labels=Labels.read(None, names),
            )
    if data.labels.numbers is not None and np.isin(data.labels.numbers, PLACEHOLDERS).all():
        data = data.without_placeholders()
    if data.groups is None:  # equal inputs are not independent
        content = data.inputs.numpy() if isinstance(data.inputs, torch.Tensor) else map(repr, data.inputs)
        data = replace(data, groups=[digest(each) for each in content])
    ids = np.arange(len(data)) if data.ids is None else data.ids
    return replace(data, ids=ids, source={"task": file.name if file else "standard input"})


def split_dataset(data: Dataset, options: QuestionOptions) -> dict[str, Dataset]:
    """A seeded validation and test split. A group stays in one of them."""
    groups, of_row = np.unique(data.groups, return_inverse=True)
    if len(groups) < 2:
        raise InputError(f"{data.source['task']}: validation and test need at least two different inputs")
    count = min(max(round((options.validation_fraction or 0.5) * len(groups)), 1), len(groups) - 1)
    chosen = np.isin(of_row, seeded_order(groups.tolist(), options.seed)[:count])
    return {
        name: replace(
            data.take(np.flatnonzero(rows)).sample(options.limit, options.seed),
            source=data.source | {"split": name, "seed": options.seed},
        )
        for name, rows in {"validation": chosen, "test": ~chosen}.items()
    }


def _from_arrays(arrays: Json, given_names: Sequence[str], own_names: Sequence[str] | None) -> Dataset:
    if "inputs" not in arrays:
        raise InputError("has no array named inputs; save it with np.savez(path, inputs=..., labels=...)")
    inputs, stored_names = arrays.pop("inputs"), arrays.pop("class_names", own_names)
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


def _from_table(
    file: Path | Stream, options: QuestionOptions, class_names: Sequence[str] | None, columns: Json
) -> Dataset:
    wanted = {
        key: [column_name(name)] if (name := getattr(options, key)) else usual
        for key, usual in columns.items()
    }
    with_header = [name for names in wanted.values() for name in names]
    rows = read_table(file, columns=with_header, encoding=options.encoding)
    present = list(dict.fromkeys(name for row in rows for name in row.cells))
    found: dict[str, str | None] = {}
    with error_context(file):
        for key, names in wanted.items():
            matches = [name for name in names if name in present]
            if len(matches) > 1:
                raise InputError(f"has the columns {' and '.join(matches)}; choose one with {flag(key)}")
            if not matches and getattr(options, key):
                raise unknown("column", getattr(options, key), present)
            found[key] = next(iter(matches), None)
        if found["text_column"] is None:
            raise InputError(
                f"has no column named {' or '.join(wanted['text_column'])}, only {', '.join(present):.200}; "
                "name the inputs' column with --text-column"
            )
        unread = [name for name in present if name not in (*found.values(), _GROUP)]
        if unread and found["answer_column"] is None:
            log.warning(
                f"{file}: no labels were read; if one of the columns {', '.join(unread):.200} has them, name "
                "it with --answer-column"
            )
        inputs = _column(rows, found["text_column"], lambda cell: cell, required=True)
        if not options.analysed:
            return Dataset(inputs=inputs, labels=_marks(rows, found["answer_column"], class_names))
        return Dataset(
            inputs=inputs,
            labels=Labels.read(_column(rows, found["answer_column"], _labels), class_names),
            difficulty=_column(rows, found["difficulty_column"], as_difficulty),
            ids=_column(rows, found["id_column"], as_text),
            groups=_column(rows, _GROUP, as_text),
        )


def _marks(rows: Sequence[Row], name: str | None, class_names: Sequence[str] | None) -> Labels:
    """Labels that only mark answers as right or wrong, so that a row may lack one."""
    absent = {"", *placeholders(class_names or ())}
    cells = [_labels(row.cells.get(name or "")) for row in rows]
    has_one = np.array([isinstance(cell, list) or cell not in absent for cell in cells])
    read = Labels.read([cell for cell, has in zip(cells, has_one, strict=True) if has] or None, class_names)
    if read.numbers is None:
        return read
    numbers = np.full((len(rows), *read.numbers.shape[1:]), NO_LABEL)
    numbers[has_one] = read.numbers
    return replace(read, numbers=numbers)


def _column(rows: Sequence[Row], name: str | None, read: Any, *, required: bool = False) -> list[Any] | None:
    """Every row's cell, as `read` gives it, or None for a column that is absent or empty throughout."""
    cells = [row.cells.get(name or "") for row in rows]
    empty = [cell is None or cell == "" or cell != cell for cell in cells]  # NaN is unequal to itself
    if all(empty) and not required:
        return None
    values = []
    for row, cell, is_empty in zip(rows, cells, empty, strict=True):
        with error_context(row.place):
            if is_empty:
                raise InputError(f"the {name} is empty; fill it in, or remove the row")
            values.append(read(cell))
    return values


def _labels(cell: Any) -> Any:
    return [_labels(each) for each in cell] if isinstance(cell, list) else as_label(cell)
