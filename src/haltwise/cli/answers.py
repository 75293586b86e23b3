"""The table that `haltwise predict` prints, with exactly one row for each row of its input."""

import numpy as np

from haltwise.core.labels import PLACEHOLDERS
from haltwise.inference.exits import Exits
from haltwise.inference.inputs.base import Part
from haltwise.inference.predictions import check_class_count
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json


def answer_rows(part: Part, exits: Exits, *, show_confidence: bool) -> list[Json]:
    """A row that has no input, or whose logits have a NaN, has no answer."""
    data = part.data
    _check_labels(data, exits)
    rows = []
    for row, (depth, confidence) in enumerate(
        zip(exits.work.tolist(), exits.confidence.tolist(), strict=True)
    ):
        is_sound = confidence == confidence  # NaN is unequal to itself
        mask = None if exits.mask is None else exits.mask[row]
        cells: Json = {} if data.given_ids is None else {"id": data.given_ids[row]}
        cells["input"] = data.text(row)
        cells |= data.answer_columns(row, exits.answers[row] if is_sound else None, mask)
        cells["depth"] = round(depth, 2)
        if data.labels.numbers is not None:
            cells["correct"] = _is_correct(exits.answers[row], data.labels.numbers[row], mask)
        if show_confidence:
            cells["confidence"] = round(confidence, 5) if is_sound else None
        rows.append(cells)
    return _with_empty_rows(rows, part, show_confidence)


def _with_empty_rows(rows: list[Json], part: Part, show_confidence: bool) -> list[Json]:
    ids = [] if part.data.given_ids is None else ["id"]
    columns = rows[0] if rows else [*ids, "input", "answer", "depth", *["confidence"] * show_confidence]
    for index, id_ in part.empty.items():
        rows.insert(index, dict.fromkeys(columns) | {"input": ""} | dict.fromkeys(ids, id_))
    return rows


def _is_correct(answer: np.ndarray, label: np.ndarray, mask: np.ndarray | None) -> bool | None:
    if not label.ndim:
        return None if label in PLACEHOLDERS else bool(answer == label)
    counted = ~np.isin(label, PLACEHOLDERS) & (True if mask is None else mask)
    return bool((answer == label)[counted].all()) if counted.any() else None


def _check_labels(data: Dataset, exits: Exits) -> None:
    labels = data.labels.numbers
    if data.labels.class_names:
        check_class_count(exits, data.labels.class_names)
    if labels is None:
        return
    if labels.shape != exits.answers.shape:
        raise InputError(f"each label has shape {list(labels.shape[1:])}, unlike the model's answers")
    if labels.max() >= exits.classes:
        raise InputError(
            f"{data.source.get('task')}: has the label {labels.max()}, but the model's classes count from "
            f"0 to {exits.classes - 1}; give --classes, with a name for each number in ascending order"
        )
