"""What made a record, and so what a policy calibrated on it is good for."""

from typing import Any, Literal

from pydantic import NonNegativeFloat

from haltwise.settings import Settings


class Origin(Settings):
    """Anything may be unknown, as it is for a record made from arrays."""

    model: str | None = None  # the fingerprint of the weights
    unit: Literal["example", "question", "token"] | None = None  # what a row is
    prompt: dict[str, Any] | None = None  # the settings that turn a question into a prompt
    normalisation: Literal["none", "characters"] | None = None  # what a choice's score is divided by
    task: str | None = None
    split: str | None = None
    seed: int | None = None
    logits_cost: NonNegativeFloat = 0.0  # the work of one look at the logits, in loops: Huginn's coda

    def conflicts(self, other: "Origin") -> list[str]:
        """Where a policy calibrated for this origin would not apply to the other."""
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _MUST_MATCH}
        return [
            f"the {name} {ours!r}, not {theirs!r}"
            for name, (ours, theirs) in pairs.items()
            if ours is not None and theirs is not None and ours != theirs
        ]


_MUST_MATCH = ("model", "unit", "prompt", "normalisation")
