"""`haltwise.load`: open a checkpoint of any known kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from haltwise.inference import language
from haltwise.inference.sequence import SequenceModel
from haltwise.models import checkpoint
from haltwise.models.lm.checkpoint import locate
from haltwise.utils.devices import choose_device, choose_dtype
from haltwise.utils.errors import InputError
from haltwise.utils.storage import PathLike


def load(
    source: PathLike,
    *,
    revision: str | None = None,
    exits: Sequence[int] | None = None,
    seed: int | None = None,
    loops: int | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool = False,
) -> Any:
    """Open a hub name, a checkpoint folder, or a run's folder. No code in it is ever run.

    The result is a `Model`. A language model can also `score` and `generate`, hence the open type.

    `exits` are the layers after which a model without loops may stop. `seed` draws Huginn's first
    state, which is otherwise zero. `loops` changes a looped language model's T. `compile` speeds up
    long jobs of a model trained on a sequence task.
    """
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    path = Path(source).expanduser()
    folder = path / "model" if (path / "run.json").is_file() else path
    if (folder / checkpoint.CONFIG).is_file():
        if any(option is not None for option in (revision, exits, seed, loops)):
            raise InputError(f"{source}: revision, exits, seed and loops apply only to language models")
        return SequenceModel(folder, device=device, dtype=dtype, compile=compile)
    if folder != path and not folder.exists():
        raise InputError(f"{source}: this run has not finished training; run its command again")
    if (
        folder == path
        and not (path / "config.json").exists()
        and (run := min(path.glob("*/run.json"), default=None))
    ):
        raise InputError(f"{source} holds a study; give one of its runs, such as {run.parent}")
    if compile:
        raise InputError(f"{source}: compile applies only to models trained on a sequence task")
    folder = locate(source if folder == path else folder, revision)
    return language.load(folder, exits=exits, seed=seed, loops=loops, device=device, dtype=dtype)
