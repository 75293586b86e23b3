"""What the page and the terminal say of one evaluation, or of a study of several."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from haltwise.analysis.compare import Difference
from haltwise.experiments.summarise import UNLABELLED
from haltwise.experiments.summary import EvaluationStudy, EvaluationSummary, OperatingPoint
from haltwise.reporting import charts, tables
from haltwise.reporting.figures import DEPTH, readout_looks, readout_name
from haltwise.reporting.pieces import Figure, Note, Part, Piece, Table, cell, interval, number, sentences
from haltwise.reporting.results import TERMS, timing_note, verdict_note

Runs = Sequence[EvaluationSummary]


def parts(run: EvaluationSummary) -> list[Part]:
    policies = [(run.model.name, run.policy)]
    sections: dict[str, list[Piece]] = {
        "": [*_frontiers([run])],
        "Operating points": [_points(run)],
        "Diagnosis": [_diagnosis(run)],
        "Policy": [_policy(run), *tables.mistakes(policies), *tables.slices(policies)],
        "Time": [*_timing([run])],
        "Forced exits": [_forced_exits(run), *_by_difficulty(run)],
    }
    return [Part("", "", _facts(run), sections)]


def terminal(run: EvaluationSummary, verbose: bool) -> Iterator[Piece]:
    yield Note(
        f"{run.finding}\nAt full depth: {_full_depth(run)}." if run.labelled and verbose else run.finding
    )
    if verbose:
        yield from [_points(run), *_timing([run])]
        yield from (_diagnosis(run), _policy(run))
        return
    timed = run.timing.policy if run.timing.certified else f"{run.timing.policy} (uncertified)"
    yield timing_note(run.timing, timed)
    yield Note(run.policy.calibration.statement, "The policy, from validation data")
    yield replace(_diagnosis(run), title="Diagnosis", lists={"What to try next": run.diagnosis.next_steps})
    yield Note(TERMS)


def study_parts(summary: EvaluationStudy) -> list[Part]:
    sections: dict[str, list[Piece]] = {"": [*_overview(summary)]}
    if finished := summary.finished:
        sections |= {
            "Frontiers": [*_frontiers(finished), *_leads(finished)],
            "Diagnosis": [_diagnoses(finished)],
            "Policies": [_policies(finished)],
            "Time": [*_timing(finished)],
        }
    return [Part("", "", {}, sections)]


def study_terminal(summary: EvaluationStudy) -> Iterator[Piece]:
    yield Note(summary.finding)
    yield from _overview(summary)


def accuracy_and_depth(point: OperatingPoint | None) -> str:
    return f"{100 * point.accuracy:.1f} / {point.depth:.2f}" if point else "N/A"


def gain(difference: Difference | None) -> str:
    return interval(difference.accuracy) if difference else ""


def _overview(summary: EvaluationStudy) -> Iterator[Table]:
    yield from tables.failures(summary)
    rows = [
        [
            run.name,
            best.readout,
            number(run.accuracy and 100 * run.accuracy, ".1f"),
            accuracy_and_depth(run.table.get("gate")),
            accuracy_and_depth(best),
            gain(best.against_gate) or "N/A",
        ]
        for run in summary.finished
        if (best := run.table.get("best"))
    ]
    if rows:
        yield Table(
            "Each run's gate and best readout",
            ["Run", "Readout", "Full depth", "Gate", "Best", "Best minus gate"],
            rows,
            name="operating-points",
            caption="Cells are accuracy % / mean depth on test data, at uncertified points. The last "
            "column is in points, with its paired 95% interval.",
            words=2,
        )


def _frontiers(runs: Runs) -> Iterator[Figure]:
    """A figure for each model, with a panel for each task."""
    models: dict[tuple[str, int], list[EvaluationSummary]] = {}
    for run in runs:
        models.setdefault((run.model.name, run.loops), []).append(run)
    for index, ((model, loops), group) in enumerate(models.items(), 1):
        rows = [
            {"panel": run.name, "curve": readout_name(name), "x": depth, "accuracy": accuracy}
            for run in group
            for name, frontier in run.frontiers.items()
            for depth, accuracy in zip(frontier.test.depth, frontier.test.accuracy or (), strict=False)
        ]
        spec = charts.curves(rows, readout_looks(), x=DEPTH, loops=loops, widest=680)
        spec["resolve"] = spec.get("resolve", {}) | {"scale": {"y": "independent"}}
        unlabelled = [not run.labelled for run in group]
        for layer in spec["spec"]["layer"] if all(unlabelled) else ():
            layer["encoding"]["y"]["title"] = "Agreement with full depth"
        yield Figure(
            f"Accuracy against mean depth: {model}",
            spec,
            name="frontiers" if len(models) == 1 else f"frontiers-{index}",
            caption=sentences(
                "Up and to the left is better. Each curve is a readout's frontier on test data, with "
                "thresholds from validation data.",
                any(unlabelled) and UNLABELLED,
            ),
        )


def _points(run: EvaluationSummary) -> Table:
    # Fixed depth is left out where it is the last row over again.
    shown = {role: p for role, p in run.table.items() if p and (role != "fixed" or p.depth < run.loops)}
    points, full = shown.values(), run.evidence.forced_exits.accuracy[-1]
    expensive = any(point.cost > point.depth for point in points)
    columns = {
        "Rule": [
            *(f"best: {p.readout}" if role == "best" else readout_name(role) for role, p in shown.items()),
            "full depth",
        ],
        _metric(run): [*(f"{point.accuracy:.1%}" for point in points), f"{full:.1%}"],
        "Depth": [*(number(point.depth) for point in points), number(run.loops)],
        "With logits' cost": [*(number(point.cost) for point in points), number(run.loops)]
        if expensive
        else [],
        "Minus full depth": [*(gain(point.against_full_depth) for point in points), ""],
        "Minus the gate": [*(gain(point.against_gate) for point in points), ""],
        "Depth minus the gate's": [
            *(interval(p.against_gate.depth, 1, "+.2f") if p.against_gate else "" for p in points),
            "",
        ],
    }
    caption = sentences(
        f"Measured on {run.test_rows:,} test {run.unit}s; differences are in points, with paired 95% "
        "intervals.",
        "The best readout is chosen on validation data, among the standard confidence and convergence "
        "readouts.",
        "gate" not in shown and "This model has no gate.",
    )
    title = f"Cheapest on validation within {100 * run.max_drop:g}% of full depth (uncertified)"
    return Table.of_columns(title, columns, "operating-points", caption)


def _diagnosis(run: EvaluationSummary) -> Note:
    note = verdict_note(run.diagnosis)
    return note if run.labelled else replace(note, text=f"{UNLABELLED} {note.text}")


def _policy(run: EvaluationSummary) -> Note:
    test, timing, exits = run.policy.test, run.timing, run.policy.test.depth < run.loops
    kept = (
        f"is {test.accuracy:.1%} accurate, against {run.accuracy:.1%} at full depth"
        if run.labelled
        else f"gives full depth's answer to {test.accuracy:.1%} of the {run.unit}s"
    )
    text = sentences(
        run.policy.calibration.statement,
        exits and f"On test data it runs {test.depth:.2f} loops and {kept}.",
        exits and tables.against_fixed_depth(run.policy),
        exits
        and timing.speedup_range[1] < 1
        and (
            f"But on the {timing.rows} timed {run.unit}s it was slower than full depth "
            f"({timing.speedup:.2f}×): computing its signal can cost more than the skipped loops save. Time "
            "more with haltwise bench before relying on it."
        ),
    )
    return Note(text, "The policy, from validation data")


def _timing(runs: Runs) -> Iterator[Table]:
    timings, unit = [run.timing for run in runs], runs[0].unit
    columns = {
        "Run": [run.name if runs[1:] else "" for run in runs],
        "Policy": [each.policy if each.certified else f"{each.policy} (uncertified)" for each in timings],
        f"{unit.capitalize()}s": [str(each.rows) for each in timings],
        "Depth": [number(each.mean_depth) for each in timings],
        "Full depth, s": [number(each.full_seconds, ".3g") for each in timings],
        "Policy, s": [number(each.policy_seconds, ".3g") for each in timings],
        "Speed-up": [_speedup(each.speedup, each.speedup_range) for each in timings],
        "Ceiling": [f"{each.ceiling:.2f}×" for each in timings],
        "Realised saving": [number(each.realised_saving, ".0%") for each in timings],
    }
    caption = (
        f"A seeded sample of test {unit}s, on "
        f"{'; '.join(dict.fromkeys(each.hardware for each in timings))}; the range is over repeats. The "
        "ceiling estimates what the skipped loops could give, and the realised saving is the share of that "
        "achieved. Where the policy is full depth, the cheapest uncertified point is timed in its place."
    )
    yield replace(Table.of_columns("Measured time", columns, "time", caption), words=2 if runs[1:] else 1)
    rows = [
        [
            each.baseline_name,
            number(own.seconds, ".3g"),
            number(each.policy_seconds, ".3g"),
            _speedup(own.speedup, own.speedup_range),
            cell(own.realised_saving, ".0%") or "N/A",
        ]
        for each in timings
        if (own := each.baseline)
    ]
    if rows:
        header = ["Baseline", "Baseline, s", "Policy, s", "Speed-up", "Realised saving"]
        yield Table(
            "Against your baseline",
            header,
            rows,
            name="baseline",
            caption="It took turns with the policy, on the same inputs.",
        )


def _forced_exits(run: EvaluationSummary) -> Table:
    exits, gate = run.evidence.forced_exits, run.evidence.gate
    columns = {
        "Loop": [str(loop) for loop in range(1, run.loops + 1)],
        _metric(run): [f"{each:.1%}" for each in exits.accuracy],
        "Loss": [f"{each:.3f}" for each in exits.loss],
        "Gate's exit mass": [f"{each:.1%}" for each in gate.exit_mass] if gate else [],
    }
    return Table.of_columns(
        f"Every {run.unit} stopped at the same loop", columns, "forced-exits", "On test data."
    )


def _by_difficulty(run: EvaluationSummary) -> Iterator[Figure]:
    rows = [
        {
            "panel": run.name,
            "label": level.label,
            "difficulty": level.difficulty,
            "harder": False,
            "loop": loop,
            "accuracy": value,
        }
        for level in run.evidence.by_difficulty
        for loop, value in enumerate(level.accuracy, 1)
    ]
    if rows:
        yield Figure(
            "Forced exits by difficulty",
            charts.exits_by_difficulty(rows, difficulty="Difficulty", loops=run.loops),
            name="exits-by-difficulty",
            caption="Test accuracy at each loop, for each level of difficulty.",
        )


def _leads(runs: Runs) -> Iterator[Table]:
    rows = [
        [run.name, lead.readout, number(lead.budget), interval(lead)]
        for run in runs
        if (lead := run.lead_over_gate)
    ]
    if rows:
        header, caption = ["Run", "Readout", "Mean depth", "Lead"], "In points, with paired 95% intervals."
        yield Table(
            "The best readout's lead over the gate", header, rows, name="leads", caption=caption, words=2
        )


def _diagnoses(runs: Runs) -> Table:
    rows = [
        [
            run.name,
            found.bottleneck,
            readout_name(found.examined.readout),
            readout_name(found.best.readout),
            number(found.budget),
            interval(found.readout_gap),
        ]
        for run in runs
        if (found := run.diagnosis)
    ]
    caption = "Only the readout gap is judged. Each run's folder has its own report, with the evidence."
    header = ["Run", "Bottleneck", "Examined", "Best readout", "Budget", "Readout gap"]
    return Table("Each run's bottleneck", header, rows, name="diagnoses", caption=caption, words=4)


def _policies(runs: Runs) -> Table:
    rows = [
        [
            run.name,
            run.policy.calibration.policy,
            tables.policy_status(run.policy),
            f"{test.accuracy:.1%}",
            number(test.depth),
        ]
        for run in runs
        if (test := run.policy.test)
    ]
    caption = "Each was chosen on validation data, and is in its run's policy.json."
    header = ["Run", "Policy", "Status", "Accuracy", "Mean depth"]
    return Table("Each run's policy, on test data", header, rows, name="policies", caption=caption, words=3)


def _facts(run: EvaluationSummary) -> dict[str, str]:
    model = run.model
    loading = {"revision": model.revision, "exits": list(model.exits) or None, "state seed": model.state_seed}
    given = (f"{name} {value}" for name, value in loading.items() if value is not None)
    sample = f"; a sample with seed {run.settings.get('seed')}" if run.settings.get("limit") else ""
    facts = {
        "Model": ", ".join([model.source, f"{run.loops} loops", model.dtype, *given]),
        "Task": run.task if run.shots is None else f"{run.task}, {run.shots}-shot",
        f"{run.unit.capitalize()}s": (
            f"{run.validation_rows:,} for validation, {run.test_rows:,} for test{sample}"
        ),
    }
    return facts | ({"At full depth": _full_depth(run)} if run.labelled else {})


def _full_depth(run: EvaluationSummary) -> str:
    scores = (
        f"accuracy {run.accuracy:.1%}"
        if run.acc is None
        else f"acc {run.acc:.1%}, acc_norm {run.acc_norm:.1%}"
    )
    return f"{scores}; the commonest answer scores {run.evidence.majority_rate:.1%}"


def _metric(run: EvaluationSummary) -> str:
    return run.metric if run.acc is not None else run.metric.capitalize()


def _speedup(value: float, extremes: tuple[float, float]) -> str:
    return f"{value:.2f}× ({extremes[0]:.2f} to {extremes[1]:.2f})"
