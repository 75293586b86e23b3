"""A study's tables, of means over seeds and of single runs. An empty one is not yielded."""

from collections.abc import Iterator, Sequence

from haltwise.analysis.evidence import Oracle
from haltwise.analysis.fit_gate import REFITS
from haltwise.analysis.statistics import Interval
from haltwise.core.readouts import FIXED, READOUTS
from haltwise.experiments.summary import (
    EvaluationStudy,
    ExperimentSummary,
    FinishedRun,
    PolicyResult,
    StudySummary,
    VariantSummary,
)
from haltwise.reporting.figures import best_variants, model_name, readout_name
from haltwise.reporting.pieces import Table, interval, mean_sd, number, sentences

DEPTH_AT = (
    "D@X is the least mean depth on the test frontier with X% accuracy, so it picks its point with test "
    "labels; N/A is never. The last column is the depth that comes within one point of the model's own full "
    "depth, mixing neighbouring points."
)

Side = tuple[VariantSummary, str]  # with a readout


def objectives(experiment: ExperimentSummary) -> Iterator[Table]:
    variants = best_variants(experiment)
    sides = [
        (v, name)
        for v in variants
        for name in dict.fromkeys([*([FIXED.name] if v.beta is None else []), v.readout])
    ]
    title = f"D@X by {'training objective' if variants[0].prior else 'model'}"
    yield _depths(experiment, sides, title, name="objectives", caption=DEPTH_AT, shown_rows=40)
    if len(variants) < len(experiment.variants):
        gated = [(variant, variant.readout) for variant in experiment.variants if variant.beta is not None]
        caption = (
            "The best β has the highest validation accuracy, averaged over seeds and all budgets of depth."
        )
        yield from (
            [_depths(experiment, gated, "D@X for every β", name="betas", caption=caption)] if gated else ()
        )


def readouts(experiment: ExperimentSummary) -> Iterator[Table]:
    variants = [variant for variant in best_variants(experiment) if variant.beta is None]
    sides = [(variant, name) for variant in variants for name in variant.readouts if name not in REFITS]
    if len(sides) > len(variants):
        yield _depths(experiment, sides, "D@X by readout", name="readouts", caption="", shown_rows=26)


def refits(experiment: ExperimentSummary) -> Iterator[Table]:
    sides = [
        (variant, name)
        for variant in best_variants(experiment)
        if (fitted := [name for name in variant.readouts if name in REFITS])
        for name in (variant.readout, *fitted)
    ]
    if sides:
        yield _depths(
            experiment,
            sides,
            "D@X of the refitted gates",
            name="refits",
            caption="Beside each model's own readout.",
        )


def timing(experiment: ExperimentSummary, runs: Sequence[FinishedRun]) -> Iterator[Table]:
    columns = {
        "mean_depth": ("Mean depth", ".2f"),
        "token_weighted_depth": ("By tokens", ".2f"),
        "full_seconds": ("Full depth, s", ".3f"),
        "policy_seconds": ("Policy, s", ".3f"),
        "fixed_seconds": ("F, s", ".3f"),
        "loop_seconds": ("L, s", ".3f"),
        "speedup": ("Speed-up", ".2f"),
        "ceiling": ("Ceiling", ".2f"),
        "realised_saving": ("Realised saving", ".0%"),
    }
    rows = [
        [
            model_name(v),
            *(mean_sd(v.timing.get(key), spec, seeds=len(v.seeds)) for key, (_, spec) in columns.items()),
        ]
        for v in best_variants(experiment)
        if v.timing
    ]
    if rows and (timings := [run.timing for run in runs if run.timing]):
        timed = "tokens generated at batch 1" if runs[0].perplexity else "test examples"
        yield Table(
            "Measured time under each model's policy",
            ["Model", *(title for title, _ in columns.values())],
            rows,
            name="time",
            caption=f"For {timings[0].rows:,} {timed}, on "
            f"{'; '.join(dict.fromkeys(each.hardware for each in timings))}. The speed-up is against the "
            "same engine at full depth with no signals. The ceiling estimates what the skipped loops could "
            "give, from the time of one loop, L, and outside the loops, F; the realised saving is the "
            "share of that achieved.",
        )


def timing_by_readout(experiment: ExperimentSummary) -> Iterator[Table]:
    columns = {"mean_depth": ".2f", "policy_seconds": ".3f", "speedup": ".2f"}
    rows = [
        [model_name(variant), readout_name(name), mean_sd(found.operating_point.get("accuracy"), ".1%")]
        + [mean_sd(found.timing.get(key), spec, seeds=len(variant.seeds)) for key, spec in columns.items()]
        for variant in best_variants(experiment)
        for name, found in variant.readouts.items()
        if found.timing and found.operating_point
    ]
    if rows:
        yield Table(
            "Measured time by readout",
            ["Model", "Readout", "Accuracy", "Mean depth", "Seconds", "Speed-up"],
            rows,
            name="time-by-readout",
            caption="Each readout at its cheapest validation point within "
            f"{100 * experiment.analysis.max_drop:g}% of full depth, which is uncertified. Accuracy is on "
            "all test examples, and the rest on the timed ones.",
            words=2,
            shown_rows=20,
        )


def ordering(experiment: ExperimentSummary) -> Iterator[Table]:
    variants = best_variants(experiment)
    signals = [
        name for name, each in READOUTS.items() if each.featured and any(name in v.ordering for v in variants)
    ]
    rows = [
        [
            model_name(v),
            split,
            mean_sd(accuracy, ".1%"),
            *(mean_sd(order.get(name), seeds=len(v.seeds)) for name in signals),
        ]
        for v in variants
        for split, order, accuracy in (
            ("training" if v.prior else "test", v.ordering, v.forced_exits[-1]),
            ("harder", v.harder_ordering, v.harder_accuracy),
        )
        if order
    ]
    if rows:
        caption = sentences(
            "Spearman's correlation of difficulty with a signal's means, averaged over loops: at 1, harder "
            "always looks harder.",
            any(v.harder_ordering for v in variants)
            and "In the harder range it starts from the hardest trained level.",
        )
        yield Table(
            "Difficulty ordering",
            ["Model", "Range", "Full depth", *signals],
            rows,
            name="ordering",
            caption=caption,
            words=2,
        )


def overview(runs: Sequence[FinishedRun]) -> Table:
    """A table that is narrow enough for a terminal."""
    tests = [run.policy and run.policy.test for run in runs]
    columns: dict[str, list] = {
        "Run": [run.name for run in runs],
        "At depth 1": [f"{run.first_loop_accuracy:.1%}" for run in runs],
        "At full depth": [f"{run.accuracy:.1%}" for run in runs],
        "With policy": [test and f"{test.accuracy:.1%}" for test in tests],
        "Mean depth": [test and number(test.depth) for test in tests],
        "Speed-up": [run.timing and f"{run.timing.speedup:.2f}×" for run in runs],
    }
    return Table.of_columns(
        "Test accuracy, and what each run's policy (its rule for stopping early) was measured to save",
        columns,
    )


def diagnoses(runs: Sequence[FinishedRun]) -> Iterator[Table]:
    def gap(found: Interval | None) -> str:
        return "not judged" if found is None else interval(found, spec=".1f")

    rows = [
        [
            run.name,
            found.bottleneck,
            readout_name(found.examined.readout),
            readout_name(found.best.readout),
            number(found.budget),
            gap(found.readout_gap),
            gap(found.trajectory_gap),
        ]
        for run in runs
        if (found := run.diagnosis)
    ]
    if rows:
        caption = sentences(
            "Gaps are points of test accuracy at the budget of mean depth, with paired 95% intervals.",
            any(run.diagnosis and run.diagnosis.against for run in runs)
            and "A run's trajectory is held to the fixed-prior run of its prior and seed.",
            "Without a gate the examined readout is fixed depth, so a readout gap is what exiting early "
            "gains.",
        )
        header = ["Run", "Bottleneck", "Examined", "Best readout", "Budget", "Readout gap", "Trajectory gap"]
        yield Table("Each run's bottleneck", header, rows, name="diagnoses", caption=caption, words=4)


def evidence(runs: Sequence[FinishedRun]) -> Iterator[Table]:
    def at(point: Oracle) -> str:
        return f"{point.accuracy:.1%} in {point.depth:.2f} loops"

    columns = []
    for found in (run.evidence for run in runs):
        errors = found.forced_exits.calibration_error
        cells = {
            "Oracle: the earliest correct loop": at(found.oracles.earliest_correct),
            "Oracle: the answer stays final": at(found.oracles.settled),
            "Overthinking: right, then wrong at the end": f"{found.overthinking:.1%}",
            "Calibration error by loop, in points": ", ".join(f"{100 * error:.0f}" for error in errors),
        }
        for null in found.nulls:
            cells["Its policy"] = at(Oracle(null.accuracy, null.depth))
            cells["Null: mixed fixed depths"] = at(Oracle(null.mixed, null.depth))
            cells["Null: the policy's depths, shuffled"] = at(Oracle(null.shuffled, null.depth))
        columns.append(cells)
    if columns:
        yield Table(
            "Oracles and null baselines, on test data",
            ["Measure", *(run.name for run in runs)],
            [[name, *(cells.get(name, "N/A") for cells in columns)] for name in columns[0]],
            name="evidence",
            caption="Oracles see the future, and so bound any readout. A policy has earned something only "
            "above both nulls.",
        )


def policies(runs: Sequence[FinishedRun]) -> Iterator[Table]:
    rows = [
        [
            run.name,
            policy.calibration.policy,
            policy_status(policy),
            f"{run.accuracy:.1%}",
            f"{policy.test.accuracy:.1%}",
            number(policy.test.depth),
            number(policy.calibration.fixed_depth, "d"),
            f"{best.accuracy:.1%} at {best.depth}" if (best := policy.best_fixed) else "N/A",
        ]
        for run in runs
        if (policy := run.policy)
    ]
    if rows:
        header = [
            "Run",
            "Policy",
            "Status",
            "Full depth",
            "Accuracy",
            "Mean depth",
            "Certified fixed depth",
            "Best fixed depth",
        ]
        caption = "Each was chosen on validation data, and is in its run's policy.json."
        yield Table(
            "Each run's policy, on test data", header, rows, name="policies", caption=caption, words=3
        )


def against_fixed_depth(policy: PolicyResult) -> str:
    """Sentences that set a policy beside the best fixed depth, and say if adaptivity adds nothing."""
    best, cheap = policy.best_fixed, policy.cheap_fixed
    if not best or not cheap:
        return ""
    rival = f"fixed depth {cheap.depth}, which costs about as much or less, and scores {cheap.accuracy:.1%}"
    lead = f"The policy minus that depth is {interval(cheap.lead)} points."
    if policy.readout == FIXED.name:
        verdict = "Adaptivity adds nothing that could be certified: the policy is itself a fixed depth."
    elif cheap.lead.low > 0:
        verdict = f"Adaptivity beats {rival}. {lead}"
    else:
        verdict = f"Adaptivity adds nothing measurable over {rival}. {lead}"
    return (
        f"The best fixed depth on validation data is {best.depth}; on test data it scores "
        f"{best.accuracy:.1%}. {verdict}"
    )


def policy_status(policy: PolicyResult) -> str:
    found = policy.calibration
    status = {
        "certified": "no early exit certified" if found.p_value is None else "certified",
        "too few": f"too few examples: {found.n:,} of the {found.examples_needed or 0:,} needed",
    }.get(found.method, "uncertified")
    return f"{status}, but at chance" if found.chance_warning else status


def slices(policies: Sequence[tuple[str, PolicyResult]]) -> Iterator[Table]:
    """For runs' names with their policies."""
    rows = [
        [name, f"{kind} {each.label}", str(each.rows), f"{each.drop:.1%}", number(each.depth)]
        for name, policy in policies
        for kind, found in (
            ("difficulty", policy.calibration.by_difficulty),
            (
                "class",
                dict.fromkeys((*(policy.calibration.worst_classes or ()), *policy.calibration.by_class)),
            ),
        )
        for each in found
    ]
    if rows:
        yield Table(
            "The drop by difficulty and class",
            ["Run", "Slice", "Examples", "Drop", "Mean depth"],
            rows,
            name="policy-slices",
            caption="Measured on validation data. The guarantee is for all examples together, not for a "
            "slice. The classes that lose most come first. A class that has no name goes by its number, "
            "from 0.",
            words=2,
        )


def mistakes(policies: Sequence[tuple[str, PolicyResult]]) -> Iterator[Table]:
    """The test rows that each policy gets wrong and full depth gets right."""
    found = [(name, each) for name, policy in policies for each in policy.examples or ()]
    if not found:
        return
    words = {
        "Run": [name if len(policies) > 1 else "" for name, _ in found],
        "Row": [str(each.row) for _, each in found],
        "Input": [each.input or "" for _, each in found],
        "Full depth's answer": [each.label for _, each in found],
        "Policy's answer": [each.answer for _, each in found],
    }
    numbers = {
        "Depth": [str(each.depth) for _, each in found],
        "Confidence": [f"{each.confidence:.1%}" for _, each in found],
    }
    total = sum(policy.test.mistakes or 0 for _, policy in policies)
    table = Table.of_columns("", words | numbers)
    yield Table(
        "Rows that the policy gets wrong and full depth right",
        table.header,
        table.rows,
        name="mistakes",
        caption=sentences(
            f"The test data has {total:,}.",
            total > len(found) and f"These are the {len(found)} that the policy was surest of.",
            "In Python, the test record's show(row, policy=policy) follows one of them loop by loop.",
        ),
        words=len(table.header) - len(numbers),
        shown_rows=20,
    )


def exit_costs(runs: Sequence[FinishedRun]) -> Iterator[Table]:
    columns = {
        "full_perplexity": ("Perplexity at full depth", ".2f"),
        "recorded_perplexity": ("As recorded", ".2f"),
        "real_perplexity": ("With actual exits", ".2f"),
        "real_depth": ("Their mean depth", ".2f"),
        "token_agreement": ("Generated tokens that full depth would write", ".1%"),
        "identical": ("Identical continuations", ".0%"),
    }
    rows = [
        [run.name, *(number(getattr(run.generation.cost, key), spec) for key, (_, spec) in columns.items())]
        for run in runs
        if run.generation
    ]
    if rows:
        yield Table(
            "What the policy's exits cost in generation",
            ["Run", *(title for title, _ in columns.values())],
            rows,
            name="generation",
            caption="Measured on some test texts. A token that exits leaves deeper loops an approximate "
            "cache, which no record shows, so the certificate does not cover generation.",
        )


def failures(summary: StudySummary | EvaluationStudy) -> Iterator[Table]:
    rows = [
        [run.name, run.status, run.error or ""]
        for run in summary.runs
        if run.status != "finished" or run.error
    ]
    if rows:
        caption = "Only finished runs count in the results. The same study command takes up the others."
        yield Table(
            "Runs that are not complete",
            ["Run", "Status", "Error"],
            rows,
            name="troubles",
            caption=caption,
            words=3,
        )


def _depths(
    experiment: ExperimentSummary,
    sides: Sequence[Side],
    title: str,
    *,
    name: str,
    caption: str,
    shown_rows: int = 16,
) -> Table:
    rows, most = [], max(len(variant.seeds) for variant in experiment.variants)
    for variant, readout in sides:
        found, accuracy = variant.readouts[readout], mean_sd(variant.forced_exits[-1], ".1%", seeds=most)
        depths = (mean_sd(each, seeds=len(variant.seeds)) for each in (*found.depth_at, found.depth_needed))
        rows.append([model_name(variant, beta=True), readout_name(readout), accuracy, *depths])
    targets = [f"D@{100 * target:g}" for target in experiment.analysis.targets or ()]
    header = ["Model", "Readout", "Full depth", *targets, "Within a point"]
    return Table(title, header, rows, name=name, caption=caption, words=2, shown_rows=shown_rows)
