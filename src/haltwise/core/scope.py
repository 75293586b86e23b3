"""The scope of a certificate: all that it names. A record, a model or an export has one to compare with."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from haltwise.core.record_format import Provenance
from haltwise.utils.storage import Json


class Mismatch(NamedTuple):
    """One thing in which two scopes differ."""

    field: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return f"the {_NAMES.get(self.field, self.field)} {self.ours!r}, not {self.theirs!r}"


# Where only these differ, the model and its task are the same, so a threshold keeps its meaning.
_CONDITIONS = ("dtype", "prompt", "formatted", "decoding", "rows")
_NAMES = {"weights": "weights and buffers", "loops": "full depth"}


@dataclass(frozen=True, kw_only=True)
class Scope:
    """None stands for what is unknown or not in question, and differs from nothing."""

    model: str | None = None  # the fingerprint of a sample of the weights
    weights: str | None = None  # a checksum of all the weights and buffers
    tokenizer: str | None = None
    loops: int | None = None
    dtype: str | None = None  # the arithmetic, such as "bfloat16" or "int8"
    unit: str | None = None
    prompt: Json | None = None
    normalisation: str | None = None
    formatted: bool | None = None  # whether haltwise formats the prompts
    decoding: Json | None = None  # the options of generation; empty where nothing is generated
    reference: str | None = None  # the fingerprint of another model that answers are compared with
    loss: str | None = None
    rows: str | None = None  # the fingerprint of the rows

    @classmethod
    def of(cls, origin: Provenance, **more: Any) -> Self:
        shared = {each.name for each in fields(cls)} & Provenance.model_fields.keys()
        return cls(**{name: getattr(origin, name) for name in shared} | more)

    def differences(self, other: "Scope") -> list[Mismatch]:
        found = {}
        for name, ours in vars(self).items():
            theirs = getattr(other, name)
            if name == "decoding" and ours and theirs:  # an older certificate lacks some options
                theirs = {key: theirs.get(key) for key in ours}
            if ours is not None and theirs is not None and ours != theirs:
                found[name] = Mismatch(name, ours, theirs)
        if "model" in found:  # the rest of the model then says nothing new
            found.pop("weights", None)
        return list(found.values())

    def conflicts(self, other: "Scope") -> list[Mismatch]:
        """The differences that make it another model or another task."""
        return [each for each in self.differences(other) if each.field not in _CONDITIONS]
