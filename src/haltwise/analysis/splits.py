"""Which records and rows may be used together: nothing is fitted, tuned and tested on the same rows."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import chdtrc

from haltwise.core.labels import name_answer
from haltwise.core.readouts import FIXED, FittedGate, Readout, find
from haltwise.core.trajectories import Trajectories, check_is_record, scope_of, stored_signals, without
from haltwise.utils.errors import InputError, check_list, log

Names = tuple[str, ...] | None

# Independent draws from a small task do repeat an example at the same place now and then.
COINCIDENCE = 0.02
SAME_RECORD = 0.9
FEW_ROWS = 10
# Class shares differ clearly under this p-value, if this fraction of the rows would have to change class.
SURELY = 0.001
MOVED = 0.05


def check_rate(name: str, value: float, *, zero: bool = False, one: bool = False) -> None:
    if not isinstance(value, Real) or not (0 < value < 1 or (zero and value == 0) or (one and value == 1)):
        example = "0.95 for 95%" if name.endswith(("confidence", "target")) else "0.05 for 5%"
        raise InputError(f"{name} must be a fraction between 0 and 1, such as {example}, not {value!r}")


def check_gates(gates: Sequence[FittedGate]) -> None:
    check_list("gates", gates, FittedGate, "haltwise.fit_gate makes one")


def check_record(record: Trajectories, role: str, *, labels: bool = True, exits: bool = True) -> None:
    check_is_record(record, role)
    if not len(record):
        raise InputError(f"the {role} has no rows")
    if exits and record.loops < 2:
        raise InputError(f"the {role} has one loop, so there is no earlier loop to exit at; record 2 or more")
    if labels and not record.labelled:
        raise InputError(f"the {role} has no labels, and accuracy needs them; calibrate and audit do not")


def check_split(val: Trajectories, test: Trajectories, *, exits: bool = True) -> None:
    """Check that these are two labelled records of one model on different examples."""
    check_record(val, "validation record", exits=exits)
    check_record(test, "test record", exits=exits)
    if val.loops != test.loops:
        raise InputError(
            f"the validation record has {val.loops} loops and the test record {test.loops}; "
            "record both alike, with rows on the first axis and loops on the second"
        )
    # Records in two dtypes show what a threshold from one does in the other.
    unlike = [str(each) for each in scope_of(test).differences(scope_of(val)) if each.field != "dtype"]
    if unlike:
        raise InputError(f"the test record has {' and '.join(unlike)} as the validation record has")
    _check_apart(val, test)
    if shift := class_shift(val, test):
        log.warning(shift)


def paired_answers(record: Trajectories, other: Trajectories, role: str) -> NDArray:
    """Another model's answers at full depth to the same examples, as this record numbers its classes."""

    def refuse(what: str) -> InputError:
        return InputError(
            f"the reference's record has other {what} than the {role} record; a paired comparison needs both "
            "models recorded on the same examples in the same order"
        )

    if not np.array_equal(record.ids, other.ids):
        raise refuse("ids")
    if record.predictions.shape[2:] != other.predictions.shape[2:]:
        raise refuse("answers")
    numbers = class_numbers(record.class_names, other.class_names)
    if numbers is None:
        raise refuse("classes")
    if record.labelled and other.labelled:
        counted = ... if record.mask is None else record.mask
        if not np.array_equal(record.labels[counted], numbers(other.labels[counted])):
            raise refuse("labels")
    return numbers(other.predictions[:, -1])


def class_numbers(ours: Names, theirs: Names) -> Callable[[NDArray], NDArray] | None:
    """What turns their class numbers into ours: by name, or by place where either side has no real names."""
    if not ours or not theirs:
        return np.asarray
    if set(ours) == set(theirs):
        return np.array([ours.index(name) for name in theirs]).take
    unnamed = tuple(f"LABEL_{number}" for number in range(len(ours)))
    return np.asarray if len(ours) == len(theirs) and unnamed in (ours, theirs) else None


def class_shift(val: Trajectories, test: Trajectories) -> str | None:
    """A sentence, if the two records' classes have clearly different shares."""
    if val.labels.ndim > 1 or test.labels.ndim > 1 or val.origin.unit == "token":
        return None
    classes, of_row = np.unique(np.r_[val.labels, test.labels], return_inverse=True)
    counts = [np.bincount(part) for part in np.split(of_row, [len(val)])]
    shift = largest_shift(counts[0], counts[1], [len(np.unique(record.groups)) for record in (val, test)])
    if shift is None:
        return None
    return (
        "validation and test rows differ in their class shares "
        f"({name_answer(classes[shift.place], val.class_names)} is {shift.before:.1%} of one and "
        f"{shift.after:.1%} of the other), and a certificate covers only data drawn like the validation rows"
    )


class Shift(NamedTuple):
    """The two shares of the count that moved most."""

    place: int
    before: float
    after: float


def largest_shift(before: ArrayLike, after: ArrayLike, units: Sequence[int]) -> Shift | None:
    """None unless two lists of counts clearly have different shares.

    It is Pearson's test, with each side's `units` in place of its rows, since a group's rows may be alike.
    """
    counts = np.array([*zip_longest(np.asarray(before), np.asarray(after), fillvalue=0)]).T
    ours, theirs = counts / counts.sum(1, keepdims=True)
    pooled = np.average([ours, theirs], 0, units)
    excess = (ours - theirs) ** 2 / pooled.clip(min=1e-12)
    p_value = chdtrc(np.count_nonzero(pooled) - 1, excess.sum() / (1 / units[0] + 1 / units[1]))
    if not p_value < SURELY or np.abs(ours - theirs).sum() / 2 < MOVED:
        return None
    most = int(excess.argmax())
    return Shift(most, ours[most], theirs[most])


def ensure_signals(record: Trajectories, readouts: Sequence[str | Readout]) -> Trajectories:
    """The record with these readouts' signals stored, or the reason why it cannot give one."""
    lacking = [each for each in readouts if each not in (FIXED.name, *stored_signals(record))]
    return record.with_signals([find(each) if isinstance(each, str) else each for each in lacking])


def row_keys(record: Trajectories) -> NDArray[np.uint32]:
    """[N]: a key that recognises a row in any part of its record. Ids may only count from 0."""
    return (_with_ids(_content_keys(record), record) >> np.uint64(32)).astype(np.uint32)


def rows_for_validation(val: Trajectories, gates: Sequence[FittedGate]) -> NDArray[np.int64]:
    """The rows on which fitted gates may be tuned: with hidden states, and in no group that fitted one."""
    if not gates:
        return np.arange(len(val))
    kept = _hidden_rows(val, gates, "validation")
    seen = np.isin(row_keys(val), np.concatenate([gate.fitted_on for gate in gates]))
    rows = kept[~np.isin(val.groups[kept], val.groups[seen])]
    if not len(rows):
        raise InputError(
            f"{', '.join(gate.name for gate in gates)} was fitted on all of the validation record, which "
            "leaves no rows to tune on; fit it on another record, or on a smaller share of this one"
        )
    return rows


def rows_for_test(test: Trajectories, gates: Sequence[FittedGate]) -> NDArray[np.int64]:
    """The rows on which fitted gates can be judged. A gate that was fitted on them is refused."""
    if not gates:
        return np.arange(len(test))
    keys = row_keys(test)
    for gate in gates:
        seen = np.count_nonzero(np.isin(keys, gate.fitted_on))
        if seen > COINCIDENCE * min(len(test), len(gate.fitted_on)):
            raise InputError(
                f"{gate.name} was fitted on {seen:,} of the rows that would judge it; fit it on other rows"
            )
    return _hidden_rows(test, gates, "test")


def subset(record: Trajectories, rows: NDArray, *, hidden: bool = True) -> Trajectories:
    """A record of these ascending rows, without the large columns that analysis does not read."""
    if rows.dtype != bool and len(rows) == len(record):
        return record
    return without(record, "logits", "choice_sums", *() if hidden else ("hidden",)).take(rows)


def _check_apart(val: Trajectories, test: Trajectories) -> None:
    """Refuse a copy in any order, or a record nearly all taken from the other. Less gets a warning."""
    contents = (_content_keys(val), _content_keys(test))
    fewer = min(len(val), len(test))
    keys = np.concatenate([_with_ids(contents[0], val), _with_ids(contents[1], test)])
    shared = _repeats(keys)
    if np.array_equal(np.sort(contents[0]), np.sort(contents[1])) or shared > SAME_RECORD * fewer:
        raise InputError(
            "the validation and the test record hold the same rows, so thresholds would be judged on "
            "the examples that chose them; give two different splits, or divide one with record.take"
        )
    by_chance = max(COINCIDENCE * fewer, FEW_ROWS)
    if shared > by_chance:  # a row that has a twin in its own record may as well have one in the other
        shared = _repeats(keys[np.concatenate([*map(_without_twins, contents)])])
    if shared > by_chance:
        log.warning(f"{shared:,} test rows are validation rows too, which flatters every threshold")


def _repeats(keys: NDArray[np.uint64]) -> int:
    return int(np.count_nonzero(np.diff(np.sort(keys)) == 0))


def _without_twins(keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[kinds] == 1


def _hidden_rows(record: Trajectories, gates: Sequence[FittedGate], role: str) -> NDArray[np.int64]:
    names = [gate.name for gate in gates]
    if len(set(names)) < len(names):
        raise InputError(f"fitted gates need different names, not {', '.join(names)}; give fit_gate a name")
    if record.hidden is None:
        raise InputError(f"{names[0]} reads hidden states, which the {role} record lacks")
    return record.hidden_rows


def _content_keys(record: Trajectories) -> NDArray[np.uint64]:
    # Only the signals' leading bits count, so that rounding in a second recording seldom hides a row.
    signals = [
        record.signal(name)[:, -2:] for name in ("entropy", "hidden_l2") if name in stored_signals(record)
    ]
    columns = [record.predictions.reshape(len(record), -1), *(s.view(np.uint32) >> 12 for s in signals)]
    return _hash(np.concatenate(columns, 1))


def _with_ids(keys: NDArray[np.uint64], record: Trajectories) -> NDArray[np.uint64]:
    return _hash(np.stack([keys.view(np.int64), record.ids, record.groups], 1))


def _hash(table: NDArray[np.int64]) -> NDArray[np.uint64]:
    """[N, K] to [N], by multiplying with fixed random numbers modulo 2^64."""
    return table.view(np.uint64) @ (np.random.PCG64(0).random_raw(table.shape[1]) | np.uint64(1))
