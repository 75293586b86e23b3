"""A gate fitted to a frozen trajectory. It reads hidden states, and is a readout like any other."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from haltwise.errors import InputError
from haltwise.halting import Gate
from haltwise.readouts.builtin import BUILT_IN
from haltwise.readouts.watch import Readout


@dataclass(frozen=True, eq=False)
class FittedGate:
    name: str
    gate: Gate  # takes raw hidden states: any standardisation is folded into its first layer

    @property
    def readout(self) -> Readout:
        return replace(BUILT_IN["gate"], name=self.name, reads="hidden", keep=self.logits)

    @torch.no_grad()
    def logits(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """One loop's hidden states, [N, D] or [N, P, D], to exit logits [N]."""
        width = self.gate[0].in_features
        if hidden.shape[-1] != width:
            raise InputError(
                f"{self.name} was fitted to hidden states of width {width}, not {hidden.shape[-1]}"
            )
        return self.gate.to(hidden.device)(pool_positions(hidden, mask))

    def to_json(self) -> dict[str, Any]:
        weights = {name: tensor.tolist() for name, tensor in self.gate.state_dict().items()}
        return {"name": self.name, "weights": weights}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        try:
            weights = {name: torch.tensor(values).float() for name, values in stored["weights"].items()}
            inner, width = weights["0.weight"].shape
            with torch.device("meta"):
                gate = Gate("mlp" if "2.weight" in weights else "linear", width, inner)
            gate.load_state_dict(weights, assign=True)
            name = str(stored["name"])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the fitted gate's weights are damaged ({error})") from None
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError("the fitted gate's weights are not all finite")
        return cls(name, gate)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FittedGate) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def pool_positions(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """[N, P, D] to [N, D], the mean over the positions that count. [N, D] passes through."""
    if hidden.ndim == 2:
        return hidden
    if mask is None:
        return hidden.mean(1)
    return hidden.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
