"""A model as Adaptive Computation Time runs it (Graves, 2016): its answer is a mix of its loops' answers."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from haltwise.core.losses import ACT_EPSILON, weighted
from haltwise.core.protocols import LoopedModel, modules_of, optional_method
from haltwise.utils.errors import InputError


class State(NamedTuple):
    inner: Any
    # The observation; "left", the weight that later loops may take; and "mixed", the weighted logits so far.
    seen: dict[str, Tensor]


class ACT:
    """Wraps a `LoopedModel` that was trained with the objective `act`, for recording and for early exit.

    After each loop its logits are those that ACT would give if it halted there: the earlier loops have their
    halting probabilities as weights, and this one has the remainder. Once ACT has halted, they do not change.
    """

    def __init__(self, module: LoopedModel) -> None:
        self.module, self.parts = module, nn.ModuleList(modules_of(module))
        self.merge = self._merge if optional_method(module, "merge") else None

    def __getattr__(self, name: str) -> Any:
        """`loops`, `class_names` and all else are the wrapped model's."""
        if name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)

    def start(self, inputs: Any) -> State:
        return State(self.module.start(inputs), {})

    def step(self, state: State, loop: int) -> State:
        inner = self.module.step(state.inner, loop)
        seen = dict(self.module.observe(inner, ("logits", "hidden", "gate_logits")))
        if "gate_logits" not in seen:
            raise InputError('ACT needs a gate, but the model\'s observe gave no "gate_logits"')
        logits, halting = seen["logits"].float(), seen["gate_logits"].float().sigmoid()
        left, before = state.seen.get("left", torch.ones_like(halting)), state.seen.get("mixed", 0)
        weight = halting.where(left - halting > ACT_EPSILON, left)
        seen["logits"] = before + weighted(logits, left)
        return State(inner, seen | {"left": left - weight, "mixed": before + weighted(logits, weight)})

    def observe(self, state: State, fields: Collection[str]) -> dict[str, Tensor]:
        return {name: each for name, each in state.seen.items() if name in fields or name == "mask"}

    def select(self, state: State, rows: Tensor) -> State:
        return State(
            self.module.select(state.inner, rows), {name: each[rows] for name, each in state.seen.items()}
        )

    def _merge(self, states: Sequence[State]) -> State:
        merge = optional_method(self.module, "merge")
        assert merge
        seen = {name: torch.cat([state.seen[name] for state in states]) for name in states[0].seen}
        return State(merge([state.inner for state in states]), seen)
