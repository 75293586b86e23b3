"""The certificate that a calibrated policy carries: what it covers, what it promises, and the evidence."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from haltwise.core.record_format import Provenance
from haltwise.core.scope import Scope
from haltwise.core.tasks import LossName
from haltwise.utils.result import Result, from_json, optional
from haltwise.utils.storage import Json

# "drifted" is for a reference outside the model, which not even its full depth is certified to keep up with.
Method = Literal["certified", "too few", "uncertified", "mean depth", "drifted", "generation", "positions"]
Test = Literal["harmful exits", "net drop"]
Against = Literal["best", "record"]
TextDifference = Literal["any", "f1"]
Fraction = Annotated[float, Field(ge=0, le=1.000001)]

FEWEST_LOST = 3  # rows, before a class is said to lose most of its accuracy


@dataclass(frozen=True, kw_only=True)
class Certificate(Result):
    """What is claimed of a policy. Its JSON is `policy.calibration`, and an older one lacks some fields."""

    method: Method = "uncertified"
    certified: bool = False
    statement: str = ""
    policy: str = ""
    rule: str | None = optional()  # the policy's fingerprint
    origin: Provenance = field(default=Provenance(), metadata={"apart": True})  # `policy.calibrated_for`
    loops: int | None = None
    dtype: str | None = optional()
    reference: str | None = optional()  # its name, such as "full depth"
    reference_fingerprint: str | None = optional()  # where that is another model
    loss: str | None = optional()
    rows_fingerprint: str | None = optional()
    loaded_as: Json | None = optional()  # how to load the same model again

    @property
    def scope(self) -> Scope:
        return Scope.of(
            self.origin,
            loops=self.loops,
            dtype=self.dtype or self.origin.dtype,
            formatted=True if self.origin.prompt else None,
            decoding=self._decoding,
            reference=self.reference_fingerprint or self.origin.labels_from,
            loss=self.loss or self.origin.loss,
            rows=self.rows_fingerprint,
        )

    @property
    def _decoding(self) -> Json:
        return {}


@dataclass(frozen=True)
class Slice(Result):
    """The rows of one class or difficulty."""

    label: str
    rows: int
    drop: float  # in accuracy or, without labels, the share of answers that change
    depth: float
    accuracy: float | None = optional()  # under the policy

    @property
    def loses_most(self) -> bool:
        return self.drop > (self.accuracy or 0) and self.drop * self.rows > FEWEST_LOST - 0.5


@dataclass(frozen=True, kw_only=True)
class Outcome(Result):
    """What a policy did on some rows, and the limits that it was held to."""

    policy: str = ""
    max_drop: float = 0.01
    confidence: float = 0.95
    max_class_drop: Fraction | None = optional()
    against: Against | None = optional()  # None is the last loop, or the classifier that gave the labels
    reference: str | None = optional()
    reference_depth: Annotated[int, Field(gt=0)] | None = optional()
    by_position: bool | None = optional()
    task_loss: LossName | None = optional()  # the task's own score, where that is not accuracy
    labelled: bool = False
    loops: int | None = None
    n: Annotated[int, Field(gt=0)] = 1  # independent units: rows, or groups where rows share them
    rows: int = 0
    rows_left_out: int = 0  # they trained the model or fitted a gate, or lack hidden states that a gate reads
    test: Test | None = optional()  # which gave the p-value; where none is stored, it was of harmful exits
    harmful_exits: int = 0  # rows that lose a right answer or, without labels, change their answer
    rescued_exits: int | None = optional()  # rows that gain a right answer
    harm_rate: float = 0.0  # the mean over units
    drop: float | None = optional()  # the net drop, as the mean over units
    changed_rate: Fraction = 0.0  # of answers, for audits without labels
    depth: float = 0.0
    token_depth: float = 0.0
    accuracy: float | None = None
    full_depth_accuracy: Fraction | None = None
    reference_accuracy: Fraction | None = optional()
    position_accuracy: float | None = optional()  # these two stand beside all-or-nothing accuracy
    full_depth_position_accuracy: float | None = optional()
    majority_rate: float | None = None
    chance_warning: bool = False  # full depth is no better than always giving the commonest label
    # The best fixed depth and its accuracy, where the last loop is the reference and clearly less accurate.
    better_depth: int | None = optional()
    better_depth_accuracy: float | None = optional()
    by_class: tuple[Slice, ...] = ()  # by label or, without labels, by the reference's answer
    worst_classes: tuple[Slice, ...] | None = optional()  # those that lose most, worst first
    by_difficulty: tuple[Slice, ...] = ()
    # How many rows gave each class, and stopped at each depth. An audit looks for shifts in them.
    answer_counts: tuple[NonNegativeInt, ...] | None = optional()
    depth_counts: tuple[NonNegativeInt, ...] | None = optional()

    @property
    def units(self) -> str:
        return "examples" if self.n == self.rows else "independent groups of rows"


@dataclass(frozen=True, kw_only=True)
class Calibration(Outcome, Certificate):
    """The certificate from a record. Its figures are from the rows that tested the policy."""

    p_value: float | None = None  # None for the reference itself, which needs no test
    examples_needed: int | None = None  # units in the whole record, for any exit to be certified
    fixed_depth: int | None = None  # the least that is certified, by a test of its own
    mean_depth_budget: float | None = None
    spared_class: str | None = optional()  # a class that a cheaper certified policy would have harmed
    obstacle: str | None = optional()  # why little or nothing is certified, and whether more data could help


@dataclass(frozen=True, kw_only=True)
class GenerationCertificate(Certificate):
    """The certificate for generated text. Its figures are from the prompts that tested the policy."""

    difference: TextDifference
    max_difference: float
    confidence: float
    n: int
    depth: float  # the mean over all but each prompt's first new token, which always runs every loop
    mean_difference: float
    p_value: float | None  # None for full depth, which needs no test
    generation: Json  # the options under which it holds

    @property
    def _decoding(self) -> Json:
        return self.generation


@dataclass(frozen=True, kw_only=True)
class PositionCertificate(Certificate):
    """The certificate for positions that stop apart. Its figures are from real runs on the tested rows."""

    max_drop: float
    confidence: float
    by_position: bool
    labelled: bool
    n: int  # independent units
    work: float
    drop: float
    p_value: float | None  # None for full depth, which needs no test


def parse_certificate(stored: Json, origin: Provenance) -> Certificate:
    """The certificate whose JSON is `stored`."""
    is_bare = stored.keys() <= {each.name for each in fields(Certificate)}
    by_key = {"generation": GenerationCertificate, "work": PositionCertificate}
    kind = next((by_key[key] for key in by_key if key in stored), Certificate if is_bare else Calibration)
    return from_json(kind, stored | {"origin": origin})
