"""The texts that haltwise has trained an encoder on, as hashes.

They lie in the run's folder, beside the model's own, so that a model can be shared without them.
"""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.models.encoder.tokenizer import EXITS
from haltwise.utils.storage import read_tensors, write_tensors

TRAINED_ON = "trained-on.safetensors"

Hashes = NDArray[np.int64]


def trained_on(model: Path) -> Hashes:
    """Those of the model in this folder. Before 0.5.0 they were in its file of exits."""
    if not (model / EXITS).is_file():
        return np.empty(0, np.int64)
    tensors = read_tensors(model / EXITS, "checkpoint")[0]
    beside = model.resolve().with_name(TRAINED_ON)
    if "trained_on" not in tensors and beside.is_file():
        tensors = read_tensors(beside, "rows")[0]
    return tensors["trained_on"].numpy().copy() if "trained_on" in tensors else np.empty(0, np.int64)


def save_trained_on(run: Path, hashes: Hashes) -> None:
    write_tensors(run / TRAINED_ON, "rows", {"trained_on": torch.from_numpy(np.unique(hashes))}, {})
