"""Options that several commands share."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import UseAppendAction, arg

from haltwise.utils.errors import InputError

if TYPE_CHECKING:
    from haltwise.core.readouts import Readout

Json = Annotated[bool, arg(help="Print JSON instead of tables.")]
Device = Annotated[Literal["auto", "cpu", "cuda", "mps"], arg(help="Where the model runs.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    arg(help="The model's precision; auto is bfloat16 on a CUDA device that has it, else float32."),
]
Force = Annotated[bool, arg(help="Use a policy that was calibrated for something else.")]
Overrides = Annotated[
    tuple[str, ...],
    UseAppendAction,
    arg(
        name="set",
        metavar="KEY=VALUE",
        help="Change a setting, as in train.steps=1000, or sweep one: grid.seed=[0,1,2]. May be repeated.",
    ),
]
BatchSize = Annotated[int | None, arg(help="Rows in a batch. By default batches are sized in tokens.")]
Compile = Annotated[bool, arg(help="Compile the block first, which pays on long GPU jobs.")]
Signals = Annotated[
    tuple[str, ...],
    UseAppendAction,
    arg(name="signal", metavar="MODULE:NAME", help="Import a signal of your own. May be repeated."),
]


def import_signals(names: tuple[str, ...]) -> list["Readout"]:
    """The user's signals. Their modules are looked for in the working folder too, as `python -m` does."""
    from haltwise.core.readouts import import_readout

    if names and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return [import_readout(name) for name in names]


def check_out(out: Path, *inputs: str | Path | None, suffix: str = "", folder: bool = False) -> None:
    """Refuse, before the work, an --out that could not be written or would replace one of the inputs."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if nearest == out and out.is_dir() != folder:
        raise InputError(f"{out}: exists, and is not a {'folder' if folder else 'file'}; use another --out")
    if nearest != out and not nearest.is_dir():
        raise InputError(f"{out}: {nearest} is not a folder; use another --out")
    if not os.access(nearest if nearest.is_dir() else nearest.parent, os.W_OK):
        raise InputError(f"{out}: you may not write there; use another --out")
    if out.is_file() and any(path and Path(path).is_file() and out.samefile(path) for path in inputs):
        raise InputError(f"{out}: is an input, which would be replaced; use another --out")
    if suffix and out.suffix.lower() != suffix:
        raise InputError(f"{out}: --out must end in {suffix}")


def check_replaceable(out: Path, load: Callable[[Path], object]) -> None:
    """An --out may replace a file of its own kind, which `load` opens, but not such as a model's weights."""
    if out.is_file() and out.stat().st_size:
        try:
            load(out)
        except InputError as error:
            raise InputError(f"{error}. It would be replaced, so delete it or use another --out") from None
