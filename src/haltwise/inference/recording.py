"""Recording a dataset, in memory or into a file. The file is resumable, and processes can share the work.

Finished rows are saved as parts in a folder beside the file. A part knows its rows by their indices, so a
later invocation may use another device, batch size or number of processes.
"""

import random
import shutil
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from haltwise.core.record_format import Provenance
from haltwise.core.recorder import Recorder
from haltwise.core.trajectories import (
    Trajectories,
    columns_of,
    from_recorder,
    from_tensors,
    stored_signals,
    to_tensors,
)
from haltwise.inference.engine import Batches, Rows, unroll
from haltwise.migrations import older_origin
from haltwise.tasks.base import Dataset
from haltwise.utils.devices import varying_shapes
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.progress import progress
from haltwise.utils.storage import digest, read_tensors, write_tensors

SECONDS_BETWEEN_SAVES = 20  # the most that a kill or a power cut can cost, besides the batch in hand
PROBE_SECONDS = 5


class Recording:
    """A dataset on its way into a record. A kind of model that records more overrides `record_batch`."""

    def __init__(
        self, model: Any, data: Dataset, batches: Batches, recorder: Recorder, origin: Provenance
    ) -> None:
        self.model = model
        self.data = data
        self.batches = batches
        self.recorder = recorder
        self.origin = origin
        self.done = np.zeros(len(recorder.columns["ids"]), bool)  # for each row of the record

    def record_batch(self, items: Rows, inputs: Any) -> None:
        """Run all loops on some of the batches' items, and add their rows to the recorder."""
        self.recorder.add(items, (self.batches.masked(seen, items) for seen in unroll(self.model, inputs)))

    def rows_of(self, items: Rows) -> Rows:
        """The record's rows that these of the batches' items fill."""
        return items

    def remaining(self, rank: int = 0, world_size: int = 1) -> Iterator[tuple[Rows, Any]]:
        """The batches of one shard, without their items that are done."""
        for items, inputs in islice(self.batches, rank, None, world_size):
            if self.done[self.rows_of(items)].any():
                items = items[[not self.done[self.rows_of(item)].all() for item in items[:, None]]]
                inputs = self.batches.take(items)
            if len(items):
                yield items, inputs

    def run(self) -> Trajectories:
        """Record in memory."""
        with progress("recording", len(self.done)) as advance:
            for items, inputs in self.batches:
                advance(len(self._record(items, inputs)))
        return from_recorder(self.recorder, self.origin)

    def resume(self, file: Path) -> None:
        """Take in the parts that earlier invocations, or other shards, have saved for this file."""
        origin = self.origin.model_dump()
        rest = self.data.fingerprint(), self._extra_signals()
        self.key = digest(origin, *rest)
        self._older_key = digest(older_origin(origin), *rest)
        for path in sorted(parts_folder(file).glob("*.safetensors")):
            try:
                self._restore(path)
            except InputError as error:
                raise InputError(f"{error}; delete that file to have its rows recorded again") from None

    def save_shard(self, file: Path, rank: int = 0, world_size: int = 1) -> None:
        """After `resume`, record one shard into parts. A lone shard leaves its last rows to `finish`."""
        unsaved: list[Rows] = []
        saved_at = time.monotonic()
        total = np.count_nonzero(~self.done) / world_size
        try:
            with progress(f"recording {file.stem}", total) as advance:
                for items, inputs in self.remaining(rank, world_size):
                    rows = self._record(items, inputs)
                    unsaved.append(rows)
                    if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                        self._save_part(file, unsaved)
                        saved_at = time.monotonic()
                    advance(len(rows))
            if world_size == 1:
                unsaved.clear()
        finally:
            self._save_part(file, unsaved)

    def finish(self, file: Path) -> Trajectories:
        """After `resume`, record all that remains and write the file, which appears only when it is whole."""
        self.save_shard(file)
        record = from_recorder(self.recorder, self.origin)
        record.save(file)
        shutil.rmtree(parts_folder(file), ignore_errors=True)
        return record

    def estimate_seconds(self) -> float:
        """The time that remains, from a few of its batches, which are much alike in size."""
        batches = [items for items, _ in self.remaining()]
        random.Random(0).shuffle(batches)
        seconds: list[float] = []
        for items in batches:
            start = time.perf_counter()
            self._record(items, self.batches.take(items))
            seconds.append(time.perf_counter() - start)
            if sum(seconds[1:]) > PROBE_SECONDS / 2:
                break
        warm = seconds[1:] or seconds  # the first also warms up
        return len(batches) * sum(warm) / max(len(warm), 1)

    @torch.inference_mode()
    @varying_shapes()
    def _record(self, items: Rows, inputs: Any) -> Rows:
        self.record_batch(items, inputs)
        rows = self.rows_of(items)
        self.done[rows] = True
        return rows

    def _extra_signals(self) -> list[str]:
        return sorted(readout.name for readout in self.recorder.extra_readouts)

    def _save_part(self, file: Path, unsaved: list[Rows]) -> None:
        if unsaved:
            rows = np.sort(np.concatenate(unsaved))
            tensors, header, optional = to_tensors(from_recorder(self.recorder, self.origin).take(rows))
            tensors["rows"] = torch.from_numpy(rows)
            optional["key"] = self.key
            write_tensors(parts_folder(file) / f"{rows[0]}.safetensors", "record", tensors, header, optional)
            unsaved.clear()

    def _restore(self, path: Path) -> None:
        tensors, header = read_tensors(path, "record")
        if header.pop("key", self.key) not in (self.key, self._older_key):
            return  # it is of other data or another model
        listed = tensors.pop("rows", None)
        recorder = self.recorder
        with error_context(path):
            part = from_tensors(tensors, header)
            if listed is None:  # an evaluation's part from 0.3.0 knows its rows by their ids
                row_of = {id_: row for row, id_ in enumerate(recorder.columns["ids"].tolist())}
                listed = torch.tensor([row_of.get(id_, -1) for id_ in part.ids.tolist()])
            rows = listed.numpy()
            if rows.shape != (len(part),) or rows.min() < 0 or rows.max() >= len(self.done):
                raise InputError("does not hold rows of this record")
            recorder.store(
                rows, {n: each for n, each in columns_of(part).items() if not n.startswith("hidden")}
            )
        if part.hidden is not None:
            recorder.store_hidden(rows[part.hidden_rows], part.hidden)
        recorder.directions = {name: part.stops(name) for name in stored_signals(part)}
        recorder.class_names = part.class_names
        self.done[rows] = True


def parts_folder(file: Path) -> Path:
    return file.with_suffix(".parts")
