"""Readouts: the signals that say when to stop, their registry, and how one follows rows from loop to loop.

A signal is a function of one float32 tensor for each loop that it compares, and reduces the last axis.
A choice that a row lacks has the logit -inf, and must add nothing to a signal.
"""

import inspect
import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from haltwise.core.losses import Gate
from haltwise.utils.errors import InputError, check_list, unknown
from haltwise.utils.imports import import_object, note_extension
from haltwise.utils.storage import Json

Field = Literal["logits", "hidden", "gate_logits"]
Direction = Literal["below", "above"]
Family = Literal["fixed", "confidence", "convergence", "gate", "fitted", "other"]
Signal = Callable[..., Any]  # gives a tensor, with its next state if it keeps one

# One loop's outputs: logits [N, C], hidden [N, D], gate_logits [N]. With many positions per row,
# logits are [N, P, C], the others may have P too, and "mask" [N, P] marks the positions that count.
Observation = Mapping[str, Tensor]
# What a model shows, if it has them, beside any field.
UNASKED = ("mask", "work", "position_depths", "extra_loss")


@dataclass(frozen=True)
class Readout:
    """A signal with its direction and its first possible loop, and all else that code must know of it."""

    name: str
    reads: Field
    stops: Direction  # at or below the threshold, or at or above it
    function: Signal  # one argument per loop, oldest first
    first_loop: int = 1
    _: KW_ONLY
    reads_all_loops: bool = False  # otherwise the function gets only the last `first_loop` loops
    has_state: bool = False  # the function also takes `state`, and returns the next one with its signal
    keep: Callable[[Tensor, Tensor | None], Tensor] | None = None  # from (field, mask) to its argument
    padding: float | None = None  # with `reads_all_loops`: an earlier argument that changes nothing
    at_last_loop: float | None = None  # where the definition fixes the value at loop T
    family: Family = "other"
    grid: Literal["quantiles", "percentages", "counts", "none"] = "quantiles"  # the thresholds that are tried
    is_probability: bool = False
    in_paper: bool = False  # only these can be a comparison's `best_readout` or a study's main readout
    featured: bool = False  # a study times it, and shows it against difficulty


def should_stop(signal: Any, stops: Direction, threshold: Any) -> Any:
    """The stopping rule, for arrays and tensors alike. Both compare in float32; NaN never stops."""
    return signal <= threshold if stops == "below" else signal >= threshold


@dataclass
class SignalTracker:
    """A readout, with what it has to remember about the rows that it follows."""

    readout: Readout
    history: tuple[Tensor, ...] = ()
    state: Tensor | None = None
    by_position: bool = False  # whether its signal stays [N, P]

    def update(self, observation: Observation) -> Tensor | None:
        """Take in the next loop. Returns the signal [N], or None while it is not yet defined."""
        readout = self.readout
        mask = observation.get("mask")
        value = observation[readout.reads].float()
        loops = (*self.history, readout.keep(value, mask) if readout.keep else value)
        if len(loops) < readout.first_loop:
            self._remember(loops)
            return None
        signal: Any = readout.function(*loops, **{"state": self.state} if readout.has_state else {})
        if readout.has_state and isinstance(signal, tuple):
            signal, state = signal
            if not isinstance(state, Tensor) or state.shape[:1] != value.shape[:1]:
                raise InputError(f"the state of the signal {readout.name} must be a tensor with rows first")
            self.state = state.clone()
        self._remember(loops if readout.reads_all_loops else loops[1:])
        if not isinstance(signal, Tensor) or signal.ndim > 2 or signal.shape[:1] != value.shape[:1]:
            raise InputError(f"the signal {readout.name} must return a tensor with one number for each row")
        return signal.float() if self.by_position else worst_position(signal.float(), mask, readout.stops)

    def select(self, rows: Tensor) -> "SignalTracker":
        state = None if self.state is None else self.state.index_select(0, rows)
        return replace(self, history=tuple(past.index_select(0, rows) for past in self.history), state=state)

    @staticmethod
    def merge(trackers: Sequence["SignalTracker"]) -> "SignalTracker":
        loops = zip(*(tracker.history for tracker in trackers), strict=True)
        states = [tracker.state for tracker in trackers if tracker.state is not None]
        return replace(
            trackers[0], history=tuple(map(torch.cat, loops)), state=torch.cat(states) if states else None
        )

    def _remember(self, loops: tuple[Tensor, ...]) -> None:
        # The newest is copied, because a model may update its state in place.
        self.history = (*loops[:-1], loops[-1].clone()) if loops else ()


def missing_field(readout: Readout) -> InputError:
    """The error for a model that does not give what a readout reads."""
    return InputError(f"the readout {readout.name} reads {readout.reads}, which this model lacks")


def worst_position(signal: Tensor, mask: Tensor | None, stops: Direction) -> Tensor:
    """[N, P] to [N]: a row may stop only when all of its positions would. [N] passes through."""
    if signal.ndim == 1:
        return signal
    if mask is not None:
        signal = signal.masked_fill(~mask.bool(), -torch.inf if stops == "below" else torch.inf)
    return signal.amax(1) if stops == "below" else signal.amin(1)


READOUTS: dict[str, Readout] = {}  # every record holds each of these for which the model has the field
_USERS: dict[str, Readout] = {}  # these are recorded only when they are asked for


def readout(*, stops: Direction, reads: Field = "logits") -> Callable[[Signal], Readout]:
    """Turn a function into a readout named `module:function`.

    The function takes one argument per loop that it compares, oldest first, and returns one number
    per row. `stops` says on which side of the threshold a row exits. With a keyword-only argument
    `state`, which is None at first, it returns its signal and a tensor to be given as `state` next time.

        @hw.readout(stops="below")
        def gini(logits):
            return 1 - logits.softmax(-1).square().sum(-1)
    """
    _check_kind(reads, stops)

    def define(function: Signal) -> Readout:
        name = f"{function.__module__}:{function.__name__}"
        _USERS[name] = _from_signature(name, function, reads, stops)
        return _USERS[name]

    return define


def register_readout(reads: Field, stops: Direction, **properties: Any) -> Callable[[Signal], Signal]:
    """A decorator that adds a signal to `READOUTS`. One from outside haltwise is named `module:function`."""
    _check_kind(reads, stops)

    def register(function: Signal) -> Signal:
        name = f"{function.__module__}:{function.__name__}" if note_extension(function) else function.__name__
        READOUTS[name] = _from_signature(name, function, reads, stops, **properties)
        return function

    return register


def find(name: str) -> Readout:
    """A registered readout, or one that the user has defined already. This never imports anything."""
    if found := READOUTS.get(name) or _USERS.get(name):
        return found
    if ":" in name:
        raise InputError(
            f"the signal {name!r} is not loaded, and a stored file never causes an import; "
            f"if you trust it, import its module, or pass --signal {name}"
        )
    if name == FIXED.name:
        raise InputError("fixed depth has no signal; its policy is Policy.fixed(depth)")
    raise unknown("readout", name, READOUTS)


def papers_readouts(*families: Family) -> list[str]:
    """The names of the readouts of these families that the paper compares."""
    return [name for name, each in READOUTS.items() if each.in_paper and each.family in families]


def check_readouts(readouts: Sequence[Readout]) -> None:
    check_list("readouts", readouts, Readout, "give your own functions, decorated with @hw.readout(...)")


def import_readout(reference: str) -> Readout:
    """The readout that the user named as `module:function` or `FILE.py:function`."""
    found = import_object(reference, "signal")
    found = next((each for each in READOUTS.values() if each.function is found), found)
    if not isinstance(found, Readout):
        raise InputError(f"{reference} is not a function that is decorated with @hw.readout(...)")
    return found


def _check_kind(reads: Field, stops: Direction) -> None:
    if stops not in get_args(Direction):
        raise unknown("direction", stops, get_args(Direction))
    if reads not in get_args(Field):
        raise unknown("field", reads, get_args(Field))


def _from_signature(name: str, function: Signal, reads: Field, stops: Direction, **more: Any) -> Readout:
    """Each required argument is a loop that must have run; *arguments take all the loops so far."""
    arguments = inspect.getfullargspec(function)
    first_loop = max(1, len(arguments.args) - len(arguments.defaults or ()))
    more |= {
        "reads_all_loops": bool(arguments.varargs),
        "has_state": "state" in arguments.kwonlyargs,
    }
    return Readout(name, reads, stops, function, first_loop, **more)


def no_signal(*_: Tensor) -> Tensor:
    """The function of a readout that is never computed: fixed depth, or one known only from a record."""
    raise NotImplementedError


FIXED = Readout("fixed", "hidden", "above", no_signal, family="fixed", grid="none", featured=True)

_JUST_UNDER_ONE = 1 - 2**-24
_CONFIDENCE: Json = {"family": "confidence", "in_paper": True, "featured": True}
_CONVERGENCE: Json = {"family": "convergence", "in_paper": True}


@register_readout("logits", "below", **_CONFIDENCE)
def entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).nansum(-1)


@register_readout("logits", "above", **_CONFIDENCE, is_probability=True)
def top1(logits: Tensor) -> Tensor:
    return logits.softmax(-1).amax(-1)


@register_readout("logits", "above", **_CONFIDENCE)
def margin(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(-1)
    return first - second


@register_readout("logits", "below", **_CONVERGENCE, featured=True, keep=lambda z, _: z.log_softmax(-1))
def kl(previous: Tensor, log_p: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - previous)).nansum(-1).clamp(min=0)


@register_readout("logits", "below", **_CONVERGENCE)
def logit_change(previous: Tensor, logits: Tensor) -> Tensor:
    change = (logits - previous).nan_to_num(nan=0.0)  # a lacking choice gives NaN
    return torch.linalg.vector_norm(change, dim=-1)


@register_readout("hidden", "below", **_CONVERGENCE, featured=True)
def hidden_l2(previous: Tensor, hidden: Tensor) -> Tensor:
    return torch.linalg.vector_norm(hidden - previous, dim=-1)


@register_readout("hidden", "below", **_CONVERGENCE)
def hidden_rms(previous: Tensor, hidden: Tensor) -> Tensor:
    return hidden_l2(previous, hidden) / math.sqrt(hidden.shape[-1])


@register_readout("hidden", "below", **_CONVERGENCE, keep=lambda hidden, _: F.normalize(hidden, dim=-1))
def hidden_cosine(previous: Tensor, direction: Tensor) -> Tensor:
    # Equal to 1 - cos, but without the cancellation that leaves only rounding near convergence.
    return (direction - previous).square().sum(-1) / 2


@register_readout(
    "logits", "above", family="convergence", grid="counts", keep=lambda z, _: z.argmax(-1), padding=-1
)
def patience(first: Tensor, second: Tensor, *later: Tensor) -> Tensor:
    newest_first = torch.stack([first, second, *later][::-1])
    return ((newest_first[1:] != newest_first[0]).long().cumsum(0) == 0).sum(0)


@register_readout("hidden", "below", family="convergence")
def acceleration(older: Tensor, previous: Tensor, hidden: Tensor) -> Tensor:
    return hidden_l2(previous - older, hidden - previous)


@register_readout("hidden", "below", family="convergence")
def residual(previous: Tensor, hidden: Tensor) -> Tensor:
    """The relative residual, by which a deep equilibrium model's solver stops."""
    return hidden_l2(previous, hidden) / torch.linalg.vector_norm(hidden, dim=-1).clamp(min=1e-12)


_CUMULATIVE: Json = {"grid": "percentages", "is_probability": True, "at_last_loop": 1.0, "padding": -math.inf}


@register_readout("gate_logits", "above", family="gate", in_paper=True, featured=True, **_CUMULATIVE)
def gate(*gate_logits: Tensor) -> Tensor:
    """Σ q so far. Rounding never takes it to 1 before the last loop, so a threshold of 1 runs them all."""
    still_running = F.logsigmoid(-torch.stack(gate_logits)).sum(0)
    return (-still_running.expm1()).clamp(max=_JUST_UNDER_ONE)


@register_readout("gate_logits", "above", family="gate", is_probability=True)
def halt(gate_logits: Tensor) -> Tensor:
    return gate_logits.sigmoid().clamp(max=_JUST_UNDER_ONE)


@register_readout("gate_logits", "above", family="gate", grid="percentages")
def act(gate_logits: Tensor, *, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The running sum of the halting probabilities. ACT itself halts at 0.99."""
    total = gate_logits.sigmoid() if state is None else state + gate_logits.sigmoid()
    return total, total


class FittedGate(Readout):
    """A readout whose gate was fitted to a frozen trajectory's hidden states. A policy stores its weights."""

    def __init__(self, name: str, module: Gate, fitted_on: NDArray[np.uint32] | None = None) -> None:
        more: Json = _CUMULATIVE | {"reads_all_loops": True, "keep": self._logits, "family": "fitted"}
        super().__init__(name, "hidden", "above", gate, **more)
        self.module = module  # takes raw hidden states: any standardisation is folded into its first layer
        # Keys of the rows that fitted it, so that it is never tuned or tested on them.
        self.fitted_on = np.empty(0, np.uint32) if fitted_on is None else fitted_on
        self._copies: dict[torch.device, Gate] = {}

    @torch.no_grad()
    def _logits(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """One loop's hidden states, [N, D] or [N, P, D], to exit logits [N]."""
        width = self.module[0].in_features
        if hidden.shape[-1] != width:
            raise InputError(
                f"{self.name} was fitted to hidden states of width {width}, not {hidden.shape[-1]}"
            )
        # A copy: weights that were moved in inference mode could never be used outside it again.
        if not hidden.is_cpu and hidden.device not in self._copies:
            self._copies[hidden.device] = deepcopy(self.module).to(hidden.device)
        return self._copies.get(hidden.device, self.module)(pool_positions(hidden, mask))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, FittedGate) and gate_to_json(self) == gate_to_json(other))

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def gate_to_json(fitted: FittedGate) -> Json:
    weights = {name: tensor.tolist() for name, tensor in fitted.module.state_dict().items()}
    fitted_on = b64encode(fitted.fitted_on.astype("<u4").tobytes()).decode()
    return {"name": fitted.name, "weights": weights, "fitted_on": fitted_on}


def gate_from_json(stored: Json) -> FittedGate:
    try:
        weights = {name: torch.tensor(values).float() for name, values in stored["weights"].items()}
        inner, width = weights["0.weight"].shape
        with torch.device("meta"):
            module = Gate("mlp" if "2.weight" in weights else "linear", width, inner)
        module.load_state_dict(weights, assign=True)
        name = str(stored["name"])
        fitted_on = np.frombuffer(b64decode(stored["fitted_on"], validate=True), "<u4")
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the fitted gate is damaged ({' '.join(str(error).split())})") from None
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise InputError("the fitted gate's weights are not all finite")
    return FittedGate(name, module, fitted_on)


def pool_positions(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """[N, P, D] to [N, D], the mean over the positions that count. [N, D] passes through."""
    if hidden.ndim == 2:
        return hidden
    if mask is None:
        return hidden.mean(1)
    return hidden.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
