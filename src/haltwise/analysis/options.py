"""The options of a certificate. They import no PyTorch, so that --help starts quickly."""

from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, field_validator

from haltwise.utils.config import Settings

Rate = Annotated[float, Field(gt=0, lt=1)]

MAX_DROP = 0.01
CONFIDENCE = 0.95


class Budget(Settings):
    """What a policy is held to."""

    model_config = ConfigDict(use_attribute_docstrings=True)  # they are the flags' help

    max_drop: Rate = MAX_DROP
    """The accuracy that may be lost, as a fraction. Without labels, the answers that may change."""
    confidence: Rate = CONFIDENCE
    """How sure the certificate must be."""
    max_class_drop: Rate | None = None
    """Also certify that no class loses more than this fraction."""


class Guarantee(Budget):
    """What a policy is held to, and against what."""

    against: str = Field("last", min_length=1)
    """The reference: last for the last loop, best for the most accurate fixed depth, or your present model,
    as a folder, a hub name or the column that holds its answers."""

    @field_validator("against", mode="before")
    @classmethod
    def _takes_a_path(cls, against: object) -> object:
        return str(against.resolve()) if isinstance(against, Path) else against

    @property
    def is_against_present_model(self) -> bool:
        return self.against not in ("last", "best")
