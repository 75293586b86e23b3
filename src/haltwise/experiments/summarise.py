"""Makes the summary: from the folders of jobs, from records that the user gives, or from its own file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from haltwise.analysis.splits import check_record
from haltwise.analysis.verdict import Verdict
from haltwise.core.policy import Policy
from haltwise.core.readouts import FIXED
from haltwise.experiments.analyse import (
    Records,
    analyse_records,
    certify_record,
    diagnose_records,
    is_labelled,
)
from haltwise.experiments.averages import summarise_experiment
from haltwise.experiments.findings import Finding, finding, policy_finding
from haltwise.experiments.folder import DELETE, RunFolder
from haltwise.experiments.methods import compare_methods
from haltwise.experiments.plan import Run
from haltwise.experiments.privacy import without_paths
from haltwise.experiments.results import Analysis, GenerationResult, read_result
from haltwise.experiments.settings import AnalysisSettings, PolicySettings, RunSettings
from haltwise.experiments.summary import Claim, FinishedRun, Summary, SummaryType, UnfinishedRun
from haltwise.experiments.variants import AnalysedRun, Experiment, Variant, experiments
from haltwise.inference.timing import Timing
from haltwise.training.objectives import slug
from haltwise.utils.errors import InputError, error_context, escape_json, log
from haltwise.utils.progress import progress
from haltwise.utils.result import convert, from_json
from haltwise.utils.storage import Json, digest, read_json, write_json

DIGITS = 5
DEFINITION = 2  # of the diagnosis; one that was kept under another is made again

Judge = Callable[[Experiment], tuple[Claim, ...]]
Entry = FinishedRun | UnfinishedRun


def summarise(
    kind: SummaryType,
    name: str,
    description: str,
    runs: Sequence[Run],
    folders: Mapping[str, RunFolder],
    judge: Judge | None = None,
) -> Summary:
    """The summary of runs, given their folders by name. `judge` adds claims."""
    entries: dict[str, Any] = {run.name: _load(folders[run.name], run) for run in runs}
    settings = {run.name: run.settings.analysis for run in runs}
    analysed = [each for each in entries.values() if isinstance(each, AnalysedRun)]
    grouped = experiments(analysed) if kind == "study" else [_alone(each, kind) for each in analysed]
    with progress("diagnosing", len(analysed)) as advance:
        for experiment in grouped:
            for run, reference in experiment.with_references():
                folder = folders[run.name]
                diagnosis = _diagnosis(folders, run, reference, settings[run.name])
                has_text = folder.generation.exists()
                entries[run.name] = replace(
                    _finished(run, experiment, diagnosis),
                    error=without_paths(folder.cause_of_failure()),
                    generation=read_result(folder.generation, GenerationResult) if has_text else None,
                )
                advance(1)
    return _summary(kind, name, description, grouped, list(entries.values()), settings, judge)


def summarise_records(models: Mapping[str, Records], out: Path, settings: AnalysisSettings) -> Summary:
    """The summary of several models' records, side by side. Each one's policy is saved under `out`."""
    folders = {name: RunFolder(out / slug(name)) for name in models}
    _check_folders(folders, out)
    if len({is_labelled(records) for records in models.values()}) > 1:
        raise InputError("some of these models' records have labels and others do not; give all or none")
    runs = []
    diagnoses = []
    policies = {}
    with progress("analysing", len(models)) as advance:
        for name, records in models.items():
            with error_context(name if len(models) > 1 else None):
                for role, record in zip(("validation record", "test record"), records, strict=True):
                    check_record(record, role, labels=False)
                policies[name] = certify_record(records, settings)
                runs.append(
                    AnalysedRun(name, "", name, None, analyse_records(records, settings, policies[name]))
                )
                diagnoses.append(diagnose_records(records, settings, policies[name]))
            advance(1)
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
    finished = [_finished(run, experiment, diagnosis) for run, diagnosis in zip(runs, diagnoses, strict=True)]
    for name, policy in policies.items():
        policy.save(folders[name].policy)
    return _summary("records", ", ".join(models), "", [experiment], finished, dict.fromkeys(models, settings))


def read_summary(folder: Path) -> Summary:
    """A folder's summary.json."""
    file = RunFolder(folder).summary
    if not file.exists():
        raise InputError(f"{file}: no such file; give the --out of a study or an evaluation, or two records")
    stored = read_json(file, "summary")
    if "finding" not in stored and stored.get("type") not in get_args(SummaryType):
        raise InputError(f"{file}: this kind of summary has no report; it needs a whole summary.json")
    try:
        summary = _parse(stored)
    except InputError as error:
        raise InputError(f"{file}: {error}; run the command that made it again, which rewrites it") from None
    return _reworded(summary) if summary.is_outdated else summary


def for_display(summary: Summary) -> Summary:
    """A summary with the control characters in its text spelt out."""
    return _parse(escape_json(summary.to_json()))


def _parse(stored: Json) -> Summary:
    return from_json(Summary, stored | {"runs": [stored]} if stored.get("type") == "evaluation" else stored)


def _reworded(summary: Summary) -> Summary:
    """An earlier release's summary, with today's finding and without its paths."""
    description = without_paths(summary.description)
    if summary.type in ("evaluation", "evaluation study"):
        analysed = [AnalysedRun(run.name, "", run.name, None, run, run.timing) for run in summary.finished]
        grouped = [_alone(run, summary.type) for run in analysed]
        finished = {
            run.name: replace(
                _finished(run, experiment, stored.diagnosis),
                paper=stored.paper,
                settings=without_paths(stored.settings),
                model=stored.model and replace(stored.model, source=without_paths(stored.model.source)),
            )
            for run, experiment, stored in zip(analysed, grouped, summary.finished, strict=True)
        }
        settings = {run.name: _policy_settings(run) for run in summary.finished}
        runs = [finished.get(run.name, run) for run in summary.runs]
        made = _summary(summary.type, summary.name, description, grouped, runs, settings)
        return (
            made
            if summary.type == "evaluation"
            else replace(summary, experiments=made.experiments, runs=made.runs)
        )
    described = [replace(each, settings=without_paths(each.settings)) for each in summary.experiments]
    run = summary.only_run
    if run and run.policy:
        found = policy_finding(described[0].task, run.variant, run, run.timing)
        described = [replace(described[0], finding=found.text, marks=found.marks)]
        summary = replace(summary, headline=found.headline, finding=found.text)
    return replace(summary, description=description, experiments=tuple(described))


def _policy_settings(run: FinishedRun) -> AnalysisSettings:
    stored = run.settings or {}
    return AnalysisSettings.parse({key: stored[key] for key in PolicySettings.model_fields if key in stored})


def _summary(
    kind: SummaryType,
    name: str,
    description: str,
    grouped: Sequence[Experiment],
    runs: Sequence[Entry],
    settings: Mapping[str, AnalysisSettings],
    judge: Judge | None = None,
) -> Summary:
    findings = []
    described = []
    for experiment in grouped:
        methods = compare_methods(experiment)
        found = finding(experiment, methods)
        findings.append(found)
        analysis = settings[experiment.variants[0].runs[0].name].model_dump(mode="json")
        claims = judge(experiment) if judge else ()
        described.append(replace(summarise_experiment(experiment, found, methods, analysis), claims=claims))
    found = findings[0] if findings else Finding("No run has finished, so nothing was measured.")
    if kind == "evaluation study" and findings:
        found = Finding(f"{len(findings)} of {len(runs)} evaluations finished.")
    summary = Summary(
        type=kind,
        name=name,
        description=without_paths(description),
        headline=found.headline,
        finding=found.text,
        experiments=tuple(described),
        runs=tuple(runs),
    )
    return _parse(_rounded(summary.to_json())) if kind in ("study", "records") else summary


def _check_folders(folders: Mapping[str, RunFolder], out: Path) -> None:
    if len({folder.path for folder in folders.values()} - {out, out / "figures"}) < len(folders):
        names = ", ".join(map(repr, folders))
        raise InputError(f"the names {names} must give different folders; use letters and digits")
    for folder in folders.values():
        if folder.holds_a_job():
            raise InputError(f"{folder.path} holds a run, whose policy would be replaced; use another --out")


def _alone(run: AnalysedRun, kind: SummaryType) -> Experiment:
    """An evaluation, which is compared with no other."""
    name = run.name if kind == "evaluation study" else ""
    variant = run.analysis.model.name if run.analysis.model else run.name
    return Experiment(name, run.analysis.task or "", [Variant([replace(run, variant=variant)])])


def _load(folder: RunFolder, run: Run) -> AnalysedRun | UnfinishedRun:
    settings = run.settings if isinstance(run.settings, RunSettings) else None
    error = folder.cause_of_failure()
    # An evaluation that failed may have been refused, as one of another model than its folder's.
    if folder.analysis.exists() and (settings or not error):
        try:
            timing = read_result(folder.timing, Timing) if folder.timing.exists() else None
            analysis = read_result(folder.analysis, Analysis)
        except InputError as unreadable:
            error = f"{unreadable}; {DELETE}"
        else:
            if analysis.private is None:
                analysis = replace(analysis, private=not settings or bool(settings.task.files))
            return AnalysedRun(run.name, run.experiment, run.variant, settings, analysis, timing)
    return UnfinishedRun(
        name=run.name,
        experiment=run.experiment,
        variant=run.variant,
        seed=settings.seed if settings else None,
        status="failed" if error else "unfinished",
        error=without_paths(error),
    )


def _diagnosis(
    by_name: Mapping[str, RunFolder],
    run: AnalysedRun,
    reference: AnalysedRun | None,
    settings: AnalysisSettings,
) -> Verdict | None:
    """A run's diagnosis, which its folder keeps until its own or its reference's analysis changes."""
    if run.analysis.loops == 1:
        return None
    folders = [by_name[each.name] for each in (run, reference) if each]
    file = folders[0].diagnosis
    inputs = digest(DEFINITION, *(folder.analysis.read_bytes() for folder in folders))
    try:
        kept = read_json(file, "summary") if file.exists() else {}
        if kept.get("inputs") != inputs:
            # A gate that the objective never trained is not the readout that the model relies on.
            readout = (run.settings.objective.own_readout or FIXED.name) if run.settings else None
            own, *others = (folder.records() for folder in folders)
            found = diagnose_records(
                own, settings, Policy.load(folders[0].policy), next(iter(others), None), readout
            )
            kept = {"type": "diagnosis", "inputs": inputs, "diagnosis": found.to_json()}
            write_json(file, "summary", kept)
        with error_context(file):
            return replace(
                from_json(Verdict, kept.get("diagnosis")), against=reference.name if reference else None
            )
    except InputError as error:
        log.warning("%s is not diagnosed: %s", run.name, error)
        return None


def _finished(run: AnalysedRun, experiment: Experiment, diagnosis: Verdict | None) -> FinishedRun:
    analysis = run.analysis
    curves = {name: replace(frontier.test, accuracy=None) for name, frontier in analysis.frontiers.items()}
    is_evaluation = analysis.model is not None
    if not is_evaluation:  # its variant has the means of these
        evidence = replace(analysis.evidence, by_difficulty=())
        analysis = replace(analysis, frontiers={}, evidence=evidence, harder=None, training=())
    return convert(
        analysis,
        FinishedRun,
        name=run.name,
        experiment=experiment.name,
        variant=experiment.variants[0].name if is_evaluation else run.variant,
        seed=run.seed,
        finding=finding(experiment).text if is_evaluation else None,
        accuracy=analysis.full_depth_score if analysis.labelled or not is_evaluation else None,
        first_loop_accuracy=run.forced_exits[0],
        diagnosis=diagnosis,
        timing=run.timing,
        perplexity=curves if curves["fixed"].perplexity else None,
    )


def _rounded(value: Any) -> Any:
    """A JSON value to significant digits, which halves the file."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value
