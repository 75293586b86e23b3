"""The options of a certificate. They import no PyTorch, so that --help starts quickly."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from haltwise.utils.config import Settings

Rate = Annotated[float, Field(gt=0, lt=1)]

MAX_DROP = 0.01
CONFIDENCE = 0.95


class Guarantee(Settings):
    """What a policy is held to."""

    model_config = ConfigDict(use_attribute_docstrings=True)  # they are the flags' help

    max_drop: Rate = MAX_DROP
    """The accuracy that may be lost against the reference, as a fraction."""
    confidence: Rate = CONFIDENCE
    """How sure the certificate must be."""
    max_class_drop: Rate | None = None
    """Also certify that no class loses more than this fraction."""
    against: Literal["last", "best"] = "last"
    """The reference: the last loop, or the most accurate fixed depth."""
