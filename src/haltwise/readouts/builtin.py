"""The twelve built-in signals, and the way to add another.

A signal takes one float32 tensor for each loop that it compares, and reduces the last axis.
A choice that a row lacks has logit -inf and must add nothing.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.errors import InputError, check_list, unknown
from haltwise.readouts.watch import Direction, Field, Readout

Signal = Callable[..., Tensor]

BUILT_IN: dict[str, Readout] = {}
_USERS: dict[str, Readout] = {}

_JUST_UNDER_ONE = 1 - 2**-24


def readout(*, stops: Direction, reads: Field = "logits") -> Callable[[Signal], Readout]:
    """Turn a function into a readout named `module:function`.

    The function takes one argument per loop that it compares, oldest first, and returns one number
    per row. `stops` says on which side of the threshold a row exits.

        @hw.readout(stops="below")
        def gini(logits):
            return 1 - logits.softmax(-1).square().sum(-1)
    """
    if stops not in get_args(Direction):
        raise unknown("direction", stops, get_args(Direction))
    if reads not in get_args(Field):
        raise unknown("field", reads, get_args(Field))

    def register(function: Signal) -> Readout:
        name = f"{function.__module__}:{function.__name__}"
        _USERS[name] = _from_signature(name, function, reads, stops)
        return _USERS[name]

    return register


def find(name: str) -> Readout:
    """A built-in readout, or one that the user has defined already. This never imports anything."""
    if found := BUILT_IN.get(name) or _USERS.get(name):
        return found
    if ":" in name:
        raise InputError(
            f"the signal {name!r} is not loaded, and a stored file never causes an import; "
            f"if you trust it, import its module, or pass --signal {name}"
        )
    if name == "fixed":
        raise InputError("fixed depth has no signal; its policy is Policy.fixed(depth)")
    raise unknown("readout", name, BUILT_IN)


def check_readouts(readouts: Sequence[Readout]) -> None:
    check_list("readouts", readouts, Readout, "give your own functions, decorated with @hw.readout(...)")


def import_readout(name: str) -> Readout:
    """The readout `module:function`. Call this only with a name that the user typed."""
    module, _, function = name.partition(":")
    if not function or not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"name the signal {name!r} as module:function, such as my_signals:gini")
    try:
        found = getattr(import_module(module), function, None)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import the signal {name!r}: {error}") from None
    if not isinstance(found, Readout):
        raise InputError(f"{module} has no function {function!r} that is decorated with @hw.readout(...)")
    return found


def _from_signature(name: str, function: Signal, reads: Field, stops: Direction, **options: Any) -> Readout:
    """Each required argument is a loop that must have run; *arguments take all the loops so far."""
    arguments = inspect.getfullargspec(function)
    first_loop = max(1, len(arguments.args) - len(arguments.defaults or ()))
    return Readout(name, reads, stops, function, first_loop, arguments.varargs is not None, **options)


def _built_in(reads: Field, stops: Direction, **options: Any) -> Callable[[Signal], Signal]:
    def register(function: Signal) -> Signal:
        BUILT_IN[function.__name__] = _from_signature(function.__name__, function, reads, stops, **options)
        return function

    return register


def _present(values: Tensor) -> Tensor:
    """Zero for the NaN that arithmetic on a lacking choice gives."""
    return values.nan_to_num(nan=0.0)


@_built_in("logits", "below")
def entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).nansum(-1)


@_built_in("logits", "above")
def top1(logits: Tensor) -> Tensor:
    return logits.softmax(-1).amax(-1)


@_built_in("logits", "above")
def margin(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(-1)
    return first - second


@_built_in("logits", "below", _keep=lambda logits, _: logits.log_softmax(-1))
def kl(previous: Tensor, log_p: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - previous)).nansum(-1).clamp(min=0)


@_built_in("logits", "below")
def logit_change(previous: Tensor, logits: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_present(logits - previous), dim=-1)


@_built_in("hidden", "below")
def hidden_l2(previous: Tensor, hidden: Tensor) -> Tensor:
    return torch.linalg.vector_norm(hidden - previous, dim=-1)


@_built_in("hidden", "below")
def hidden_rms(previous: Tensor, hidden: Tensor) -> Tensor:
    return hidden_l2(previous, hidden) / math.sqrt(hidden.shape[-1])


@_built_in("hidden", "below", _keep=lambda hidden, _: F.normalize(hidden, dim=-1))
def hidden_cosine(previous: Tensor, direction: Tensor) -> Tensor:
    # Equal to 1 - cos, but without the cancellation that leaves only rounding near convergence.
    return (direction - previous).square().sum(-1) / 2


@_built_in("logits", "above", _keep=lambda logits, _: logits.argmax(-1))
def patience(first: Tensor, second: Tensor, *later: Tensor) -> Tensor:
    newest_first = torch.stack([first, second, *later][::-1])
    return (newest_first[1:] == newest_first[0]).cumprod(0).sum(0)


@_built_in("hidden", "below")
def acceleration(older: Tensor, previous: Tensor, hidden: Tensor) -> Tensor:
    return hidden_l2(previous - older, hidden - previous)


@_built_in("gate_logits", "above", _at_last_loop=1.0)
def gate(*gate_logits: Tensor) -> Tensor:
    """Σ q so far. Rounding never takes it to 1 before the last loop, so a threshold of 1 runs them all."""
    still_running = F.logsigmoid(-torch.stack(gate_logits)).sum(0)
    return (-still_running.expm1()).clamp(max=_JUST_UNDER_ONE)


@_built_in("gate_logits", "above")
def halt(gate_logits: Tensor) -> Tensor:
    return gate_logits.sigmoid().clamp(max=_JUST_UNDER_ONE)


PAPER = tuple(name for name in BUILT_IN if name not in ("patience", "acceleration", "halt"))
