"""`haltwise.load`: open a checkpoint of any known kind."""

from collections.abc import Sequence
from pathlib import Path

import torch

from haltwise.errors import InputError
from haltwise.hardware import choose_device, choose_dtype
from haltwise.models.transformer import checkpoint
from haltwise.runtime.model import Model
from haltwise.runtime.sequence import SequenceModel
from haltwise.storage import PathLike


def load(
    source: PathLike,
    *,
    revision: str | None = None,
    exits: Sequence[int] | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool = False,
) -> Model:
    """Open a hub name, a checkpoint folder, or a run's folder. No code in it is ever run.

    `exits` are the layers after which a model without loops may stop. `seed` draws Huginn's first
    state, which is otherwise zero. `compile` speeds up long jobs of a model trained on a sequence task.
    """
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    folder = Path(source, "model") if Path(source, "run.json").is_file() else Path(source)
    if (folder / checkpoint.CONFIG).is_file():
        if (revision, exits, seed) != (None, None, None):
            raise InputError(f"{source}: revision, exits and seed apply only to pretrained language models")
        return SequenceModel(folder, device=device, dtype=dtype, compile=compile)
    raise NotImplementedError
