"""Training batches. Each follows from its step's number alone, and has almost no padding."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.core.losses import NO_LABEL
from haltwise.tasks.base import pick
from haltwise.tasks.sequence import NO_TARGET, Stream
from haltwise.utils.devices import to_device
from haltwise.utils.distributed import Distributed

GPU_ROW = 128  # the tile of attention kernels; a shorter row would cost as much
SIZING_STEPS = 32


class Batch(NamedTuple):
    """Sequences packed side by side into rows, with targets at some of their tokens."""

    tokens: Tensor  # [rows, L]
    positions: Tensor  # [rows, L]; 0 starts a sequence
    target_indices: Tensor  # [M], the flat indices that have a target
    targets: Tensor  # [M]
    weights: Tensor  # [M], each target's share of the loss; they sum to 1 over all processes
    answers: Tensor  # [M], likewise for the accuracy in the log, which counts answers alone

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cuda":
            return Batch(*(tensor.pin_memory().to(device, non_blocking=True) for tensor in self))
        return Batch(*(tensor.to(device) for tensor in self))


class RowBatch(NamedTuple):
    """A batch for a model that trains through `LoopedModel`'s methods."""

    inputs: Any  # as the model's `start` takes them
    labels: Tensor | None  # [N] or [N, P]
    draws: Tensor  # [N], uniform in (0, 1): a row with a small one runs many loops under sampled depth
    weight: float  # each row's share of the loss; the rows of all processes sum to 1
    seed: int  # of the dropout

    def to(self, device: torch.device) -> "RowBatch":
        labels = None if self.labels is None else self.labels.to(device)
        return self._replace(
            inputs=to_device(self.inputs, device), labels=labels, draws=self.draws.to(device)
        )


class RowBatches:
    """Each step's rows, or one process's shard of them, from passes over a dataset in seeded orders.

    `perturb` changes an input at random, with the generator that it is given.
    """

    def __init__(
        self,
        inputs: Any,
        labels: NDArray[np.int64] | None,
        size: int,
        seed: int,
        distributed: Distributed,
        perturb: Callable[[Any, np.random.Generator], Any] | None = None,
    ) -> None:
        self.inputs = inputs
        self.labels = labels
        self.size = size
        self.seed = seed
        self.perturb = perturb
        self.shard = slice(distributed.rank, None, distributed.world_size)
        self.order = lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(inputs)))

    def __call__(self, step: int) -> RowBatch:
        places = range(step * self.size, (step + 1) * self.size)
        rows = np.array([self.order(place // len(self.inputs))[place % len(self.inputs)] for place in places])
        rng = np.random.default_rng([self.seed, step, 1])
        # Evenly spread, so that every batch has nearly the same number of rows at each depth.
        draws = torch.from_numpy((rng.permutation(self.size) + rng.random()) / self.size).float()
        inputs = pick(self.inputs, rows)
        inputs = [self.perturb(each, rng) for each in inputs] if self.perturb else inputs
        labels = None if self.labels is None else torch.from_numpy(self.labels[rows[self.shard]])
        seed = int(rng.integers(2**62)) + self.shard.start
        return RowBatch(inputs[self.shard], labels, draws[self.shard], 1 / self.size, seed)


def streamed_rows(stream: Stream, seed: int, distributed: Distributed) -> Callable[[int], RowBatch]:
    """Each step's examples as rows, with a label for each token."""

    def batch_at(step: int) -> RowBatch:
        examples = stream(step)
        labels = np.where(examples.targets == NO_TARGET, NO_LABEL, examples.targets).astype(np.int64)
        return RowBatches(examples, labels, len(examples), seed << 32 | step, distributed)(0)

    return batch_at


class PackedBatches:
    """Each step's batch, or one process's shard of it. Without `pack`, each sequence has a row of its own.

    With `static_shapes`, all batches are padded to one shape, as compiled code and CUDA graphs want. The rare
    batch that is larger gets a shape of its own, so a step's batch never depends on the steps before.
    """

    def __init__(
        self,
        stream: Stream,
        *,
        gpu: bool,
        static_shapes: bool,
        rank: int = 0,
        world_size: int = 1,
        pack: bool = True,
        shuffle: bool = False,
    ) -> None:
        """With `shuffle` the rows are in a random order, since sampled depth keeps the first ones."""
        self.shuffle = shuffle
        self.stream = stream
        self.shard = slice(rank, None, world_size)
        self.pack = pack
        self.gpu = gpu
        self.rows = 0
        self.targets = 0
        lengths = stream(0).lengths
        # On a CPU attention costs the square of a row, so a row is just long enough to pair the extremes.
        self.row_length = int(lengths.max() + (lengths.min() if pack and np.ptp(lengths) else 0))
        if static_shapes:
            samples = [self(step) for step in range(SIZING_STEPS)]
            self.rows = _with_room([len(batch.tokens) for batch in samples])
            self.targets = _with_room([len(batch.target_indices) for batch in samples])

    def __call__(self, step: int) -> Batch:
        everything = self.stream(step)
        examples = everything[everything.lengths.argsort(kind="stable")[self.shard]]
        length = max(self.row_length, int(examples.lengths.max()))
        length += -length % GPU_ROW if self.gpu else 0
        starts = first_fit(examples.lengths, length) if self.pack else np.arange(len(examples)) * length
        rows = max(self.rows, starts.max() // length + 1)
        if self.shuffle:
            starts = (
                np.random.default_rng(step).permutation(rows)[starts // length] * length + starts % length
            )
        example, position = np.nonzero(np.arange(examples.tokens.shape[1]) < examples.lengths[:, None])
        indices = starts[example] + position
        tokens, positions = np.zeros((2, rows * length), np.int64)
        tokens[indices] = examples.tokens[example, position]
        positions[indices] = position

        targets = examples.targets[example, position].astype(np.int64)
        scored = np.flatnonzero(targets != NO_TARGET)
        weights = np.full(len(scored), 1 / np.count_nonzero(everything.targets != NO_TARGET), np.float32)
        answers = (position == examples.lengths[example] - 1)[scored] / np.float32(len(everything))
        spare = (0, max(0, self.targets - len(scored)))
        columns = (np.pad(column, spare) for column in (indices[scored], targets[scored], weights, answers))
        grids = (tokens.reshape(-1, length), positions.reshape(-1, length))
        return Batch(*map(torch.from_numpy, (*grids, *columns)))


def first_fit(lengths: NDArray[np.int64], row_length: int) -> NDArray[np.int64]:
    """Each sequence's flat start, placing the longest first, each in the first row with room."""
    starts = np.empty(len(lengths), np.int64)
    used = np.zeros(len(lengths), np.int64)  # by row
    for length in np.unique(lengths)[::-1]:
        members = np.flatnonzero(lengths == length)
        room = (row_length - used) // length
        ends = room.cumsum()
        nth = np.arange(len(members))
        row = ends.searchsorted(nth, side="right")
        starts[members] = row * row_length + used[row] + (nth - (ends - room)[row]) * length
        used += np.bincount(row, minlength=len(used)) * length
    return starts


def _with_room(sizes: list[int]) -> int:
    """A size that later batches are unlikely to pass: the largest seen, plus the range seen."""
    return 2 * max(sizes) - min(sizes)


def window_batch(windows: NDArray[np.int64], *, rank: int = 0, world_size: int = 1) -> Batch:
    """Windows of text [B, L + 1] as a batch in which every token predicts the next."""
    shard = torch.from_numpy(windows[rank::world_size])
    tokens = shard[:, :-1].contiguous()
    targets = shard[:, 1:].flatten()
    positions = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
    weights = torch.full(targets.shape, 1 / windows[:, 1:].size)
    return Batch(tokens, positions, torch.arange(len(targets)), targets, weights, weights)
