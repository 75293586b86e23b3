"""A model whose positions stop apart: each is frozen at the first loop where its own signal allows.

A frozen position changes what the others see. So this is another model than the one that it wraps, and the
wrapped one's record cannot predict it.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltwise.core.protocols import LoopedModel, Wrapper, optional_method
from haltwise.core.readouts import Observation, Readout, SignalTracker, find, missing_field, should_stop
from haltwise.utils.errors import InputError

RUNNING = 0  # in place of a depth
# What a row stops on: that all of its positions which count are frozen.
ALL_FROZEN = Readout("all frozen", "frozen", "above", lambda frozen: frozen)  # type: ignore[arg-type]

# The control: a position stops by chance, whatever it holds.
RANDOM = Readout(
    "random", "hidden", "above", lambda hidden: torch.rand_like(hidden[..., 0]), is_probability=True
)


def position_readout(name: str) -> Readout:
    return RANDOM if name == RANDOM.name else find(name)


class PositionState(NamedTuple):
    inner: Any
    tracker: SignalTracker
    thresholds: Tensor  # [N, 1]
    exits: Tensor | None = None  # [N, P]: the loop at which each position was frozen, or RUNNING
    loop: int = 0
    seen: Observation | None = None  # what the signal was computed from


class PositionExits(Wrapper):
    """Wraps a `LoopedModel` that has `freeze_positions`, and also shows `position_depths` and `work`.

    Given several `thresholds`, each row draws one, as training does. A position that the model's mask leaves
    out has no answer to wait for, so any finite threshold freezes it at once.
    """

    def __init__(self, module: LoopedModel, readout: Readout, thresholds: Sequence[float]) -> None:
        check_freezes(module)
        super().__init__(module)
        self.readout = readout
        self.thresholds = torch.tensor(thresholds, dtype=torch.float32)
        self.merge = self._merge if optional_method(module, "merge") else None

    def start(self, inputs: Any) -> PositionState:
        count = len(self.thresholds)
        drawn = (
            torch.randint(count, (len(inputs),)) if count > 1 else torch.zeros(len(inputs), dtype=torch.long)
        )
        tracker = SignalTracker(self.readout, by_position=True)
        return PositionState(self.module.start(inputs), tracker, self.thresholds[drawn, None])

    def step(self, state: PositionState, loop: int) -> PositionState:
        inner = state.inner
        if state.exits is not None:
            inner = self.module.freeze_positions(inner, state.exits != RUNNING)
            if inner is None:
                raise InputError("freeze_positions returned None; return the state, even if you changed it")
        inner = self.module.step(inner, loop)
        seen = self.module.observe(inner, (self.readout.reads,))
        stop, thresholds = self._stopping(state, seen)
        exits = torch.zeros_like(stop, dtype=torch.long) if state.exits is None else state.exits
        exits = exits.masked_fill(stop & (exits == RUNNING), loop)
        return PositionState(inner, state.tracker, thresholds, exits, loop, seen)

    def observe(self, state: PositionState, fields: Collection[str]) -> dict[str, Tensor]:
        """Unless the model knows better, a row's work is the mean depth of its positions that count."""
        assert state.exits is not None
        wanted = [name for name in fields if name != ALL_FROZEN.reads]
        is_known = state.seen is not None and state.seen.keys() >= set(wanted)
        seen = dict(state.seen or {}) if is_known else dict(self.module.observe(state.inner, wanted))
        depths = state.exits.masked_fill(state.exits == RUNNING, state.loop)
        depths = depths.minimum(seen.get("position_depths", depths))  # the model may stop some by itself
        counted = seen["mask"].bool() if "mask" in seen else torch.ones_like(depths, dtype=torch.bool)
        seen.setdefault("work", (depths * counted).sum(1) / counted.sum(1).clamp(min=1))
        frozen = {ALL_FROZEN.reads: (state.exits != RUNNING).float()} if len(wanted) < len(fields) else {}
        return seen | frozen | {"position_depths": depths}

    def select(self, state: PositionState, rows: Tensor) -> PositionState:
        assert state.exits is not None
        inner = self.module.select(state.inner, rows)
        tracker = state.tracker.select(rows)
        return PositionState(inner, tracker, state.thresholds[rows], state.exits[rows], state.loop)

    def freeze_positions(self, state: PositionState, mask: Tensor) -> PositionState:
        assert state.exits is not None
        return state._replace(exits=state.exits.masked_fill(mask & (state.exits == RUNNING), state.loop))

    def _merge(self, states: Sequence[PositionState]) -> PositionState:
        return PositionState(
            self.module.merge([each.inner for each in states]),
            SignalTracker.merge([each.tracker for each in states]),
            torch.cat([each.thresholds for each in states]),
            torch.cat([each.exits for each in states if each.exits is not None]),
            states[0].loop,
        )

    @torch.no_grad()
    def _stopping(self, state: PositionState, seen: Observation) -> tuple[Tensor, Tensor]:
        """The positions [N, P] whose signal allows them to stop, and the thresholds on their device."""
        readout = self.readout
        if readout.reads not in seen:
            raise missing_field(readout)
        values = seen[readout.reads]
        if values.ndim != (2 if readout.reads == "gate_logits" else 3) or readout.keep:
            raise InputError(
                f"for positions to stop apart, {readout.name} must have a value for each of them, and so "
                f"must {readout.reads}, which have the shape {list(values.shape)}"
            )
        thresholds = state.thresholds.to(values.device)
        signal = state.tracker.update(seen)
        if signal is None:
            return torch.zeros(values.shape[:2], dtype=torch.bool, device=values.device), thresholds
        if signal.shape != values.shape[:2]:
            raise InputError(f"the signal {readout.name} must return a number for each position")
        if "mask" in seen:
            surest = torch.finfo(signal.dtype).max * (1 if readout.stops == "above" else -1)
            signal = signal.where(seen["mask"].bool(), surest)
        return should_stop(signal, readout.stops, thresholds), thresholds


def can_freeze(module: object) -> bool:
    return callable(getattr(module, "freeze_positions", None))


def check_freezes(module: object) -> None:
    if not can_freeze(module):
        raise InputError(
            "this model's positions cannot stop apart, since it has no freeze_positions: see "
            "haltwise.LoopedModel"
        )
