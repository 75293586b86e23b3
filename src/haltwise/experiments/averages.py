"""An experiment's summary, whose figures are means over each variant's seeds."""

from collections.abc import Sequence

import numpy as np

from haltwise.analysis.compare import depths_at, targets_for
from haltwise.analysis.evidence import Evidence
from haltwise.analysis.frontiers import Curve
from haltwise.analysis.statistics import Spread, spread
from haltwise.core.readouts import READOUTS
from haltwise.experiments.findings import Finding
from haltwise.experiments.privacy import without_paths
from haltwise.experiments.results import ByLoop, LogEntry
from haltwise.experiments.summary import (
    ExperimentSummary,
    LevelSummary,
    MeanCurve,
    Methods,
    ReadoutSummary,
    TrainingCurve,
    VariantSummary,
)
from haltwise.experiments.variants import Experiment, Variant
from haltwise.inference.timing import Timing
from haltwise.utils.storage import Json

CURVE_POINTS = 41
TIMED = (
    *("speedup", "ceiling", "realised_saving", "mean_depth", "token_weighted_depth", "rows"),
    *("full_seconds", "policy_seconds", "loop_seconds", "fixed_seconds"),
)


def summarise_experiment(
    experiment: Experiment, found: Finding, methods: Methods | None, analysis_settings: Json
) -> ExperimentSummary:
    first = experiment.variants[0].runs[0]
    settings = first.settings.model_dump(mode="json", exclude={"seed", "objective"}) if first.settings else {}
    # Every seed of the most accurate variant reaches the default targets.
    reached = max(min(run.forced_exits[-1] for run in variant.runs) for variant in experiment.variants)
    targets = analysis_settings.get("targets") or targets_for(reached)
    best = {variant.name for variant in experiment.best}
    return ExperimentSummary(
        name=experiment.name,
        task=experiment.task,
        difficulty_name=first.settings.task.difficulty_name if first.settings else "difficulty",
        settings=without_paths(settings) | {"analysis": analysis_settings | {"targets": list(targets)}},
        validation_rows=first.analysis.validation_rows,
        test_rows=first.analysis.test_rows,
        majority_rate=first.analysis.evidence.majority_rate,
        overlap=first.analysis.overlap,
        finding=found.text,
        leading=tuple(variant.name for variant in experiment.leading),
        marks=found.marks,
        variants=tuple(_variant(each, targets, best=each.name in best) for each in experiment.variants),
        positions=methods,
    )


def _variant(variant: Variant, targets: Sequence[float], *, best: bool) -> VariantSummary:
    analyses = [run.analysis for run in variant.runs]
    settings = variant.runs[0].settings
    objective = variant.objective
    evidence = [each.evidence for each in analyses]
    harder = [each.harder for each in analyses if each.harder]
    readouts = [name for name in analyses[0].frontiers if all(name in each.frontiers for each in analyses)]
    return VariantSummary(
        name=variant.name,
        kind=variant.kind,
        objective=variant.label,
        prior=variant.prior,
        beta=objective.beta if objective and "beta" not in objective.ignored else None,
        best=best,
        steps=settings.train.steps if settings else None,
        batch=settings.train.batch if settings else None,
        seeds=tuple(run.seed for run in variant.runs),
        readout=variant.primary_readout,
        forced_exits=tuple(map(spread, zip(*(run.forced_exits for run in variant.runs), strict=True))),
        harder_accuracy=spread(each.forced_exits.accuracy[-1] for each in harder),
        readouts={name: _readout(variant, name, targets) for name in readouts},
        ordering=_ordering(evidence),
        harder_ordering=_ordering(harder),
        by_difficulty=(*_levels(evidence, harder=False), *_levels(harder, harder=True)),
        timing=_timing([run.timing for run in variant.runs]),
        training=_training([each.training for each in analyses if each.training]),
    )


def _readout(variant: Variant, name: str, targets: Sequence[float]) -> ReadoutSummary:
    frontiers = [run.analysis.frontiers[name] for run in variant.runs]
    curves = [run.analysis.curve(name, "test") for run in variant.runs]
    points = [frontier.operating_point.test for frontier in frontiers]
    by_seed = (depths_at(each.test.depth, each.test.accuracy or (), targets) for each in frontiers)
    return ReadoutSummary(
        depth_at=tuple(map(spread, zip(*by_seed, strict=True))),
        depth_needed=spread(curve.depth_needed() for curve in curves),
        frontier=_mean_curve(curves),
        operating_point={
            key: spread(getattr(point, key) for point in points) for key in ("accuracy", "depth")
        },
        timing=_timing([(run.timing.readouts or {}).get(name) for run in variant.runs if run.timing]),
    )


def _timing(seeds: Sequence[Timing | None]) -> dict[str, Spread] | None:
    timed = list(filter(None, seeds))
    return {name: spread(getattr(each, name) for each in timed) for name in TIMED} if timed else None


def _mean_curve(curves: Sequence[Curve]) -> MeanCurve:
    """Seeds have different points, so each is read at the same depths, from where the first one starts."""
    depths = np.unique(curves[0].depth[1:])
    if not all(np.array_equal(curve.depth, curves[0].depth) for curve in curves):
        depths = np.unique(np.geomspace(min(curve.depth[1] for curve in curves), depths[-1], CURVE_POINTS))
    accuracy = np.array([np.interp(depths, curve.depth, curve.accuracy) for curve in curves])
    sd = tuple(accuracy.std(0, ddof=1).tolist()) if curves[1:] else None
    return MeanCurve(depth=tuple(depths.tolist()), accuracy=tuple(accuracy.mean(0).tolist()), sd=sd)


def _ordering(evidence: Sequence[Evidence]) -> dict[str, Spread]:
    names = evidence[0].ordering if evidence else ()
    return {name: spread(each.ordering.get(name) for each in evidence) for name in names}


def _levels(evidence: Sequence[Evidence], *, harder: bool) -> list[LevelSummary]:
    """Seeds share their examples, and so their levels. A probability says no more than the entropy does."""
    shown = [name for name, each in READOUTS.items() if each.featured and not each.is_probability]
    return [
        LevelSummary(
            label=levels[0].label,
            difficulty=levels[0].difficulty,
            harder=harder,
            accuracy=_by_loop([level.accuracy for level in levels]),
            exit_mass=_by_loop([level.exit_mass or () for level in levels]) or None,
            signals={
                name: _by_loop([level.signals[name] for level in levels])
                for name in shown
                if name in levels[0].signals
            },
        )
        for levels in zip(*(each.by_difficulty for each in evidence), strict=True)
    ]


def _training(logs: Sequence[Sequence[LogEntry]]) -> TrainingCurve:
    """The last loop's training accuracy, at the steps that the first seed logged."""
    steps = tuple(entry.step for entry in logs[0]) if logs else ()
    curves = [
        np.interp(steps, [e.step for e in entries], [e.accuracy[-1] for e in entries]) for entries in logs
    ]
    return TrainingCurve(step=steps, accuracy=tuple(np.mean(curves, 0).tolist()) if logs else ())


def _by_loop(seeds: Sequence[Sequence[float | None]]) -> ByLoop:
    return tuple(spread(loop).mean for loop in zip(*seeds, strict=True))
