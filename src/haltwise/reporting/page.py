"""What the one page says, and in which order."""

from collections.abc import Iterator, Sequence

from haltwise.analysis.statement import counted
from haltwise.experiments.findings import reference_of
from haltwise.experiments.summary import ExperimentSummary, FinishedRun, Summary
from haltwise.reporting import figures, positions, run_tables, tables
from haltwise.reporting.overview import diagnosis_notes, featured_runs, policy_notes, runs_of, shipped
from haltwise.reporting.pieces import Facts, Note, Page, Part, Piece, Sample

TARGETS = {
    "answer": 'at the answer alone (targets = "answer")',
    "all": 'at every sub-expression or prefix (targets = "all"); only the answer is scored',
    "each": 'at every token, each of which is scored (targets = "each")',
}


def page_of(summary: Summary) -> Page:
    """An opening about all the runs, and then a part for each experiment."""
    opening: list[Piece] = [*run_tables.failures(summary)]
    if summary.type == "evaluation study":
        opening += run_tables.gates_and_readouts(summary.finished)
        opening += run_tables.leads(summary.finished)
    is_named = len(summary.experiments) > 1 or summary.type == "evaluation study"
    parts = {
        each.name: _part(summary, each, (each.name or "unnamed") if is_named else "")
        for each in summary.experiments
    }
    details = summary.finding.removeprefix(summary.headline).strip()
    return Page(
        summary.type,
        summary.name,
        summary.description,
        summary.headline,
        details,
        Part("", "", {"": opening}),
        parts,
    )


def _part(summary: Summary, experiment: ExperimentSummary, name: str) -> Part:
    finished = runs_of(summary, experiment)
    featured = featured_runs(summary, experiment)
    first = finished[0]
    style = figures.Style(first.measure, first.step)
    timing = [*run_tables.timing(finished)] if len(finished) == 1 else [*tables.timing(experiment, finished)]
    untimed = Note("No run was timed. The command haltwise bench times a model under its policy.")
    caution = [Note(summary.caution)] if summary.caution and experiment is summary.experiments[0] else []
    sections: dict[str, list[Piece]] = {
        "": [
            *(shipped(first) if len(finished) == 1 else ()),
            *([*positions.lead(experiment, style)] or figures.lead(experiment, style)),
            *caution,
            Facts(_facts(experiment, finished)),
        ],
        "A depth for each position": [*positions.pieces(experiment, finished, style)],
        "Policies": [
            *policy_notes(featured),
            *run_tables.policies(finished),
            *run_tables.mistakes(featured),
            *run_tables.slices(featured),
        ],
        "Time": [*timing, *tables.timing_by_readout(experiment, style.measure)] or [untimed],
        "Operating points": [*run_tables.operating_points(first)],
        "Frontiers": [*figures.readout_frontiers(experiment, style), *figures.perplexity_frontiers(featured)],
        "Trajectories": [
            *figures.exits_by_difficulty(experiment, style),
            *figures.forced_exits(experiment, style),
        ],
        "Depth needed": [*tables.objectives(experiment), *tables.readouts(experiment)],
        "Diagnosis": [
            *diagnosis_notes(featured[-1:] if summary.type == "study" else featured),
            *run_tables.diagnoses(finished),
            *run_tables.evidence(featured),
        ],
        "Generation": [*run_tables.exit_costs(finished), *_samples(featured)],
        "Refitted gates": [*figures.refits(experiment, style), *tables.refits(experiment)],
        "Difficulty": [*figures.signals_by_difficulty(experiment), *tables.ordering(experiment)],
        "Training": [*figures.training(experiment, style)],
    }
    return Part(name, experiment.finding if experiment.finding != summary.finding else "", sections)


def _samples(runs: Sequence[FinishedRun]) -> Iterator[Piece]:
    for run in runs:
        if run.generation and run.generation.samples:
            texts = [
                (each.prompt, list(zip(each.pieces, each.depths, strict=False)))
                for each in run.generation.samples
            ]
            yield Sample(f"Greedy text from {run.name}, coloured by each token's depth", run.loops, texts)
        elif run.generation:
            yield Note(
                "Samples that continue your texts are in the run's samples.json. --embed-texts shows them "
                "here."
            )


def _facts(experiment: ExperimentSummary, runs: Sequence[FinishedRun]) -> dict[str, str]:
    first = runs[0]
    task = experiment.task if first.shots is None else f"{experiment.task}, {first.shots}-shot"
    facts = {
        "Task": f"{task}; the commonest answer scores {experiment.majority_rate:.1%}",
        "Examples": f"{experiment.validation_rows:,} for validation, {experiment.test_rows:,} for test",
    }
    if not first.labelled:
        facts["Labels"] = f"None, so every score is the agreement with {reference_of(first)}"
    if first.model:
        return facts | _evaluated(first)
    if "model" in experiment.settings:
        return facts | _trained(experiment, runs)
    return facts | {"Models": ", ".join(f"{run.name} ({counted(run.loops, run.step)})" for run in runs)}


def _evaluated(run: FinishedRun) -> dict[str, str]:
    model = run.model
    settings = run.settings or {}
    assert model
    loading = {"revision": model.revision, "exits": list(model.exits) or None, "state seed": model.state_seed}
    given = (f"{name} {value}" for name, value in loading.items() if value is not None)
    facts = {"Model": ", ".join([model.source, counted(run.loops, run.step), model.dtype, *given])}
    if settings.get("limit"):
        facts["Sample"] = f"At most {settings['limit']} rows of each split, with seed {settings.get('seed')}"
    if run.acc is not None:
        facts["At full depth"] = f"acc {run.acc:.1%}, acc_norm {run.acc_norm:.1%}"
    return facts


def _trained(experiment: ExperimentSummary, runs: Sequence[FinishedRun]) -> dict[str, str]:
    task = experiment.settings.get("task", {})
    model = experiment.settings["model"]
    budgets = {f"{counted(v.steps or 0, 'step')} of {v.batch or 0:,} examples" for v in experiment.variants}
    seeds = sorted({run.seed for run in runs})
    data = "fresh at every step, so short test examples may have been drawn in training"
    if experiment.overlap is not None:
        data = f"a fixed set, which holds {experiment.overlap:.1%} of the test examples"
    block = f"{counted(model.get('layers', 1), 'layer')} of width {model.get('width')}"
    size = model.get("source") or f"{model.get('name', 'transformer')}: {block}"
    frozen = ", frozen" if model.get("frozen") else ""
    targets = "every next token" if runs[0].perplexity else TARGETS.get(task.get("targets"))
    as_in_paper = "; the paper trains on the answer alone" if experiment.claims else ""
    return {
        **({"Training targets": targets + as_in_paper} if targets else {}),
        "Model": f"{size}, {counted(experiment.loops, runs[0].step)}{frozen}",
        "Training": f"{' or '.join(sorted(budgets))}; {data}",
        "Runs": f"{len(runs)}, with {'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}",
    }
