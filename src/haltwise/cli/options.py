"""The flags that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from tyro.conf import UseAppendAction, arg

from haltwise.inference.options import LoadOptions
from haltwise.tasks.options import ReadOptions
from haltwise.utils.config import SettingError, flag
from haltwise.utils.errors import InputError
from haltwise.utils.imports import import_object, import_source

if TYPE_CHECKING:
    from haltwise.core.policy import Policy
    from haltwise.core.readouts import Readout


def repeatable(name: str, metavar: str, help: str) -> Any:
    return arg(name=name, metavar=metavar, help=f"{help} May be repeated.")


Json = Annotated[bool, arg(help="Print JSON instead of tables.")]
Verbose = Annotated[bool, arg(help="Print all the tables and the evidence too.")]
ByPosition = Annotated[
    bool, arg(help="Score a row with many positions by the fraction that are right, not all or nothing.")
]
Device = Annotated[Literal["auto", "cpu", "cuda", "mps"], arg(help="Where the model runs.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    arg(help="The model's precision; auto is bfloat16 on a CUDA device that has it, else float32."),
]
Encoding = Annotated[str, arg(help="The encoding of your files, such as UTF-16 or cp1252.")]
Force = Annotated[bool, arg(help="Use a policy that was calibrated for something else.")]
BatchSize = Annotated[int | None, arg(help="Rows in a batch. By default batches are sized in tokens.")]
Compile = Annotated[bool, arg(help="Compile the block first, which pays on long GPU jobs.")]
Slurm = Annotated[bool, arg(help="Submit the work to Slurm, and wait for it.")]
Baseline = Annotated[
    str | None,
    arg(
        metavar="FILE.py:NAME",
        help="A function of the inputs, such as your own loop, to time beside the policy.",
    ),
]
ReadoutName = Annotated[
    str | None,
    arg(
        metavar="NAME",
        help="In place of a policy: exit on this readout, such as top1 or gate, at --threshold.",
    ),
]
Threshold = Annotated[
    float | None, arg(metavar="X", help="The value of --readout that stops a row; for fixed, the depth.")
]
Overrides = Annotated[
    tuple[str, ...],
    UseAppendAction,
    repeatable(
        "set", "KEY=VALUE", "Change a setting, as in train.steps=1000, or sweep one: grid.seed=[0,1,2]."
    ),
]
Sbatch = Annotated[
    tuple[str, ...],
    UseAppendAction,
    repeatable(
        "sbatch", "KEY=VALUE", "An option of submitit's Slurm executor, such as partition=gpu or time=600."
    ),
]
Signals = Annotated[
    tuple[str, ...], UseAppendAction, repeatable("signal", "MODULE:NAME", "Import a signal of your own.")
]
Imports = Annotated[
    tuple[str, ...],
    UseAppendAction,
    repeatable(
        "import", "FILE.py", "Import a file or module that registers objectives, readouts, tasks or models."
    ),
]


@contextmanager
def naming_flags() -> Iterator[None]:
    """Have a complaint about a setting name its flag."""
    try:
        yield
    except SettingError as error:
        raise InputError(f"{flag(error.key)}: {error.cause}" if error.key else error.cause) from None


class _Reading(ReadOptions):
    """How a task is read, formatted and split."""

    def __init__(self, **values: Any) -> None:
        with naming_flags():  # tyro calls this, and would let pydantic's own error through
            super().__init__(**dict(ReadOptions.parse(values)))


ReadFlags = Annotated[_Reading, arg(name="")]
LoadFlags = Annotated[LoadOptions, arg(name="")]
DEFAULT_READ, DEFAULT_LOAD = _Reading(), LoadOptions()


def import_code(signals: tuple[str, ...], imports: tuple[str, ...] = ()) -> list["Readout"]:
    """Import what --import and --signal name, and return the signals."""
    for source in imports:
        import_source(source)
    from haltwise.core.readouts import import_readout

    return [import_readout(name) for name in signals]


def chosen_policy(file: Path | None, readout: str | None, threshold: float | None) -> "Policy | None":
    """The policy of --policy, or that of --readout and --threshold."""
    from haltwise.core.policy import Policy

    if readout is None and threshold is None:
        return Policy.load(file) if file else None
    if file:
        raise InputError("give either --policy, or --readout with --threshold")
    if readout is None or threshold is None:
        raise InputError("--readout and --threshold go together, as in --readout top1 --threshold 0.9")
    if readout == "fixed":
        return Policy.fixed(cast(int, int(threshold) if threshold.is_integer() else threshold))
    return Policy(import_code((readout,))[0] if ":" in readout else readout, threshold)


def import_baseline(reference: str | None) -> Any:
    return reference and import_object(reference, "baseline")
