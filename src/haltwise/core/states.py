"""The tensors in a model's state, which may be nested in tuples, lists, dicts and plain objects."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

LEVELS = 6  # of nesting, which also ends any cycle
# Relative to a tensor's largest value. A batch's size changes the order of sums, and so their rounding.
TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
FULL_PRECISION_TOLERANCE = 1e-3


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


def outline(state: Any, levels: int = LEVELS) -> Hashable:
    """All of a state but its tensors' values and first axes. States with one outline can be concatenated."""
    if isinstance(state, Tensor):
        return state.shape[1:], state.dtype, state.device
    if isinstance(state, int | float | str | None):
        return state
    members = state if isinstance(state, dict) else getattr(state, "__dict__", None)
    members = dict(enumerate(state)) if isinstance(state, tuple | list) else members
    if members is None or not levels or callable(state):
        return (id(state),)
    return type(state), *((name, outline(part, levels - 1)) for name, part in members.items())


def concatenated(states: Sequence[Any]) -> Any:
    """One state with the rows of these, whose tensors all have the rows as their first axis."""
    return with_tensors(states[0], map(torch.cat, zip(*map(tensors_in, states), strict=True)))


def difference(found: Tensor, expected: Tensor) -> str | None:
    """How one tensor differs from another, as the rest of a sentence, if by more than rounding."""
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)}, not {list(expected.shape)}"
    if not expected.numel():
        return None
    scale = expected.float().nan_to_num(posinf=0, neginf=0).abs().max()
    off = (found.float() - expected.float()).abs().where(found != expected, 0).max()  # equal infinities agree
    tolerance = TOLERANCE.get(expected.dtype, FULL_PRECISION_TOLERANCE) * expected.is_floating_point()
    return None if off <= tolerance * scale else f"differs by {off:.3g}"
