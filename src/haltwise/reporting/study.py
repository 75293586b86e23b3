"""What a study's page says, and in which order."""

from haltwise.reporting import figures, generation, runs, tables
from haltwise.reporting.pieces import Note, Part, Piece
from haltwise.utils.storage import Json

TARGETS = {
    "answer": 'at the answer alone, as in the paper (targets = "answer")',
    "all": 'at every sub-expression or prefix, unlike the paper (targets = "all"); only the answer is scored',
}


def parts(summary: Json) -> list[Part]:
    """The opening, which has no name, and then the experiments."""
    experiments = summary["experiments"]
    several = len(experiments) > 1
    opening: list[Piece] = [
        *runs.troubles(summary),
        *([tables.claims_overview(experiments)] if several else []),
    ]
    return [
        Part("", "", {}, {"": opening}),
        *(_part(summary, each, (each["name"] or "unnamed") if several else "") for each in experiments),
    ]


def _part(summary: Json, experiment: Json, name: str) -> Part:
    finished = runs.finished(summary, experiment)
    featured = runs.featured(experiment, finished)
    untimed = Note("", "No run was timed. The command haltwise bench times a model under its policy.")
    sections: dict[str, list[Piece]] = {
        "": [*figures.gates_against_priors(experiment)],
        "Frontiers": [*figures.readout_frontiers(experiment), *generation.perplexity_frontiers(featured)],
        "Trajectories": [*figures.exits_by_difficulty(experiment), *figures.forced_exits(experiment)],
        "Depth needed": [*tables.objectives(experiment), *tables.readouts(experiment)],
        "Time": [*tables.timing(experiment, finished), *tables.timing_by_readout(experiment)] or [untimed],
        "Diagnosis": [
            *runs.diagnosis_note(featured[-1]),
            *runs.diagnoses(finished),
            *runs.evidence(featured),
        ],
        "Policies": [
            *(note for run in featured for note in runs.policy_note(run)),
            *runs.policies(finished),
            *runs.slices(featured),
        ],
        "Generation": [*generation.exit_costs(finished), *generation.samples(featured)],
        "Refitted gates": [*figures.refits(experiment), *tables.refits(experiment)],
        "Difficulty": [*figures.signals_by_difficulty(experiment), *tables.ordering(experiment)],
        "Claims": [*tables.claims(experiment)],
        "Training": [*figures.training(experiment)],
    }
    shown = {heading: pieces for heading, pieces in sections.items() if pieces}
    return Part(name, experiment["finding"], _facts(experiment, len(finished)), shown)


def _facts(experiment: Json, count: int) -> dict[str, str]:
    task, model = experiment["settings"]["task"], experiment["settings"]["model"]
    budgets = {f"{_count(v['steps'], 'step')} of {v['batch']:,} examples" for v in experiment["variants"]}
    seeds = sorted({seed for variant in experiment["variants"] for seed in variant["seeds"]})
    layers, loops = _count(model["layers"], "layer"), _count(model["loops"], "loop")
    overlap = experiment["overlap"]
    data = (
        "fresh at every step, so short test examples may have been drawn in training"
        if overlap is None
        else f"a fixed set, which holds {overlap:.1%} of the test examples"
    )
    return {
        "Task": f"{experiment['task']}; the commonest answer scores {experiment['majority_rate']:.1%}",
        "Training targets": "every next token"
        if task["name"] == "text"
        else TARGETS[task.get("targets", "answer")],
        "Model": f"{layers} of width {model['width']}, {loops}",
        "Training": f"{' or '.join(sorted(budgets))}; {data}",
        "Examples": f"{experiment['validation_rows']:,} for validation, {experiment['test_rows']:,} for test",
        "Runs": f"{count}, with {'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}",
    }


def _count(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
