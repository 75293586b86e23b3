"""Labels, which may be given as numbers or as strings, and the names of their classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.utils.errors import InputError, log, unknown

NOT_COUNTED = "·"  # shown at a position that the mask leaves out
PLACEHOLDERS = (-1, -100)  # what data sets and training code give where there is no label


@dataclass(frozen=True)
class Labels:
    """Each row's class number, if there are labels, and the classes' names, if they have any."""

    numbers: NDArray[np.int64] | None = None  # [N], or [N, P] with many positions
    class_names: tuple[str, ...] | None = None
    by_name: bool = False  # whether the labels were given as names

    @classmethod
    def read(cls, labels: Any, class_names: Sequence[str] | None = None) -> Self:
        """From numbers, or from strings: class names, or a row's names for all its positions in one string.

        Digits are class numbers, unless a class has such a name. Without `class_names`, other strings are
        taken to be the classes in sorted order.
        """
        names = check_class_names(class_names)
        if labels is None:
            return cls(None, names)
        values = to_numpy("labels", labels)
        if not (values.size and values.dtype.kind in "UOT" and all(isinstance(v, str) for v in values.flat)):
            return cls(whole_numbers("labels", values), names)
        texts = values.astype(str)
        distinct = np.unique(texts).tolist()
        # Beside other labels, "-1" may be one of the classes that no names were given for.
        absent = {text: int(text) for text in map(str, PLACEHOLDERS) if text not in (names or ())}
        if names is None and not absent.keys() >= set(distinct):
            del absent["-1"]
        distinct = [text for text in distinct if text not in absent]
        if all(map(_is_number, distinct)) and not any(map(_is_number, names or ())):
            return cls(texts.astype(np.int64), names)
        if names is None:
            names = check_class_names(distinct)
            log.warning(
                f"no class names were given, so the logits are taken to be in the labels' sorted order "
                f"({', '.join(distinct):.80}); give class_names if they are not"
            )
        assert names
        if texts.ndim == 1 and distinct and not set(distinct) & set(names):
            texts = _split_positions(texts, names)
        present, which = np.unique(texts, return_inverse=True)
        number_of = absent | {name: number for number, name in enumerate(names)}
        for label in present.tolist():
            if label not in number_of:
                raise unknown("label", label[:80], names if len(names) <= 100 else [*names[:100], "…"])
        numbers = np.array([number_of[label] for label in present.tolist()], np.int64)
        return cls(numbers[which].reshape(texts.shape), names, by_name=True)

    def counted(self, mask: Any) -> tuple[Self, Any]:
        """These labels, or none if all are placeholders; and `mask` without the positions that have one."""
        if self.numbers is None or not (absent := np.isin(self.numbers, PLACEHOLDERS)).any():
            return self, mask
        if absent.all():
            return replace(self, numbers=None), mask
        if absent.ndim == 1:
            raise InputError(
                f"row {absent.argmax()} has the label {self.numbers[absent][0]}, which means that it has "
                f"none, but other rows have labels; leave such rows out, or give no labels. Classes count "
                f"from 0"
            )
        if mask is None:
            return self, ~absent
        fits = (mask := as_numbers("mask", mask)).shape == absent.shape  # else it is refused later
        return self, np.where(absent, False, mask) if fits else mask

    def take(self, rows: NDArray[np.int64]) -> Self:
        return self if self.numbers is None else replace(self, numbers=self.numbers[rows])

    def names_for(self, classes: int) -> tuple[str, ...] | None:
        """The class names, once the logits have shown how many classes there are."""
        if self.class_names is not None and len(self.class_names) != classes:
            raise InputError(
                f"there are {len(self.class_names)} class names, but the logits have {classes} classes; give "
                "class_names, with a name for each class in the logits' order"
            )
        return self.class_names


def check_class_names(names: Any) -> tuple[str, ...] | None:
    """Class names as a tuple of different strings. A single string gives one name for each character."""
    if names is None:
        return None
    listed = tuple(map(str, names)) if np.iterable(names) and not isinstance(names, dict | set) else ()
    if not listed or len(set(listed)) < len(listed):
        raise InputError(f"class_names must list different names, in the logits' order, not {names!r:.80}")
    return listed


def name_answer(answer: Any, names: Sequence[str] | None, mask: NDArray[np.bool_] | None = None) -> str:
    """A class number, or one for each position, as text."""
    cells = name_positions(np.atleast_1d(answer), names, mask)
    return ("" if names and all(len(name) == 1 for name in names) else " ").join(cells)


def name_positions(answer: NDArray, names: Sequence[str] | None, mask: NDArray[np.bool_] | None) -> list[str]:
    counted = np.ones(len(answer), bool) if mask is None else mask
    return [
        (names[number] if names else str(number)) if counts else NOT_COUNTED
        for number, counts in zip(answer.tolist(), counted, strict=True)
    ]


def positions_of(label: str) -> list[str]:
    """The classes in a label with many positions: between spaces, or else one for each character."""
    return label.split() if " " in label else list(label)


def to_numpy(name: str, values: Any) -> NDArray:
    """Any framework's array, or nested lists, as a NumPy array."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    elif isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = [to_numpy(name, row) for row in values]
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length; pad lacking choices with -inf") from None


def as_numbers(name: str, values: Any) -> NDArray:
    array = to_numpy(name, values)
    array = to_numpy(name, array.tolist()) if array.dtype == object else array  # as pandas often has them
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InputError(f"{name} must hold numbers, not {array.dtype}")
    return array


def whole_numbers(name: str, values: Any) -> NDArray[np.int64]:
    array = as_numbers(name, values)
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise InputError(f"{name} must be whole numbers, without NaN")
    return array.astype(np.int64)


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _split_positions(texts: NDArray, names: Sequence[str]) -> NDArray:
    """[N] to [N, P], at spaces or else between characters, where that gives names. Otherwise, as it is."""
    rows = [positions_of(text) for text in texts.tolist()]
    if not set(rows[0]) <= set(names):
        return texts
    for row, cells in enumerate(rows):
        if len(cells) != len(rows[0]):
            raise InputError(
                f"the label {str(texts[row])!r:.100} has {len(cells)} positions, but the first has "
                f"{len(rows[0])}"
            )
    return np.array(rows)
