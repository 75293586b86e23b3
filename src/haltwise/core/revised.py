"""A model whose observations are revised after each loop, by a rule that may remember the earlier ones."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from haltwise.core.positions import can_freeze
from haltwise.core.protocols import LoopedModel, modules_of, optional_method
from haltwise.core.readouts import UNASKED


class State(NamedTuple):
    inner: Any
    seen: dict[str, Tensor]  # the revised observation, with all that the rule remembers


class Revised(ABC):
    """Wraps a `LoopedModel`. An export traces `revise`, so the rule is written only once."""

    reads: ClassVar[Sequence[str]]  # the fields that it takes from the model

    def __init__(self, module: LoopedModel) -> None:
        self.module: Any = module
        self.parts = nn.ModuleList(modules_of(module))
        self.merge = self._merge if optional_method(module, "merge") else None
        self.freeze_positions = self._freeze_positions if can_freeze(module) else None

    def __getattr__(self, name: str) -> Any:
        """`loops`, `class_names` and all else are the wrapped model's."""
        if name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)

    @abstractmethod
    def revise(
        self, seen: Mapping[str, Tensor], before: Mapping[str, Tensor], loop: int
    ) -> dict[str, Tensor]:
        """`before` is what it returned for the loop before. It may treat only the first and last apart."""

    def start(self, inputs: Any) -> State:
        return State(self.module.start(inputs), {})

    def step(self, state: State, loop: int) -> State:
        inner = self.module.step(state.inner, loop)
        return State(inner, self.revise(self.module.observe(inner, self.reads), state.seen, loop))

    def observe(self, state: State, fields: Collection[str]) -> dict[str, Tensor]:
        return {name: each for name, each in state.seen.items() if name in (*fields, *UNASKED)}

    def select(self, state: State, rows: Tensor) -> State:
        return State(
            self.module.select(state.inner, rows), {name: each[rows] for name, each in state.seen.items()}
        )

    def _freeze_positions(self, state: State, mask: Tensor) -> State:
        return state._replace(inner=self.module.freeze_positions(state.inner, mask))

    def _merge(self, states: Sequence[State]) -> State:
        merge = optional_method(self.module, "merge")
        assert merge
        seen = {name: torch.cat([state.seen[name] for state in states]) for name in states[0].seen}
        return State(merge([state.inner for state in states]), seen)
