"""What `Model.predict` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray

from haltwise.inference.engine import Exits
from haltwise.utils.errors import InputError
from haltwise.utils.result import data_frame


class Prediction(NamedTuple):
    answer: Any
    depth: int


@dataclass(frozen=True, eq=False)
class Predictions:
    """Each input's answer and depth, in input order: as arrays, or one `Prediction` at a time.

    An input whose logits have a NaN has no class. Its answer is -1, or None where answers are names.
    """

    answers: NDArray  # [N] or [N, P]
    depths: NDArray[np.int64]
    confidence: NDArray[np.float32]  # the answer's probability; with many positions, the least of them
    mask: NDArray[np.bool_] | None = None  # [N, P]: the positions that count, where only some do

    @classmethod
    def of(cls, exits: Exits, names: Sequence[str] | None) -> Self:
        answers: NDArray = exits.answers
        if names is not None:
            check_class_count(exits, names)
            answers = np.array([*names, None] if (answers < 0).any() else names)[answers]
        return cls(answers, exits.depths, exits.confidence, exits.mask)

    def __len__(self) -> int:
        return len(self.depths)

    @overload
    def __getitem__(self, rows: int) -> Prediction: ...
    @overload
    def __getitem__(self, rows: slice) -> "Predictions": ...
    def __getitem__(self, rows: int | slice) -> "Prediction | Predictions":
        if isinstance(rows, slice):
            mask = None if self.mask is None else self.mask[rows]
            return Predictions(self.answers[rows], self.depths[rows], self.confidence[rows], mask)
        return Prediction(self.answers[[rows]].tolist()[0], int(self.depths[rows]))

    def __iter__(self) -> Iterator[Prediction]:
        return map(Prediction, self.answers.tolist(), self.depths.tolist())

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each input."""
        return data_frame(
            {"answer": self.answers.tolist(), "depth": self.depths, "confidence": self.confidence}
        )


def check_class_count(exits: Exits, names: Sequence[str]) -> None:
    if len(exits.depths) and exits.classes != len(names):
        raise InputError(f"the model has {exits.classes} classes, but there are {len(names)} class names")
