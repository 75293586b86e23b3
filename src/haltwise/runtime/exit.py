"""Live early exit: a row that stops leaves its batch and costs nothing more.

Each loop is a stage of a pipeline, which takes batches and passes on their survivors. Where a model
can merge states (`_merge`), the survivors of several batches are pooled before the next loop, so late
loops run on full batches too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.errors import InputError
from haltwise.models.protocol import LoopedModel
from haltwise.readouts import Observation, Readout, Watch, should_stop
from haltwise.runtime.batching import Batches


@dataclass
class _Batch:
    rows: NDArray[np.int64]  # places in the input
    state: Any
    watch: Watch | None


@torch.inference_mode()
def run(
    model: LoopedModel, batches: Batches, readout: Readout | None, threshold: float, cap: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each input's answer and depth, in input order."""
    return _Pipeline(model, batches, readout, threshold, cap).run()


class _Pipeline:
    def __init__(
        self, model: LoopedModel, batches: Batches, readout: Readout | None, threshold: float, cap: int
    ) -> None:
        self.model, self.batches, self.threshold, self.cap = model, batches, threshold, cap
        self.readout = readout if readout and readout.first_loop < cap else None
        self.finished: list[tuple[NDArray[np.int64], Tensor, int]] = []  # rows, answers, depth

    def run(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        stream: Iterable[_Batch] = (
            _Batch(rows, self.model.start(inputs), Watch(self.readout) if self.readout else None)
            for rows, inputs in self.batches
        )
        pooling = self.readout is not None and hasattr(self.model, "_merge") and self.batches.most_rows > 1
        for loop in range(1, self.cap + 1):
            stream = self._stage(self._pool(stream) if pooling and loop > 1 else stream, loop)
        for _ in stream:  # nothing survives the last stage; asking for it drives them all
            pass
        if not self.finished:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        rows, answers, depths = zip(*self.finished, strict=True)
        input_order = np.concatenate(rows).argsort()
        each_depth = np.repeat(depths, [len(part) for part in rows])
        return torch.cat(answers).numpy(force=True)[input_order], each_depth[input_order]

    def _stage(self, stream: Iterable[_Batch], loop: int) -> Iterator[_Batch]:
        for batch in stream:
            batch.state = self.model.step(batch.state, loop)
            if loop == self.cap:
                self.finished.append((batch.rows, self._answers(batch, {}), loop))
            elif batch.watch is None or self._thin_out(batch, batch.watch, loop):
                yield batch

    def _thin_out(self, batch: _Batch, watch: Watch, loop: int) -> bool:
        """Finish the rows that stop here. Returns whether any go on."""
        readout = watch.readout
        observation = self.model.observe(batch.state, (readout.reads,))
        if readout.reads not in observation:
            raise InputError(f"the readout {readout.name} reads {readout.reads}, which this model lacks")
        signal = watch.update(observation)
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
            batch.rows, batch.watch = batch.rows[~stop], watch.select(going)
            batch.state = self.model.select(batch.state, going)
        return True

    def _answers(self, batch: _Batch, observation: Observation) -> Tensor:
        if "logits" not in observation:
            observation = self.model.observe(batch.state, ("logits",))
        return observation["logits"].argmax(-1)

    def _pool(self, stream: Iterable[_Batch]) -> Iterator[_Batch]:
        waiting: list[_Batch] = []
        rows = tokens = 0
        for batch in stream:
            size = int(self.batches.tokens[batch.rows].sum())
            if waiting and (
                tokens + size > self.batches.most_tokens or rows + len(batch.rows) > self.batches.most_rows
            ):
                yield self._merge(waiting)
                waiting, rows, tokens = [], 0, 0
            waiting.append(batch)
            rows, tokens = rows + len(batch.rows), tokens + size
        if waiting:
            yield self._merge(waiting)

    def _merge(self, batches: list[_Batch]) -> _Batch:
        if len(batches) == 1:
            return batches[0]
        return _Batch(
            np.concatenate([batch.rows for batch in batches]),
            self.model._merge([batch.state for batch in batches]),  # type: ignore[attr-defined]
            Watch.merge([batch.watch for batch in batches if batch.watch]),
        )
