"""The page of one evaluation of a pretrained model, or of a study of several."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from haltwise.reporting import charts, evaluation_tables, runs, tables
from haltwise.reporting.figures import DEPTH, READOUT_LOOKS
from haltwise.reporting.pieces import Figure, Note, Part, Piece, Table, readout_name
from haltwise.utils.storage import Json

UNLABELLED = "These questions have no answers, so accuracy means agreement with full depth throughout."


def parts(run: Json) -> list[Part]:
    sections: dict[str, list[Piece]] = {
        "": [*frontiers([run])],
        "Operating points": [evaluation_tables.points(run), *evaluation_tables.against_paper([run])],
        "Diagnosis": [diagnosis(run)],
        "Policy": [policy(run)],
        "Time": [evaluation_tables.timing([run])],
        "Forced exits": [evaluation_tables.forced_exits(run)],
    }
    return [Part("", "", _facts(run), sections)]


def overview(summary: Json) -> Iterator[Table]:
    yield from runs.troubles(summary)
    if finished := _finished(summary):
        yield evaluation_tables.table_3(finished)


def study_parts(summary: Json) -> list[Part]:
    sections: dict[str, list[Piece]] = {"": [*overview(summary)]}
    if finished := _finished(summary):
        sections |= {
            "Frontiers": [*frontiers(finished)],
            "Claims": [claims(summary), *evaluation_tables.leads(finished)],
            "Diagnosis": [evaluation_tables.diagnoses(finished)],
            "Policies": [evaluation_tables.policies(finished)],
            "Time": [evaluation_tables.timing(finished)],
        }
    return [Part("", "", {}, sections)]


def claims(summary: Json) -> Piece:
    caption = (
        "A lead is in points of test accuracy, with both tuned on validation data to one mean depth. The "
        "one-sided 95% bounds in brackets must clear the margin: over tasks for the mean, and for all pairs "
        "at once for the greatest."
    )
    return replace(next(tables.claims(summary)), title="The paper's claim on Ouro", caption=caption)


def frontiers(evaluations: Sequence[Json]) -> Iterator[Figure]:
    """A figure for each model, with a panel for each task."""
    models: dict[tuple[str, int], list[Json]] = {}
    for run in evaluations:
        models.setdefault((run["model"]["name"], run["loops"]), []).append(run)
    for number, ((model, loops), group) in enumerate(models.items(), 1):
        rows = [
            {"panel": run["name"], "curve": readout_name(name), "x": depth, "accuracy": accuracy}
            for run in group
            for name, frontier in run["frontiers"].items()
            for depth, accuracy in zip(frontier["test"]["depth"], frontier["test"]["accuracy"], strict=True)
        ]
        spec = charts.curves(rows, READOUT_LOOKS, x=DEPTH, loops=loops, widest=680)
        spec["resolve"] = spec.get("resolve", {}) | {"scale": {"y": "independent"}}
        unlabelled = [not run["labelled"] for run in group]
        for layer in spec["spec"]["layer"] if all(unlabelled) else ():
            layer["encoding"]["y"]["title"] = "Agreement with full depth"
        yield Figure(
            "frontiers" if len(models) == 1 else f"frontiers-{number}",
            f"Accuracy against mean depth: {model}",
            "Up and to the left is better. Each curve is a readout's frontier on test data, with thresholds "
            "from validation data. The paper's Figure 7." + f" {UNLABELLED}" * any(unlabelled),
            spec,
        )


def diagnosis(run: Json) -> Note:
    found = run["diagnosis"]
    lists = {"Evidence": found["findings"], "What to try next": found["next_steps"]}
    return Note("", f"{UNLABELLED} " * (not run["labelled"]) + found["verdict"], lists)


def policy(run: Json) -> Note:
    test = run["policy"]["test"]
    kept = (
        f"is {test['accuracy']:.1%} accurate, against {run['accuracy']:.1%} at full depth"
        if run["labelled"]
        else f"gives full depth's answer to {test['accuracy']:.1%} of the questions"
    )
    measured = f" On test data it runs {test['depth']:.2f} loops and {kept}." * (test["depth"] < run["loops"])
    timing = run["timing"]
    if measured and timing["speedup_range"][1] < 1:
        measured += (
            f" But on the {timing['rows']} timed questions it was slower than full depth "
            f"({timing['speedup']:.2f}×): watching its signal can cost more than the skipped loops save. "
            "Time more with haltwise bench before relying on it."
        )
    return Note("From validation data", run["policy"]["calibration"]["statement"] + measured)


def _finished(summary: Json) -> list[Json]:
    return [run for run in summary["runs"] if run["status"] == "finished"]


def _facts(run: Json) -> dict[str, str]:
    model, settings = run["model"], run["settings"]
    loading = [
        f"{key.replace('_', ' ')} {model[key]}"
        for key in ("revision", "exits", "state_seed")
        if model[key] not in (None, [])
    ]
    sample = f"; a sample with seed {settings['seed']}" if settings["limit"] else ""
    facts = {
        "Model": ", ".join([model["source"], f"{run['loops']} loops", model["dtype"], *loading]),
        "Task": f"{run['task']}, {run['shots']}-shot",
        "Questions": f"{run['validation_rows']:,} for validation, {run['test_rows']:,} for test{sample}",
    }
    if run["labelled"]:
        facts["At full depth"] = evaluation_tables.full_depth(run)
    return facts
