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
from haltwise.utils.config import Settings, omitted
from haltwise.utils.errors import InputError


class Provenance(Settings):
    """What made a record, and so what a policy calibrated on it is good for. Any of it may be unknown."""

    model: str | None = None  # the fingerprint of the weights
    unit: Literal["example", "question", "token"] | None = None  # what a row is
    prompt: dict[str, Any] | None = None  # the settings that turn a question into a prompt
    normalisation: Literal["none", "characters"] | None = None  # what a choice's score is divided by
    task: str | None = None
    split: str | None = None
    seed: int | None = None
    logits_cost: NonNegativeFloat = 0.0  # the work of computing the logits once, in loops
    step: Literal["loop", "layer"] = omitted("loop")  # what a depth counts
    labels_from: str | None = omitted(None)  # the fingerprint of a classifier whose answers are the labels

    def conflicts(self, other: "Provenance") -> list[str]:
        """Where a policy calibrated for this origin would not apply to the other."""
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _MUST_MATCH}
        return [
            f"the {name} {ours!r}, not {theirs!r}"
            for name, (ours, theirs) in pairs.items()
            if ours is not None and theirs is not None and ours != theirs
        ]


_MUST_MATCH = ("model", "unit", "prompt", "normalisation")


class Header(Settings):
    signals: dict[str, Direction]  # stored, so that analysis never needs a signal's code
    origin: Provenance
    class_names: tuple[str, ...] | None = None


def check_columns(tensors: Mapping[str, Tensor], header: Header) -> dict[str, NDArray]:
    """The columns as arrays. Logits and hidden states are checked for shape alone, and stay unread."""
    if "predictions" not in tensors or tensors["predictions"].ndim not in (2, 3) or not header.signals:
        raise InputError("the predictions or the signals are missing")
    count, loops, *positions = tensors["predictions"].shape
    sampled = tuple(tensors["hidden_rows"].shape[:1]) if "hidden_rows" in tensors else (count,)
    # Each column's dtype and shape, where ... stands for any further axes.
    layout: dict[str, tuple] = {
        "predictions": (torch.int32, count, loops, *positions),
        **dict.fromkeys(("ids", "groups", "tokens"), (torch.int64, count)),
        **{SIGNAL + name: (torch.float32, count, loops) for name in header.signals},
    }
    if "labels" in tensors:
        layout["labels"] = (torch.int64, count, *positions)
        layout |= {"correct": (torch.bool, count, loops), "loss": (torch.float32, count, loops)}
    if "hidden" in tensors:
        layout |= {"hidden": (torch.float32, *sampled, loops, ...), "hidden_rows": (torch.int64, *sampled)}
    optional = {
        "difficulty": (torch.float64, count),
        "mask": (torch.bool, count, *positions),
        "choice_lengths": (torch.int64, count, ...),
        **dict.fromkeys(("logits", "gate_logits", "choice_sums"), (torch.float32, count, loops, ...)),
    }
    layout |= {name: expected for name, expected in optional.items() if name in tensors}
    if unexpected := sorted(tensors.keys() - layout.keys()):
        raise InputError(f"has the unknown column {unexpected[0]!r}")
    for name, (dtype, *shape) in layout.items():
        if name not in tensors:
            raise InputError(f"the column {name!r} is missing")
        found = list(tensors[name].shape)
        fits = found[: len(shape) - 1] == shape[:-1] if shape[-1] is ... else found == shape
        if not fits or tensors[name].dtype != dtype or not tensors[name].numel():
            raise InputError(f"the column {name!r} is {tensors[name].dtype} {found}, not {dtype} {shape}")
    each = (loops, *positions)
    for name, shapes in {"logits": [each], "hidden": [each, (loops,)]}.items():
        if name in tensors and tensors[name].shape[1:-1] not in shapes:
            raise InputError(
                f"the column {name!r} has shape {list(tensors[name].shape)}, unlike the predictions"
            )
    if header.class_names and "logits" in tensors and len(header.class_names) != tensors["logits"].shape[-1]:
        raise InputError(f"has {len(header.class_names)} class names, unlike its logits")
    columns = {name: tensor.numpy() for name, tensor in tensors.items()}
    _check_values(columns, header, count)
    return columns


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
        labels, choices = columns["labels"][columns.get("mask", ...)], columns["logits"].shape[-1]
        if ((labels < 0) | (labels >= choices)).any():
            raise InputError(f"the column 'labels' has a label that is out of range for {choices} choices")
    rows = columns.get("hidden_rows")
    if rows is not None and (rows[0] < 0 or rows[-1] >= count or (np.diff(rows) <= 0).any()):
        raise InputError("the column 'hidden_rows' must list rows of this record in ascending order")
