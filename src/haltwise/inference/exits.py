"""Where rows stopped and what they answered, collected from batches that finish in any order."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.core.readouts import Observation, worst_position
from haltwise.utils.errors import InputError

MOST_KEPT_LOGITS = 2**16  # of one row


class Exits(NamedTuple):
    """Where each row stopped and what it answered, in input order."""

    answers: NDArray[np.int64]  # [N] or [N, P]
    depths: NDArray[np.int64]
    confidence: NDArray[np.float32]  # the top probability; NaN where the logits have a NaN
    mask: NDArray[np.bool_] | None = None
    classes: int = 0  # the number of logits that each answer was chosen from
    logits: NDArray[np.float32] | None = None
    reported_work: NDArray[np.float32] | None = None
    position_depths: NDArray[np.int64] | None = None  # [N, P]

    @property
    def work(self) -> NDArray:
        """[N]: what each row cost, in loops."""
        return self.depths if self.reported_work is None else self.reported_work

    @classmethod
    def empty(cls) -> "Exits":
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))


class Finished:
    """Collects the rows that have stopped. What they gave stays on its device until the end."""

    def __init__(self) -> None:
        self.rows: list[NDArray[np.int64]] = []
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.classes = 0

    def add(self, rows: NDArray[np.int64], depth: int, seen: Observation) -> None:
        logits = seen["logits"]
        mask = seen.get("mask") if logits.ndim == 3 else None
        self._keep(
            rows,
            logits.shape[-1],
            depths=np.full(len(rows), depth),
            answers=logits.argmax(-1),
            confidence=worst_position(logits.softmax(-1, dtype=torch.float32).amax(-1), mask, "above"),
            mask=None if mask is None else mask.to(torch.bool, copy=True),
            logits=logits.to(torch.float32, copy=True) if _are_few(logits) else None,
            reported_work=seen["work"].to(torch.float32, copy=True) if "work" in seen else None,
            position_depths=seen.get("position_depths"),
        )

    def add_arrays(
        self, rows: NDArray[np.int64], logits: NDArray, depths: NDArray, mask: NDArray | None = None
    ) -> None:
        """The same for a graph's outputs. PyTorch's threads would spin, and slow the graph's next call."""
        top = 1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)
        if top.ndim == 2:
            top = top.min(1, where=True if mask is None else mask, initial=np.inf)
        kept = logits if _are_few(logits) else None
        found = {
            "depths": depths,
            "answers": logits.argmax(-1),
            "confidence": top,
            "mask": mask,
            "logits": kept,
        }
        self._keep(rows, logits.shape[-1], **found)

    def exits(self) -> Exits:
        if not self.rows:
            return Exits.empty()
        if "mask" not in self.columns and len({each.shape[1:] for each in self.columns["answers"]}) > 1:
            raise InputError(
                "the model's batches differ in their number of positions, so it must give a mask"
            )
        order = np.concatenate(self.rows).argsort()
        columns: dict[str, Any] = {
            name: concatenate_padded(parts, -math.inf if name == "logits" else 0)[order]
            for name, parts in self.columns.items()
            if len(parts) == len(self.rows)
        }
        return Exits(classes=self.classes, **columns)

    def _keep(self, rows: NDArray[np.int64], classes: int, **columns: Any) -> None:
        self.rows.append(rows)
        self.classes = classes
        for name, values in columns.items():
            if values is not None:
                self.columns[name].append(values)


def concatenate_padded(parts: list[Any], padding: float) -> NDArray:
    """The rows of all these arrays or tensors, which may differ in their numbers of positions and choices."""
    arrays = [each.numpy(force=True) if isinstance(each, Tensor) else each for each in parts]
    shapes = {each.shape[1:] for each in arrays}
    if len(shapes) > 1:
        widest = np.max([*shapes], 0)
        spare = ([(0, 0), *((0, count) for count in widest - each.shape[1:])] for each in arrays)
        arrays = [np.pad(*pair, constant_values=padding) for pair in zip(arrays, spare, strict=True)]
    return np.concatenate(arrays)


def _are_few(logits: Any) -> bool:
    return math.prod(logits.shape[1:]) <= MOST_KEPT_LOGITS
