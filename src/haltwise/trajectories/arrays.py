"""Other frameworks' arrays: check them, then record them as a live model would be."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.errors import InputError, unknown
from haltwise.readouts import Observation, Readout
from haltwise.storage import PathLike
from haltwise.trajectories.recorder import Recorder
from haltwise.trajectories.slips import (
    check_choices_are_last,
    check_lacking_choices,
    check_shapes,
    warn_of_slips,
)

ARRAY_NAMES = ("logits", "labels", "hidden", "gate_logits", "difficulty", "mask", "ids", "groups", "tokens")

SAVE_ARRAYS = "save arrays with np.savez(path, logits=..., labels=...)"
_SAMPLED_ROWS = 100
_CHUNK_VALUES = 2**19  # small enough for the temporaries of all signals to stay in the cache


def record_arrays(given: Mapping[str, Any], readouts: Sequence[Readout]) -> Recorder:
    arrays = {name: as_array(name, values) for name, values in given.items() if values is not None}
    check_shapes(arrays)
    check_choices_are_last(arrays)
    count = len(arrays["logits"])
    recorder = Recorder(describe_rows(count, arrays), readouts=readouts, hidden_bytes=np.inf)
    labels = whole_numbers("labels", arrays["labels"]) if "labels" in arrays else None
    for rows in chunks(count, arrays):
        check_lacking_choices(arrays, rows)
        recorder.add(
            rows, observations(arrays, rows), None if labels is None else torch.from_numpy(labels[rows])
        )
    warn_of_slips(arrays, observations(arrays, next(chunks(count, arrays))[:_SAMPLED_ROWS]))
    return recorder


def chunks(count: int, arrays: Mapping[str, NDArray]) -> Iterator[NDArray[np.int64]]:
    widest = max(arrays[name][0, 0].size for name in ("logits", "hidden", "gate_logits") if name in arrays)
    step = max(1, _CHUNK_VALUES // max(widest, 16))
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


def observations(arrays: Mapping[str, NDArray], rows: NDArray[np.int64]) -> Iterator[Observation]:
    """These consecutive rows of arrays [N, T, ...], a loop at a time."""
    fields = {name: arrays[name] for name in ("logits", "hidden", "gate_logits") if name in arrays}
    span = slice(rows[0], rows[-1] + 1)
    mask = {"mask": torch.from_numpy(arrays["mask"][rows].astype(bool))} if "mask" in arrays else {}
    for loop in range(next(iter(fields.values())).shape[1]):
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes inf, and is refused as that
            values = {
                name: np.array(array[span, loop], np.float32, order="C") for name, array in fields.items()
            }
        yield {name: torch.from_numpy(array) for name, array in values.items()} | mask


def check_kept(arrays: Mapping[str, NDArray], name: str, rows: NDArray[np.int64]) -> None:
    """A stored record's large columns are read lazily, so they are checked where they are first used."""
    values = arrays[name][rows]
    bad = ~np.isfinite(values) if name == "hidden" else np.isnan(values)
    if not bad.any():
        return
    if "mask" in arrays and bad.ndim == 4 - (name == "gate_logits"):
        bad.swapaxes(1, 2)[~arrays["mask"][rows]] = False
    if bad.any():
        raise InputError(f"the column {name!r} has a NaN or inf; the record is damaged, so make it again")


def describe_rows(count: int, given: Mapping[str, Any]) -> dict[str, NDArray]:
    """The columns that say what each row is: ids, groups, tokens and, if given, difficulty."""
    arrays = {
        name: as_array(name, given[name])
        for name in ("ids", "groups", "tokens", "difficulty")
        if given.get(name) is not None
    }
    for name, array in arrays.items():
        if array.shape != (count,):
            raise InputError(f"{name} must have shape [{count}], one for each row, not {list(array.shape)}")
    columns = {
        name: as_ids(arrays[name]) if name in arrays else np.arange(count) for name in ("ids", "groups")
    }
    columns["tokens"] = whole_numbers("tokens", arrays.get("tokens", np.ones(count, np.int64)))
    if (columns["tokens"] < 1).any():
        raise InputError("tokens must be at least 1 for every row")
    if "difficulty" in arrays:
        columns["difficulty"] = arrays["difficulty"].astype(np.float64)
        if not np.isfinite(columns["difficulty"]).all():
            raise InputError("difficulty has a NaN or inf")
    return columns


def as_array(name: str, values: Any) -> NDArray:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    elif isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = [as_array(name, row) for row in values]
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length; pad lacking choices with -inf") from None
    if name not in ("ids", "groups") and not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InputError(f"{name} must hold numbers, not {array.dtype}")
    return array


def as_ids(values: Any) -> NDArray[np.int64]:
    """Integers stay as they are; anything else becomes a hash of its text."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return values.astype(np.int64)
    hashes = (hashlib.blake2b(str(value).encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(b"".join(hashes), "<i8").copy()


def whole_numbers(name: str, array: NDArray) -> NDArray[np.int64]:
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise InputError(f"{name} must be whole numbers, without NaN")
    return array.astype(np.int64)


def read_npz(path: PathLike) -> dict[str, NDArray]:
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as stored:  # type: ignore[arg-type]
            for name in stored.files:
                if name not in ARRAY_NAMES:
                    raise unknown("array", name, ARRAY_NAMES)
            arrays = dict(stored)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError("no such file") from None
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise InputError(
                "holds a pickled object, which haltwise never loads; save plain arrays"
            ) from None
        raise InputError(f"truncated, or not an .npz file ({error})") from None
    if "logits" not in arrays:
        raise InputError(f"has no array named logits; {SAVE_ARRAYS}")
    return arrays
