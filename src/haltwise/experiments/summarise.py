"""A study's summary, with means over seeds: from its runs' folders, or from records that the user gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from haltwise.analysis.compare import depths_at, targets_for
from haltwise.analysis.evidence import Evidence
from haltwise.analysis.frontiers import Curve
from haltwise.analysis.scores import BY_POSITION
from haltwise.analysis.splits import check_record
from haltwise.analysis.statistics import Spread, spread
from haltwise.core.policy import Policy
from haltwise.core.readouts import FIXED, READOUTS
from haltwise.experiments.analyse import Records, analyse_records, diagnose_records, is_labelled
from haltwise.experiments.folder import DELETE, EVALUATION, RUN, RunFolder
from haltwise.experiments.plan import AnalysisSettings, Run, RunSettings
from haltwise.experiments.recipe import Recipe
from haltwise.experiments.summary import (
    ByLoop,
    Claim,
    ExperimentSummary,
    FinishedRun,
    GenerationResult,
    KeptDiagnosis,
    LevelSummary,
    LogEntry,
    MeanCurve,
    ReadoutSummary,
    RunAnalysis,
    RunEvidence,
    RunTiming,
    StoredDiagnosis,
    StudySummary,
    TrainingCurve,
    UnfinishedRun,
    VariantSummary,
    read_result,
    write_result,
)
from haltwise.experiments.variants import AnalysedRun, Experiment, Variant, experiments, finding
from haltwise.inference.timing import Timing
from haltwise.training.objectives import slug
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.progress import progress
from haltwise.utils.result import convert, from_json
from haltwise.utils.storage import Json, digest

DIGITS = 5
DEFINITION = 2  # of the diagnosis; one that was kept under another is made again
CURVE_POINTS = 41
TIMED = (
    *("speedup", "ceiling", "realised_saving", "mean_depth", "token_weighted_depth", "rows"),
    *("full_seconds", "policy_seconds", "loop_seconds", "fixed_seconds"),
)
UNLABELLED = "These rows have no labels, so accuracy means agreement with full depth throughout."

Judge = Callable[[Experiment], tuple[Claim, ...]]


def summarise(
    folders: Mapping[str, RunFolder],
    recipe: Recipe,
    runs: Sequence[Run[RunSettings]],
    judge: Judge | None = None,
) -> StudySummary:
    """The summary of runs, given their folders by name. `judge` adds claims."""
    entries: dict[str, Any] = {run.name: _load(folders[run.name], run) for run in runs}
    analysed = [each for each in entries.values() if isinstance(each, AnalysedRun)]
    grouped = experiments(analysed)
    with progress("diagnosing", len(analysed)) as advance:
        for experiment in grouped:
            for run, reference in experiment.with_references():
                folder = folders[run.name]
                entries[run.name] = replace(
                    _finished(run, experiment, _diagnosis(folders, run, reference)),
                    error=folder.cause_of_failure(),
                    generation=read_result(folder.generation, GenerationResult)
                    if folder.generation.exists()
                    else None,
                )
                advance(1)
    described = []
    for experiment in grouped:
        settings = experiment.variants[0].runs[0].settings
        assert settings
        stored = settings.model_dump(mode="json", exclude={"seed", "objective"})
        described.append(_experiment(experiment, stored, settings.task.difficulty_name, judge))
    return _study(recipe.name, recipe.description, described, list(entries.values()))


def summarise_records(models: Mapping[str, Records], out: Path, settings: AnalysisSettings) -> StudySummary:
    """The summary of several models' records, side by side. Each one's policy is saved under `out`."""
    folders = {name: RunFolder(out / slug(name)) for name in models}
    if len({folder.path for folder in folders.values()} - {out, out / "figures"}) < len(models):
        raise InputError(
            f"the names {', '.join(map(repr, models))} must give different folders; use letters and digits"
        )
    runs, diagnoses, policies = [], [], {}
    with progress("analysing", len(models)) as advance:
        for name, records in models.items():
            if any((folders[name].path / manifest).exists() for manifest in (RUN, EVALUATION)):
                raise InputError(
                    f"{folders[name].path} holds a run, whose policy would be replaced; use another --out"
                )
            with error_context(name if len(models) > 1 else None):
                for role, record in zip(("validation record", "test record"), records, strict=True):
                    check_record(record, role, labels=False)
                analysis, policies[name] = analyse_records(records, settings)
                diagnoses.append(diagnose_records(records, settings, policies[name]))
            runs.append(AnalysedRun(name, "", name, None, convert(analysis, RunAnalysis)))
            advance(1)
    if len({is_labelled(records) for records in models.values()}) > 1:
        raise InputError("some of these models' records have labels and others do not; give all or none")
    if len({run.analysis.by_position for run in runs}) > 1:
        raise InputError(
            "some of these models get hardly any row entirely right; compare them all by position, with "
            "by_position=True"
        )
    first, *others = (test for _, test in models.values())
    if not all(np.array_equal(first.ids, each.ids) for each in others):
        log.warning(
            "these models were recorded on different test rows, so some of their differences are the data's"
        )
    experiment = Experiment("", first.origin.task or "these records", [Variant([run]) for run in runs])
    described = _experiment(experiment, {"analysis": settings.model_dump(mode="json")}, "difficulty", None)
    finished = [_finished(run, experiment, diagnosis) for run, diagnosis in zip(runs, diagnoses, strict=True)]
    for name, policy in policies.items():
        assert policy
        policy.save(folders[name].policy)
    description = "" if is_labelled(next(iter(models.values()))) else UNLABELLED
    return replace(_study(", ".join(models), description, [described], finished), type="records")


def _study(
    name: str, description: str, described: Sequence[ExperimentSummary], runs: Sequence[Any]
) -> StudySummary:
    sentence = described[0].finding if described else "No run has finished, so nothing was measured."
    summary = StudySummary(
        name=name, description=description, finding=sentence, experiments=tuple(described), runs=tuple(runs)
    )
    return from_json(StudySummary, _rounded(summary.to_json()))


def _load(folder: RunFolder, run: Run[RunSettings]) -> AnalysedRun | UnfinishedRun:
    error = folder.cause_of_failure()
    if folder.analysis.exists():
        try:
            timing = read_result(folder.timing, RunTiming) if folder.timing.exists() else None
            analysis = read_result(folder.analysis, RunAnalysis)
            return AnalysedRun(run.name, run.experiment, run.variant, run.settings, analysis, timing)
        except InputError as unreadable:
            error = f"{unreadable}; {DELETE}"
    names = {"name": run.name, "experiment": run.experiment, "variant": run.variant}
    return UnfinishedRun(
        **names, seed=run.settings.seed, status="failed" if error else "unfinished", error=error
    )


def _diagnosis(
    by_name: Mapping[str, RunFolder], run: AnalysedRun, reference: AnalysedRun | None
) -> StoredDiagnosis | None:
    """A run's diagnosis, which its folder keeps until its own or its reference's analysis changes."""
    if run.analysis.loops == 1:
        return None
    folders = [by_name[each.name] for each in (run, reference) if each]
    file, inputs = (
        folders[0].diagnosis,
        digest(DEFINITION, *(folder.analysis.read_bytes() for folder in folders)),
    )
    try:
        if not file.exists() or (kept := read_result(file, KeptDiagnosis)).inputs != inputs:
            assert run.settings
            readout = (
                run.settings.objective.own_readout or FIXED.name
            )  # a gate that it never trained is not it
            own, *others = (folder.records() for folder in folders)
            found = diagnose_records(
                own, run.settings.analysis, Policy.load(folders[0].policy), next(iter(others), None), readout
            )
            write_result(file, kept := KeptDiagnosis(inputs=inputs, diagnosis=found))
    except InputError as error:
        log.warning("%s is not diagnosed: %s", run.name, error)
        return None
    return replace(kept.diagnosis, against=reference.name if reference else None)


def _finished(run: AnalysedRun, experiment: Experiment, diagnosis: StoredDiagnosis | None) -> FinishedRun:
    curves = {
        name: replace(frontier.test, accuracy=None) for name, frontier in run.analysis.frontiers.items()
    }
    return FinishedRun(
        name=run.name,
        experiment=experiment.name,
        variant=run.variant,
        seed=run.seed,
        perplexity=curves if curves["fixed"].perplexity else None,
        accuracy=run.forced_exits[-1],
        first_loop_accuracy=run.forced_exits[0],
        evidence=convert(run.analysis.evidence, RunEvidence),
        policy=run.analysis.policy,
        diagnosis=diagnosis,
        timing=run.timing,
    )


def _experiment(
    experiment: Experiment, settings: Json, difficulty_name: str, judge: Judge | None
) -> ExperimentSummary:
    analysis, best = experiment.variants[0].runs[0].analysis, {variant.name for variant in experiment.best}
    sentence, marks = finding(experiment)
    # Every seed of the most accurate variant reaches the default targets.
    reached = max(min(run.forced_exits[-1] for run in variant.runs) for variant in experiment.variants)
    targets = settings["analysis"].get("targets") or targets_for(reached)
    return ExperimentSummary(
        name=experiment.name,
        task=experiment.task,
        difficulty_name=difficulty_name,
        settings=settings | {"analysis": settings["analysis"] | {"targets": list(targets)}},
        validation_rows=analysis.validation_rows,
        test_rows=analysis.test_rows,
        majority_rate=analysis.evidence.majority_rate,
        overlap=analysis.overlap,
        finding=f"{sentence} {BY_POSITION}" if analysis.by_position else sentence,
        leading=tuple(variant.name for variant in experiment.leading),
        marks=marks,
        variants=tuple(
            _variant(variant, targets, best=variant.name in best) for variant in experiment.variants
        ),
        claims=judge(experiment) if judge else (),
    )


def _variant(variant: Variant, targets: Sequence[float], *, best: bool) -> VariantSummary:
    analyses, settings, objective = (
        [run.analysis for run in variant.runs],
        variant.runs[0].settings,
        variant.objective,
    )
    evidence, harder = [each.evidence for each in analyses], [each.harder for each in analyses if each.harder]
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


def _rounded(value: Any) -> Any:
    """A JSON value to significant digits, which halves the file."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value
