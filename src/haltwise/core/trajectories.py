"""Trajectories, the record of what a model held after each loop, and the functions that rearrange one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from haltwise.core.arrays import (
    ARRAY_NAMES,
    SAVE_ARRAYS,
    check_kept,
    chunks,
    observations,
    read_npz,
    record_arrays,
    refuse_loops_first,
)
from haltwise.core.readouts import (
    FIXED,
    READOUTS,
    Direction,
    Readout,
    SignalTracker,
    check_readouts,
    find,
    no_signal,
)
from haltwise.core.record_format import Header, Provenance, check_columns
from haltwise.core.recorder import SIGNAL, Recorder, locate, score
from haltwise.core.scope import Scope
from haltwise.utils import display
from haltwise.utils.errors import InputError, check_type, error_context
from haltwise.utils.result import data_frame
from haltwise.utils.storage import Json, PathLike, digest, read_tensors, write_tensors

if TYPE_CHECKING:
    from haltwise.core.policy import Policy

OWN_ANSWERS = "full depth"  # as `labels_from`, where a model's own last answers stand in for labels


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """A record of N rows by T loops. Make one with `from_arrays`, `load` or a model's `record`."""

    _columns: Mapping[str, NDArray]
    _directions: Mapping[str, Direction]
    origin: Provenance
    class_names: tuple[str, ...] | None = None
    # The user's own readouts that made its signals, since a name may be defined again. No file has them.
    _made_by: Mapping[str, Readout] = field(default_factory=dict)

    @staticmethod
    def from_arrays(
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
        work: ArrayLike | None = None,
        readouts: Sequence[Readout] = (),
        class_names: Sequence[str] | None = None,
    ) -> "Trajectories":
        """Record any framework's outputs: logits [N, T, C], hidden [N, T, D], gate_logits [N, T].

        A choice that a row lacks has logit -inf. With many positions per row, logits are [N, T, P, C],
        and labels and mask [N, P]. The other arrays are [N]: rows that are not independent share a
        group, and tokens weigh a row's cost. Difficulty may also be [N, P]. `work` [N, T] is what a row has
        cost by each loop, where that is not its depth. `readouts` are your own, from `haltwise.readout`.
        Labels are class numbers, or strings among the `class_names`, which are in the logits' order.
        """
        if logits is None or isinstance(logits, str | Path):
            raise InputError(f"logits must be an array, not {logits!r:.80}; Trajectories.load opens a file")
        fields = {"logits": logits, "hidden": hidden, "gate_logits": gate_logits, "mask": mask, "work": work}
        rows = {"labels": labels, "difficulty": difficulty, "ids": ids, "groups": groups, "tokens": tokens}
        recorder = record_arrays(fields | rows | {"class_names": class_names}, readouts)
        return from_recorder(recorder, Provenance())

    @staticmethod
    def load(path: PathLike) -> "Trajectories":
        """Open a saved record, or an `.npz` file of arrays under the names that `from_arrays` takes."""
        if Path(path).suffix.lower() in (".npy", ".pt", ".pth", ".pkl"):
            raise InputError(f"{path}: is not a record; {SAVE_ARRAYS}")
        if Path(path).suffix.lower() == ".npz":
            with error_context(path):
                return from_recorder(record_arrays(read_npz(path, ARRAY_NAMES), ()), Provenance())
        stored = read_tensors(path, "record", hint=SAVE_ARRAYS)
        with error_context(path):
            return from_tensors(*stored)

    def save(self, path: PathLike) -> None:
        if Path(path).suffix.lower() == ".npz":
            raise InputError(f"{path}: a record is saved as .safetensors, not .npz")
        write_tensors(path, "record", *to_tensors(self))

    def __len__(self) -> int:
        return len(self.predictions)

    def __repr__(self) -> str:
        accuracy = (
            f", {self.correct[:, -1].mean():.1%} right at the last" if self.labelled else ", unlabelled"
        )
        return f"<Trajectories: {len(self):,} rows, {self.loops} {self.origin.step}s{accuracy}>"

    @property
    def loops(self) -> int:
        return self.predictions.shape[1]

    @property
    def labelled(self) -> bool:
        return "labels" in self._columns

    @property
    def readouts(self) -> tuple[str, ...]:
        """The stored signals that are defined at some loop before the last, and so could stop a row."""
        allowed = self._directions if self.origin.readouts is None else self.origin.readouts
        names = (name for name in self._directions if name in allowed)
        return tuple(name for name in names if not np.isnan(self.signal(name)[:, -2:-1]).all())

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
    def work(self) -> NDArray[np.float32]:
        """[N, T]: what a row has cost by each loop, in loops. It is the depth, unless the model said."""
        depths = np.arange(1, self.loops + 1, dtype=np.float32)
        return self._columns.get("work", np.broadcast_to(depths, (len(self), self.loops)))

    @property
    def position_depths(self) -> NDArray[np.int64] | None:
        """[N, P]: where each position was frozen, if they stopped apart."""
        return self._columns.get("position_depths")

    @property
    def position_difficulty(self) -> NDArray[np.float64] | None:
        return self._columns.get("position_difficulty")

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

    def signal(self, readout: str | Readout) -> NDArray[np.float32]:
        """[N, T]; NaN at the loops where the signal is not defined."""
        readout = find(readout) if readout == FIXED.name else resolve(self, readout)
        return self._columns[SIGNAL + readout.name] if self._holds(readout) else self._replay(readout)

    def stops(self, readout: str | Readout) -> Direction:
        """On which side of a threshold this readout stops a row."""
        readout = find(readout) if readout == FIXED.name else resolve(self, readout)
        return self._directions[readout.name] if self._holds(readout) else readout.stops

    def with_signals(self, readouts: Sequence[Readout]) -> Self:
        """This record with more signals, computed from the logits or hidden states that it keeps."""
        check_readouts(readouts)
        columns = dict(self._columns)
        for readout in readouts:
            # A file knows a signal by its name alone, so one is computed again wherever it can be.
            can_replay = len(self._columns.get(readout.reads, ())) == len(self)
            columns[SIGNAL + readout.name] = self._replay(readout) if can_replay else self.signal(readout)
        return replace(
            self,
            _columns=columns,
            _directions={**self._directions, **{readout.name: readout.stops for readout in readouts}},
            _made_by={**self._made_by, **{readout.name: readout for readout in readouts}},
        )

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
            indices, sampled = locate(rows, self.hidden_rows)
            if sampled.any():
                columns |= {"hidden": self.hidden[indices[sampled]], "hidden_rows": np.flatnonzero(sampled)}
        return replace(self, _columns=columns)

    def show(self, row: int, *, policy: "Policy | None" = None, shape: tuple[int, int] | None = None) -> None:
        """Display one row loop by loop, in a terminal or a notebook: its answer, confidence and exit.

        The exit is the `policy`'s; without one, the loop from which the answer stays final is marked. Many
        positions are drawn as a grid of this `shape`, which is by default square if their number allows it.
        """
        display.current().show_row(self, row, policy, shape)

    def to_pandas(self) -> Any:
        """A DataFrame with a line for each row and loop: the answer, whether it is right, and the signals."""
        answers = {"label": self._columns.get("labels"), "answer": self.predictions}
        columns: Json = {"row": np.arange(len(self)), "id": self.ids, "difficulty": self.difficulty}
        columns["loop"] = np.tile(np.arange(1, self.loops + 1), (len(self), 1))
        if self.predictions.ndim == 2:
            names = np.array(self.class_names, object) if self.class_names else None
            columns |= {
                key: each if names is None or each is None else names[each] for key, each in answers.items()
            }
        columns |= {name: self._columns.get(name) for name in ("correct", "loss", "work")}
        columns |= {name: self.signal(name) for name in self._directions}
        return data_frame(
            {
                name: values.repeat(self.loops) if values.ndim == 1 else values.ravel()
                for name, values in columns.items()
                if values is not None
            }
        )

    def _holds(self, readout: Readout) -> bool:
        is_another = self._made_by.get(readout.name, readout) is not readout
        return readout.name in self._directions and readout.family != "fitted" and not is_another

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
        if readout.at_last_loop is not None:
            signal[:, -1] = readout.at_last_loop
        return signal


def load_for_analysis(path: PathLike) -> Trajectories:
    """The record in a file that the user named. An .npz file whose axes are plainly swapped is refused."""
    record = Trajectories.load(path)
    if Path(path).suffix.lower() == ".npz":
        with error_context(path):
            refuse_loops_first(len(record), record.loops, labelled=record.labelled)
    return record


def check_is_record(record: object, role: str) -> None:
    check_type(
        f"the {role}", record, Trajectories, "make one with Trajectories.load or Trajectories.from_arrays"
    )


def resolve(record: Trajectories, readout: str | Readout | None) -> Readout:
    """A readout, from its name or itself. None is fixed depth. A stored signal needs none of its code."""
    if isinstance(readout, Readout):
        return readout
    if readout is None or readout == FIXED.name:
        return FIXED
    if readout in record._made_by:
        return record._made_by[readout]
    if readout in record._directions and readout not in READOUTS:
        # A record does not say what the signal reads, so it is charged for reading the logits.
        return Readout(readout, "logits", record._directions[readout], no_signal)
    return find(readout)


def stored_signals(record: Trajectories) -> list[str]:
    """The names of all the record's signals, with those that could never stop a row."""
    return list(record._directions)


def columns_of(record: Trajectories) -> Mapping[str, NDArray]:
    """The record's arrays, under the names that they have in its file."""
    return record._columns


def untrained_rows(record: Trajectories) -> NDArray[np.int64]:
    """The rows that are not known to have trained the model."""
    return np.flatnonzero(~record._columns.get("trained_on", np.zeros(len(record), bool)))


def counted_positions(record: Trajectories) -> NDArray[np.bool_]:
    """[N, P], or [N] where a row has one answer: the mask, or all true if there is none."""
    return np.ones(record.predictions[:, 0].shape, bool) if record.mask is None else record.mask


def mean_work(record: Trajectories) -> NDArray[np.float64]:
    """[T]: the work of each fixed depth."""
    return record.work.mean(0, dtype=np.float64)


def rows_fingerprint(record: Trajectories) -> str:
    """A hash of which rows these are, which is the same for every model that records them."""
    names = [name for name in ("ids", "groups", "labels") if name in record._columns]
    return digest(*(np.ascontiguousarray(record._columns[name]) for name in names))


def scope_of(record: Trajectories) -> Scope:
    return Scope.of(record.origin, loops=record.loops)


def without(record: Trajectories, *names: str) -> Trajectories:
    """The record without some optional columns, so that `take` does not read and copy them."""
    dropped = {*names, "hidden_rows"} if "hidden" in names else set(names)
    return replace(
        record, _columns={name: each for name, each in record._columns.items() if name not in dropped}
    )


def self_labelled(record: Trajectories) -> Trajectories:
    """The record with its answers at full depth as its labels, so that accuracy becomes agreement."""
    return labelled_by(record, record.predictions[:, -1], OWN_ANSWERS)


def labelled_by(record: Trajectories, answers: NDArray, source: str | None) -> Trajectories:
    """The record with a model's answers as its labels. `source` is that model's fingerprint."""
    if record.logits is None:
        raise InputError("a record without labels must keep its logits")
    labels = torch.from_numpy(answers.astype(np.int64))
    mask = None if record.mask is None else torch.from_numpy(record.mask)
    loops = (torch.from_numpy(record.logits[:, loop].copy()) for loop in range(record.loops))
    scored = [dict(score(logits, logits.argmax(-1), labels, mask)) for logits in loops]
    added = {name: torch.stack([each[name] for each in scored], 1).numpy() for name in ("loss", "correct")}
    added["labels"] = labels.numpy()
    origin = record.origin.model_copy(update={"labels_from": source})
    return replace(record, _columns={**record._columns, **added}, origin=origin)


def concatenate(parts: Sequence[Trajectories]) -> Trajectories:
    """The rows of several records of one model, in order, without their hidden states."""
    names = [name for name in parts[0]._columns if not name.startswith(("hidden", "trained_on"))]
    columns = {name: np.concatenate([part._columns[name] for part in parts]) for name in names}
    return replace(parts[0], _columns=columns)


def from_recorder(recorder: Recorder, origin: Provenance) -> Trajectories:
    made_by = {readout.name: readout for readout in recorder.extra_readouts}
    return Trajectories(recorder.columns, recorder.directions, origin, recorder.class_names, made_by)


def from_tensors(tensors: Mapping[str, Tensor], stored: Json) -> Trajectories:
    """The record that a file's tensors and header hold."""
    header = Header.parse(stored)
    return Trajectories(check_columns(tensors, header), header.signals, header.origin, header.class_names)


def to_tensors(record: Trajectories) -> tuple[dict[str, Tensor], Json, Json]:
    """What a record's file holds: its tensors, its header, and the optional part of its header."""
    header = {"signals": dict(record._directions), "origin": record.origin.model_dump()}
    tensors = {name: torch.from_numpy(column) for name, column in record._columns.items()}
    return tensors, header, {"class_names": record.class_names} if record.class_names else {}
