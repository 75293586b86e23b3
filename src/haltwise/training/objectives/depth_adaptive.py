"""The Depth-Adaptive Transformer's exit classifier (Elbayad et al., 2020, arXiv:1910.10073)."""

from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from haltwise.core import losses
from haltwise.training.objectives.base import Objective, Outputs


class DepthAdaptive(Objective):
    """The fixed prior, with a geometric gate that learns the depth which an oracle picks for each target.

    The oracle takes the depth with the best `score` less `penalty` for each loop. No position is frozen,
    which its paper calls aligned training. That paper adds the gate's loss only in a second stage.
    """

    needs_gate: ClassVar[bool] = True
    own_readout: ClassVar[str | None] = "halt"
    freezes_at: ClassVar[tuple[float, ...]] = ()
    label_format: ClassVar[str] = "Depth-Adaptive"
    phrase_format: ClassVar[str] = "the Depth-Adaptive model"
    slug_format: ClassVar[str] = "oracle-{gate}-{prior_slug}"

    kind: str = "oracle"
    score: Literal["correctness", "likelihood"] = "correctness"
    """What the oracle's depth has most of: `correctness` or `likelihood`."""
    penalty: NonNegativeFloat = 0.1
    """What each loop takes from that score. With `correctness`, all values below 1 / (T - 1) act alike."""
    alpha: NonNegativeFloat = 1.0
    """The weight of the gate's loss."""

    def loss(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        log_q = losses.exit_log_probabilities(outputs.gate_logits)
        exit_loss = -log_q.gather(1, self.oracle(outputs)[:, None])[:, 0]
        loss = losses.fixed_prior_loss(outputs.losses, outputs.prior) + self.alpha * exit_loss
        return loss, log_q.detach().exp()

    def oracle(self, outputs: Outputs) -> Tensor:
        """[M]: each target's best depth, from 0."""
        is_right = outputs.logits.argmax(-1) == outputs.targets
        scores = is_right.float() if self.score == "correctness" else -outputs.losses.detach()
        return (scores - self.penalty * torch.arange(scores.shape[1], device=scores.device)).argmax(1)

    @property
    def ignored(self) -> set[str]:
        return super().ignored | {"beta"}
