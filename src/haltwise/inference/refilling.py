"""Whether an adapter that has no `merge` can have its batches refilled, by concatenating their states.

That is right only if every tensor has the rows as its first axis, and the module keeps nothing of a batch.
Neither can be seen from a state, so it is tried on a few rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.core.protocols import LoopedModel
from haltwise.core.states import concatenated, difference, map_tensors, outline, tensors_in
from haltwise.inference.engine import Batches

TRIED_ROWS = 4


@torch.inference_mode()
def can_concatenate(module: LoopedModel, batches: Batches, device: torch.device) -> bool:
    """Whether two batches give the same states when they take turns and are joined as they do alone."""
    longest = np.argsort(-batches.tokens, kind="stable")[:TRIED_ROWS]
    # Both have the longest row, and so are padded alike. Their sizes differ, so that no other axis can pass
    # for that of the rows.
    parts = longest[[0, 1]], longest[[2, 3, 0]]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            alone = [list(_alone(module, batches.take(rows))) for rows in parts]
            joined = _joined(module, [batches.take(rows) for rows in parts], [len(rows) for rows in parts])
            return all(
                difference(whole, torch.cat(halves)) is None
                for found, *expected in zip(joined, *alone, strict=True)
                for whole, *halves in zip(found, *expected, strict=True)
            )
        except Exception:  # the user's code may fail in any way on a state that it was not written for
            return False


def _alone(module: LoopedModel, inputs: Any) -> Iterator[list[Tensor]]:
    """What is known of a batch after each loop."""
    state = module.start(inputs)
    for loop in range(1, module.loops + 1):
        state = module.step(state, loop)
        yield _known(module, state)


def _joined(module: LoopedModel, batches: list[Any], sizes: list[int]) -> Iterator[list[Tensor]]:
    """The same of several, which are joined after their first loop."""
    states = [module.start(inputs) for inputs in batches]
    states = [module.step(state, 1) for state in states]
    if len(set(map(outline, states))) > 1 or any(
        len(each) != size for state, size in zip(states, sizes, strict=True) for each in tensors_in(state)
    ):
        raise ValueError("the states are not alike")
    state = concatenated(states)
    yield _known(module, state)
    for loop in range(2, module.loops + 1):
        state = module.step(state, loop)
        yield _known(module, state)


def _known(module: LoopedModel, state: Any) -> list[Tensor]:
    """Copies, since a step may work in place."""
    return tensors_in(map_tensors(Tensor.clone, [state, dict(module.observe(state, ("logits",)))]))
