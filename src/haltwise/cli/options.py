"""The flags that several commands share, alone and in groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, cast

from pydantic import ConfigDict, ValidationError
from tyro.conf import UseAppendAction, arg

from haltwise.analysis.options import Budget, Guarantee, Rate
from haltwise.experiments.recipe import parse_override
from haltwise.inference.options import LoadOptions, ModelOptions
from haltwise.models.options import CandidateOptions
from haltwise.tasks.options import ReadOptions, TextColumns
from haltwise.utils.config import SettingError, Settings, flag, setting_error
from haltwise.utils.errors import InputError
from haltwise.utils.imports import import_object, import_source
from haltwise.utils.storage import UTF8

if TYPE_CHECKING:
    from haltwise.core.policy import Policy
    from haltwise.core.readouts import Readout
    from haltwise.experiments.settings import RunOptions


def repeatable(name: str, metavar: str, help: str) -> Any:
    return arg(name=name, metavar=metavar, help=f"{help} May be repeated.")


ByPosition = Annotated[
    bool, arg(help="Score a row with many positions by the fraction that are right, not all or nothing.")
]
Encoding = Annotated[str, arg(help="The encoding of your files, such as UTF-16 or cp1252.")]
Force = Annotated[bool, arg(help="Use a policy that was calibrated for something else.")]
EmbedTexts = Annotated[
    bool, arg(help="Quote your texts in the page and the summary, not only in mistakes.csv.")
]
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


class _Flags(Settings):
    """Settings that tyro fills, which would let pydantic's own error through."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            with naming_flags():
                raise setting_error(type(self), error) from None


class Reading(_Flags, ReadOptions):
    """How a task is read, formatted and split."""


class Loading(_Flags, LoadOptions):
    """How a model is loaded."""


class LanguageLoading(_Flags, ModelOptions):
    """How a language model is loaded."""


class Candidates(_Flags, CandidateOptions):
    """What a reranker or an NLI model ranks."""


class TableColumns(_Flags, TextColumns):
    """How a table of texts to train on is read."""


class Examples(_Flags):
    """How a table of inputs is read."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    text_column: str | None = None
    """The column of the texts, where its name is not a usual one."""
    pair_column: str | None = None
    """The column of each pair's second text."""
    answer_column: str | None = None
    """For a reranker, the column of the documents' relevance; none ignores it."""
    encoding: str = UTF8
    """The encoding of your file, such as UTF-16 or cp1252."""


class Limits(_Flags, Guarantee):
    """What a policy is held to."""


class ExportLimits(_Flags, Budget):
    """What an export is held to."""


class LimitsOnRecords(Limits):
    """The same, where the reference may be another model."""

    against: str = "last"
    """The reference: last for the last loop, best for the best fixed depth, or another model's record."""


class AuditLimits(_Flags):
    """Limits in place of those that a policy has."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    max_drop: Rate | None = None
    """The accuracy that may be lost, as a fraction, if not the policy's or the recipe's own."""
    confidence: Rate | None = None
    """How sure the result must be, if not as the policy or the recipe says."""
    against: str | None = None
    """The reference, if not the policy's or the recipe's own, as haltwise calibrate takes it."""


class OtherLimits(AuditLimits):
    """Limits in place of those that a policy or a recipe has."""

    max_class_drop: Rate | None = None
    """Also certify that no class loses more than this fraction."""


@dataclass(frozen=True)
class JsonOutput:
    json: Annotated[bool, arg(help="Print JSON instead of tables.")] = False


@dataclass(frozen=True)
class Output(JsonOutput):
    verbose: Annotated[bool, arg(help="Print all the tables and the evidence too.")] = False


@dataclass(frozen=True)
class Hardware:
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], arg(help="Where the model runs.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        arg(help="The model's precision; auto is bfloat16 on a CUDA device that has it, else float32."),
    ] = "auto"

    @property
    def placement(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype}


@dataclass(frozen=True)
class Batched(Hardware):
    batch_size: Annotated[int | None, arg(help="Rows or prompts in a batch; by default as many as fit.")] = (
        None
    )


@dataclass(frozen=True)
class Compiled(Batched):
    compile: Annotated[bool, arg(help="Compile the block first, which pays on long GPU jobs.")] = False


@dataclass(frozen=True)
class Cluster(Hardware):
    workers: Annotated[
        int | None,
        arg(help="Runs at a time, by default one for each GPU or core; or processes that share a recording."),
    ] = None
    slurm: Annotated[bool, arg(help="Submit the work to Slurm, and wait for it.")] = False
    sbatch: Annotated[
        tuple[str, ...],
        UseAppendAction,
        repeatable(
            "sbatch",
            "KEY=VALUE",
            "An option of submitit's Slurm executor, such as partition=gpu or time=600.",
        ),
    ] = ()

    def __post_init__(self) -> None:
        if self.sbatch and not self.slurm:
            raise InputError("--sbatch needs --slurm")

    def run_options(self, **more: Any) -> "RunOptions":
        from haltwise.experiments.settings import RunOptions

        slurm = dict(map(parse_override, self.sbatch)) or self.slurm
        return RunOptions.of(workers=self.workers, slurm=slurm, **self.placement, **more)


@dataclass(frozen=True)
class BatchedCluster(Cluster, Batched):
    pass


T = TypeVar("T")
Group = Annotated[T, arg(name="")]  # a parameter whose fields are flags of their own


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
