"""The inputs of the user's own model, which its `start` gets as they are."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from haltwise.core.labels import Labels, check_class_names, whole_numbers
from haltwise.core.policy import Policy
from haltwise.core.protocols import LoopedModel, modules_of, optional_method
from haltwise.core.states import tensors_in
from haltwise.inference.backend import placement_of
from haltwise.inference.engine import FEWEST_ROWS, Batches
from haltwise.inference.inputs.base import Inputs, checked_mask
from haltwise.tasks import arrays
from haltwise.tasks.base import Dataset, as_rows, pick
from haltwise.tasks.options import TableOptions
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.reader import Table
from haltwise.utils.errors import InputError

BATCH_ROWS = 256  # of the mean length
CPU_BATCH_VALUES = 2**18  # in a batch's state. Beyond this, a layer's activations fall out of a CPU's cache
USUAL_EXPANSION = 4  # of a state's width, in an MLP
MOST_PADDING = 1.2


class ArrayInputs(Inputs):
    """A list, an array or a tensor; or a table's cells, or the arrays of an .npz file."""

    def __init__(
        self,
        module: LoopedModel | None,
        class_names: Sequence[str] | None = None,
        batch_rows: int = BATCH_ROWS,
    ) -> None:
        """An export has no `module`, and knows its `batch_rows` instead."""
        self.module = module
        self.batch_rows = batch_rows
        self.answer_names = check_class_names(class_names)
        self.counts_tokens = optional_method(module, "lengths") is not None

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.answer_names or check_class_names(getattr(self.module, "class_names", None))

    def layout(self, options: TableOptions, policy: Policy | None) -> Layout:
        return arrays.LAYOUT

    def from_table(self, table: Table, options: TableOptions, policy: Policy | None) -> Dataset:
        return arrays.from_table(table, options, self.class_names)

    def from_file(self, path: Path, options: TableOptions, *, analysed: bool) -> Dataset | None:
        if not arrays.is_npz(path):
            return None
        data = arrays.from_npz(path, options, self.class_names, analysed=analysed)
        _, dtype = placement_of(self.module)
        has_floats = isinstance(data.inputs, torch.Tensor) and data.inputs.is_floating_point()
        return replace(data, inputs=data.inputs.to(dtype)) if has_floats and dtype.itemsize == 2 else data

    def from_program(self, data: Dataset, labels: Any, policy: Policy | None) -> Dataset:
        return replace(data, inputs=as_rows(data.inputs), labels=Labels.read(labels, self.class_names))

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        lengths = _lengths(self.module, data.inputs)
        mean = int(lengths.sum()) // len(lengths) if len(lengths) else 1
        rows = self.batch_rows
        device, _ = placement_of(self.module)
        if batch_size is None and len(lengths) > FEWEST_ROWS and device.type == "cpu":
            rows = self.rows_that_fit(pick(data.inputs, np.abs(lengths - mean).argsort()[:1]))
        mask = checked_mask(data)
        return Batches.sized(
            data.inputs, lengths, rows * mean, batch_size, most_padding=MOST_PADDING, mask=mask, device=device
        )

    def rows_that_fit(self, typical: Any) -> int:
        """How many rows like this batch of one stay in a CPU's cache."""
        if self.module is None:
            return self.batch_rows
        with torch.inference_mode():
            state = tensors_in(self.module.start(typical))
        # A state [N, P, D] may be far narrower than the layers that its positions go through.
        positions = max((each.shape[1] for each in state if each.ndim == 3), default=0)
        layers = (each for part in modules_of(self.module) for each in part.modules())
        widest = max((each.out_features for each in layers if isinstance(each, nn.Linear)), default=0)
        values = max(sum(each.numel() for each in state), positions * widest // USUAL_EXPANSION)
        return min(max(CPU_BATCH_VALUES // max(values, 1), FEWEST_ROWS), BATCH_ROWS)


def _lengths(module: LoopedModel | None, inputs: Any) -> NDArray[np.int64]:
    """[N]: the module's own `lengths`, or else each input's `len`. All 1 where nothing tells them apart."""
    if (own := optional_method(module, "lengths")) and len(inputs):
        lengths = whole_numbers("lengths", own(inputs))
        if lengths.shape != (len(inputs),):
            raise InputError(f"lengths must give one number for each of the {len(inputs)} inputs")
        return lengths.clip(min=1)
    if isinstance(inputs, list | tuple) or (isinstance(inputs, np.ndarray) and inputs.dtype.kind in "UOT"):
        sizes = [
            len(each) if isinstance(each, Sized) and getattr(each, "ndim", None) != 0 else 1
            for each in inputs
        ]
        if len(set(sizes)) > 1:
            return np.array(sizes, np.int64).clip(min=1)
    return np.ones(len(inputs), np.int64)
