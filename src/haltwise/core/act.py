"""A model as Adaptive Computation Time runs it (Graves, 2016): its answer is a mix of its loops' answers."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from haltwise.core.losses import ACT_EPSILON, weighted
from haltwise.core.protocols import LoopedModel, modules_of, optional_method
from haltwise.utils.errors import InputError


def mix(values: Tensor, gate_logits: Tensor, mixed: Tensor, left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Take in one loop's logits or states. Returns the answer if ACT halts here, and the next two arguments.

    `mixed` is the earlier loops' weighted sum, and `left` the weight that they leave. They begin at 0 and 1.
    """
    halting = gate_logits.sigmoid()
    weight = halting.where(left - halting > ACT_EPSILON, left)
    return mixed + weighted(values, left), mixed + weighted(values, weight), left - weight


class State(NamedTuple):
    inner: Any
    seen: dict[str, Tensor]  # the observation, with the "mixed" and "left" of `mix`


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
        logits, gate_logits = seen["logits"].float(), seen["gate_logits"].float()
        before = state.seen or {"mixed": torch.zeros_like(logits), "left": torch.ones_like(gate_logits)}
        answer, mixed, left = mix(logits, gate_logits, before["mixed"], before["left"])
        return State(inner, seen | {"logits": answer, "mixed": mixed, "left": left})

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
