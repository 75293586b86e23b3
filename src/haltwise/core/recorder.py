"""The recorder, which turns a model's observations into a record's columns, a batch at a time.

Each column is allocated once at its final size, so recording needs no memory beyond the record itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.core.labels import Labels
from haltwise.core.protocols import check_has_logits
from haltwise.core.readouts import READOUTS, Direction, Observation, Readout, SignalTracker, check_readouts
from haltwise.core.shapes import check_shapes
from haltwise.utils.errors import InputError

HIDDEN_BYTES = 2**30
SIGNAL = "signal/"  # the prefix of a signal's column


class Recorder:
    """Collects the observations of the rows that `described` lists: see `describe_rows`.

    `readouts` are recorded beside the registered ones. Hidden states are kept for a seeded sample of
    whole groups that fits in `hidden_bytes`; the signals that read them cover every row regardless.
    """

    def __init__(
        self,
        described: Mapping[str, NDArray],
        labels: Labels,
        *,
        readouts: Sequence[Readout] = (),
        keep_logits: bool = True,
        hidden_bytes: float = HIDDEN_BYTES,
    ) -> None:
        check_readouts(readouts)
        self.columns = dict(described)
        self.labels = labels
        self.extra_readouts = readouts
        self.kept = ("logits",) * keep_logits + ("hidden", "gate_logits", "work")
        self.hidden_bytes = hidden_bytes
        # These two are known once the first batch has shown what the model gives.
        self.directions: dict[str, Direction] = {}
        self.class_names: tuple[str, ...] | None = None

    def add(self, rows: NDArray[np.int64], loops: Iterable[Observation]) -> None:
        """Record these rows from their observations, loop 1 first."""
        labels = None if self.labels.numbers is None else torch.from_numpy(self.labels.numbers[rows])
        trackers: list[SignalTracker] = []
        outputs: dict[str, list[Tensor]] = defaultdict(list)
        for observation in loops:
            trackers = trackers or self._start(observation)
            check_observation(observation, rows)
            for name, values in self._measure(observation, trackers, labels):
                outputs[name].append(values)
        stacked = {name: torch.stack(values, 1).numpy(force=True) for name, values in outputs.items()}
        if "hidden" in stacked:
            self.store_hidden(rows, stacked.pop("hidden"))
        for tracker in trackers:
            if tracker.readout.at_last_loop is not None:
                stacked[SIGNAL + tracker.readout.name][:, -1] = tracker.readout.at_last_loop
        if labels is not None:
            stacked["labels"] = labels.numpy()
        for name in observation.keys() & {"mask", "position_depths"}:
            stacked[name] = observation[name].numpy(force=True)
        if "position_difficulty" in self.columns:
            shape = self.columns["position_difficulty"].shape
            positions = stacked["predictions"].shape[2:]
            if shape[1:] != positions:
                wanted = f" or for each of its {positions[0]} positions" if positions else ""
                raise InputError(f"difficulty has shape {list(shape)}; give one for each row{wanted}")
        self.store(rows, stacked)

    def store(self, rows: NDArray[np.int64], columns: Mapping[str, NDArray]) -> None:
        """Put values [n, ...] for these rows into columns, which are made on first use."""
        indices = _as_slice(rows)
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = np.empty((len(self.columns["groups"]), *values.shape[1:]), values.dtype)
            if values.shape[1:] != self.columns[name].shape[1:]:
                raise InputError(
                    f"a row's {name} have the shape {list(values.shape[1:])} in one batch and "
                    f"{list(self.columns[name].shape[1:])} in another; pad every batch to the same numbers "
                    "of positions and choices"
                )
            self.columns[name][indices] = values

    def store_hidden(self, rows: NDArray[np.int64], hidden: NDArray[np.float32]) -> None:
        """Keep the hidden states of those of these rows that are in the sample."""
        if "hidden" not in self.columns:
            sample = sample_groups(self.columns["groups"], self.hidden_bytes / hidden[0].nbytes)
            if not len(sample):
                return
            self.columns["hidden_rows"] = sample
            self.columns["hidden"] = np.empty((len(sample), *hidden.shape[1:]), np.float32)
        indices, sampled = locate(rows, self.columns["hidden_rows"])
        self.columns["hidden"][_as_slice(indices[sampled])] = hidden if sampled.all() else hidden[sampled]

    def _start(self, observation: Observation) -> list[SignalTracker]:
        check_has_logits(observation)
        for readout in self.extra_readouts:
            if readout.reads not in observation:
                raise InputError(f"the signal {readout.name} reads {readout.reads}, which is not given")
        possible = (*READOUTS.values(), *self.extra_readouts)
        readouts = {readout.name: readout for readout in possible if readout.reads in observation}
        if not self.directions:
            self.class_names = self.labels.names_for(observation["logits"].shape[-1])
            self.directions = {name: readout.stops for name, readout in readouts.items()}
        # A resumed recording keeps to the signals that it began with, though this release may know more.
        return [SignalTracker(each) for name, each in readouts.items() if name in self.directions]

    def _measure(
        self, observation: Observation, trackers: list[SignalTracker], labels: Tensor | None
    ) -> Iterator[tuple[str, Tensor]]:
        logits = observation["logits"].float()
        mask = observation.get("mask")
        predictions = logits.argmax(-1)
        undefined = logits.new_full((len(logits),), torch.nan)
        yield "predictions", predictions.int()
        for tracker in trackers:
            signal = tracker.update(observation)
            yield SIGNAL + tracker.readout.name, undefined if signal is None else signal
        for name in self.kept:
            if name in observation:
                yield name, observation[name].to(torch.float32, copy=True)
        if labels is not None:
            yield from score(logits, predictions, labels.to(logits.device), mask)


def _as_slice(rows: NDArray[np.int64]) -> slice | NDArray[np.int64]:
    """Consecutive rows as a slice, which is much quicker to fill."""
    return slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def sample_groups(groups: NDArray[np.int64], most_rows: float) -> NDArray[np.int64]:
    """The rows, ascending, of a seeded sample of whole groups."""
    if most_rows >= len(groups):
        return np.arange(len(groups))
    names, sizes = np.unique(groups, return_counts=True)
    order = np.random.default_rng(0).permutation(len(names))
    return np.flatnonzero(np.isin(groups, names[order[sizes[order].cumsum() <= most_rows]]))


def locate(rows: NDArray[np.int64], sample: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each row's index in an ascending sample, and whether it is there at all."""
    indices = np.searchsorted(sample, rows).clip(max=len(sample) - 1)
    return indices, sample[indices] == rows


def are_probabilities(observation: Observation) -> bool:
    """Whether the logits look as if they had been through a softmax."""
    logits = observation["logits"].float()[observation.get("mask", ...)]
    return bool((logits >= 0).all() and ((logits.sum(-1) - 1).abs() < 1e-2).all())


def check_observation(observation: Observation, rows: NDArray[np.int64]) -> None:
    """Refuse values from which no signal can be computed. Masked positions may hold anything."""
    logits = observation["logits"]
    mask = observation.get("mask")

    def refuse(bad: Tensor, problem: str) -> None:
        if bad.ndim == 2:
            bad = (bad if mask is None else bad & mask).any(1)
        if bad.any():
            raise InputError(f"row {rows[int(bad.nonzero()[0])]} {problem}")

    # A finite sum shows in one pass that all is well, which is the usual case.
    if logits.shape[-1] < 2 or not logits.sum().isfinite():
        refuse((logits.isnan() | logits.isposinf()).any(-1), "has a NaN or +inf in its logits")
        refuse(
            logits.isfinite().sum(-1) < 2,
            "has fewer than two finite logits; for a binary head with one logit z, give [0, z]",
        )
    if "hidden" in observation and not observation["hidden"].sum().isfinite():
        refuse(~observation["hidden"].isfinite().all(-1), "has a NaN or inf in hidden")
    if "gate_logits" in observation:
        refuse(observation["gate_logits"].isnan(), "has a NaN in gate_logits")
    if (work := observation.get("work")) is not None:
        check_shapes({"work": work.shape}, fix="give one number for each row", rows=len(rows), loops=None)
        refuse(~(work.isfinite() & (work > 0)), "has a work that is no positive number of loops")
    if mask is not None:
        refuse(~mask.any(1), "has no position that the mask keeps")


def score(
    logits: Tensor, predictions: Tensor, labels: Tensor, mask: Tensor | None
) -> list[tuple[str, Tensor]]:
    """Each row's cross-entropy, averaged over its positions, and whether all of them are right."""
    check_shapes({"logits": logits.shape, "labels": labels.shape}, rows=len(logits), loops=None)
    counted = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask
    outside = counted & ((labels < 0) | (labels >= logits.shape[-1]))
    if outside.any():
        raise InputError(
            f"the label {int(labels[outside][0])} is out of range for {logits.shape[-1]} choices; "
            "labels count from 0, and the choices are the last axis of the logits"
        )
    # With few choices, this is twice as fast as log_softmax.
    above_label = logits - logits.gather(-1, (labels * counted)[..., None])
    loss = above_label.logsumexp(-1).where(counted, 0)
    if not loss.isfinite().all():
        raise InputError("a label names a choice whose logit is -inf, which means that its row lacks it")
    correct = (predictions == labels) | ~counted
    if labels.ndim == 2:
        loss = loss.sum(1) / counted.sum(1)
        correct = correct.all(1)
    return [("loss", loss), ("correct", correct)]
