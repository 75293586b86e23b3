"""A gate fitted to a frozen trajectory. It reads hidden states, and is a readout like any other."""

from base64 import b64decode, b64encode
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.errors import InputError
from haltwise.halting import Gate
from haltwise.readouts.builtin import BUILT_IN
from haltwise.readouts.watch import Readout


@dataclass(frozen=True, eq=False)
class FittedGate:
    name: str
    _gate: Gate  # takes raw hidden states: any standardisation is folded into its first layer
    # Keys of the rows that fitted it, so that it is never tuned or judged on them.
    _fitted_on: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    _copies: dict[torch.device, Gate] = field(default_factory=dict, init=False)

    @property
    def _readout(self) -> Readout:
        return replace(BUILT_IN["gate"], name=self.name, reads="hidden", _keep=self._logits)

    @torch.no_grad()
    def _logits(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """One loop's hidden states, [N, D] or [N, P, D], to exit logits [N]."""
        width = self._gate[0].in_features
        if hidden.shape[-1] != width:
            raise InputError(
                f"{self.name} was fitted to hidden states of width {width}, not {hidden.shape[-1]}"
            )
        # A copy: weights that were moved in inference mode could never be used outside it again.
        if not hidden.is_cpu and hidden.device not in self._copies:
            self._copies[hidden.device] = deepcopy(self._gate).to(hidden.device)
        return self._copies.get(hidden.device, self._gate)(pool_positions(hidden, mask))

    def _to_json(self) -> dict[str, Any]:
        weights = {name: tensor.tolist() for name, tensor in self._gate.state_dict().items()}
        fitted_on = b64encode(self._fitted_on.astype("<u4").tobytes()).decode()
        return {"name": self.name, "weights": weights, "fitted_on": fitted_on}

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> Self:
        try:
            weights = {name: torch.tensor(values).float() for name, values in stored["weights"].items()}
            inner, width = weights["0.weight"].shape
            with torch.device("meta"):
                gate = Gate("mlp" if "2.weight" in weights else "linear", width, inner)
            gate.load_state_dict(weights, assign=True)
            name = str(stored["name"])
            fitted_on = np.frombuffer(b64decode(stored["fitted_on"], validate=True), "<u4")
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the fitted gate is damaged ({' '.join(str(error).split())})") from None
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError("the fitted gate's weights are not all finite")
        return cls(name, gate, fitted_on)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FittedGate) and self._to_json() == other._to_json()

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
