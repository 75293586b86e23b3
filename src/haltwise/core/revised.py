"""A model whose observations are revised after each loop, by a rule that may remember the earlier ones."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from haltwise.core.positions import can_freeze
from haltwise.core.protocols import LoopedModel, Wrapper, optional_method
from haltwise.core.readouts import UNASKED


class RevisedState(NamedTuple):
    inner: Any
    seen: dict[str, Tensor]  # the revised observation, with all that the rule remembers


class Revised(Wrapper, ABC):
    """Wraps a `LoopedModel`. An export traces `revise`, so the rule is written only once."""

    reads: ClassVar[Sequence[str]]  # the fields that it takes from the model

    def __init__(self, module: LoopedModel) -> None:
        super().__init__(module)
        self.merge = self._merge if optional_method(module, "merge") else None
        self.freeze_positions = self._freeze_positions if can_freeze(module) else None

    @abstractmethod
    def revise(
        self, seen: Mapping[str, Tensor], before: Mapping[str, Tensor], loop: int
    ) -> dict[str, Tensor]:
        """`before` is what it returned for the loop before. It may treat only the first and last apart."""

    def start(self, inputs: Any) -> RevisedState:
        return RevisedState(self.module.start(inputs), {})

    def step(self, state: RevisedState, loop: int) -> RevisedState:
        inner = self.module.step(state.inner, loop)
        return RevisedState(inner, self.revise(self.module.observe(inner, self.reads), state.seen, loop))

    def observe(self, state: RevisedState, fields: Collection[str]) -> dict[str, Tensor]:
        return {name: each for name, each in state.seen.items() if name in (*fields, *UNASKED)}

    def select(self, state: RevisedState, rows: Tensor) -> RevisedState:
        return RevisedState(
            self.module.select(state.inner, rows), {name: each[rows] for name, each in state.seen.items()}
        )

    def _freeze_positions(self, state: RevisedState, mask: Tensor) -> RevisedState:
        return state._replace(inner=self.module.freeze_positions(state.inner, mask))

    def _merge(self, states: Sequence[RevisedState]) -> RevisedState:
        merge = optional_method(self.module, "merge")
        assert merge
        seen = {name: torch.cat([state.seen[name] for state in states]) for name in states[0].seen}
        return RevisedState(merge([state.inner for state in states]), seen)
