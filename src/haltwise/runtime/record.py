"""Run every loop and record what the model held after each."""

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.models.protocol import LoopedModel
from haltwise.progress import Advance
from haltwise.readouts import Field, Observation
from haltwise.runtime.batching import Batches
from haltwise.trajectories import Recorder


def unroll(model: LoopedModel, inputs: Any) -> Iterator[Observation]:
    """All that the model can show after loop 1, 2, ... T."""
    state = model.start(inputs)
    for loop in range(1, model.loops + 1):
        state = model.step(state, loop)
        yield model.observe(state, get_args(Field))


@torch.inference_mode()
def record_batches(
    model: LoopedModel,
    batches: Batches,
    recorder: Recorder,
    labels: NDArray[np.int64] | None,
    advance: Advance = lambda rows: None,
) -> None:
    for rows, inputs in batches:
        recorder.add(rows, unroll(model, inputs), None if labels is None else torch.from_numpy(labels[rows]))
        advance(len(rows))
