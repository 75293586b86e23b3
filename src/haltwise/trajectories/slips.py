"""The slips that people make with arrays. What is surely wrong is refused, and what may be gets a notice."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from haltwise.errors import InputError, log
from haltwise.readouts import Observation
from haltwise.trajectories.recorder import are_probabilities

SAMPLED_ROWS = 2000
MANY_LOOPS = 16


def check_shapes(arrays: Mapping[str, NDArray]) -> None:
    logits = arrays["logits"]
    if logits.ndim not in (3, 4) or 0 in logits.shape:
        raise InputError(
            f"logits must be [rows, loops, choices] or [rows, loops, positions, choices], not "
            f"{list(logits.shape)}; for a binary head with one logit z, give [0, z]"
        )
    count, loops, *positions, _ = logits.shape
    width = arrays["hidden"].shape[-1:] if "hidden" in arrays else ()
    allowed = {
        "labels": {(count, *positions)},
        "mask": {(count, *positions)},
        "hidden": {(count, loops, *width), (count, loops, *positions, *width)},
        "gate_logits": {(count, loops), (count, loops, *positions)},
    }
    if "mask" in arrays and not positions:
        raise InputError("mask needs logits with positions: [rows, loops, positions, choices]")
    for name, shapes in allowed.items():
        if name in arrays and (arrays[name].shape not in shapes or not arrays[name].size):
            expected = " or ".join(str(list(shape)) for shape in sorted(shapes, key=len))
            raise InputError(
                f"{name} has shape {list(arrays[name].shape)}, but logits {list(logits.shape)} need "
                f"{expected}; {_likely_cause(name, arrays[name].shape, shapes, logits.shape[-1])}"
            )
    if "mask" in arrays and not np.isin(arrays["mask"], (0, 1)).all():
        raise InputError("mask must be true or 1 where a position counts, and false or 0 elsewhere")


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
    """Labels fit [rows, choices, loops] too. Read so, the answers are then far better than chance allows."""
    if "labels" not in arrays or arrays["logits"].ndim != 3 or arrays.keys() & {"hidden", "gate_logits"}:
        return
    sample = slice(None, None, 1 + len(arrays["labels"]) // SAMPLED_ROWS)
    logits, labels = arrays["logits"][sample], arrays["labels"][sample, None]
    given, swapped = ((logits.argmax(axis) == labels).mean(0).max() for axis in (2, 1))
    commonest = np.unique(labels, return_counts=True)[1].max() / len(labels)
    if swapped > max(given, commonest) + 0.1 + 2 / len(labels) ** 0.5:
        raise InputError(
            f"the logits' last two axes seem swapped: {given:.0%} of the answers are right as they are, and "
            f"{swapped:.0%} the other way; give [rows, loops, choices]"
        )


def refuse_loops_first(count: int, loops: int, *, labelled: bool) -> None:
    """For arrays that go straight to analysis. A program may have reason to keep a few long trajectories."""
    if not labelled and loops > MANY_LOOPS * max(count, 4):
        raise InputError(
            f"has {count} rows of {loops:,} loops, so its axes seem swapped; rows come first, then loops. "
            "If it is right, load it in Python and save it as a record"
        )


def warn_of_slips(arrays: Mapping[str, NDArray], sample: Iterable[Observation]) -> None:
    """`sample` has some of the rows, a loop at a time."""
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


def _likely_cause(name: str, shape: tuple[int, ...], allowed: set[tuple[int, ...]], choices: int) -> str:
    if shape[-1:] == (1,) and shape[:-1] in allowed:
        return "drop its last axis, of size 1"
    if name == "labels" and shape[-1:] == (choices,) and shape[:-1] in allowed:
        return "give each label as a number, not one-hot"
    return "are the axes swapped? Rows come first, then loops"
