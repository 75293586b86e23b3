"""What a readout is, and how it follows a batch of rows from loop to loop.

The twelve built-in signals, and the way to add another.

A signal takes one float32 tensor for each loop that it compares, and reduces the last axis.
A choice that a row lacks has logit -inf and must add nothing.

A gate fitted to a frozen trajectory. It reads hidden states, and is a readout like any other.
"""

import inspect
import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from haltwise.core.losses import Gate
from haltwise.utils.errors import InputError, check_list, unknown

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
class SignalTracker:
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

    def select(self, rows: Tensor) -> "SignalTracker":
        return SignalTracker(self.readout, tuple(past.index_select(0, rows) for past in self.history))

    @staticmethod
    def merge(trackers: Sequence["SignalTracker"]) -> "SignalTracker":
        loops = zip(*(tracker.history for tracker in trackers), strict=True)
        return SignalTracker(trackers[0].readout, tuple(torch.cat(parts) for parts in loops))

    def _remember(self, loops: tuple[Tensor, ...]) -> None:
        # The newest is copied, because a model may update its state in place.
        self.history = (*loops[:-1], loops[-1].clone()) if loops else ()


def _worst_position(signal: Tensor, mask: Tensor | None, stops: Direction) -> Tensor:
    """[N, P] to [N]: a row may stop only when all of its positions would."""
    if mask is not None:
        signal = signal.masked_fill(~mask, -torch.inf if stops == "below" else torch.inf)
    return signal.amax(1) if stops == "below" else signal.amin(1)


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


@dataclass(frozen=True, eq=False)
class FittedGate:
    name: str
    _gate: Gate  # takes raw hidden states: any standardisation is folded into its first layer
    # Keys of the rows that fitted it, so that it is never tuned or judged on them.
    _fitted_on: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    _copies: dict[torch.device, Gate] = field(default_factory=dict, init=False)

    @property
    def _readout(self) -> Readout:
        return replace(BUILT_IN["gate"], name=self.name, reads="hidden", _keep=self._logits)

    @torch.no_grad()
    def _logits(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """One loop's hidden states, [N, D] or [N, P, D], to exit logits [N]."""
        width = self._gate[0].in_features
        if hidden.shape[-1] != width:
            raise InputError(
                f"{self.name} was fitted to hidden states of width {width}, not {hidden.shape[-1]}"
            )
        # A copy: weights that were moved in inference mode could never be used outside it again.
        if not hidden.is_cpu and hidden.device not in self._copies:
            self._copies[hidden.device] = deepcopy(self._gate).to(hidden.device)
        return self._copies.get(hidden.device, self._gate)(pool_positions(hidden, mask))

    def _to_json(self) -> dict[str, Any]:
        weights = {name: tensor.tolist() for name, tensor in self._gate.state_dict().items()}
        fitted_on = b64encode(self._fitted_on.astype("<u4").tobytes()).decode()
        return {"name": self.name, "weights": weights, "fitted_on": fitted_on}

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> Self:
        try:
            weights = {name: torch.tensor(values).float() for name, values in stored["weights"].items()}
            inner, width = weights["0.weight"].shape
            with torch.device("meta"):
                gate = Gate("mlp" if "2.weight" in weights else "linear", width, inner)
            gate.load_state_dict(weights, assign=True)
            name = str(stored["name"])
            fitted_on = np.frombuffer(b64decode(stored["fitted_on"], validate=True), "<u4")
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the fitted gate is damaged ({' '.join(str(error).split())})") from None
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError("the fitted gate's weights are not all finite")
        return cls(name, gate, fitted_on)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FittedGate) and self._to_json() == other._to_json()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def pool_positions(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """[N, P, D] to [N, D], the mean over the positions that count. [N, D] passes through."""
    if hidden.ndim == 2:
        return hidden
    if mask is None:
        return hidden.mean(1)
    return hidden.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
