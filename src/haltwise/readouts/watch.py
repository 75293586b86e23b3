"""What a readout is, and how it follows a batch of rows from loop to loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from haltwise.errors import InputError

Field = Literal["logits", "hidden", "gate_logits"]
Direction = Literal["below", "above"]

# One loop's outputs: logits [N, C], hidden [N, D], gate_logits [N]. With many positions per row,
# logits are [N, P, C], the others may have P too, and "mask" [N, P] marks the positions that count.
Observation = Mapping[str, Tensor]


@dataclass(frozen=True)
class Readout:
    """A signal with its direction and its first possible loop."""

    name: str
    reads: Field
    stops: Direction  # at or below the threshold, or at or above it
    function: Callable[..., Tensor]  # one argument per loop, oldest first
    first_loop: int = 1
    _remembers_all: bool = False  # else the function gets only the last `first_loop` loops
    _keep: Callable[[Tensor, Tensor | None], Tensor] | None = None  # (field, mask) to what is remembered
    _at_last_loop: float | None = None  # where the definition fixes the value at loop T


def should_stop(signal: Any, stops: Direction, threshold: float) -> Any:
    """The stopping rule, for arrays and tensors alike. Both compare in float32; NaN never stops."""
    return signal <= threshold if stops == "below" else signal >= threshold


@dataclass
class Watch:
    """A readout, with what it has to remember about the rows that it follows."""

    readout: Readout
    history: tuple[Tensor, ...] = ()

    def update(self, observation: Observation) -> Tensor | None:
        """Take in the next loop. Returns the signal [N], or None while it is not yet defined."""
        readout, mask = self.readout, observation.get("mask")
        value = observation[readout.reads].float()
        loops = (*self.history, readout._keep(value, mask) if readout._keep else value)
        if len(loops) < readout.first_loop:
            self._remember(loops)
            return None
        signal = readout.function(*loops)
        self._remember(loops if readout._remembers_all else loops[1:])
        if not isinstance(signal, Tensor) or signal.ndim > 2 or signal.shape[:1] != value.shape[:1]:
            raise InputError(f"the signal {readout.name} must return a tensor with one number for each row")
        signal = signal.float()
        return signal if signal.ndim == 1 else _worst_position(signal, mask, readout.stops)

    def select(self, rows: Tensor) -> "Watch":
        return Watch(self.readout, tuple(past.index_select(0, rows) for past in self.history))

    @staticmethod
    def merge(watches: Sequence["Watch"]) -> "Watch":
        loops = zip(*(watch.history for watch in watches), strict=True)
        return Watch(watches[0].readout, tuple(torch.cat(parts) for parts in loops))

    def _remember(self, loops: tuple[Tensor, ...]) -> None:
        # The newest is copied, because a model may update its state in place.
        self.history = (*loops[:-1], loops[-1].clone()) if loops else ()


def _worst_position(signal: Tensor, mask: Tensor | None, stops: Direction) -> Tensor:
    """[N, P] to [N]: a row may stop only when all of its positions would."""
    if mask is not None:
        signal = signal.masked_fill(~mask, -torch.inf if stops == "below" else torch.inf)
    return signal.amax(1) if stops == "below" else signal.amin(1)
