"""The types of what a pipeline stores: a run's analysis and timing, and a report's summary.

Their fields are the keys of the JSON files, which released versions wrote too. A new field needs a default.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from haltwise.analysis.certificate import Calibration
from haltwise.analysis.compare import Difference, FrontierSummary, Lead
from haltwise.analysis.evidence import Baselines, Evidence, ForcedExits, Oracles
from haltwise.analysis.frontiers import Curve
from haltwise.analysis.statistics import Interval, Spread
from haltwise.analysis.verdict import Verdict
from haltwise.experiments.plan import AnalysisSettings
from haltwise.inference.generation.measure import ExitCost
from haltwise.inference.timing import Timing
from haltwise.utils.errors import InputError, error_context, escape_json
from haltwise.utils.result import Result, data_frame, from_json, optional, single_values
from haltwise.utils.storage import Json, read_json, write_json

R = TypeVar("R", bound=Result)
Split = Literal["validation", "test"]
Status = Literal["holds", "does not hold", "inconclusive", "not run"]
Numbers = tuple[float, ...]
ByLoop = tuple[float | None, ...]

# One model's records.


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
    input: str | None  # where the run has its inputs
    label: str
    answer: str
    depth: int
    confidence: float


@dataclass(frozen=True, kw_only=True)
class PolicyOnTest(Result):
    accuracy: float
    drop: float
    depth: float
    token_depth: float
    mistakes: int | None = optional()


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


@dataclass(frozen=True, kw_only=True, repr=False)
class Analysis(Result):
    """The comparison, the evidence and the policy from a validation and a test record."""

    loops: int
    validation_rows: int
    test_rows: int
    targets: Numbers
    best_readout: str | None
    frontiers: Mapping[str, StoredFrontier]
    evidence: Evidence
    policy: PolicyResult | None  # none with one loop
    by_position: bool | None = optional()

    def curve(self, readout: str, split: Split) -> Curve:
        """A frontier that starts at loop 1, where any readout could exit all rows."""
        points, fixed = (getattr(self.frontiers[name], split) for name in (readout, "fixed"))
        return Curve(np.r_[1.0, points.depth], np.r_[fixed.accuracy[0], points.accuracy])


@dataclass(frozen=True, kw_only=True, repr=False)
class StoredDiagnosis(Verdict):
    nulls: tuple[Baselines, ...]
    against: str | None = None  # the run that its trajectory was held to


@dataclass(frozen=True, kw_only=True)
class Check(Result):
    """A statistic that is held to a margin."""

    statistic: str
    unit: str
    margin: float
    side: Literal["above", "below"]
    seeds: int
    by_prior: Mapping[str, float]
    mean: float | None = None
    sd: float | None = None
    low: float | None = None
    high: float | None = None
    status: Status
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Claim(Result):
    id: str
    claim: str
    paper: str  # the paper's own figure for it
    status: Status
    notes: tuple[str, ...]
    checks: tuple[Check, ...]


@dataclass(frozen=True, kw_only=True)
class UnfinishedRun(Result):
    name: str
    experiment: str | None = optional()
    variant: str | None = optional()
    seed: int | None = optional()
    status: Literal["unfinished", "failed"]
    error: str | None


# A study of trained models, or a report on given records.


@dataclass(frozen=True, kw_only=True)
class LogEntry(Result):
    step: int
    seconds: float
    loss: Numbers
    accuracy: Numbers


@dataclass(frozen=True, kw_only=True, repr=False)
class RunAnalysis(Analysis):
    """A trained run's analysis.json."""

    type: str = "analysis"
    harder: Evidence | None = None
    overlap: float | None = None  # the fraction of test examples that a fixed training set has too
    training: tuple[LogEntry, ...] = ()


@dataclass(frozen=True, kw_only=True)
class KeptDiagnosis(Result):
    """A trained run's diagnosis.json."""

    type: str = "diagnosis"
    inputs: str  # a hash of the analyses that it belongs to
    diagnosis: StoredDiagnosis


@dataclass(frozen=True, kw_only=True)
class RunTiming(Timing):
    """A trained run's timing.json."""

    readouts: Mapping[str, Timing] | None = optional()  # each at its operating point


@dataclass(frozen=True, kw_only=True)
class TextSample(Result):
    prompt: str
    pieces: tuple[str, ...]
    depths: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class GenerationResult(Result):
    """A text run's generation.json."""

    cost: ExitCost
    samples: tuple[TextSample, ...]


@dataclass(frozen=True, kw_only=True)
class RunEvidence(Result):
    forced_exits: ForcedExits
    oracles: Oracles
    overthinking: float
    nulls: tuple[Baselines, ...]


@dataclass(frozen=True, kw_only=True)
class FinishedRun(Result):
    name: str
    experiment: str
    variant: str
    seed: int
    status: Literal["finished"] = "finished"
    error: str | None = None  # a run may fail after its analysis, while it is being timed
    perplexity: Mapping[str, Points] | None = optional()
    generation: GenerationResult | None = optional()
    accuracy: float
    first_loop_accuracy: float
    evidence: RunEvidence
    policy: PolicyResult | None
    diagnosis: StoredDiagnosis | None
    timing: RunTiming | None


@dataclass(frozen=True, kw_only=True)
class MeanCurve(Result):
    depth: Numbers
    accuracy: Numbers
    sd: Numbers | None


@dataclass(frozen=True, kw_only=True)
class ReadoutSummary(Result):
    depth_at: tuple[Spread, ...]
    depth_needed: Spread
    frontier: MeanCurve
    operating_point: Mapping[str, Spread] | None = None  # its accuracy and depth
    timing: Mapping[str, Spread] | None = None


@dataclass(frozen=True, kw_only=True)
class LevelSummary(Result):
    label: str
    difficulty: float
    harder: bool
    accuracy: ByLoop
    exit_mass: ByLoop | None
    signals: Mapping[str, ByLoop]


@dataclass(frozen=True, kw_only=True)
class TrainingCurve(Result):
    step: tuple[int, ...]
    accuracy: Numbers


@dataclass(frozen=True, kw_only=True)
class VariantSummary(Result):
    """The runs that differ only in their seed, as means over the seeds."""

    name: str
    kind: str
    objective: str  # its label; in a report on given records, the model's name
    prior: str
    beta: float | None  # none without a gate
    best: bool  # whether this is its objective's best β
    steps: int | None
    batch: int | None
    seeds: tuple[int, ...]
    readout: str  # its own, or else the best confidence readout
    forced_exits: tuple[Spread, ...]
    harder_accuracy: Spread
    readouts: Mapping[str, ReadoutSummary]
    ordering: Mapping[str, Spread]
    harder_ordering: Mapping[str, Spread]
    by_difficulty: tuple[LevelSummary, ...]
    timing: Mapping[str, Spread] | None
    training: TrainingCurve


@dataclass(frozen=True, kw_only=True)
class Mark(Result):
    """A point on a frontier that the finding quotes."""

    variant: str
    readout: str
    depth: float
    accuracy: float


@dataclass(frozen=True, kw_only=True)
class ExperimentSummary(Result):
    """The variants that share a task and a model size, and so can be compared."""

    name: str
    task: str
    difficulty_name: str
    settings: Json  # its recipe's; given records have only [analysis]
    validation_rows: int
    test_rows: int
    majority_rate: float
    overlap: float | None
    finding: str
    leading: tuple[str, ...]  # the variants that the finding is about
    marks: tuple[Mark, ...]
    variants: tuple[VariantSummary, ...]
    claims: tuple[Claim, ...] = ()

    def __post_init__(self) -> None:
        if not self.variants or any(each.readout not in each.readouts for each in self.variants):
            raise ValueError("it lacks its variants or their readouts")

    @property
    def analysis(self) -> AnalysisSettings:
        return AnalysisSettings.parse(self.settings.get("analysis", {}))

    @property
    def loops(self) -> int:
        return max(len(variant.forced_exits) for variant in self.variants)


@dataclass(frozen=True, kw_only=True, repr=False)
class StudySummary(Result):
    """What `haltwise.study` returns for trained models, and `haltwise.report` for given records."""

    type: Literal["study", "records"] = "study"
    name: str
    description: str
    finding: str
    experiments: tuple[ExperimentSummary, ...]
    runs: tuple[FinishedRun | UnfinishedRun, ...]
    caution: str | None = optional()  # what a reader must know before its figures

    def __repr__(self) -> str:
        return f"<Study {self.name!r} of {len(self.runs)} runs>"

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each run."""
        return data_frame([single_values(run.to_json()) for run in self.runs])


# An evaluation, and a study of several.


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
class EvaluationAnalysis(Analysis):
    """An evaluation's analysis.json. Without labels, every accuracy is the agreement with full depth."""

    name: str
    description: str
    model: LoadedModel
    task: str
    unit: str = "question"  # what a row is
    shots: int | None
    settings: Json
    labelled: bool
    metric: str
    accuracy: float | None
    acc: float | None  # for questions, lm-evaluation-harness's two metrics at full depth
    acc_norm: float | None
    max_drop: float
    table: Mapping[str, OperatingPoint | None]  # of the "gate", the "best" readout and "fixed" depth
    lead_over_gate: Lead | None
    diagnosis: StoredDiagnosis
    policy: PolicyResult


@dataclass(frozen=True, kw_only=True)
class EvaluationTiming(Timing):
    """An evaluation's timing.json."""

    policy: str
    batch_size: int | None
    baseline_name: str | None = optional()
    certified: bool | None = optional()


@dataclass(frozen=True, kw_only=True)
class PublishedResult(Result):
    """The paper's accuracy and depth for an evaluation, and the settings in which this one differs."""

    gate: Mapping[str, float]
    best: Mapping[str, float]
    departures: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class EvaluationSummary(EvaluationAnalysis):
    """What `haltwise.evaluate` returns."""

    type: Literal["evaluation"] = "evaluation"
    finding: str
    timing: EvaluationTiming
    paper: PublishedResult | None = None

    def __repr__(self) -> str:
        return f"<Evaluation of {self.name}>"

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each readout, at its uncertified operating point."""
        return data_frame([single_values(frontier.to_json()) for frontier in self.frontiers.values()])


@dataclass(frozen=True, kw_only=True, repr=False)
class FinishedEvaluation(EvaluationSummary):
    status: Literal["finished"] = "finished"
    error: None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class EvaluationStudy(Result):
    """What `haltwise.study` returns for a recipe of evaluations."""

    type: Literal["evaluation study"] = "evaluation study"
    name: str
    description: str
    finding: str
    claims: tuple[Claim, ...] = ()
    runs: tuple[UnfinishedRun | FinishedEvaluation, ...]

    @property
    def finished(self) -> list[FinishedEvaluation]:
        return [run for run in self.runs if isinstance(run, FinishedEvaluation)]

    def __repr__(self) -> str:
        return f"<Study {self.name!r} of {len(self.runs)} evaluations>"

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each evaluation."""
        rows = ({key: each for key, each in run.to_json().items() if key != "frontiers"} for run in self.runs)
        return data_frame([*map(single_values, rows)])


Summary = StudySummary | EvaluationSummary | EvaluationStudy
SUMMARIES: dict[str, type[Summary]] = {
    "study": StudySummary,
    "records": StudySummary,
    "evaluation": EvaluationSummary,
    "evaluation study": EvaluationStudy,
}


def write_result(file: Path, result: Result) -> None:
    write_json(file, "summary", result.to_json())


def read_result(file: Path, kind: type[R]) -> R:
    stored = read_json(file, "summary")
    with error_context(file):
        return from_json(kind, stored)


def read_summary(folder: Path, *, escaped: bool = False) -> Summary:
    """A folder's summary.json. `escaped` spells out the control characters in its text, for display."""
    file = folder / "summary.json"
    if not file.exists():
        raise InputError(f"{file}: no such file; give the --out of a study or an evaluation, or two records")
    stored = read_json(file, "summary")
    if (kind := str(stored.get("type"))) not in SUMMARIES:
        raise InputError(f"{file}: a summary of type {kind!r} has no report; it needs a whole summary.json")
    try:
        return from_json(SUMMARIES[kind], escape_json(stored) if escaped else stored)
    except InputError as error:
        raise InputError(f"{file}: {error}; run the command that made it again, which rewrites it") from None
