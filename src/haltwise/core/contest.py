"""A scorer whose rows compete for the top k of their batch: a query's documents, or a text's labels.

A row may stop once it lies far below the k-th best *contender*. A contender is a row that has never been
`NEAR` or more below that bar, and it never stops. So the bar does not depend on which others have stopped,
and a record at full depth predicts every threshold's run exactly.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from haltwise.core.protocols import LoopedModel
from haltwise.core.revised import Revised, RevisedState

NEAR = 1.0  # in the units of the early scores, which are standard errors where heads give them
SAFE = -30.0  # a contender's gate logit
LOWEST = -1e4  # the bar where there are fewer than k rows
CHUNK = 32  # rows
IN_TOP = 0  # the class of a row that is among the top k; a tie counts as that


class Contest(Revised):
    """A row's logits are its score and the k-th best score. Its gate's logit is its gap below the bar.

    The model's score is its logit number `column`.
    """

    reads = ("logits",)

    def __init__(self, module: LoopedModel, top_k: int, column: int = 0) -> None:
        super().__init__(module)
        self.top_k = top_k
        self.column = column
        self.merge = None  # the rows of two batches do not compete

    def revise(
        self, seen: Mapping[str, Tensor], before: Mapping[str, Tensor], loop: int
    ) -> dict[str, Tensor]:
        scores = seen["logits"][:, self.column]
        contends = before["contends"] if before else torch.ones_like(scores, dtype=torch.bool)
        gaps = self._kth_best(scores.where(contends, LOWEST)) - scores
        return {
            "logits": torch.stack([scores, self._kth_best(scores).expand_as(scores)], 1),
            "gate_logits": gaps.where(gaps >= NEAR, SAFE),
            "contends": contends & (gaps < NEAR),
        }

    def start(self, inputs: Sequence[Any]) -> RevisedState:
        contends = torch.ones(len(inputs), dtype=torch.bool, device=self.module.device)
        return RevisedState(self.module.start(inputs), {"contends": contends})

    def step(self, state: RevisedState, loop: int) -> RevisedState:
        """A long list runs in chunks, which needs an encoder: one whose `select` leaves its state whole."""
        module = self.module
        contends = state.seen["contends"]
        if len(contends) <= 2 * CHUNK:
            return super().step(state, loop)
        chunks = torch.arange(len(contends), device=contends.device).split(CHUNK)
        inner = module.merge([module.step(module.select(state.inner, rows), loop) for rows in chunks])
        return RevisedState(inner, self.revise(module.observe(inner, self.reads), state.seen, loop))

    def _kth_best(self, scores: Tensor) -> Tensor:
        return torch.cat([scores, scores.new_full((self.top_k,), LOWEST)]).topk(self.top_k).values[-1]
