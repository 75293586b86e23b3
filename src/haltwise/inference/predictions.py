"""What `Model.predict` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, overload

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.inference.exits import MOST_KEPT_LOGITS, Exits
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
    logits: NDArray[np.float32] | None = field(default=None, repr=False)
    work: NDArray | None = field(default=None, repr=False)  # [N], in loops; for most models, the depths
    position_depths: NDArray[np.int64] | None = None  # [N, P], where positions stopped apart

    @classmethod
    def of(cls, exits: Exits, names: Sequence[str] | None) -> Self:
        answers: NDArray = exits.answers
        if names is not None:
            check_class_count(exits, names)
            answers = np.array([*names, None] if (answers < 0).any() else names)[answers]
        return cls(
            answers,
            exits.depths,
            exits.confidence,
            exits.mask,
            exits.logits,
            exits.work,
            exits.position_depths,
        )

    @property
    def probabilities(self) -> NDArray[np.float32]:
        """[N, C] or [N, P, C], at each input's exit and in the order of the logits."""
        if not len(self):
            return np.empty((0, 0), np.float32)
        if self.logits is None:
            raise InputError(
                f"probabilities are kept only where a row has at most {MOST_KEPT_LOGITS:,} logits"
            )
        found = torch.from_numpy(self.logits).softmax(-1).numpy()
        return found if self.mask is None else np.where(self.mask[..., None], found, 0)

    def __len__(self) -> int:
        return len(self.depths)

    @overload
    def __getitem__(self, rows: int) -> Prediction: ...
    @overload
    def __getitem__(self, rows: slice) -> "Predictions": ...
    def __getitem__(self, rows: int | slice) -> "Prediction | Predictions":
        if isinstance(rows, slice):
            return replace(
                self, **{name: each[rows] for name, each in vars(self).items() if each is not None}
            )
        return Prediction(self.answers[[rows]].tolist()[0], self.depths[rows].item())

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
