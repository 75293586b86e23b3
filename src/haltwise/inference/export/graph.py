"""The graph that exits early by itself: a model's steps, with a policy's decision after each.

Each depth takes only the rows that go on, and is skipped once there are none. Depths that run the same
weights are turns of one ONNX `Loop`, so that a looped model's weights are held once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import onnx
from torch import Tensor

from haltwise.core.readouts import Observation, Readout, SignalTracker, worst_position
from haltwise.inference.engine import LivePolicy
from haltwise.inference.export.builder import BOOL, FLOAT, INT64, Builder, Signature, Value, Values
from haltwise.inference.export.session import MASK, PAST_CAP, RECORDS, THRESHOLD, TRAIL
from haltwise.inference.export.tracing import call, symbolic_len, trace


class GraphModel(ABC):
    """A `LoopedModel` whose methods add nodes to a graph. Its state is a list of that graph's values."""

    loops: int
    inputs: Signature
    has_any_length = False  # whether its logits have a position for each token
    example: Observation  # of a few rows, with every field that it has

    @abstractmethod
    def start(self, g: Builder) -> tuple[Values, Value]:
        """The state, and the index in the batch of each of its rows."""

    @abstractmethod
    def step(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> Values:
        """Only these `fields` will be observed."""

    @abstractmethod
    def step_key(self, depth: int) -> Hashable:
        """What is equal for depths whose steps are the same."""

    @abstractmethod
    def observe(self, g: Builder, state: Values, depth: int, fields: Collection[str]) -> dict[str, Value]: ...

    @abstractmethod
    def select(self, g: Builder, state: Values, depth: int, rows: Value) -> Values: ...

    def logits_shape(self) -> list[int | str]:
        sizes = self.example["logits"].shape
        return ["N", "L", sizes[2]] if self.has_any_length else ["N", *sizes[1:]]


def exit_graph(
    model: GraphModel, policy: LivePolicy, fields: Sequence[str], *, int8: bool = False
) -> onnx.ModelProto:
    """The graph that gives each row's `logits` and `depth` [N] under a policy. It observes these `fields`."""
    g = Builder(int8=int8)
    _Decisions(g, model, policy, fields).build()
    return g.model(model.inputs, {"logits": (FLOAT, model.logits_shape()), "depth": (INT64, ["N"])})


class _Carried(NamedTuple):
    """All that passes from one depth to the next."""

    rows: Values  # one value: the index in the batch of each row that goes on
    history: Values  # what the readout keeps of their earlier loops, oldest first
    state: Values
    results: Values  # a sequence for each of `_Decisions.outputs`, with the rows that have stopped
    trails: Values  # a sequence for each field, with what every depth showed, if the graph records

    def flat(self) -> Values:
        return [value for part in self for value in part]

    def refilled(self, values: Values) -> "_Carried":
        given = iter(values)
        return _Carried(*([next(given) for _ in part] for part in self))


class _Decisions:
    """Adds a policy's decisions. The signal is traced from its one definition, in PyTorch."""

    def __init__(self, g: Builder, model: GraphModel, policy: LivePolicy, fields: Sequence[str]) -> None:
        self.g = g
        self.model = model
        self.readout = policy.readout
        self.cap = policy.cap
        self.fields = fields
        self.masks = ["mask"] if "mask" in fields else []
        self.outputs = {"rows": INT64, "depth": INT64, "logits": FLOAT} | dict.fromkeys(self.masks, BOOL)
        with np.errstate(over="ignore"):
            self.threshold = g.constant(np.float32(policy.threshold), THRESHOLD)
        self._traced = cache(self._trace)

    def build(self) -> None:
        g = self.g
        model = self.model
        state, order = model.start(g)
        results = [g.SequenceEmpty(dtype=kind) for kind in self.outputs.values()]
        trails = [g.SequenceEmpty(dtype=BOOL if field == "mask" else FLOAT) for field in self.fields]
        carried = self._decide(
            _Carried([order], [], model.step(g, state, 1, self.fields), results, trails), 1
        )
        for _, same in groupby(range(2, model.loops + 1), model.step_key):
            carried = self._run(carried, list(same))
        rows, *others = (g.ConcatFromSequence(each, axis=0) for each in carried.results)
        places = g.ScatterElements(rows, rows, g.Range(0, g.Size(rows), 1))
        for name, value in zip(("depth", "logits", MASK), others, strict=False):
            g.named(g.Gather(value, places), name)
        for field, trail in zip(self.fields, carried.trails, strict=True):
            g.named(trail, TRAIL + field)

    def _run(self, carried: _Carried, depths: list[int]) -> _Carried:
        """Depths that have the same step."""
        g = self.g

        def turn(index: Value, values: Values) -> Values:
            now = carried.refilled(values)
            now = now._replace(state=self.model.step(g, now.state, depths[0], self.fields))
            decisions = [partial(lambda depth: self._decide(now, depth).flat(), depth) for depth in depths]
            after = g.switch(index, decisions)
            return [g.Greater(g.Size(after[0]), 0), *after]

        return carried.refilled(
            g.repeat(len(depths), g.Greater(g.Size(*carried.rows), 0), carried.flat(), turn)
        )

    def _decide(self, carried: _Carried, depth: int) -> _Carried:
        g = self.g
        observe = partial(self.model.observe, g, carried.state, depth, self.fields)
        readout = self.readout if depth < self.cap else None
        is_final = depth in (self.cap, self.model.loops)
        seen = observe() if readout or is_final else None
        carried = self._noted(carried, lambda: seen or observe())
        if seen is None:
            return carried
        if readout:
            return self._by_signal(carried, seen, depth, readout)
        # The depths past the cap are kept for `bench` and `record`.
        goes_on = g.constant(False, PAST_CAP) if depth < self.model.loops else False
        return self._stop(carried, seen, depth, g.Expand(g.Not(goes_on), g.Shape(*carried.rows)))

    def _noted(self, carried: _Carried, observe: Callable[[], dict[str, Value]]) -> _Carried:
        """With this depth added to the trails, if the graph records. No row has then left."""
        g = self.g

        def added() -> Values:
            seen = observe()
            places = g.ScatterElements(*carried.rows, *carried.rows, g.Range(0, g.Size(*carried.rows), 1))
            pairs = zip(self.fields, carried.trails, strict=True)
            return [g.SequenceInsert(trail, g.Gather(seen[field], places)) for field, trail in pairs]

        return carried._replace(trails=g.choose(g.constant(False, RECORDS), added, lambda: carried.trails))

    def _by_signal(self, carried: _Carried, seen: dict[str, Value], depth: int, readout: Readout) -> _Carried:
        g = self.g
        masks = [seen[name] for name in self.masks]
        kept = seen[readout.reads]
        if readout.keep:
            (kept,) = call(g, self._traced(0), [kept, *masks])
        window = self.cap - 1 if readout.reads_all_loops or readout.has_state else readout.first_loop
        loops = [*(carried.history or [kept] * (window - 1)), kept]  # at first, copies fill the places
        carried = carried._replace(history=loops[1:])
        if depth < readout.first_loop:
            return carried
        count = min(depth, window)
        (signal,) = call(g, self._traced(count), [*loops[-count:], *masks])
        compare = g.LessOrEqual if readout.stops == "below" else g.GreaterOrEqual
        return self._stop(carried, seen, depth, compare(signal, self.threshold))

    def _stop(self, carried: _Carried, seen: dict[str, Value], depth: int, stops: Value) -> _Carried:
        """Move the rows that stop into the results. Where none or all do, the state is left as it is."""
        g = self.g
        (rows,) = carried.rows
        done = g.where_true(stops)
        going = g.where_true(g.Not(stops))

        def finished() -> Values:
            found = seen | {"rows": rows, "depth": g.Expand(depth, g.Shape(rows))}
            pairs = zip(self.outputs, carried.results, strict=True)
            results = [g.SequenceInsert(sequence, g.Gather(found[name], done)) for name, sequence in pairs]
            state = carried.state
            if depth < self.model.loops:
                selected = partial(self.model.select, g, state, depth, going)
                state = g.choose(g.Greater(g.Size(going), 0), selected, lambda: carried.state)
            history = [g.Gather(each, going) for each in carried.history]
            return _Carried([g.Gather(rows, going)], history, state, results, carried.trails).flat()

        return carried.refilled(g.choose(g.Greater(g.Size(done), 0), finished, carried.flat))

    def _trace(self, loops: int) -> onnx.GraphProto:
        """The signal of this many loops' kept values; or for 0, what is kept of one loop."""
        readout = self.readout
        assert readout
        field = self.model.example[readout.reads].float()
        masks = [self.model.example[name].bool() for name in self.masks]
        keep = partial(_keep, readout)
        function = partial(_signal, readout, loops) if loops else keep
        examples = [*([keep(field, *masks)] * loops or [field]), *masks]
        varies = self.model.has_any_length
        axes = [[0, 1] if varies and each.shape[:2] == masks[0].shape else [0] for each in examples]
        with symbolic_len([readout.function]):
            return trace(f"the signal {readout.name}", function, examples, axes)


def _keep(readout: Readout, field: Tensor, mask: Tensor | None = None) -> Tensor:
    return readout.keep(field, mask) if readout.keep else field


def _signal(readout: Readout, loops: int, *given: Tensor) -> Tensor:
    """The signal after these loops, and any mask. A running state is worked out again from the first."""
    kept = given[:loops]
    masks = dict(zip(["mask"], given[loops:], strict=False))
    if not readout.has_state:
        return worst_position(readout.function(*kept).float(), masks.get("mask"), readout.stops)
    tracker = SignalTracker(replace(readout, keep=None))
    *_, signal = (tracker.update({readout.reads: each} | masks) for each in kept)
    assert signal is not None
    return signal
