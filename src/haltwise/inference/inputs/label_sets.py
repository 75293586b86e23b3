"""The inputs of a multi-label classifier, which has a position for each label."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.core.labels import Labels
from haltwise.core.policy import Policy
from haltwise.inference.exits import Exits
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.predictions import Predictions
from haltwise.tasks.base import Dataset
from haltwise.tasks.label_sets import LabelSets
from haltwise.utils.errors import unknown


class LabelSetInputs(TextInputs):
    """A program's labels and answers are lists of names. Labels may also be an array of 0 and 1."""

    def from_program(self, data: Dataset, labels: Any, policy: Policy | None) -> Dataset:
        names = self.exits.class_names
        if isinstance(labels, list | tuple) and all(isinstance(name, str) for row in labels for name in row):
            for name in {name for row in labels for name in row} - set(names):
                raise unknown("label", name, names)
            labels = [[int(name in row) for name in names] for row in labels]
        texts = super().from_program(data, None, policy)
        return replace(LabelSets(**vars(texts)), labels=Labels.read(labels), position_names=names)

    def predictions(self, exits: Exits) -> Predictions:
        answers = np.empty(len(exits.depths), object)
        for row, marks in enumerate(exits.answers):
            answers[row] = [self.exits.class_names[label] for label in np.flatnonzero(marks == 1)]
        return replace(Predictions.of(exits, None), answers=answers)

    def own_logits(self, logits: NDArray) -> NDArray:
        return logits[..., 1]
