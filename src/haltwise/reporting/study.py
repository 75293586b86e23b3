"""What a study's page and its output in a terminal say, and in which order. Given records get the same."""

from collections.abc import Iterator, Sequence

from haltwise.experiments.summary import ExperimentSummary, FinishedRun, StudySummary
from haltwise.reporting import figures, tables
from haltwise.reporting.pieces import Note, Part, Piece, Sample, sentences
from haltwise.reporting.results import verdict_note

FEW_RUNS = 6  # a larger study is printed by variant, and leaves single runs to the page
TARGETS = {
    "answer": 'at the answer alone (targets = "answer")',
    "all": 'at every sub-expression or prefix (targets = "all"); only the answer is scored',
}


def parts(summary: StudySummary) -> list[Part]:
    """The opening, which has no name, and then a part for each experiment."""
    several = len(summary.experiments) > 1
    return [
        Part(
            "",
            "",
            {},
            {"": [*([Note(summary.caution)] if summary.caution else []), *tables.failures(summary)]},
        ),
        *(_part(summary, each, (each.name or "unnamed") if several else "") for each in summary.experiments),
    ]


def terminal(summary: StudySummary, verbose: bool) -> Iterator[Piece]:
    """The finding, the runs and a policy. With `verbose`, the diagnosis and all the policies."""
    few = len(summary.runs) <= FEW_RUNS
    if not summary.experiments:
        yield Note(summary.finding)
    for experiment in summary.experiments:
        finished = _finished(summary, experiment)
        featured = _featured(summary, experiment)
        yield Note(
            f"{experiment.name}: {experiment.finding}" if summary.experiments[1:] else experiment.finding
        )
        yield tables.overview(finished) if few else next(tables.objectives(experiment))
        if verbose:
            yield from _diagnoses(featured[-1:], lists=few)
            yield from _policies(finished if few else featured[:1])
        elif few:
            policies = ((run.name, run.policy) for run in featured[:1] if run.policy)
            yield from (Note(each.calibration.statement, f"Policy of {name}") for name, each in policies)
    if summary.caution:
        yield Note(summary.caution, "Note")
    yield from tables.failures(summary)


def _part(summary: StudySummary, experiment: ExperimentSummary, name: str) -> Part:
    finished, featured = _finished(summary, experiment), _featured(summary, experiment)
    policies = [(run.name, run.policy) for run in featured if run.policy]
    untimed = Note("No run was timed. The command haltwise bench times a model under its policy.")
    sections: dict[str, list[Piece]] = {
        "": [*figures.lead(experiment)],
        "Frontiers": [*figures.readout_frontiers(experiment), *figures.perplexity_frontiers(featured)],
        "Trajectories": [*figures.exits_by_difficulty(experiment), *figures.forced_exits(experiment)],
        "Depth needed": [*tables.objectives(experiment), *tables.readouts(experiment)],
        "Time": [*tables.timing(experiment, finished), *tables.timing_by_readout(experiment)] or [untimed],
        "Diagnosis": [
            *_diagnoses(featured if summary.type == "records" else featured[-1:]),
            *tables.diagnoses(finished),
            *tables.evidence(featured),
        ],
        "Policies": [
            *_policies(featured),
            *tables.policies(finished),
            *tables.mistakes(policies),
            *tables.slices(policies),
        ],
        "Generation": [*tables.exit_costs(finished), *_samples(featured)],
        "Refitted gates": [*figures.refits(experiment), *tables.refits(experiment)],
        "Difficulty": [*figures.signals_by_difficulty(experiment), *tables.ordering(experiment)],
        "Training": [*figures.training(experiment)],
    }
    return Part(name, experiment.finding, _facts(experiment, finished), sections)


def _finished(summary: StudySummary, experiment: ExperimentSummary) -> list[FinishedRun]:
    return [run for run in summary.runs if isinstance(run, FinishedRun) and run.experiment == experiment.name]


def _featured(summary: StudySummary, experiment: ExperimentSummary) -> list[FinishedRun]:
    """The runs that are described in full: all given records, or the finding's models at one seed."""
    finished = _finished(summary, experiment)
    if summary.type == "records":
        return finished
    leading = [run for name in experiment.leading for run in finished if run.variant == name]
    seeds = [run.seed for run in leading]
    return [run for run in leading if run.seed == max(seeds, key=seeds.count)]


def _diagnoses(runs: Sequence[FinishedRun], *, lists: bool = True) -> Iterator[Note]:
    for run in runs:
        if found := run.diagnosis:
            against = f" against {found.against}" if found.against else ""
            yield verdict_note(found, f"Diagnosis of {run.name}{against}", lists=lists)


def _policies(runs: Sequence[FinishedRun]) -> Iterator[Note]:
    for run in runs:
        if policy := run.policy:
            measured = (
                f"On test data it is {policy.test.accuracy:.1%} accurate at a mean depth of "
                f"{policy.test.depth:.2f}, against {run.accuracy:.1%} at full depth."
            )
            yield Note(
                sentences(policy.calibration.statement, measured, tables.against_fixed_depth(policy)),
                f"Policy of {run.name}",
            )


def _samples(runs: Sequence[FinishedRun]) -> Iterator[Sample]:
    for run in runs:
        if run.generation:
            texts = [
                (each.prompt, list(zip(each.pieces, each.depths, strict=False)))
                for each in run.generation.samples
            ]
            loops = len(run.evidence.forced_exits.accuracy)
            yield Sample(f"Greedy text from {run.name}, coloured by each token's depth", loops, texts)


def _facts(experiment: ExperimentSummary, runs: Sequence[FinishedRun]) -> dict[str, str]:
    facts = {
        "Task": f"{experiment.task}; the commonest answer scores {experiment.majority_rate:.1%}",
        "Examples": f"{experiment.validation_rows:,} for validation, {experiment.test_rows:,} for test",
    }
    if "model" not in experiment.settings:
        return facts | {
            "Models": ", ".join(
                f"{v.name} ({_count(len(v.forced_exits), 'loop')})" for v in experiment.variants
            )
        }
    task, model = experiment.settings.get("task", {}), experiment.settings["model"]
    budgets = {f"{_count(v.steps or 0, 'step')} of {v.batch or 0:,} examples" for v in experiment.variants}
    seeds = sorted({seed for variant in experiment.variants for seed in variant.seeds})
    data = (
        "fresh at every step, so short test examples may have been drawn in training"
        if experiment.overlap is None
        else f"a fixed set, which holds {experiment.overlap:.1%} of the test examples"
    )
    sizes = (
        f"{_count(model.get('layers', 1), 'layer')} of width {model.get('width')}, "
        f"{_count(experiment.loops, 'loop')}"
    )
    if "source" in model and "looped" not in model:  # the user's own or a language model, of unknown sizes
        sizes = f"{model['source']}, {_count(experiment.loops, 'loop')}"
    elif "source" in model:
        depths = _count(experiment.loops, "loop" if model.get("looped") else "layer")
        sizes = (
            f"{model['source']}, {depths} of width "
            f"{model.get('width')}{', frozen' if model.get('frozen') else ''}"
        )
    by_token = any(run.perplexity for run in runs)
    return facts | {
        "Training targets": "every next token"
        if by_token
        else TARGETS.get(task.get("targets"), TARGETS["answer"]),
        "Model": f"{model['name']}: {sizes}" if "name" in model else sizes,
        "Training": f"{' or '.join(sorted(budgets))}; {data}",
        "Runs": f"{len(runs)}, with {'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}",
    }


def _count(count: int, thing: str) -> str:
    return f"{count:,} {thing}" if count == 1 else f"{count:,} {thing}s"
