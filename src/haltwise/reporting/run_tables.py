"""The tables of single runs. An empty one is not yielded."""

from collections.abc import Iterator, Sequence
from typing import Any

from haltwise.analysis.compare import Difference
from haltwise.analysis.statistics import Interval
from haltwise.experiments.results import OperatingPoint, PolicyResult
from haltwise.experiments.summary import FinishedRun, Summary
from haltwise.reporting.names import readout_name
from haltwise.reporting.pieces import (
    Columns,
    Piece,
    Table,
    cell,
    interval,
    number,
    sentences,
    speedup_with_range,
    table,
)

Runs = Sequence[FinishedRun]


def overview(runs: Runs) -> Iterator[Table]:
    """A table that is narrow enough for a terminal."""
    columns: Columns = {
        "Run": lambda run: run.name,
        "At depth 1": lambda run: f"{run.first_loop_accuracy:.1%}",
        "At full depth": lambda run: f"{run.full_depth_score:.1%}",
        "With policy": lambda run: run.policy and f"{run.policy.test.accuracy:.1%}",
        "Mean depth": lambda run: run.policy and number(run.policy.test.depth),
        "Speed-up": lambda run: run.timing and f"{run.timing.speedup:.2f}×",
    }
    title = (
        f"Test {_measure(runs)}, and what each run's policy (its rule for stopping early) was measured to "
        "save. A policy uses whichever signal could be certified to stop earliest"
    )
    return table(title, runs, columns)


def policies(runs: Runs) -> Iterator[Table]:
    columns: Columns = {
        "Run": lambda run: run.name,
        "Policy": lambda run: run.policy.calibration.policy,
        "Status": lambda run: policy_status(run.policy),
        "Full depth": lambda run: f"{run.full_depth_score:.1%}",
        _measure(runs).capitalize(): lambda run: f"{run.policy.test.accuracy:.1%}",
        "Mean depth": lambda run: number(run.policy.test.depth),
        "Certified fixed depth": lambda run: number(run.policy.calibration.fixed_depth, "d"),
        "Best fixed depth": lambda run: (
            (best := run.policy.best_fixed) and f"{best.accuracy:.1%} at {best.depth}"
        ),
    }
    caption = "Each was chosen on validation data, and is in its run's policy.json."
    listed = [run for run in runs if run.policy]
    return table(
        "Each run's policy, on test data", listed, columns, name="policies", caption=caption, words=3
    )


def policy_status(policy: PolicyResult) -> str:
    found = policy.calibration
    status = "uncertified"
    if found.certified:
        status = "no early exit certified" if found.p_value is None else "certified"
    elif found.method == "too few":
        status = f"too few examples: {found.n:,} of the {found.examples_needed or 0:,} needed"
    return f"{status}, but at chance" if found.chance_warning else status


def slices(runs: Runs) -> Iterator[Table]:
    found = []
    for run in runs:
        if run.policy:
            calibration = run.policy.calibration
            classes = dict.fromkeys((*(calibration.worst_classes or ()), *calibration.by_class))
            found += [(run.name, f"difficulty {each.label}", each) for each in calibration.by_difficulty]
            found += [(run.name, f"class {each.label}", each) for each in classes]
    columns: Columns = {
        "Run": lambda row: row[0],
        "Slice": lambda row: row[1],
        "Examples": lambda row: str(row[2].rows),
        "Drop": lambda row: f"{row[2].drop:.1%}",
        "Mean depth": lambda row: number(row[2].depth),
    }
    caption = (
        "Measured on validation data. Without --max-class-drop, the guarantee is for all examples together. "
        "The classes that lose most come first. A class that has no name goes by its number, from 0."
    )
    return table(
        "The drop by difficulty and class", found, columns, name="policy-slices", caption=caption, words=2
    )


def mistakes(runs: Runs) -> Iterator[Piece]:
    """The test rows that each policy gets wrong and full depth gets right."""
    found = [(run, each) for run in runs if run.policy for each in run.policy.examples or ()]
    total = sum(run.policy.test.mistakes or 0 for run in runs if run.policy)
    words: Columns = {
        "Run": lambda row: row[0].name if runs[1:] else None,
        "Row": lambda row: str(row[1].row),
        "Input": lambda row: row[1].input,
        "Full depth's answer" if runs and runs[0].labelled else "The reference's answer": lambda row: (
            row[1].label
        ),
        "Policy's answer": lambda row: row[1].answer,
    }
    numbers: Columns = {
        "Depth": lambda row: str(row[1].depth),
        "Confidence": lambda row: f"{row[1].confidence:.1%}",
    }
    is_hidden = any(run.private and each.input is None for run, each in found)
    caption = sentences(
        f"The test data has {total:,}.",
        total > len(found) and f"These are the {len(found)} that the policy was surest of.",
        is_hidden and "Their texts are in mistakes.csv, beside this page; --embed-texts shows them here.",
        "In Python, the test record's show(row, policy=policy) follows one of them through its depths.",
    )
    shown = sum(any(getter(row) is not None for row in found) for getter in words.values())
    title = "Rows that the policy gets wrong and its reference right"
    return table(title, found, words | numbers, name="mistakes", caption=caption, words=shown, shown_rows=20)


def timing(runs: Runs) -> Iterator[Table]:
    def policy_of(run: Any) -> str:
        name = run.timing.policy or run.policy.calibration.policy
        return f"{name} (uncertified)" if run.timing.certified is False else name

    timed = [run for run in runs if run.timing and run.policy]
    columns: Columns = {
        "Policy": policy_of,
        "Rows": lambda run: str(run.timing.rows),
        "Depth": lambda run: number(run.timing.mean_depth),
        "Full depth, s": lambda run: number(run.timing.full_seconds, ".3g"),
        "Policy, s": lambda run: number(run.timing.policy_seconds, ".3g"),
        "Speed-up": lambda run: speedup_with_range(run.timing),
        "Ceiling": lambda run: f"{run.timing.ceiling:.2f}×",
        "Realised saving": lambda run: number(run.timing.realised_saving, ".0%"),
    }
    hardware = "; ".join(dict.fromkeys(run.timing.hardware for run in timed if run.timing))
    sample = "Tokens generated at batch 1" if runs[0].perplexity else "A sample of test rows"
    caption = (
        f"{sample}, on {hardware}; the range is over repeats. The ceiling estimates what the skipped work "
        "could give, and the realised saving is the share of that achieved."
    )
    yield from table("Measured time", timed, columns, name="time", caption=caption)
    columns = {
        "Baseline": lambda run: run.timing.baseline_name,
        "Baseline, s": lambda run: number(run.timing.baseline.seconds, ".3g"),
        "Policy, s": lambda run: number(run.timing.policy_seconds, ".3g"),
        "Speed-up": lambda run: speedup_with_range(run.timing.baseline),
        "Realised saving": lambda run: number(run.timing.baseline.realised_saving, ".0%"),
    }
    rivals = [run for run in timed if run.timing and run.timing.baseline]
    caption = "It took turns with the policy, on the same inputs."
    yield from table("Against your baseline", rivals, columns, name="baseline", caption=caption)


def operating_points(run: FinishedRun) -> Iterator[Table]:
    """An evaluation's. Fixed depth is left out where it is full depth."""
    points = {
        role: at for role, at in (run.table or {}).items() if at and (role != "fixed" or at.depth < run.loops)
    }
    metric = run.metric or run.measure
    columns: Columns = {
        "Rule": lambda role: f"best: {points[role].readout}" if role == "best" else readout_name(role),
        metric if run.acc is not None else metric.capitalize(): lambda role: f"{points[role].accuracy:.1%}",
        "Depth": lambda role: number(points[role].depth),
        "With logits' cost": lambda role: (
            number(points[role].cost) if points[role].cost > points[role].depth else None
        ),
        "Minus full depth": lambda role: gain(points[role].against_full_depth),
        "Minus the gate": lambda role: gain(points[role].against_gate),
        "Depth minus the gate's": lambda role: (
            (gap := points[role].against_gate) and interval(gap.depth, 1, "+.2f")
        ),
    }
    caption = sentences(
        f"Measured on {run.test_rows:,} test {run.unit}s, where full depth scores "
        f"{run.full_depth_score:.1%}.",
        "Differences are in points, with paired 95% intervals. The best readout is chosen on validation "
        "data, among the standard confidence and convergence readouts.",
        "gate" not in points and "This model has no gate.",
    )
    title = f"Cheapest on validation within {100 * (run.max_drop or 0):g}% of full depth (uncertified)"
    return table(title, list(points), columns, name="operating-points", caption=caption)


def gate_and_readout_columns() -> Columns:
    return {
        "Run": lambda run: run.name,
        "Readout": lambda run: run.table["best"].readout,
        "Full depth": lambda run: number(run.accuracy and 100 * run.accuracy, ".1f"),
        "Gate": lambda run: _score_and_depth(run.table.get("gate")),
        "Best": lambda run: _score_and_depth(run.table["best"]),
        "Best minus gate": lambda run: gain(run.table["best"].against_gate) or "N/A",
    }


def gates_and_readouts(runs: Runs) -> Iterator[Table]:
    caption = (
        f"Cells are {_measure(runs)} % / mean depth on test data, at uncertified points. The last column is "
        "in points, with its paired 95% interval."
    )
    listed = [run for run in runs if run.table and run.table.get("best")]
    title = "Each run's gate and best readout"
    return table(title, listed, gate_and_readout_columns(), name="operating-points", caption=caption, words=2)


def leads(runs: Runs) -> Iterator[Table]:
    columns: Columns = {
        "Run": lambda run: run.name,
        "Readout": lambda run: run.lead_over_gate.readout,
        "Mean depth": lambda run: number(run.lead_over_gate.budget),
        "Lead": lambda run: interval(run.lead_over_gate),
    }
    gated = [run for run in runs if run.lead_over_gate]
    caption = "In points, with paired 95% intervals."
    return table(
        "The best readout's lead over the gate", gated, columns, name="leads", caption=caption, words=2
    )


def diagnoses(runs: Runs) -> Iterator[Table]:
    def gap(found: Interval | None) -> str:
        return "not judged" if found is None else interval(found, spec=".1f")

    columns: Columns = {
        "Run": lambda run: run.name,
        "Bottleneck": lambda run: run.diagnosis.bottleneck,
        "Examined": lambda run: readout_name(run.diagnosis.examined.readout),
        "Best readout": lambda run: readout_name(run.diagnosis.best.readout),
        "Budget": lambda run: number(run.diagnosis.budget),
        "Readout gap": lambda run: gap(run.diagnosis.readout_gap),
        "Trajectory gap": lambda run: gap(run.diagnosis.trajectory_gap),
    }
    caption = sentences(
        f"Gaps are points of test {_measure(runs)} at the budget of mean depth, with paired 95% intervals.",
        any(run.diagnosis and run.diagnosis.against for run in runs)
        and "A run's trajectory is held to the fixed-prior run of its prior and seed.",
        "Without a gate the examined readout is fixed depth, so a readout gap is what exiting early gains.",
    )
    diagnosed = [run for run in runs if run.diagnosis]
    return table("Each run's bottleneck", diagnosed, columns, name="diagnoses", caption=caption, words=4)


def evidence(runs: Runs) -> Iterator[Table]:
    """With a column for each run."""
    cells = {run.name: _evidence(run) for run in runs}
    columns: Columns = {"Measure": str} | {name: each.get for name, each in cells.items()}
    caption = (
        "Oracles see the future, and so bound any readout. A policy has earned something only above both "
        "nulls."
    )
    measures = list(next(iter(cells.values()), ()))
    return table(
        "Oracles and null baselines, on test data", measures, columns, name="evidence", caption=caption
    )


def exit_costs(runs: Runs) -> Iterator[Table]:
    columns: Columns = {
        "Run": lambda run: run.name,
        "Perplexity at full depth": lambda run: cell(run.generation.cost.full_perplexity, ".2f"),
        "As recorded": lambda run: cell(run.generation.cost.recorded_perplexity, ".2f"),
        "With actual exits": lambda run: cell(run.generation.cost.real_perplexity, ".2f"),
        "Their mean depth": lambda run: cell(run.generation.cost.real_depth, ".2f"),
        "Generated tokens that full depth would write": lambda run: cell(
            run.generation.cost.token_agreement, ".1%"
        ),
        "Identical continuations": lambda run: cell(run.generation.cost.identical, ".0%"),
    }
    caption = (
        "Measured on some test texts. A token that exits leaves deeper loops an approximate cache, which no "
        "record shows, so the certificate does not cover generation."
    )
    measured = [run for run in runs if run.generation]
    return table(
        "What the policy's exits cost in generation", measured, columns, name="generation", caption=caption
    )


def failures(summary: Summary) -> Iterator[Table]:
    columns: Columns = {
        "Run": lambda run: run.name,
        "Status": lambda run: run.status,
        "Error": lambda run: run.error or "",
    }
    troubled = [run for run in summary.runs if run.status != "finished" or run.error]
    caption = "Only finished runs count in the results. The same study command takes up the others."
    return table("Runs that are not complete", troubled, columns, name="troubles", caption=caption, words=3)


def gain(difference: Difference | None) -> str | None:
    return interval(difference.accuracy) if difference else None


def _evidence(run: FinishedRun) -> dict[str, str]:
    def at(score: float, depth: float) -> str:
        return f"{score:.1%} in {depth:.2f} {run.step}s"

    found = run.evidence
    oracles = run.evidence.oracles
    errors = ", ".join(f"{100 * error:.0f}" for error in found.forced_exits.calibration_error)
    cells = {
        f"Oracle: the earliest correct {run.step}": at(
            oracles.earliest_correct.accuracy, oracles.earliest_correct.depth
        ),
        "Oracle: the answer stays final": at(oracles.settled.accuracy, oracles.settled.depth),
        "Overthinking: right, then wrong at the end": f"{found.overthinking:.1%}",
        f"Calibration error by {run.step}, in points": errors,
    }
    for null in found.nulls:
        cells["Its policy"] = at(null.accuracy, null.depth)
        cells["Null: mixed fixed depths"] = at(null.mixed, null.depth)
        cells["Null: the policy's depths, shuffled"] = at(null.shuffled, null.depth)
    return cells


def _measure(runs: Runs) -> str:
    return runs[0].measure if runs else "accuracy"


def _score_and_depth(point: OperatingPoint | None) -> str:
    return f"{100 * point.accuracy:.1f} / {point.depth:.2f}" if point else "N/A"
