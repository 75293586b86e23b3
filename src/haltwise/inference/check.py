"""`check_adapter`, which tests a user's adapter against all that the engine assumes of a `LoopedModel`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.core.policy import Policy, exit_depths
from haltwise.core.positions import can_freeze
from haltwise.core.protocols import LoopedModel, optional_method
from haltwise.core.readouts import UNASKED
from haltwise.core.recorder import are_probabilities, check_observation
from haltwise.core.shapes import check_observed_shapes
from haltwise.core.states import FULL_PRECISION_TOLERANCE, difference
from haltwise.inference.engine import FIELDS, Batches
from haltwise.inference.model import Model, runner_of
from haltwise.tasks.base import Dataset, as_rows
from haltwise.utils.devices import varying_shapes
from haltwise.utils.errors import InputError, error_context, unknown

FEWEST_ROWS = 4
MOST_ROWS = 16

Seen = dict[str, Tensor]


def check_adapter(module: LoopedModel, inputs: Any) -> str:
    """Run your adapter on up to 16 of these inputs, which should differ, in length too if they can.

    Returns a sentence on what it can give. The first check that fails raises InputError with the fix;
    later checks rest on earlier ones, so run this again after fixing it.
    """
    model = module if isinstance(module, Model) else Model(module)
    if not isinstance(model.loops, int) or model.loops < 1:
        raise InputError(f"loops must be a whole number of at least 1, not {model.loops!r}")
    if not isinstance(inputs, str):
        inputs = as_rows(inputs)
    if isinstance(inputs, str) or len(inputs) < FEWEST_ROWS:
        raise InputError(f"give at least {FEWEST_ROWS} different inputs, so that rows can be told apart")
    inputs = inputs[:MOST_ROWS]
    kind = runner_of(model).inputs
    with torch.inference_mode(), varying_shapes():
        probe = _Probe(model.module, kind.batches(kind.from_program(Dataset(inputs=inputs), None, None)))
        probe.check_outputs()
        probe.check_observe()
        probe.check_batches()
        probe.check_select()
        probe.check_merge()
        probe.check_freezing()
    with _check("live exits equal the record's"):
        readouts = _check_live(model, inputs)
    return f"The adapter passed every check. Its readouts: {', '.join(readouts) or 'none'}."


@contextmanager
def _check(claim: str) -> Iterator[None]:
    with error_context(f"the adapter fails the check that {claim}"):
        try:
            yield
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
            failure = error
        else:
            return
    raise InputError(
        f"the adapter raised {type(failure).__name__} ({failure}) in the check that {claim}. Every method "
        "must work for any number of rows, one included, and select must cut every tensor in the state"
    ) from failure


class _Probe:
    """Runs the module in different ways, each of which must give what the plain way gives."""

    def __init__(self, module: LoopedModel, batches: Batches) -> None:
        self.module = module
        self.batches = batches
        self.rows = np.arange(len(batches))
        with _check("its outputs have the right shapes"):
            self.plain = list(self._unroll(self.rows))

    def check_outputs(self) -> None:
        with _check("two runs agree"):
            hint = "call .eval() to switch dropout off, draw no random state, and keep no state on the module"
            self._expect(self._unroll(self.rows), self.rows, hint)
        with _check("its outputs are logits that change from loop to loop"):
            first, last = self.plain[0], self.plain[-1]
            if len(self.plain) > 1 and all(torch.equal(first[name], last[name]) for name in first):
                raise InputError(
                    "the outputs of the last loop equal those of loop 1; step must return the new state"
                )
            if are_probabilities(last):
                raise InputError("the logits are probabilities; leave the softmax out, or take their log")

    def check_observe(self) -> None:
        with _check("observe has no side effects"):
            state = self._start(self.rows)
            for loop in range(1, self.module.loops + 1):
                state = self.module.step(state, loop)
            for _ in range(2):
                hint = "observe must not change the state or the module; look for operations in place"
                self._expect([self._observe(state, FIELDS, len(self.rows))], self.rows, hint, first=loop)
        with _check("each field alone equals the fields together"):
            for field in (name for name in FIELDS if name in self.plain[0]):
                hint = "compute each field, and the mask, the same way whichever others are asked for"
                self._expect(self._unroll(self.rows, (field,)), self.rows, hint, fields=(field, *UNASKED))

    def check_batches(self) -> None:
        with _check("rows are independent of their batch"):
            for rows in (self.rows[::-1].copy(), self.rows[1::2], self.rows[:1], self.rows[-1:]):
                hint = (
                    "mask any padding, use no statistics of the batch (call .eval() for BatchNorm), and keep "
                    "the numbers of positions and choices the same for every batch"
                )
                self._expect(self._unroll(rows), rows, hint)

    def check_select(self) -> None:
        with _check("select keeps the right rows"):
            for first_exit in range(1, self.module.loops):
                rows = self.rows
                state = self._start(self.rows)
                for loop in range(1, self.module.loops + 1):
                    state = self.module.step(state, loop)
                    if loop > first_exit:
                        hint = "select must index everything in the state by `rows`, caches and inputs too"
                        self._expect([self._observe(state, FIELDS, len(rows))], rows, hint, first=loop)
                    if loop >= first_exit and len(rows) > 1:
                        kept = torch.arange(1, len(rows), 2, device=self.plain[0]["logits"].device)
                        rows = rows[1::2]
                        state = self.module.select(state, kept)

    def check_merge(self) -> None:
        if not (merge := optional_method(self.module, "merge")):
            return
        with _check("merge joins the right rows"):
            parts = self.rows[1::2], self.rows[:1], self.rows[2::2]
            rows = np.concatenate(parts)
            state = merge([self.module.step(self._start(part), 1) for part in parts])
            for loop in range(2, self.module.loops + 1):
                state = self.module.step(state, loop)
                hint = "merge must join everything in the states, in their order, and pad to the longest"
                self._expect([self._observe(state, FIELDS, len(rows))], rows, hint, first=loop)

    def check_freezing(self) -> None:
        if not can_freeze(self.module):
            return
        freeze: Any = self.module.freeze_positions  # type: ignore[attr-defined]
        first = self.plain[0]
        count = len(self.rows)
        with _check("frozen positions no longer change"):
            if first["logits"].ndim != 3:
                raise InputError("freeze_positions needs logits [N, P, C], with an axis of positions")
            nothing = torch.zeros_like(first["logits"][..., 0], dtype=torch.bool)
            some = torch.arange(nothing.numel(), device=nothing.device).view_as(nothing) % 2 == 0
            whole, part = (
                freeze(self.module.step(self._start(self.rows), 1), each) for each in (nothing, some)
            )
            for loop in range(2, self.module.loops + 1):
                whole, part = self.module.step(whole, loop), self.module.step(part, loop)
                hint = "an empty mask must change nothing"
                self._expect([self._observe(whole, FIELDS, count)], self.rows, hint, first=loop)
                if problem := difference(
                    self._observe(part, FIELDS, count)["logits"][some], first["logits"][some]
                ):
                    raise InputError(f"at loop {loop}, their logits {problem}; step must keep their state")

    def _start(self, rows: np.ndarray) -> Any:
        return self.module.start(self.batches.take(rows))

    def _unroll(self, rows: np.ndarray, fields: Sequence[str] = FIELDS) -> Iterator[Seen]:
        state = self._start(rows)
        for loop in range(1, self.module.loops + 1):
            if (state := self.module.step(state, loop)) is None:
                raise InputError("step returned None; return the state, even if you changed it in place")
            yield self._observe(state, fields, len(rows))

    def _observe(self, state: Any, fields: Collection[str], count: int) -> Seen:
        """A copy of what the module shows, with zeros at the positions that do not count."""
        shown = self.module.observe(state, fields)
        if not isinstance(shown, Mapping) or not all(isinstance(value, Tensor) for value in shown.values()):
            raise InputError('observe must return a dict of tensors, such as {"logits": ...}')
        if len(fields) == len(FIELDS):
            _check_fields(shown, count)
        seen = {name: value.clone() for name, value in shown.items()}
        for name, axes in (("logits", 3), ("hidden", 3), ("gate_logits", 2)):
            if "mask" in seen and name in seen and seen[name].ndim == axes:
                seen[name][~seen["mask"]] = 0
        return seen

    def _expect(
        self,
        run: Any,
        rows: np.ndarray,
        hint: str,
        *,
        first: int = 1,
        fields: Sequence[str] = (*FIELDS, *UNASKED),
    ) -> None:
        for loop, seen in enumerate(run, first):
            for name, plain in self.plain[loop - 1].items():
                if name not in fields:
                    continue
                if problem := difference(seen[name], plain[rows]) if name in seen else "is missing":
                    raise InputError(f"at loop {loop}, {name} {problem}; {hint}")


def _check_fields(shown: Mapping[str, Tensor], count: int) -> None:
    for name in shown.keys() - {*FIELDS, *UNASKED}:
        raise unknown("field", name, (*FIELDS, "mask", "work", "extra_loss"))
    if "logits" not in shown:
        raise InputError('observe must give "logits" when they are asked for')
    check_observed_shapes({name: value.shape for name, value in shown.items()}, count)
    if "mask" in shown and shown["mask"].dtype != torch.bool:
        raise InputError(f"mask must be a bool tensor, not {shown['mask'].dtype}; call .bool() on it")
    check_observation(shown, np.arange(count))


def _check_live(model: Model, inputs: Any) -> tuple[str, ...]:
    """Check live exits under every readout, at a threshold that rounding is least likely to cross."""
    record = model.record(inputs)
    for name in record.readouts:
        signal = record.signal(name)
        stops = record.stops(name)
        values = np.unique(signal[:, :-1][np.isfinite(signal[:, :-1])])
        middle = values[len(values) // 4 : max(2, 1 + 3 * len(values) // 4)]
        if len(middle) < 2:
            continue
        low, high = middle[np.diff(middle).argmax() :][:2].tolist()
        if high - low < FULL_PRECISION_TOLERANCE * np.abs(values).max():
            continue
        threshold = (low + high) / 2
        depths = exit_depths(signal, stops, threshold, record.loops)
        live = model.predict(inputs, policy=Policy(name, threshold), batch_size=3)
        if not np.array_equal(live.depths, depths):
            raise InputError(
                f"under {name}, the live depths are {live.depths.tolist()}, but the record gives "
                f"{depths.tolist()}; keep all that a row needs in the state and none on the module, and "
                "run in float32 to rule rounding out"
            )
    return record.readouts
