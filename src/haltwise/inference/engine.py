"""The early-exit engine: a row that stops leaves its batch, and costs nothing more.

Inputs are batched in order of length. Where states can be merged, a batch that has thinned out waits
before its next loop for the survivors of other batches, so that late loops run on full batches too.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from haltwise.core.positions import ALL_FROZEN, PositionExits
from haltwise.core.protocols import LoopedModel, optional_method
from haltwise.core.readouts import (
    UNASKED,
    Field,
    Observation,
    Readout,
    SignalTracker,
    missing_field,
    should_stop,
)
from haltwise.core.states import concatenated, outline
from haltwise.inference.exits import Exits, Finished
from haltwise.tasks.base import pick
from haltwise.utils.devices import to_device, varying_shapes
from haltwise.utils.errors import InputError

FIELDS = get_args(Field)
HALF_FULL = 0.5  # batches wait until they are this full together, which never makes one too large
FEWEST_ROWS = 8  # a smaller batch loses more time to overhead than it saves on padding

Rows = NDArray[np.int64]  # indices into the inputs


@dataclass(frozen=True)
class Batches:
    """Inputs in order of length, so that a model which pads has little to pad."""

    inputs: Any  # as `pick` takes them
    tokens: NDArray[np.int64]  # [N]
    most_tokens: int
    most_rows: int
    most_padding: float = math.inf  # the most that a batch's longest input may be, over its shortest
    mask: NDArray[np.bool_] | None = None  # [N, P]: the positions that count, where the data says
    device: torch.device | None = None  # to which inputs that are tensors go
    concatenates: bool = False  # whether states with one outline may be concatenated, for want of `merge`

    @classmethod
    def sized(
        cls, inputs: Any, tokens: NDArray[np.int64], most_tokens: int, batch_size: int | None, **more: Any
    ) -> Self:
        """Batches that are sized in tokens, unless the user gave a `batch_size`, which counts rows."""
        if batch_size is None:
            return cls(inputs, tokens, most_tokens, sys.maxsize, **more)
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        more.pop("most_padding", None)
        return cls(inputs, tokens, 2**62, batch_size, **more)

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        """Each batch's rows and inputs. An input longer than `most_tokens` is a batch of its own."""
        order = self.tokens.argsort(kind="stable")
        lengths = self.tokens[order]
        ends = lengths.cumsum()
        start = spent = 0
        while start < len(order):
            stop = int(ends.searchsorted(spent + self.most_tokens, side="right"))
            if lengths[-1] > (longest := self.most_padding * lengths[start]):
                stop = min(
                    stop, max(int(lengths.searchsorted(int(longest), side="right")), start + FEWEST_ROWS)
                )
            stop = min(max(stop, start + 1), start + self.most_rows)
            rows = order[start:stop]
            yield rows, self.take(rows)
            start = stop
            spent = ends[stop - 1]

    @property
    def is_one(self) -> bool:
        """Whether all the inputs fit into one batch."""
        return len(self) <= self.most_rows and self.tokens.sum() <= self.most_tokens

    def take(self, rows: NDArray[np.int64]) -> Any:
        """These rows' inputs, as `start` gets them."""
        inputs = pick(self.inputs, rows)
        return to_device(inputs, self.device) if self.device else inputs

    def masked(self, observation: Observation, rows: NDArray[np.int64]) -> Observation:
        """An observation of these rows, in which a position counts only if the data's mask keeps it too."""
        if "mask" in observation and (own := observation["mask"]).dtype != torch.bool:
            if not ((own == 0) | (own == 1)).all():
                raise InputError("observe's mask must be true or 1 where a position counts, and 0 elsewhere")
            observation = {**observation, "mask": own.bool()}
        if self.mask is None:
            return observation
        mask = torch.from_numpy(self.mask[rows]).to(next(iter(observation.values())).device)
        if "mask" in observation and (spare := mask.shape[1] - observation["mask"].shape[-1]) > 0:
            observation = _widened(observation, spare)  # a model that masks its padding may trim it too
        if "logits" in observation and observation["logits"].shape[:-1] != mask.shape:
            raise InputError(
                f"the mask has {mask.shape[1]} positions in a row, but a row's logits have the shape "
                f"{list(observation['logits'].shape[1:])}"
            )
        return {**observation, "mask": mask & observation["mask"] if "mask" in observation else mask}


def _widened(observation: Observation, count: int) -> Observation:
    """With more positions, which do not count."""
    sizes = dict.fromkeys(("mask", "position_depths"), (0, count)) | {"logits": (0, 0, 0, count)}
    return {name: F.pad(each, sizes[name]) if name in sizes else each for name, each in observation.items()}


class LivePolicy(NamedTuple):
    """A policy as the engine follows it: checked against the model, and with its signal's code at hand."""

    readout: Readout | None  # None where nothing can stop a row before the cap
    threshold: float
    cap: int
    per_position: bool = False

    @classmethod
    def fixed(cls, depth: int) -> "LivePolicy":
        return cls(None, 0.0, depth)

    @property
    def reads_logits(self) -> bool:
        return self.readout is not None and self.readout.reads == "logits"


@torch.inference_mode()
@varying_shapes()
def run(model: LoopedModel, batches: Batches, policy: LivePolicy) -> Exits:
    """Run each row until the policy stops it."""
    if policy.per_position and policy.readout:
        model = PositionExits(model, policy.readout, [policy.threshold])
        policy = LivePolicy(ALL_FROZEN, 1.0, policy.cap)
    return _Engine(model, batches, policy).run()


def unroll(model: LoopedModel, inputs: Any, fields: Collection[str] = FIELDS) -> Iterator[Observation]:
    """What the model shows after loop 1, 2, ... T, with no exits."""
    state = model.start(inputs)
    for loop in range(1, model.loops + 1):
        with varying_shapes():
            state = model.step(state, loop)
            seen = model.observe(state, fields)
        yield seen


@dataclass
class _Batch:
    rows: Rows
    state: Any
    tracker: SignalTracker | None


class _Engine:
    def __init__(self, model: LoopedModel, batches: Batches, policy: LivePolicy) -> None:
        self.model = model
        self.batches = batches
        self.readout, self.threshold, self.cap, _ = policy
        merge = concatenated if batches.concatenates else optional_method(model, "merge")
        self.merge = merge if self.readout and batches.most_rows > 1 else None
        self.waiting: dict[int, list[_Batch]] = defaultdict(list)  # by the loop that they run next
        self.finished = Finished()

    def run(self) -> Exits:
        for rows, inputs in self.batches:
            tracker = SignalTracker(self.readout) if self.readout else None
            self._advance(_Batch(rows, self.model.start(inputs), tracker), 1)
        while self.waiting:
            self._release(min(self.waiting))
        return self.finished.exits()

    def _advance(self, batch: _Batch, first_loop: int) -> None:
        """Run a batch until all its rows have stopped, or it is left waiting."""
        for loop in range(first_loop, self.cap):
            batch.state = self.model.step(batch.state, loop)
            if batch.tracker and not self._thin_out(batch, batch.tracker, loop):
                return
            if self.merge and self._fullness(batch) < HALF_FULL:
                if self.waiting[loop + 1] and not self._can_join(self.waiting[loop + 1], batch):
                    self._release(loop + 1)
                self.waiting[loop + 1].append(batch)
                if sum(map(self._fullness, self.waiting[loop + 1])) < HALF_FULL:
                    return
                batch = self._merged(self.waiting.pop(loop + 1))
        batch.state = self.model.step(batch.state, self.cap)
        self._finish(batch, {}, self.cap)

    def _thin_out(self, batch: _Batch, tracker: SignalTracker, loop: int) -> bool:
        """Finish the rows that stop here. Returns whether any go on."""
        readout = tracker.readout
        observation = self.model.observe(batch.state, (readout.reads,))
        if readout.reads not in observation:
            raise missing_field(readout)
        observation = self.batches.masked(observation, batch.rows)
        signal = tracker.update(observation)
        if signal is None:
            return True
        stop = should_stop(signal.numpy(force=True), readout.stops, self.threshold)
        stopping = np.count_nonzero(stop)
        if stopping == len(stop):
            self._finish(batch, observation, loop)
            return False
        if stopping:
            done, going = (rows.nonzero()[0] for rows in (stop, ~stop))
            self._finish(batch, observation, loop, done)
            kept = torch.from_numpy(going).to(signal.device)
            batch.rows = batch.rows[going]
            batch.tracker = tracker.select(kept)
            batch.state = self.model.select(batch.state, kept)
        return True

    def _finish(self, batch: _Batch, seen: Observation, depth: int, done: NDArray | None = None) -> None:
        """Keep the answers of these of the batch's rows, or of all."""
        if "logits" not in seen:
            seen = self.batches.masked(self.model.observe(batch.state, ("logits",)), batch.rows)
        if done is not None:
            chosen = torch.from_numpy(done).to(seen["logits"].device)
            seen = {name: seen[name][chosen] for name in ("logits", *UNASKED) if name in seen}
        self.finished.add(batch.rows if done is None else batch.rows[done], depth, seen)

    def _fullness(self, batch: _Batch) -> float:
        tokens = self.batches.tokens[batch.rows].sum()
        return max(tokens / self.batches.most_tokens, len(batch.rows) / self.batches.most_rows)

    def _can_join(self, waiting: list[_Batch], batch: _Batch) -> bool:
        """Whether a batch merges with those that wait, which are shorter, without mostly adding padding."""
        if self.batches.concatenates:
            return outline(batch.state) == outline(waiting[0].state)
        if self.batches.most_padding == math.inf or sum(len(each.rows) for each in waiting) < FEWEST_ROWS:
            return True
        tokens = self.batches.tokens
        return tokens[batch.rows].max() <= self.batches.most_padding**2 * tokens[waiting[0].rows].min()

    def _release(self, loop: int) -> None:
        self._advance(self._merged(self.waiting.pop(loop)), loop)

    def _merged(self, batches: list[_Batch]) -> _Batch:
        if len(batches) == 1:
            return batches[0]
        assert self.merge
        return _Batch(
            np.concatenate([batch.rows for batch in batches]),
            self.merge([batch.state for batch in batches]),
            SignalTracker.merge([batch.tracker for batch in batches if batch.tracker]),
        )
