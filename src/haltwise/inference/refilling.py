"""Whether an adapter that has no `merge` can have its batches refilled, by concatenating their states.

That is right only if every tensor has the rows as its first axis, and the module keeps nothing of a batch.
Neither can be seen from a state, so it is tried on a few rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.core.protocols import LoopedModel, modules_of
from haltwise.core.states import concatenated, difference, map_tensors, outline, tensors_in
from haltwise.inference.engine import FIELDS, Batches, Rows, unroll

TRIED_ROWS = 4
SEARCHED_ROWS = 16  # for those that differ


@torch.inference_mode()
def can_concatenate(module: LoopedModel, batches: Batches, device: torch.device) -> bool | None:
    """Whether two batches give the same states when they take turns and are joined as they do alone.

    None where the rows are too much alike to show that.
    """
    order = np.argsort(-batches.tokens, kind="stable")
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            longest = _different(module, batches, order[:SEARCHED_ROWS])
            if len(longest) < TRIED_ROWS:
                return None
            # Both have the longest row, and so are padded alike. Their sizes differ, so that no other axis
            # can pass for that of the rows.
            parts = longest[[0, 1]], longest[[2, 3, 0]]
            alone = [list(_alone(module, batches.take(rows))) for rows in parts]
            before = _attributes(module)
            joined = list(_joined(module, batches, parts, between=order[-1:]))
            keeps_nothing = all(old is new for old, new in zip(before, _attributes(module), strict=True))
            return keeps_nothing and all(
                difference(whole, torch.cat(halves)) is None
                for found, *expected in zip(joined, *alone, strict=True)
                for whole, *halves in zip(found, *expected, strict=True)
            )
        except Exception:  # the user's code may fail in any way on a state that it was not written for
            return False


def _attributes(module: LoopedModel) -> list[Any]:
    """All that it and its layers hold. One that a batch replaces may matter only for other rows."""
    owners = [module, *(layer for part in modules_of(module) for layer in part.modules())]
    return [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]


def _different(module: LoopedModel, batches: Batches, rows: Rows) -> Rows:
    """The first few of these rows whose logits differ. A mix-up of equal rows would not show."""
    found: dict[bytes, int] = {}
    for row in rows:
        loops = unroll(module, batches.take(np.array([row])), ("logits",))
        found.setdefault(b"".join(seen["logits"].float().numpy(force=True).tobytes() for seen in loops), row)
        if len(found) == TRIED_ROWS:
            break
    return np.array([*found.values()])


def _alone(module: LoopedModel, inputs: Any) -> Iterator[list[Tensor]]:
    """What is known of a batch after each loop."""
    state = module.start(inputs)
    for loop in range(1, module.loops + 1):
        state = module.step(state, loop)
        yield _known(module, state)


def _joined(
    module: LoopedModel, batches: Batches, parts: Sequence[Rows], between: Rows
) -> Iterator[list[Tensor]]:
    """The same of several, which are joined after their first loop, once another batch has run `between`."""
    states = [module.start(batches.take(rows)) for rows in parts]
    states = [module.step(state, 1) for state in states]
    module.step(module.start(batches.take(between)), 1)  # which replaces any width that the module keeps
    if len(set(map(outline, states))) > 1 or any(
        len(each) != len(rows)
        for state, rows in zip(states, parts, strict=True)
        for each in tensors_in(state)
    ):
        raise ValueError("the states are not alike")
    state = concatenated(states)
    yield _known(module, state)
    for loop in range(2, module.loops + 1):
        state = module.step(state, loop)
        yield _known(module, state)


def _known(module: LoopedModel, state: Any) -> list[Tensor]:
    """Copies, since a step may work in place."""
    return tensors_in(map_tensors(Tensor.clone, [state, dict(module.observe(state, FIELDS))]))
