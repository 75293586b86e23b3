"""The part of a page about positions that stop apart."""

from collections.abc import Iterator, Sequence
from itertools import count, cycle

from haltwise.experiments.summary import ExperimentSummary, FinishedRun, Methods
from haltwise.reporting import charts
from haltwise.reporting.figures import MODEL_COLOURS, Style
from haltwise.reporting.names import readout_name
from haltwise.reporting.pieces import Columns, Figure, Note, Piece, Sample, Table, interval, mean_sd, table
from haltwise.utils.storage import Json


def lead(experiment: ExperimentSummary, style: Style) -> Iterator[Figure]:
    if experiment.positions and experiment.positions.are_several:
        yield _frontiers(experiment.positions, experiment.loops, style)


def pieces(experiment: ExperimentSummary, runs: Sequence[FinishedRun], style: Style) -> Iterator[Piece]:
    if experiment.positions and not experiment.positions.are_several:
        yield _frontiers(experiment.positions, experiment.loops, style)
    yield from methods(experiment)
    shown = [run for run in runs if run.positions and run.positions.statement]
    for run in sorted(shown, key=lambda run: not _is_baseline(run, experiment))[:1]:
        yield from _policy(run)
    yield from _levels(runs[0], experiment.difficulty_name)


def methods(experiment: ExperimentSummary) -> Iterator[Table]:
    if experiment.positions:
        yield from _as_they_run(experiment.positions)
        yield from _at_the_budget(experiment.positions)


def _as_they_run(found: Methods) -> Iterator[Table]:
    usual = next(each.training_work for each in found.methods if each.name == found.baseline)
    columns: Columns = {
        "Method": lambda each: each.name,
        "Runs": lambda each: each.variant,
        "A token's work": lambda each: mean_sd(each.needs),
        "Test accuracy": lambda each: mean_sd(each.reaches, ".1%"),
        "Training work": lambda each: f"{each.training_work / usual:.2f}×" if usual else None,
    }
    caption = (
        "Validation data chose each method's settings, and the cheapest threshold at which it stays within a "
        "point of its best accuracy."
    )
    title = "Each method under its own rule"
    yield from table(title, found.methods, columns, name="method-rules", caption=caption, words=2)


def _at_the_budget(found: Methods) -> Iterator[Table]:
    columns: Columns = {
        "Method": lambda each: each.name,
        "Best rule": lambda each: " or ".join(dict.fromkeys(map(readout_name, each.best_rules))),
        "At fault": lambda each: each.bottleneck,
        "With its own rule": lambda each: mean_sd(each.own, ".1%"),
        "With the best": lambda each: mean_sd(each.best, ".1%"),
        "Behind the baseline": lambda each: interval(each.trajectory_gap),
    }
    caption = (
        f"The baseline is {found.baseline}, and the budget a tenth more than it needs. A rule that costs "
        "more meets it by stopping a random share of the rows after one loop. A method's readout is at fault "
        "if another rule does better on the same model, and its trajectory if no rule keeps up with the "
        "baseline. Validation data chose the rules and their thresholds."
    )
    title = f"Test accuracy at {found.budget:.2f} loops' work for a token"
    yield from table(title, found.methods, columns, name="methods", caption=caption, words=3)


def _frontiers(found: Methods, loops: int, style: Style) -> Figure:
    styles = ((colour, dash) for dash in (charts.SOLID, charts.DASHED) for colour in MODEL_COLOURS)
    looks = {}
    rows: list[Json] = []
    numbers = count(1)  # routers lie too close together to be labelled with their names
    for method, look in zip(found.methods, cycle(styles)):
        dot = {"mark": str(next(numbers))} if len(method.work) == 1 else {}
        curve = f"{dot['mark']}: {method.name}" if dot else method.name
        looks[curve] = charts.Look(*look)
        for work, accuracy in zip(method.work, method.accuracy, strict=True):
            rows.append(
                {"panel": "Test data", "curve": curve, "x": work, "accuracy": accuracy, "sd": None} | dot
            )
    return Figure(
        f"{style.measure.capitalize()} against work, by method",
        charts.curves(
            rows, looks, x="A token's mean work (loops)", title=style.measure, loops=loops, widest=680
        ),
        name="methods",
        caption="Each point is a real run under the method's own rule, averaged over seeds. A router has no "
        "threshold, so it is a dot.",
    )


def _is_baseline(run: FinishedRun, experiment: ExperimentSummary) -> bool:
    found = experiment.positions
    return bool(
        found and any((each.name, each.variant) == (found.baseline, run.variant) for each in found.methods)
    )


def _policy(run: FinishedRun) -> Iterator[Piece]:
    found = run.positions
    assert found and found.certified
    (accuracy,) = found.certified.accuracy
    (work,) = found.certified.work
    tested = f"On test data it scores {accuracy:.1%} at {work:.2f} loops' work."
    yield Note(f"{found.statement} {tested}", f"{run.name}/position-policy.json")
    if found.samples:
        texts = [(each.prompt, list(zip(each.pieces, each.depths, strict=False))) for each in found.samples]
        yield Sample("Test inputs, coloured by each position's depth under that policy", run.loops, texts)


def _levels(run: FinishedRun, difficulty: str) -> Iterator[Table]:
    columns: Columns = {
        difficulty.capitalize(): lambda level: level.label,
        "Positions": lambda level: f"{level.positions:,}",
        "Mean depth": lambda level: f"{level.depth:.2f}",
        "Accuracy": lambda level: f"{level.accuracy:.1%}",
    }
    caption = (
        "In the test record. A position's depth is where the model froze it or, if it did not, the loop from "
        "which its answer stays final."
    )
    title = f"Positions by difficulty ({run.name})"
    yield from table(title, run.evidence.positions or (), columns, name="positions", caption=caption)
