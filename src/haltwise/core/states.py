"""The tensors in a model's state, which may be nested in tuples, lists, dicts and plain objects."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

from torch import Tensor, nn

LEVELS = 6  # of nesting, which also ends any cycle


def map_tensors(function: Callable[[Tensor], Any], state: Any, levels: int = LEVELS) -> Any:
    """A copy of a state, with what `function` gives for each of its tensors, in a fixed order."""
    if isinstance(state, Tensor):
        return function(state)
    if not levels or isinstance(state, nn.Module) or callable(state):
        return state
    if isinstance(state, tuple | list):
        parts = [map_tensors(function, part, levels - 1) for part in state]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    members = state if isinstance(state, dict) else getattr(state, "__dict__", None)
    if not members:
        return state
    made = copy(state)
    changed = {name: map_tensors(function, part, levels - 1) for name, part in members.items()}
    (made if isinstance(made, dict) else vars(made)).update(changed)
    return made


def tensors_in(state: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, state)
    return found


def with_tensors(state: Any, tensors: Iterable[Any]) -> Any:
    """A copy of a state that has these in place of its own."""
    given = iter(tensors)
    return map_tensors(lambda _: next(given), state)
