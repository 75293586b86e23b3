"""The one summary, which every command returns and every page is drawn from.

Its fields are the keys of summary.json, so a new one needs a default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from haltwise.analysis.statistics import Spread
from haltwise.analysis.verdict import Bottleneck, Gap, Verdict
from haltwise.experiments.results import Analysis, ByLoop, GenerationResult, Numbers, Points
from haltwise.experiments.settings import AnalysisSettings
from haltwise.inference.timing import Timing
from haltwise.utils.result import Result, data_frame, optional, single_values
from haltwise.utils.storage import Json

Status = Literal["holds", "does not hold", "inconclusive", "not run"]
SummaryType = Literal["study", "records", "evaluation", "evaluation study"]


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
class PublishedResult(Result):
    """The paper's accuracy and depth for an evaluation, and the settings in which this one differs."""

    gate: Mapping[str, float]
    best: Mapping[str, float]
    departures: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class UnfinishedRun(Result):
    name: str
    experiment: str | None = optional()
    variant: str | None = optional()
    seed: int | None = optional()
    status: Literal["unfinished", "failed"]
    error: str | None


@dataclass(frozen=True, kw_only=True, repr=False)
class FinishedRun(Analysis):
    """A run's results. In a study of trained models, the frontiers are in its variant instead."""

    name: str
    experiment: str = ""
    variant: str = ""
    seed: int = 0
    status: Literal["finished"] = "finished"
    error: str | None = None  # a run may fail after its analysis, while it is being timed
    finding: str | None = optional()  # of an evaluation
    accuracy: float | None  # at full depth; None for an evaluation without labels
    first_loop_accuracy: float
    diagnosis: Verdict | None
    timing: Timing | None
    perplexity: Mapping[str, Points] | None = optional()
    generation: GenerationResult | None = optional()
    paper: PublishedResult | None = None

    def __repr__(self) -> str:
        return f"<Run {self.name!r}>"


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
    label: str | None = optional()  # what it is, where it is a policy


@dataclass(frozen=True, kw_only=True)
class Method(Result):
    """A way to give each position a depth, in its best variant. Its accuracies are on test rows."""

    name: str
    variant: str
    rule: str  # its own
    best_rules: tuple[str, ...]  # for each seed
    own: Spread  # within the budget
    best: Spread
    readout_gap: Gap  # the best rule's accuracy minus its own rule's
    trajectory_gap: Gap  # the baseline's best minus its best
    bottleneck: Bottleneck
    training_work: float
    needs: Spread | None = optional()  # the least work at which its own rule stays near its best
    reaches: Spread | None = optional()  # the accuracy there
    work: Numbers  # under its own rule, at each threshold
    accuracy: Numbers


@dataclass(frozen=True, kw_only=True)
class Methods(Result):
    budget: float  # a token's mean work
    baseline: str
    methods: tuple[Method, ...]

    @property
    def are_several(self) -> bool:
        """Whether there is a comparison, which then leads the finding and the page."""
        return len(self.methods) > 1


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
    positions: Methods | None = optional()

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
class Summary(Result):
    """What a study, a fine-tuning, an evaluation or a report found.

    A summary of one run also has that run's attributes, such as `policy`, `timing` and `diagnosis`.
    """

    type: SummaryType = "study"
    name: str
    description: str
    headline: str  # one sentence, with which the finding begins
    finding: str
    caution: str | None = optional()  # what a reader must know before its figures
    claims: tuple[Claim, ...] = ()  # those that are about all of its runs
    experiments: tuple[ExperimentSummary, ...] = ()
    runs: tuple[FinishedRun | UnfinishedRun, ...]
    is_outdated: bool = field(default=False, metadata={"apart": True})  # an earlier release worded it

    @property
    def finished(self) -> list[FinishedRun]:
        return [run for run in self.runs if isinstance(run, FinishedRun)]

    @property
    def only_run(self) -> FinishedRun | None:
        return self.finished[0] if len(self.runs) == 1 and self.finished else None

    def __getattr__(self, name: str) -> Any:
        runs = vars(self).get("runs", ())
        if len(runs) == 1 and not name.startswith("_") and hasattr(runs[0], name):
            return getattr(runs[0], name)
        raise AttributeError(f"this summary of {len(runs)} runs has no attribute {name!r}; see its runs")

    def __repr__(self) -> str:
        if self.type == "evaluation":
            return f"<Evaluation of {self.name}>"
        return f"<Study {self.name!r} of {len(self.runs)} runs>"

    def to_json(self) -> Json:
        """An evaluation's has the keys of its one run at the top."""
        stored = super().to_json()
        return stored.pop("runs")[0] | stored if self.type == "evaluation" else stored

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each run; for one evaluation, for each readout's operating point."""
        if self.type == "evaluation":
            return data_frame([single_values(each.to_json()) for each in self.finished[0].frontiers.values()])
        return data_frame([single_values(run.to_json() | {"frontiers": {}}) for run in self.runs])
