"""The one protocol through which haltwise runs every model."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeVar

from torch import Tensor

State = TypeVar("State")


class LoopedModel(Protocol[State]):
    """A block that is applied up to `loops` times. The state is yours, and holds any cache.

    Rows must not influence each other. A state is not used again once it has been passed to `step`
    or `select`, so both may work in place.
    """

    @property
    def loops(self) -> int:
        """T, the full depth."""

    def start(self, inputs: Any) -> State:
        """The state before loop 1, for a batch of inputs: a list, or a slice of your array."""

    def step(self, state: State, loop: int) -> State:
        """Run one loop. `loop` counts from 1."""

    def observe(self, state: State, fields: Collection[str]) -> Mapping[str, Tensor]:
        """The fields asked for, of those that the model has: logits [N, C], hidden [N, D], gate_logits [N].

        With many positions per row, logits are [N, P, C]; add "mask" [N, P] if only some of them count.
        """

    def select(self, state: State, rows: Tensor) -> State:
        """The state of these rows alone. `rows` holds ascending indices."""
