"""Records from other frameworks' arrays, which are validated and then recorded as a live model would be.

What is surely wrong is refused, and what may be wrong gets a warning.
"""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.core.labels import Labels, as_numbers, to_numpy, whole_numbers
from haltwise.core.readouts import Observation, Readout
from haltwise.core.recorder import Recorder, are_probabilities
from haltwise.core.shapes import check_shapes
from haltwise.utils.errors import InputError, log, unknown
from haltwise.utils.storage import PathLike

ARRAY_NAMES = (
    *("logits", "labels", "hidden", "gate_logits", "difficulty", "mask"),
    *("ids", "groups", "tokens", "work", "class_names"),
)
BY_LOOP = ("logits", "hidden", "gate_logits", "work")
SAVE_ARRAYS = "save arrays with np.savez(path, logits=..., labels=...)"
MANY_LOOPS = 16
SAMPLED_ROWS = 2000
_ROWS_TESTED_FOR_SOFTMAX = 100
_CHUNK_VALUES = 2**19  # small enough for the temporaries of all signals to stay in the cache


def record_arrays(given: Mapping[str, Any], readouts: Sequence[Readout]) -> Recorder:
    """Record arrays that have the names in `ARRAY_NAMES`."""
    if given.get("logits") is None:
        raise InputError(f"has no array named logits; {SAVE_ARRAYS}")
    labels = Labels.read(given.get("labels"), given.get("class_names"))
    fields = {name: given.get(name) for name in (*BY_LOOP, "mask")}
    fields["labels"] = labels.numbers
    arrays = {name: as_numbers(name, values) for name, values in fields.items() if values is not None}
    check_shapes({name: array.shape for name, array in arrays.items()})
    if "mask" in arrays and not np.isin(arrays["mask"], (0, 1)).all():
        raise InputError("mask must be true or 1 where a position counts, and false or 0 elsewhere")
    labels, mask = labels.counted(arrays.get("mask"))
    arrays = {
        name: each
        for name, each in (arrays | {"labels": labels.numbers, "mask": mask}).items()
        if each is not None
    }
    check_choices_are_last(arrays)
    count = len(arrays["logits"])
    recorder = Recorder(describe_rows(count, given, mask), labels, readouts=readouts, hidden_bytes=np.inf)
    for rows in chunks(count, arrays):
        check_lacking_choices(arrays, rows)
        recorder.add(rows, observations(arrays, rows))
    warn_of_mistakes(arrays, observations(arrays, next(chunks(count, arrays))[:_ROWS_TESTED_FOR_SOFTMAX]))
    return recorder


def chunks(count: int, arrays: Mapping[str, NDArray]) -> Iterator[NDArray[np.int64]]:
    widest = max(arrays[name][0, 0].size for name in ("logits", "hidden", "gate_logits") if name in arrays)
    step = max(1, _CHUNK_VALUES // max(widest, 16))
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


def observations(arrays: Mapping[str, NDArray], rows: NDArray[np.int64]) -> Iterator[Observation]:
    """These consecutive rows of arrays [N, T, ...], a loop at a time."""
    fields = {name: arrays[name] for name in BY_LOOP if name in arrays}
    span = slice(rows[0], rows[-1] + 1)
    mask = {"mask": torch.from_numpy(arrays["mask"][rows].astype(bool))} if "mask" in arrays else {}
    for loop in range(next(iter(fields.values())).shape[1]):
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes inf, and is refused as that
            values = {
                name: np.array(array[span, loop], np.float32, order="C") for name, array in fields.items()
            }
        yield {name: torch.from_numpy(array) for name, array in values.items()} | mask


def check_kept(arrays: Mapping[str, NDArray], name: str, rows: NDArray[np.int64]) -> None:
    """Check some rows of a large column. A stored record reads those lazily, so loading cannot do it."""
    values = arrays[name][rows]
    bad = ~np.isfinite(values) if name == "hidden" else np.isnan(values)
    if not bad.any():
        return
    if "mask" in arrays and bad.ndim == 4 - (name == "gate_logits"):
        bad.swapaxes(1, 2)[~arrays["mask"][rows]] = False
    if bad.any():
        raise InputError(f"the column {name!r} has a NaN or inf; the record is damaged, so make it again")


def describe_rows(count: int, given: Mapping[str, Any], mask: Any = None) -> dict[str, NDArray]:
    """The columns that say what each row is: ids, groups, tokens and, if given, difficulty.

    With a difficulty for each position, a row's is that of its hardest one that the `mask` keeps.
    """
    arrays = {
        name: (to_numpy if name in ("ids", "groups") else as_numbers)(name, given[name])
        for name in ("ids", "groups", "tokens", "difficulty")
        if given.get(name) is not None
    }
    of_positions = {}
    if "difficulty" in arrays and (each := arrays["difficulty"].astype(np.float64)).ndim == 2:
        counted = np.asarray(mask, bool) if np.shape(mask) == each.shape else True
        of_positions["position_difficulty"] = np.where(counted, each, 0)
        arrays["difficulty"] = each.max(1, where=counted, initial=np.nanmin(each))
    check_shapes(
        {name: array.shape for name, array in arrays.items()}, fix="give one for each row", rows=count
    )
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
    return columns | of_positions


def as_ids(values: Any) -> NDArray[np.int64]:
    """Values as int64 ids. Integers stay as they are; anything else becomes a hash of its text."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return values.astype(np.int64)
    hashes = (hashlib.blake2b(str(value).encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(b"".join(hashes), "<i8").copy()


def read_npz(path: PathLike, names: Sequence[str]) -> dict[str, NDArray]:
    """The arrays in an .npz file, which may have these names. Pickled objects are refused."""
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as stored:  # type: ignore[arg-type]
            for name in stored.files:
                if name not in names:
                    raise unknown("array", name, names)
            return dict(stored)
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


def check_lacking_choices(arrays: Mapping[str, NDArray], rows: NDArray[np.int64]) -> None:
    lacking = arrays["logits"][rows] == -np.inf
    if not lacking.any():
        return
    changes = (lacking != lacking[:, :1]).any(axis=(1, -1))
    if "mask" in arrays:
        changes &= arrays["mask"][rows].astype(bool)
    if changes.any():
        raise InputError(
            f"row {rows[changes.nonzero()[0][0]]} has a logit that is -inf at some loops only; -inf "
            "marks a choice that the row lacks. Are the axes swapped?"
        )


def check_choices_are_last(arrays: Mapping[str, NDArray]) -> None:
    """Refuse logits [rows, choices, loops], which show by being far more accurate when transposed."""
    if "labels" not in arrays or arrays["logits"].ndim != 3 or arrays.keys() & {"hidden", "gate_logits"}:
        return
    sample = slice(None, None, 1 + len(arrays["labels"]) // SAMPLED_ROWS)
    logits = arrays["logits"][sample]
    labels = arrays["labels"][sample, None]
    given, swapped = ((logits.argmax(axis) == labels).mean(0).max() for axis in (2, 1))
    commonest = np.unique(labels, return_counts=True)[1].max() / len(labels)
    if swapped > max(given, commonest) + 0.1 + 2 / len(labels) ** 0.5:
        raise InputError(
            f"the logits' last two axes seem swapped: {given:.0%} of the answers are right as they are, and "
            f"{swapped:.0%} the other way; give [rows, loops, choices]"
        )


def refuse_loops_first(count: int, loops: int, *, labelled: bool) -> None:
    """Refuse a command's .npz file whose loops far outnumber its rows. In Python that is only a warning."""
    if not labelled and loops > MANY_LOOPS * max(count, 4):
        raise InputError(
            f"has {count} rows of {loops:,} loops, so its axes seem swapped; rows come first, then loops. "
            "If it is right, load it in Python and save it as a record"
        )


def warn_of_mistakes(arrays: Mapping[str, NDArray], sample: Iterable[Observation]) -> None:
    """Warn of likely mistakes in the arrays. `sample` has some of the rows, a loop at a time."""
    count, loops = arrays["logits"].shape[:2]
    if "labels" not in arrays and loops > max(count, MANY_LOOPS):
        log.warning(
            f"the logits are taken as {count:,} rows of {loops:,} loops; if loops come first, swap the axes"
        )
    gate = arrays.get("gate_logits", np.zeros(1))[:SAMPLED_ROWS]
    if 0 <= gate.min() < gate.max() <= 1:
        log.warning(
            "gate_logits all lie between 0 and 1; if they are probabilities, give the values before the "
            "sigmoid, or the gate will seem to exit at once"
        )
    if all(map(are_probabilities, sample)):
        log.warning(
            "the logits are never negative and sum to 1; if they are probabilities, give their log, "
            "or every loss and confidence will be wrong"
        )
