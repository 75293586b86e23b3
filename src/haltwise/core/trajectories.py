"""What made a record, and so what a policy calibrated on it is good for.

Trajectories: what a model held after each loop, for each row.

Join records that were made in parts: by several processes, or over several sittings.

What a stored record must hold, checked on opening so that analysis can trust it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import NonNegativeFloat
from torch import Tensor

from haltwise.core.arrays import SAVE_ARRAYS, check_kept, chunks, observations, read_npz, record_arrays
from haltwise.core.readouts import (
    BUILT_IN,
    Direction,
    FittedGate,
    Readout,
    SignalTracker,
    check_readouts,
    find,
)
from haltwise.core.recorder import SIGNAL, Recorder, locate
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, check_type, error_context
from haltwise.utils.storage import PathLike, read_tensors, write_tensors


class Provenance(Settings):
    """Anything may be unknown, as it is for a record made from arrays."""

    model: str | None = None  # the fingerprint of the weights
    unit: Literal["example", "question", "token"] | None = None  # what a row is
    prompt: dict[str, Any] | None = None  # the settings that turn a question into a prompt
    normalisation: Literal["none", "characters"] | None = None  # what a choice's score is divided by
    task: str | None = None
    split: str | None = None
    seed: int | None = None
    logits_cost: NonNegativeFloat = 0.0  # the work of one look at the logits, in loops: Huginn's coda

    def conflicts(self, other: "Provenance") -> list[str]:
        """Where a policy calibrated for this origin would not apply to the other."""
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _MUST_MATCH}
        return [
            f"the {name} {ours!r}, not {theirs!r}"
            for name, (ours, theirs) in pairs.items()
            if ours is not None and theirs is not None and ours != theirs
        ]


_MUST_MATCH = ("model", "unit", "prompt", "normalisation")


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """A record of N rows by T loops. Make one with `from_arrays`, `load` or a model's `record`."""

    _columns: Mapping[str, NDArray]
    _directions: Mapping[str, Direction]  # stored, so that analysis never needs a signal's code
    origin: Provenance

    @classmethod
    def from_arrays(
        cls,
        logits: ArrayLike,
        *,
        labels: ArrayLike | None = None,
        hidden: ArrayLike | None = None,
        gate_logits: ArrayLike | None = None,
        difficulty: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        tokens: ArrayLike | None = None,
        readouts: Sequence[Readout] = (),
    ) -> Self:
        """Record any framework's outputs: logits [N, T, C], hidden [N, T, D], gate_logits [N, T].

        A choice that a row lacks has logit -inf. With many positions per row, logits are [N, T, P, C],
        and labels and mask [N, P]. The other arrays are [N]: rows that are not independent share a
        group, and tokens weigh a row's cost. `readouts` are your own, from `haltwise.readout`.
        """
        if logits is None or isinstance(logits, str | Path):
            raise InputError(f"logits must be an array, not {logits!r:.80}; Trajectories.load opens a file")
        fields = {"logits": logits, "hidden": hidden, "gate_logits": gate_logits, "mask": mask}
        rows = {"labels": labels, "difficulty": difficulty, "ids": ids, "groups": groups, "tokens": tokens}
        return cls._recorded(record_arrays(fields | rows, readouts), Provenance())

    @classmethod
    def _recorded(cls, recorder: Recorder, origin: Provenance) -> Self:
        directions = {name: readout.stops for name, readout in recorder.readouts.items()}
        return cls(recorder.columns, directions, origin)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Open a saved record, or an `.npz` file of arrays under the names that `from_arrays` takes."""
        if Path(path).suffix.lower() == ".npz":
            with error_context(path):
                return cls._recorded(record_arrays(read_npz(path), ()), Provenance())
        if Path(path).suffix.lower() in (".npy", ".pt", ".pth", ".pkl"):
            raise InputError(f"{path}: is no record; {SAVE_ARRAYS}")
        tensors, stored = read_tensors(path, "record", hint=SAVE_ARRAYS)
        with error_context(path):
            header = Header.parse(stored)
            columns = check_columns(tensors, header)
        return cls(columns, header.signals, header.origin)

    def save(self, path: PathLike) -> None:
        if Path(path).suffix.lower() == ".npz":
            raise InputError(f"{path}: a record is saved as .safetensors, not .npz")
        header = Header(signals=dict(self._directions), origin=self.origin)
        tensors = {name: torch.from_numpy(column) for name, column in self._columns.items()}
        write_tensors(path, "record", tensors, header.model_dump())

    def __len__(self) -> int:
        return len(self.predictions)

    def __repr__(self) -> str:
        accuracy = (
            f", {self.correct[:, -1].mean():.1%} right at the last" if self.labelled else ", unlabelled"
        )
        return f"<Trajectories: {len(self):,} rows, {self.loops} loops{accuracy}>"

    @property
    def loops(self) -> int:
        return self.predictions.shape[1]

    @property
    def labelled(self) -> bool:
        return "labels" in self._columns

    @property
    def readouts(self) -> tuple[str, ...]:
        """The stored signals that are defined at some loop before the last, and so could stop a row."""
        return tuple(name for name in self._directions if not np.isnan(self.signal(name)[:, -2:-1]).all())

    @property
    def predictions(self) -> NDArray[np.int32]:
        """[N, T], or [N, T, P]."""
        return self._columns["predictions"]

    @property
    def ids(self) -> NDArray[np.int64]:
        return self._columns["ids"]

    @property
    def groups(self) -> NDArray[np.int64]:
        return self._columns["groups"]

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self._columns["tokens"]

    @property
    def labels(self) -> NDArray[np.int64]:
        return self._from_labels("labels")

    @property
    def correct(self) -> NDArray[np.bool_]:
        """[N, T]. A row with many positions is correct when all of them are."""
        return self._from_labels("correct")

    @property
    def loss(self) -> NDArray[np.float32]:
        """[N, T] cross-entropy."""
        return self._from_labels("loss")

    @property
    def agrees(self) -> NDArray[np.bool_]:
        """[N, T]: whether the answer is the one given at full depth."""
        same = self.predictions == self.predictions[:, -1:]
        if self.mask is not None:
            same |= ~self.mask[:, None]
        return same if same.ndim == 2 else same.all(2)

    @property
    def difficulty(self) -> NDArray[np.float64] | None:
        return self._columns.get("difficulty")

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        return self._columns.get("mask")

    @property
    def logits(self) -> NDArray[np.float32] | None:
        return self._columns.get("logits")

    @property
    def gate_logits(self) -> NDArray[np.float32] | None:
        return self._columns.get("gate_logits")

    @property
    def hidden(self) -> NDArray[np.float32] | None:
        """[M, T, D] for the M rows in `hidden_rows`, which in a large record are a sample."""
        return self._columns.get("hidden")

    @property
    def hidden_rows(self) -> NDArray[np.int64]:
        return self._columns.get("hidden_rows", np.empty(0, np.int64))

    def signal(self, readout: str | Readout | FittedGate) -> NDArray[np.float32]:
        """[N, T]; NaN at the loops where the signal is not defined."""
        if isinstance(readout, FittedGate):
            return self._replay(readout._readout)
        name = readout if isinstance(readout, str) else readout.name
        if name in self._directions:
            return self._columns[SIGNAL + name]
        return self._replay(find(name))

    def stops(self, readout: str | Readout | FittedGate) -> Direction:
        """On which side of a threshold this readout stops a row."""
        if isinstance(readout, FittedGate):
            return readout._readout.stops
        name = readout if isinstance(readout, str) else readout.name
        return self._directions.get(name) or find(name).stops

    def with_signals(self, readouts: Sequence[Readout]) -> Self:
        """This record with more signals, computed from the logits or hidden states that it keeps."""
        check_readouts(readouts)
        signals = {SIGNAL + readout.name: self.signal(readout) for readout in readouts}
        directions = {readout.name: readout.stops for readout in readouts}
        return type(self)({**self._columns, **signals}, {**self._directions, **directions}, self.origin)

    def take(self, rows: Any) -> Self:
        """A record of these rows, given as indices, a mask or a slice."""
        if (rows := np.arange(len(self))[rows]).ndim != 1:
            raise InputError(
                "take needs a list of rows, a mask or a slice, such as slice(500) for the first 500"
            )
        columns = {
            name: column[rows] for name, column in self._columns.items() if not name.startswith("hidden")
        }
        if self.hidden is not None:
            slots, sampled = locate(rows, self.hidden_rows)
            if sampled.any():
                columns |= {"hidden": self.hidden[slots[sampled]], "hidden_rows": np.flatnonzero(sampled)}
        return replace(self, _columns=columns)

    def _without(self, *names: str) -> Self:
        """This record less some optional columns, so that `take` does not read and copy them."""
        dropped = {*names, "hidden_rows"} if "hidden" in names else set(names)
        return replace(self, _columns={name: self._columns[name] for name in self._columns.keys() - dropped})

    def _from_labels(self, name: str) -> NDArray:
        if not self.labelled:
            raise InputError("this record has no labels, so nothing in it is right or wrong")
        return self._columns[name]

    def _replay(self, readout: Readout) -> NDArray[np.float32]:
        if readout.reads not in self._columns:
            raise InputError(
                f"the readout {readout.name} reads {readout.reads}, which this record lacks; "
                f"it can give {', '.join(self.readouts) or 'none'}"
            )
        if len(self._columns[readout.reads]) < len(self):
            raise InputError(
                f"the readout {readout.name} reads hidden states, which this record keeps for only "
                f"{len(self.hidden_rows):,} of its {len(self):,} rows; use record.take(record.hidden_rows)"
            )
        arrays = {name: self._columns[name] for name in (readout.reads, "mask") if name in self._columns}
        signal = np.full((len(self), self.loops), np.nan, np.float32)
        for rows in chunks(len(self), arrays):
            check_kept(arrays, readout.reads, rows)
            tracker = SignalTracker(readout)
            for loop, observation in enumerate(observations(arrays, rows)):
                if (values := tracker.update(observation)) is not None:
                    signal[rows, loop] = values.numpy(force=True)
        if readout._at_last_loop is not None:
            signal[:, -1] = readout._at_last_loop
        return signal


def check_is_record(record: object, role: str) -> None:
    check_type(
        f"the {role}", record, Trajectories, "make one with Trajectories.load or Trajectories.from_arrays"
    )


def concatenate(parts: Sequence[Trajectories]) -> Trajectories:
    """The parts' rows, in order. They must come from one model, with ids and groups given for the whole."""
    first = parts[0]
    names = [name for name in first._columns if not name.startswith("hidden")]
    columns = {name: np.concatenate([part._columns[name] for part in parts]) for name in names}
    if hidden := [part.hidden for part in parts if part.hidden is not None]:
        starts = np.cumsum([0, *map(len, parts[:-1])])
        rows = [part.hidden_rows + start for part, start in zip(parts, starts, strict=True)]
        columns |= {"hidden": np.concatenate(hidden), "hidden_rows": np.concatenate(rows)}
    return Trajectories(columns, first._directions, first.origin)


class Header(Settings):
    signals: dict[str, Direction]
    origin: Provenance


def check_columns(tensors: Mapping[str, Tensor], header: Header) -> dict[str, NDArray]:
    """The columns as arrays. Logits and hidden states are checked for shape alone, and stay unread."""
    if "predictions" not in tensors or tensors["predictions"].ndim not in (2, 3) or not header.signals:
        raise InputError("the predictions or the signals are missing")
    count, loops, *positions = tensors["predictions"].shape
    sampled = tuple(tensors["hidden_rows"].shape[:1]) if "hidden_rows" in tensors else (count,)
    # Each column's dtype and shape, where ... stands for any further axes.
    layout: dict[str, tuple] = {
        "predictions": (torch.int32, count, loops, *positions),
        **dict.fromkeys(("ids", "groups", "tokens"), (torch.int64, count)),
        **{SIGNAL + name: (torch.float32, count, loops) for name in header.signals},
    }
    if "labels" in tensors:
        layout["labels"] = (torch.int64, count, *positions)
        layout |= {"correct": (torch.bool, count, loops), "loss": (torch.float32, count, loops)}
    if "hidden" in tensors:
        layout |= {"hidden": (torch.float32, *sampled, loops, ...), "hidden_rows": (torch.int64, *sampled)}
    optional = {
        "difficulty": (torch.float64, count),
        "mask": (torch.bool, count, *positions),
        "choice_lengths": (torch.int64, count, ...),
        **dict.fromkeys(("logits", "gate_logits", "choice_sums"), (torch.float32, count, loops, ...)),
    }
    layout |= {name: expected for name, expected in optional.items() if name in tensors}
    if unexpected := sorted(tensors.keys() - layout.keys()):
        raise InputError(f"has the unknown column {unexpected[0]!r}")
    for name, (dtype, *shape) in layout.items():
        if name not in tensors:
            raise InputError(f"the column {name!r} is missing")
        found = list(tensors[name].shape)
        fits = found[: len(shape) - 1] == shape[:-1] if shape[-1] is ... else found == shape
        if not fits or tensors[name].dtype != dtype or not tensors[name].numel():
            raise InputError(f"the column {name!r} is {tensors[name].dtype} {found}, not {dtype} {shape}")
    each = (loops, *positions)
    for name, shapes in {"logits": [each], "hidden": [each, (loops,)]}.items():
        if name in tensors and tensors[name].shape[1:-1] not in shapes:
            raise InputError(
                f"the column {name!r} has shape {list(tensors[name].shape)}, unlike the predictions"
            )
    columns = {name: tensor.numpy() for name, tensor in tensors.items()}
    _check_values(columns, header, count)
    return columns


def _check_values(columns: Mapping[str, NDArray], header: Header, count: int) -> None:
    defined = {name: columns[name] for name in ("loss", "difficulty", "gate_logits") if name in columns}
    if "mask" in columns:
        defined.pop("gate_logits", None)  # masked positions may hold anything
    for name in header.signals.keys() & BUILT_IN.keys():
        defined[SIGNAL + name] = columns[SIGNAL + name][:, BUILT_IN[name].first_loop - 1 :]
    for name, values in defined.items():
        if np.isnan(values).any():
            raise InputError(f"the column {name!r} has a NaN")
    if (columns["tokens"] < 1).any():
        raise InputError("the column 'tokens' must be at least 1 for every row")
    if "labels" in columns and "logits" in columns:
        labels, choices = columns["labels"][columns.get("mask", ...)], columns["logits"].shape[-1]
        if ((labels < 0) | (labels >= choices)).any():
            raise InputError(f"the column 'labels' has a label that is out of range for {choices} choices")
    rows = columns.get("hidden_rows")
    if rows is not None and (rows[0] < 0 or rows[-1] >= count or (np.diff(rows) <= 0).any()):
        raise InputError("the column 'hidden_rows' must list rows of this record in ascending order")
