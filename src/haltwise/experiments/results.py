"""The types of what one job stores. Their fields are the files' keys, so a new one needs a default."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from haltwise.analysis.compare import Difference, FrontierSummary, Lead
from haltwise.analysis.evidence import Evidence
from haltwise.analysis.frontiers import Curve
from haltwise.analysis.statistics import Interval
from haltwise.core.certificate import Calibration, Slice
from haltwise.inference.generation.measure import ExitCost
from haltwise.training.trainer import read_log
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.result import Result, from_json, optional
from haltwise.utils.storage import Json, read_json, write_json

R = TypeVar("R", bound=Result)
Split = Literal["validation", "test"]
Numbers = tuple[float, ...]
ByLoop = tuple[float | None, ...]


@dataclass(frozen=True, kw_only=True)
class Points(Result):
    """A frontier's points on one split, as columns, shallowest first."""

    depth: Numbers
    accuracy: Numbers | None = optional()
    perplexity: ByLoop | None = optional()


@dataclass(frozen=True, kw_only=True)
class StoredFrontier(FrontierSummary):
    threshold: ByLoop
    validation: Points
    test: Points


@dataclass(frozen=True, kw_only=True)
class Mistake(Result):
    """A test row that the policy gets wrong and full depth gets right."""

    row: int
    input: str | None  # None where it is the user's own text, as are a question's choices
    label: str | None
    answer: str | None
    depth: int
    confidence: float


@dataclass(frozen=True, kw_only=True)
class PolicyOnTest(Result):
    accuracy: float
    drop: float
    depth: float
    token_depth: float
    mistakes: int | None = optional()
    accuracy_interval: Interval | None = optional()
    drop_interval: Interval | None = optional()  # against the certificate's reference
    # Where that is another model: its accuracy or, without labels, the policy's agreement with it.
    reference_accuracy: float | None = optional()
    reference_agreement: float | None = optional()
    # Such as nDCG, by name: the policy's, and the reference's.
    other_metrics: Mapping[str, tuple[float, float]] | None = optional()
    worst_classes: tuple[Slice, ...] | None = optional()  # those that lose most, worst first


@dataclass(frozen=True, kw_only=True)
class FixedDepth(Result):
    """A fixed depth that validation data chose, measured on test data beside a policy."""

    depth: int
    accuracy: float
    lead: Interval  # the policy's accuracy minus this one's


@dataclass(frozen=True, kw_only=True)
class PolicyResult(Result):
    readout: str
    calibration: Calibration
    test: PolicyOnTest
    examples: tuple[Mistake, ...] | None = optional()  # the most confident of the mistakes
    best_fixed: FixedDepth | None = optional()  # the most accurate
    cheap_fixed: FixedDepth | None = optional()  # the most accurate that costs no more than about the policy

    @property
    def beats_fixed_depth(self) -> bool:
        """Whether it is clearly more accurate on test data than a fixed depth that costs as much."""
        return self.readout != "fixed" and self.cheap_fixed is not None and self.cheap_fixed.lead.low > 0


@dataclass(frozen=True, kw_only=True)
class Choice(Result):
    """Which model a default fine-tuning ships: choice.json."""

    shipped: Literal["heads", "distilled"]
    expected_costs: Mapping[str, float]  # of each that was trained, from the selection rows
    tries: int  # how many models the certifying rows may have tested


@dataclass(frozen=True, kw_only=True)
class Outlook(Result):
    """What `speedup` is estimated to give under another budget, or with many more rows."""

    max_drop: float
    more_rows: bool
    arithmetic: str
    depth: float
    gain: float  # its speed, over that of what ships


@dataclass(frozen=True, kw_only=True)
class Shipping(Result):
    """What `speedup` chose: its choice.json."""

    arithmetic: str
    int8_changes: float  # what int8 loses at full depth, on validation rows
    int8_certified: bool
    outlook: tuple[Outlook, ...]


@dataclass(frozen=True, kw_only=True)
class CheapBaseline(Result):
    """A linear head on the untouched encoder, on test data."""

    accuracy: float
    lead: Interval  # the policy's accuracy minus this one's


@dataclass(frozen=True, kw_only=True)
class LogEntry(Result):
    step: int
    seconds: float
    loss: Numbers
    accuracy: Numbers
    work: Numbers | None = optional()


@dataclass(frozen=True, kw_only=True)
class RunPoints(Result):
    """What a rule did in real runs on one split, as columns with an entry for each threshold."""

    work: Numbers  # a token's mean
    accuracy: Numbers
    error: Numbers  # the accuracy's standard error


@dataclass(frozen=True, kw_only=True)
class RuleRuns(Result):
    validation: RunPoints
    test: RunPoints


@dataclass(frozen=True, kw_only=True)
class TextSample(Result):
    prompt: str
    pieces: tuple[str, ...]
    depths: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class PositionResults(Result):
    """The ways to stop one model's positions."""

    own: str  # the rule that its method uses
    rules: Mapping[str, RuleRuns]
    training_work: float  # of all its training rows, in loops
    statement: str | None = optional()  # of position-policy.json
    certified: RunPoints | None = optional()  # that policy on the test rows
    samples: tuple[TextSample, ...] = ()

    @property
    def own_runs(self) -> RuleRuns:
        return self.rules[self.own]


@dataclass(frozen=True, kw_only=True)
class LoadedModel(Result):
    name: str
    source: str
    revision: str | None
    exits: tuple[int, ...]
    loops: int | None
    state_seed: int | None
    fingerprint: str | None
    dtype: str
    top_k: int | None = optional()
    candidate_labels: tuple[str, ...] | None = optional()
    hypothesis_template: str | None = optional()


@dataclass(frozen=True, kw_only=True)
class OperatingPoint(Result):
    """A readout's cheapest point within the allowed drop on validation data, measured on test data."""

    readout: str
    threshold: float | None
    max_depth: int
    accuracy: float
    depth: float
    cost: float
    validation_cost: float
    against_full_depth: Difference
    against_gate: Difference | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Analysis(Result):
    """The comparison, the evidence and the policy from a validation and a test record: analysis.json."""

    loops: int
    step: str = "loop"  # what a depth counts
    unit: str = "example"  # what a row is
    labelled: bool = True  # otherwise every accuracy is the agreement with the certificate's reference
    by_position: bool | None = optional()
    private: bool | None = optional()  # whether the rows are the user's own
    training_rows: int | None = optional()
    validation_rows: int
    test_rows: int
    targets: Numbers = ()
    best_readout: str | None = None
    frontiers: Mapping[str, StoredFrontier] = field(default_factory=dict)
    evidence: Evidence
    policy: PolicyResult | None  # none with one loop

    # Of a model that the job trained.
    harder: Evidence | None = None
    overlap: float | None = None  # the fraction of test examples that a fixed training set has too
    training: tuple[LogEntry, ...] = ()
    choice: Choice | None = optional()
    baseline: CheapBaseline | None = optional()
    shipping: Shipping | None = optional()
    positions: PositionResults | None = optional()

    # Of a model that it evaluated.
    model: LoadedModel | None = optional()
    task: str | None = optional()
    settings: Json | None = optional()
    max_drop: float | None = optional()
    metric: str | None = optional()
    table: Mapping[str, OperatingPoint | None] | None = optional()  # of the "gate", the "best" and "fixed"
    shots: int | None = None
    acc: float | None = None  # for questions, lm-evaluation-harness's two metrics at full depth
    acc_norm: float | None = None
    lead_over_gate: Lead | None = None

    @property
    def measure(self) -> str:
        return "accuracy" if self.labelled else "agreement"

    @property
    def full_depth_score(self) -> float:
        return self.evidence.forced_exits.accuracy[-1]

    def curve(self, readout: str, split: Split) -> Curve:
        """A frontier that starts at loop 1, where any readout could exit all rows."""
        points, fixed = (getattr(self.frontiers[name], split) for name in (readout, "fixed"))
        return Curve(np.r_[fixed.depth[0], points.depth], np.r_[fixed.accuracy[0], points.accuracy])


@dataclass(frozen=True, kw_only=True)
class GenerationResult(Result):
    """A text run's generation.json."""

    cost: ExitCost
    samples: tuple[TextSample, ...] = ()


def write_result(file: Path, result: Result) -> None:
    write_json(file, "summary", result.to_json())


def read_result(file: Path, kind: type[R]) -> R:
    stored = read_json(file, "summary")
    with error_context(file):
        return from_json(kind, stored)


def log_entries(file: Path) -> tuple[LogEntry, ...]:
    try:
        with error_context(file):
            return tuple(from_json(LogEntry, entry) for entry in read_log(file))
    except ValueError:
        raise InputError(f"{file}: a line is not an entry of a training log") from None
