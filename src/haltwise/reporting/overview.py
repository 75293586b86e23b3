"""The first screen: what one model's user can ship, or how several runs compare."""

from collections.abc import Iterator, Sequence

from haltwise.analysis.statement import counted, percent, promised, worst_class
from haltwise.experiments.findings import own_timing, policy_label, reference_of, rival_of
from haltwise.experiments.results import PolicyResult
from haltwise.experiments.summary import ExperimentSummary, FinishedRun, Summary
from haltwise.reporting import positions, run_tables, tables
from haltwise.reporting.notes import TERMS, verdict_note
from haltwise.reporting.pieces import Facts, Note, Piece, interval, sentences, speedup_with_range

SHIPPED = {
    "heads": "the ordinary fine-tuning, with a head for each depth",
    "distilled": "distilled from the ordinary fine-tuning, with the fixed prior",
}
FEW_RUNS = 6  # a larger study is printed by variant, and leaves single runs to the page


def terminal(summary: Summary, verbose: bool) -> Iterator[Piece]:
    """The finding and its figures. With `verbose`, the diagnoses and all the policies too."""
    if summary.only_run:
        yield from _one_model(summary, summary.only_run, verbose)
    elif summary.type == "evaluation study" or not summary.experiments:
        yield Note(summary.finding)
        yield from run_tables.gates_and_readouts(summary.finished)
    else:
        for experiment in summary.experiments:
            yield from _experiment(summary, experiment, verbose)
    if summary.caution:
        yield Note(summary.caution, "Note")
    yield from run_tables.failures(summary)


def shipped(run: FinishedRun) -> Iterator[Facts]:
    """The policy, and what it was measured to do. Validation rows chose it, and test rows judge it."""
    policy = run.policy
    if policy is None:
        return
    calibration = policy.calibration
    test = policy.test
    label = policy_label(policy, run.loops)
    spread = test.accuracy_interval
    score = f"{test.accuracy:.1%}{f' (95% interval {spread.low:.1%} to {spread.high:.1%})' if spread else ''}"
    facts = {label.capitalize(): calibration.policy} if test.depth < run.loops else {"Policy": "full depth"}
    if run.labelled:
        facts["Test accuracy"] = "{}; {} has {:.1%}".format(score, *rival_of(run, policy))
    else:
        facts["Test agreement"] = f"{score} with {reference_of(run)}"
    if test.reference_agreement is not None:
        facts["Test agreement"] += f", and {test.reference_agreement:.1%} with {calibration.reference}"
    facts["Reference"] = _reference(run, policy)
    facts["Mean depth"] = f"{test.depth:.2f} of {run.loops} {run.step}s"
    facts["Speed-up from exits" if run.shipping else "Speed-up"] = _speedup(run, policy)
    for rival in (run.timing and run.timing.rivals) or ():
        facts[f"Against {rival.name}, {'alone' if rival.batch_size == 1 else 'in batches'}"] = (
            f"{speedup_with_range(rival)}; {1000 * rival.seconds / rival.speedup:.3g} "
            f"ms a row against {1000 * rival.seconds:.3g}"
        )
    if test.worst_classes:
        facts["Worst class"] = f"{worst_class(test.worst_classes[0])} in the test"
    elif test.worst_classes is not None:
        facts["Worst class"] = "none loses anything in the test"
    elif calibration.worst_classes:
        facts["Worst class"] = f"{worst_class(calibration.worst_classes[0])} in validation"
    if run.choice:
        facts["Model"] = SHIPPED[run.choice.shipped]
    if run.baseline:
        facts["Cheap baseline"] = f"a linear head on the untouched encoder scores {run.baseline.accuracy:.1%}"
    trained = (
        f"{run.training_rows:,} trained the {'exits' if run.shipping else 'model'}, "
        if run.training_rows
        else ""
    )
    facts["Rows"] = (
        f"{trained}{run.validation_rows:,} chose and certified the policy, and {run.test_rows:,} tested it"
    )
    yield Facts(facts)


def policy_notes(runs: Sequence[FinishedRun]) -> Iterator[Note]:
    for run in runs:
        if policy := run.policy:
            measured = (
                f"On test data its {run.measure} is {policy.test.accuracy:.1%} at a mean depth of "
                f"{policy.test.depth:.2f}, against {run.full_depth_score:.1%} at full depth."
            )
            text = sentences(policy.calibration.statement, measured, against_fixed_depth(policy))
            yield Note(text, f"Policy of {run.name}")


def diagnosis_notes(runs: Sequence[FinishedRun], *, lists: bool = True) -> Iterator[Note]:
    for run in runs:
        if found := run.diagnosis:
            against = f" against {found.against}" if found.against else ""
            yield verdict_note(found, f"Diagnosis of {run.name}{against}", lists=lists)


def against_fixed_depth(policy: PolicyResult) -> str:
    """Sentences that set a policy beside the best fixed depth, and say if adaptivity adds nothing."""
    best = policy.best_fixed
    cheap = policy.cheap_fixed
    if not best or not cheap:
        return ""
    rival = f"fixed depth {cheap.depth}, which costs about as much or less, and scores {cheap.accuracy:.1%}"
    lead = f"The policy minus that depth is {interval(cheap.lead)} points."
    if policy.readout == "fixed":
        verdict = "Adaptivity adds nothing that could be certified: the policy is itself a fixed depth."
    elif policy.beats_fixed_depth:
        verdict = f"Adaptivity beats {rival}. {lead}"
    else:
        verdict = f"Adaptivity adds nothing measurable over {rival}. {lead}"
    return (
        f"The best fixed depth on validation data is {best.depth}; on test data it scores "
        f"{best.accuracy:.1%}. {verdict}"
    )


def runs_of(summary: Summary, experiment: ExperimentSummary) -> list[FinishedRun]:
    return [run for run in summary.finished if run.experiment == experiment.name]


def featured_runs(summary: Summary, experiment: ExperimentSummary) -> list[FinishedRun]:
    """The runs that are described in full: all given models, or a study's leading ones at one seed."""
    finished = runs_of(summary, experiment)
    if summary.type != "study":
        return finished
    leading = [run for name in experiment.leading for run in finished if run.variant == name]
    seeds = [run.seed for run in leading]
    return [run for run in leading if run.seed == max(seeds, key=seeds.count)]


def _one_model(summary: Summary, run: FinishedRun, verbose: bool) -> Iterator[Piece]:
    yield Note(summary.finding)
    if verbose:
        yield from shipped(run)
        yield from run_tables.operating_points(run)
        yield from run_tables.timing([run])
        yield from diagnosis_notes([run])
        yield from policy_notes([run])
        return
    if run.policy:
        yield Note(run.policy.calibration.statement, "The certificate, from validation data")
    if run.diagnosis and run.policy and run.policy.test.depth == run.loops:  # why nothing is saved
        yield Note(run.diagnosis.verdict, "Diagnosis", {"What to try next": run.diagnosis.next_steps})
        yield Note(TERMS)


def _experiment(summary: Summary, experiment: ExperimentSummary, verbose: bool) -> Iterator[Piece]:
    few = len(summary.runs) <= FEW_RUNS
    finished = runs_of(summary, experiment)
    featured = featured_runs(summary, experiment)
    yield Note(f"{experiment.name}: {experiment.finding}" if summary.experiments[1:] else experiment.finding)
    if experiment.positions and experiment.positions.are_several:
        yield from positions.methods(experiment)
        return
    yield from run_tables.overview(finished) if few else [next(tables.objectives(experiment))]
    if verbose:
        yield from diagnosis_notes(featured[-1:], lists=few)
        yield from policy_notes(finished if few else featured[:1])
    elif few and featured and featured[0].policy:
        yield Note(featured[0].policy.calibration.statement, f"Policy of {featured[0].name}")


def _reference(run: FinishedRun, policy: PolicyResult) -> str:
    calibration = policy.calibration
    name = calibration.reference or (
        f"fixed depth {calibration.reference_depth}" if calibration.reference_depth else reference_of(run)
    )
    if not calibration.certified or calibration.p_value is None:
        return name
    bound = promised(calibration, name, has_labels=run.labelled)
    return f"{name}; with {percent(calibration.confidence)} confidence, {bound}"


def _speedup(run: FinishedRun, policy: PolicyResult) -> str:
    timing = own_timing(policy, run.timing)
    if policy.test.depth == run.loops:
        return "none"
    if timing is None:
        return "not timed; haltwise bench measures it"
    rows = counted(timing.rows, "generated token" if run.unit == "token" else "row")
    beyond = ", which the certificate does not cover" if run.unit == "token" else ""
    own = f"; {timing.baseline.speedup:.2f}× against your baseline" if timing.baseline else ""
    return f"{speedup_with_range(timing)}, measured on {rows}{beyond}{own}"
