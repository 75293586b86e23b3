"""Cut inputs into batches that are sized in tokens.

Live early exit: a row that stops leaves its batch and costs nothing more.

Where a model can merge states (`_merge`), a batch that has thinned out waits before its next loop for
the survivors of other batches, so late loops run on full batches too.

Run every loop and record what the model held after each.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.core.protocols import LoopedModel
from haltwise.core.readouts import Field, Observation, Readout, SignalTracker, should_stop
from haltwise.core.recorder import Recorder
from haltwise.utils.errors import InputError
from haltwise.utils.progress import Advance


def check_indexable(inputs: Any) -> None:
    if type(inputs) is dict or not hasattr(inputs, "__getitem__"):
        raise InputError(
            "inputs must be a list, an array or a tensor with one entry for each row, not a "
            f"{type(inputs).__name__}; haltwise makes the batches itself"
        )


def pick(inputs: Any, rows: NDArray[np.int64]) -> Any:
    """These rows of a list, or of anything that an array of indices can index."""
    return [inputs[row] for row in rows] if isinstance(inputs, list | tuple) else inputs[rows]


@dataclass(frozen=True)
class Batches:
    """Inputs in order of length, so that a model which pads has little to pad."""

    inputs: Any  # as `pick` takes them
    tokens: NDArray[np.int64]  # [N]
    most_tokens: int
    most_rows: int

    @classmethod
    def sized(cls, inputs: Any, tokens: NDArray[np.int64], most_tokens: int, batch_size: int | None) -> Self:
        """In tokens, unless the user gave a `batch_size`, which counts rows."""
        if batch_size is None:
            return cls(inputs, tokens, most_tokens, sys.maxsize)
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        return cls(inputs, tokens, 2**62, batch_size)

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        """Each batch's rows and inputs. An input longer than `most_tokens` is a batch of its own."""
        order = self.tokens.argsort(kind="stable")
        ends = self.tokens[order].cumsum()
        start = spent = 0
        while start < len(order):
            fitting = int(ends.searchsorted(spent + self.most_tokens, side="right"))
            stop = min(max(fitting, start + 1), start + self.most_rows)
            rows = order[start:stop]
            yield rows, pick(self.inputs, rows)
            start, spent = stop, ends[stop - 1]


HALF_FULL = 0.5  # batches wait until they are this full together, which never makes one too large


class LivePolicy(NamedTuple):
    """A policy as the runtime follows it: checked against the model, and with its signal's code at hand."""

    readout: Readout | None  # None where nothing can stop a row before the cap
    threshold: float
    cap: int

    @classmethod
    def fixed(cls, depth: int) -> "LivePolicy":
        return cls(None, 0.0, depth)

    @property
    def reads_logits(self) -> bool:
        return self.readout is not None and self.readout.reads == "logits"


@dataclass
class _Batch:
    rows: NDArray[np.int64]  # places in the input
    state: Any
    tracker: SignalTracker | None


@torch.inference_mode()
def run(
    model: LoopedModel, batches: Batches, policy: LivePolicy
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each input's answer and depth, in input order. The answer is -1 where the logits have a NaN."""
    return _Engine(model, batches, policy).run()


class _Engine:
    def __init__(self, model: LoopedModel, batches: Batches, policy: LivePolicy) -> None:
        self.model, self.batches = model, batches
        self.readout, self.threshold, self.cap = policy
        self.pooling = self.readout is not None and hasattr(model, "merge") and batches.most_rows > 1
        self.waiting: dict[int, list[_Batch]] = defaultdict(list)  # by the loop that they run next
        self.finished: list[tuple[NDArray[np.int64], Tensor, int]] = []  # rows, answers, depth

    def run(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        for places, inputs in self.batches:
            tracker = SignalTracker(self.readout) if self.readout else None
            self._advance(_Batch(places, self.model.start(inputs), tracker), 1)
        while self.waiting:
            loop = min(self.waiting)
            self._advance(self._merge(self.waiting.pop(loop)), loop)
        if not self.finished:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        rows, answers, depths = zip(*self.finished, strict=True)
        input_order = np.concatenate(rows).argsort()
        each_depth = np.repeat(depths, [len(part) for part in rows])
        return torch.cat(answers).numpy(force=True)[input_order], each_depth[input_order]

    def _advance(self, batch: _Batch, first_loop: int) -> None:
        """Run a batch until all its rows have stopped, or it is left waiting."""
        for loop in range(first_loop, self.cap):
            batch.state = self.model.step(batch.state, loop)
            if batch.tracker and not self._thin_out(batch, batch.tracker, loop):
                return
            if self.pooling and self._fullness(batch) < HALF_FULL:
                self.waiting[loop + 1].append(batch)
                if sum(map(self._fullness, self.waiting[loop + 1])) < HALF_FULL:
                    return
                batch = self._merge(self.waiting.pop(loop + 1))
        batch.state = self.model.step(batch.state, self.cap)
        self.finished.append((batch.rows, self._answers(batch, {}), self.cap))

    def _thin_out(self, batch: _Batch, tracker: SignalTracker, loop: int) -> bool:
        """Finish the rows that stop here. Returns whether any go on."""
        readout = tracker.readout
        observation = self.model.observe(batch.state, (readout.reads,))
        if readout.reads not in observation:
            raise InputError(f"the readout {readout.name} reads {readout.reads}, which this model lacks")
        signal = tracker.update(observation)
        if signal is None:
            return True
        stop = should_stop(signal.numpy(force=True), readout.stops, self.threshold)
        stopping = np.count_nonzero(stop)
        if stopping == len(stop):
            self.finished.append((batch.rows, self._answers(batch, observation), loop))
            return False
        if stopping:
            done, going = (torch.from_numpy(rows.nonzero()[0]).to(signal.device) for rows in (stop, ~stop))
            self.finished.append((batch.rows[stop], self._answers(batch, observation)[done], loop))
            batch.rows, batch.tracker = batch.rows[~stop], tracker.select(going)
            batch.state = self.model.select(batch.state, going)
        return True

    def _answers(self, batch: _Batch, observation: Observation) -> Tensor:
        if "logits" not in observation:
            observation = self.model.observe(batch.state, ("logits",))
        greatest, answers = observation["logits"].max(-1)
        unsound, mask = greatest.isnan(), observation.get("mask")
        if mask is not None and unsound.ndim == 2:
            unsound &= mask.bool()
        return answers.masked_fill_(unsound, -1)  # looked for only at the end, so that nothing waits

    def _fullness(self, batch: _Batch) -> float:
        tokens = self.batches.tokens[batch.rows].sum()
        return max(tokens / self.batches.most_tokens, len(batch.rows) / self.batches.most_rows)

    def _merge(self, batches: list[_Batch]) -> _Batch:
        if len(batches) == 1:
            return batches[0]
        return _Batch(
            np.concatenate([batch.rows for batch in batches]),
            self.model.merge([batch.state for batch in batches]),  # type: ignore[attr-defined]
            SignalTracker.merge([batch.tracker for batch in batches if batch.tracker]),
        )


def unroll(model: LoopedModel, inputs: Any) -> Iterator[Observation]:
    """All that the model can show after loop 1, 2, ... T."""
    state = model.start(inputs)
    for loop in range(1, model.loops + 1):
        state = model.step(state, loop)
        yield model.observe(state, get_args(Field))


@torch.inference_mode()
def record_batches(
    model: LoopedModel,
    batches: Batches,
    recorder: Recorder,
    labels: NDArray[np.int64] | None,
    advance: Advance = lambda rows: None,
) -> None:
    for rows, inputs in batches:
        recorder.add(rows, unroll(model, inputs), None if labels is None else torch.from_numpy(labels[rows]))
        advance(len(rows))
