"""An export's export.json, which has all that haltwise needs to feed its graph and to name its model."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from haltwise.core.labels import as_numbers
from haltwise.inference.inputs.arrays import ArrayInputs
from haltwise.inference.inputs.base import BATCH_VALUES, Inputs
from haltwise.inference.inputs.encoders import text_inputs
from haltwise.inference.inputs.puzzles import PuzzleInputs, PuzzleSizes
from haltwise.models.encoder.exits import padded
from haltwise.models.encoder.header import ExitsHeader
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.models.fingerprints import Fingerprints
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError

# The graph pads little, but its inputs are padded, and so are a wrapped model's states.
BATCH_GROWTH = 4
MOST_PADDING = 4.0


class ArraySpec(Settings):
    """The rows of a graph's one input."""

    dtype: Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
    shape: tuple[PositiveInt, ...]
    batch_rows: PositiveInt
    class_names: tuple[str, ...] | None
    puzzles: PuzzleSizes | None = None


class Manifest(Settings):
    """It has either the `exits` and `width` of an encoder, or an `array`."""

    exits: ExitsHeader | None = None
    width: PositiveInt | None = None
    array: ArraySpec | None = None
    loops: PositiveInt
    int8: bool
    never: Literal["inf", "-inf"]  # the threshold that no signal reaches
    fields: tuple[str, ...] = ()  # those that a record of the graph has
    step: Literal["loop", "layer"] = "loop"
    logits_cost: NonNegativeFloat = 0.0
    fingerprints: Fingerprints = Fingerprints()  # of the model that it was made from
    files: dict[str, str] = Field(default_factory=dict)  # a hash of each file that belongs with it

    @model_validator(mode="after")
    def _has_one_input(self) -> "Manifest":
        if bool(self.exits and self.width) == bool(self.array):
            raise ValueError("it must have either exits and a width, or an array")
        return self

    def open_inputs(self, folder: Path) -> Inputs:
        if self.array and self.array.puzzles:
            return PuzzleInputs(None, self.array.puzzles, self.array.batch_rows)
        if self.array:
            return ArrayInputs(None, self.array.class_names, self.array.batch_rows)
        assert self.exits and self.width
        tokens = BATCH_GROWTH * BATCH_VALUES["cpu"] // self.width
        return text_inputs(EncoderTokenizer(folder, self.exits.longest), self.exits, tokens, MOST_PADDING)

    def feed(self, batch: Any) -> dict[str, NDArray]:
        """A batch as the graph's inputs."""
        if self.array is None:
            return padded(batch)
        given = as_numbers("the inputs of an exported model", batch)
        with np.errstate(invalid="ignore"):
            values = given.astype(self.array.dtype)
        if given.shape[1:] != self.array.shape or (values.dtype.kind != "f" and (values != given).any()):
            raise InputError(
                f"this export takes rows of shape {list(self.array.shape)} in {self.array.dtype}, and these "
                f"are {list(given.shape[1:])} in {given.dtype}"
            )
        return {"inputs": values}
