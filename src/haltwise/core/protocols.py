"""The protocols through which haltwise runs and trains a model.

`LoopedModel` is all that recording, early exit, timing and training need. `Trainable` is a faster way to
train on packed sequences.
A language model has a third contract for its key-value cache, `models.lm.network.Network`.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from haltwise.utils.errors import InputError

State = TypeVar("State")


class LoopedModel(Protocol[State]):
    """A block that is applied up to `loops` times. The state is yours, and holds any cache.

    Rows must not influence each other. A state is not used again once it has been passed to `step`,
    `select` or `merge`, so they may work in place.

    Five more members are optional:

    - `merge(self, states)` returns one state with the rows of all these states, in order. All of them have
      run the same number of loops. With it, batches that have thinned out are joined, so that late loops
      run on full batches too. Without it, that is done only where concatenating the states proves safe.
    - `lengths(self, inputs)` returns each input's length, such as its number of tokens. Inputs are batched
      in order of length. Without it, an input's length is its `len`, if it has one.
    - `freeze_positions(self, state, mask)` returns a state in which the positions of `mask` [N, P] no longer
      change. The mask has all that are frozen so far. With it, each position can stop at a depth of its own.
    - `class_names` lists the name of each class, in the order of the logits.
    - `logits_cost` is the work of computing the logits once, in loops. Give it if your head is large, so that
      no policy is chosen whose signal costs more than it saves.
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
        A model that skips some of its work adds "work" [N]: what each row has cost so far, in loops.
        One with a loss of its own, such as a router's, adds "extra_loss" [N]. Training adds the last loop's.
        """

    def select(self, state: State, rows: Tensor) -> State:
        """The state of these rows alone. `rows` holds ascending indices."""


class Trainable(Protocol):
    """What the trainer needs of a network, which is also an `nn.Module`."""

    layers: Any  # the shared block, a module: Muon takes its matrices
    gate: Any  # a module from hidden states to exit logits, or None

    def unroll(
        self, tokens: Tensor, positions: Tensor, target_indices: Tensor, rows: Sequence[int] = ()
    ) -> Tensor:
        """Hidden states [M, T, D] at M flat indices into tokens [rows, L].

        Under sampled depth, `rows` has the number of rows, from the first, that run each loop. The states of
        the others may be anything finite.
        """

    def head(self, hidden: Tensor) -> Tensor:
        """Hidden states [..., D] to logits [..., C]."""

    def compile_loop(self) -> None:
        """Compile one pass through the block, which every loop then uses."""


class Wrapper:
    """The base of a `LoopedModel` that changes how another one runs."""

    def __init__(self, module: LoopedModel) -> None:
        self.module: Any = module
        self.parts = nn.ModuleList(modules_of(module))  # so that `modules_of` finds its weights here too

    def __getattr__(self, name: str) -> Any:
        """`loops`, `class_names` and all else are the wrapped model's."""
        if name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)


def at_targets(x: Tensor, target_indices: Tensor) -> Tensor:
    """[rows, L, D] to [M, D], for `Trainable.unroll`. Targets beyond these rows get the last token."""
    return x.flatten(0, 1).index_select(0, target_indices.clamp(max=x.shape[0] * x.shape[1] - 1))


def check_protocol(module: object) -> None:
    if lacking := [
        name for name in ("loops", "start", "step", "observe", "select") if not hasattr(module, name)
    ]:
        raise InputError(f"{type(module).__name__} lacks {', '.join(lacking)}: see haltwise.LoopedModel")


def check_has_logits(observation: Mapping[str, Tensor]) -> None:
    if not isinstance(observation, Mapping):
        raise InputError('the model\'s observe must return a dict of tensors, such as {"logits": ...}')
    if "logits" not in observation:
        raise InputError('the model\'s observe gave no "logits"; haltwise.check_adapter checks an adapter')


def modules_of(adapter: object) -> list[nn.Module]:
    parts = [adapter] if isinstance(adapter, nn.Module) else getattr(adapter, "__dict__", {}).values()
    return [part for part in parts if isinstance(part, nn.Module)]


def optional_method(model: object, name: str) -> Callable[[Any], Any] | None:
    """A LoopedModel's `merge` or `lengths`. A layer of that name, or a method of another shape, is not it."""
    method = getattr(model, name, None)
    return method if inspect.ismethod(method) and _needs_one_argument(method.__func__) else None


@cache
def _needs_one_argument(function: Callable[..., Any]) -> bool:
    _self, *others = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in others) == 1
