"""What a stored record holds: a header, and columns that are checked so that analysis can trust them."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat
from torch import Tensor

from haltwise.core.readouts import READOUTS, Direction
from haltwise.core.recorder import SIGNAL
from haltwise.core.shapes import check_shapes
from haltwise.core.tasks import LossName
from haltwise.utils.config import Settings, omitted
from haltwise.utils.errors import InputError


class Provenance(Settings):
    """What made a record, and so what a policy calibrated on it is good for. Any of it may be unknown."""

    model: str | None = None  # the fingerprint of the weights
    unit: Literal["example", "question", "token", "candidate"] | None = None  # what a row is
    prompt: dict[str, Any] | None = None  # the settings that turn a question into a prompt
    normalisation: Literal["none", "characters"] | None = None  # what a choice's score is divided by
    task: str | None = None
    split: str | None = None
    seed: int | None = None
    logits_cost: NonNegativeFloat = 0.0  # the work of computing the logits once, in loops
    # What a depth counts. A Llama-style model may stop only after some layers, which are its exits.
    step: Literal["loop", "layer", "exit"] = omitted("loop")
    labels_from: str | None = omitted(None)  # the fingerprint of a classifier whose answers are the labels
    weights: str | None = omitted(None)  # a checksum of all the weights and buffers
    tokenizer: str | None = omitted(None)  # its fingerprint
    dtype: str | None = omitted(None)  # the arithmetic
    loss: LossName | None = omitted(None)  # the task's own score, where that is not accuracy
    readouts: tuple[str, ...] | None = omitted(None)  # the only ones that may stop its rows


class Header(Settings):
    signals: dict[str, Direction]  # stored, so that analysis never needs a signal's code
    origin: Provenance
    class_names: tuple[str, ...] | None = None


_DTYPES = {
    "predictions": torch.int32,
    "ids": torch.int64,
    "groups": torch.int64,
    "tokens": torch.int64,
    "labels": torch.int64,
    "correct": torch.bool,
    "loss": torch.float32,
    "hidden": torch.float32,
    "hidden_rows": torch.int64,
    "difficulty": torch.float64,
    "position_difficulty": torch.float64,
    "position_depths": torch.int64,
    "work": torch.float32,
    "mask": torch.bool,
    "trained_on": torch.bool,
    "logits": torch.float32,
    "gate_logits": torch.float32,
    "choice_lengths": torch.int64,
    "choice_sums": torch.float32,
}
_ALWAYS = ("predictions", "ids", "groups", "tokens")
_TOGETHER = ({"labels", "correct", "loss"}, {"hidden", "hidden_rows"})  # a record has all of these or none
_SAMPLED: tuple[str, ...] = ("hidden_rows", "hidden")  # these cover only some of the rows
_DAMAGED = "the record is damaged, so make it again"


def check_columns(tensors: Mapping[str, Tensor], header: Header) -> dict[str, NDArray]:
    """The columns as arrays. Logits and hidden states are checked for shape alone, and stay unread."""
    _check_names_and_dtypes(tensors, header)
    _check_sizes(tensors, header)
    columns = {name: tensor.numpy() for name, tensor in tensors.items()}
    _check_values(columns, header, len(columns["predictions"]))
    return columns


def _check_names_and_dtypes(tensors: Mapping[str, Tensor], header: Header) -> None:
    if not header.signals:
        raise InputError(f"the signals are missing; {_DAMAGED}")
    signals = {SIGNAL + name: torch.float32 for name in header.signals}
    companions = [name for group in _TOGETHER if group & tensors.keys() for name in sorted(group)]
    for name in (*_ALWAYS, *signals, *companions):
        if name not in tensors:
            raise InputError(f"the column {name!r} is missing; {_DAMAGED}")
    dtypes = _DTYPES | signals
    for name, tensor in tensors.items():
        if name not in dtypes:
            raise InputError(f"has the unknown column {name!r}; {_DAMAGED}")
        if tensor.dtype != dtypes[name]:
            raise InputError(f"the column {name!r} is {tensor.dtype}, not {dtypes[name]}; {_DAMAGED}")
        if not tensor.numel():
            raise InputError(f"the column {name!r} is empty; {_DAMAGED}")


def _check_sizes(tensors: Mapping[str, Tensor], header: Header) -> None:
    shapes = {name: tensors[name].shape for name in ("predictions", *tensors)}
    if "gate_logits" in shapes:  # they are stored as the model gave them, perhaps with a last axis of size 1
        shapes["gate_logits"] = shapes["gate_logits"][:2]
    sampled = {name: shapes.pop(name) for name in _SAMPLED if name in shapes}
    sizes = check_shapes(shapes, fix=_DAMAGED)
    check_shapes(sampled, fix=_DAMAGED, loops=sizes["loops"], positions=sizes["positions"])
    if header.class_names and "logits" in shapes and len(header.class_names) != sizes["choices"]:
        raise InputError(f"has {len(header.class_names)} class names, unlike its logits; {_DAMAGED}")


def _check_values(columns: Mapping[str, NDArray], header: Header, count: int) -> None:
    defined = {name: columns[name] for name in ("loss", "difficulty", "gate_logits") if name in columns}
    if "mask" in columns:
        defined.pop("gate_logits", None)  # masked positions may hold anything
    for name in header.signals.keys() & READOUTS.keys():
        defined[SIGNAL + name] = columns[SIGNAL + name][:, READOUTS[name].first_loop - 1 :]
    for name, values in defined.items():
        if np.isnan(values).any():
            raise InputError(f"the column {name!r} has a NaN")
    if (columns["tokens"] < 1).any():
        raise InputError("the column 'tokens' must be at least 1 for every row")
    if "labels" in columns and "logits" in columns:
        labels = columns["labels"][columns.get("mask", ...)]
        choices = columns["logits"].shape[-1]
        if ((labels < 0) | (labels >= choices)).any():
            raise InputError(f"the column 'labels' has a label that is out of range for {choices} choices")
    if "work" in columns and not (np.isfinite(columns["work"]) & (columns["work"] > 0)).all():
        raise InputError("the column 'work' must be a positive number for every row and loop")
    rows = columns.get("hidden_rows")
    if rows is not None and (rows[0] < 0 or rows[-1] >= count or (np.diff(rows) <= 0).any()):
        raise InputError("the column 'hidden_rows' must list rows of this record in ascending order")
