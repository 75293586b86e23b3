"""The paper's claims (Popescu et al., arXiv:2607.20519), each as statistics with margins.

Most use the *saving*: the share of loops that one frontier saves on another, on test data, at one point
under the lower of their two full-depth accuracies. It is D@X with an X that both always reach, and like
D@X it reads the test frontier. Readouts and β are chosen on validation data. `checks` has the rule
that turns seeds into a status. The margins are smallest effects that would matter, not fitted to results.

"Confidence" is whichever of entropy, top1 and margin needs the least validation depth to come within a point
of full depth. "Convergence", and the kind of a refitted gate, are chosen likewise. Seeds share their test
examples, so the bounds cover variation in training only. Detached gates are in no claim. Left out are a run
within 5 points of the commonest label's share (a pair, if both are), savings where loop 1 is within a point
of full depth, and for C8 a policy that never exits.
"""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np

from haltwise.analysis.fit_gate import REFITS
from haltwise.analysis.frontiers import TOLERANCE, Curve, shared_accuracy
from haltwise.core.readouts import papers_readouts
from haltwise.experiments.results import Analysis
from haltwise.experiments.summary import Check, Claim
from haltwise.experiments.variants import SAVING, AnalysedRun, Experiment, Variant
from haltwise.inference.timing import Timing
from haltwise.paper.checks import FAILS, HOLDS, Value, check, conclude, inconclusive

ORDERING = 0.5  # Spearman: nearer to a perfect order than to none
CHANGE = 0.05  # in forced-exit accuracy: five times the tolerance
SPEEDUP = 1 / (1 - SAVING)  # the same saving, in time

TASKS = ("mano", "parity")
FIXED_DEPTH = ["fixed"]
GATE = ["gate"]
BY_CONFIDENCE = papers_readouts("confidence")
BY_CONVERGENCE = papers_readouts("convergence")
PONDER = [name for name, (_, objective) in REFITS.items() if objective == "ponder"]
MARGINAL_UTILITY = [name for name in REFITS if name not in PONDER]

# Each claim, and the paper's figure for it.
CLAIMS: dict[str, tuple[str, str]] = {
    "C1": (
        "A fixed prior with a confidence readout beats fixed depth; convergence readouts are weaker",
        "D@95, margin against fixed depth: 2.19 against 4.50 (uniform), 1.38 against 2.50 (λ = 0.3)",
    ),
    "C2": (
        "Such trajectories reflect difficulty, beyond the training range too",
        "Ordering at λ = 0.3: entropy 0.98, margin 0.98, KL 0.87, hidden 0.69",
    ),
    "C3": (
        "They beat jointly trained gates, linear or MLP",
        "D@95, margin against linear and MLP gates: 2.19 against 4.49 and 4.30 (uniform), "
        "1.38 against 2.80 and 3.58 (λ = 0.3)",
    ),
    "C4": (
        "The gate's objective changes the trajectory, though its exit mass follows difficulty",
        "The linear-gate model (λ = 0.3, β = 0.1) ends at 76.1%",
    ),
    "C5": (
        "A new gate on a frozen fixed-prior trajectory exits early and well; ponder beats marginal utility",
        "Its Figure 6a",
    ),
    "C6": (
        "A new gate on a frozen jointly trained trajectory gains nothing: the trajectory is the bottleneck",
        "Its Appendix H",
    ),
    "C7": (
        "Ouro's gate is competitive, but not always on the frontier",
        "Its Table 3 and Figure 7",
    ),
    "C8": ("Fewer loops save time", "MANO, top-1: 1.26 of 6 loops, 1.36× faster"),
    "C9": (
        "Parity shows the same pattern, more weakly",
        "Accuracy % / loops at λ = 0.3: top-1 99.0 / 1.24, linear gate 98.8 / 1.42, MLP gate 98.7 / 2.28",
    ),
}


def judge(experiment: Experiment) -> tuple[Claim, ...]:
    """Every claim, on an experiment with a task of the paper's. C7 is about Ouro, which no study trains."""
    if _task(experiment) not in TASKS:
        return ()
    checks = {"C1": _c1, "C2": _c2, "C3": _c3, "C4": _c4, "C5": _c5, "C6": _c6, "C8": _c8, "C9": _c9}
    return tuple(
        conclude(name, *texts, list(checks[name](experiment)) if name in checks else [])
        for name, texts in CLAIMS.items()
    )


def saving(ours: Curve, theirs: Curve) -> float:
    """The share of their loops that ours saves, at an accuracy that both reach."""
    accuracy = shared_accuracy(ours, theirs)
    return 1 - ours.depth_needed(accuracy) / theirs.depth_needed(accuracy)


def cheapest(analysis: Analysis, readouts: Iterable[str]) -> Curve | None:
    """The test curve of the readout, among these, that needs the least depth on validation data."""
    present = [name for name in readouts if name in analysis.frontiers]
    chosen = min(present, key=lambda name: analysis.curve(name, "validation").depth_needed(), default=None)
    return None if chosen is None else analysis.curve(chosen, "test")


def _task(experiment: Experiment) -> str | None:
    settings = experiment.variants[0].runs[0].settings
    return settings.task.name if settings else None


def _confidence_beats_fixed_depth(experiment: Experiment) -> Check:
    values = _within_runs(experiment.of_kind("fixed"), BY_CONFIDENCE, FIXED_DEPTH)
    return check("loops that confidence saves on fixed depth", values, SAVING, "share")


def _c1(experiment: Experiment) -> Iterator[Check]:
    yield _confidence_beats_fixed_depth(experiment)
    values = _within_runs(experiment.of_kind("fixed"), BY_CONFIDENCE, BY_CONVERGENCE)
    yield check("loops that confidence saves on convergence", values, SAVING, "share")


def _c2(experiment: Experiment) -> Iterator[Check]:
    for split, where in (("evidence", "in"), ("harder", "beyond")):
        values = _ordering(experiment.of_kind("fixed"), split, BY_CONFIDENCE)
        yield check(
            f"difficulty ordering of confidence {where} the training range", values, ORDERING, "number"
        )


def _c3(experiment: Experiment) -> Iterator[Check]:
    """Where the deeper model also ends more accurate, the frontiers cross, and neither beats the other."""
    for gate in ("linear gate", "MLP gate"):
        variants = [variant for variant in experiment.of_kind("gate") if variant.label == gate]
        values = _between_runs(experiment, variants, GATE)
        found = check(
            f"loops that a fixed prior with confidence saves on the {gate}", values, SAVING, "share"
        )
        pairs = [pair for variant in variants for pair in experiment.pairs(variant) if _either_learnt(*pair)]
        lead = fmean(a.forced_exits[-1] - b.forced_exits[-1] for a, b in pairs) if pairs else 0
        if (found.status == HOLDS and lead < -TOLERANCE) or (found.status == FAILS and lead > TOLERANCE):
            better = "fixed-prior" if lead > 0 else "gate's"
            note = f"but the {better} model ends {100 * abs(lead):.1f} points more accurate"
            found = inconclusive(found, note)
        yield found


def _c4(experiment: Experiment) -> Iterator[Check]:
    gated = experiment.of_kind("gate")
    changes = [value for variant in gated for value in _change(experiment, variant)]
    yield check(
        "points of forced-exit accuracy changed, at the loop that changes most", changes, CHANGE, "points"
    )
    yield check("difficulty ordering of the gate", _ordering(gated, "evidence", GATE), ORDERING, "number")


def _c5(experiment: Experiment) -> Iterator[Check]:
    for rival, name in ((FIXED_DEPTH, "fixed depth"), (MARGINAL_UTILITY, "a marginal-utility refit")):
        values = _within_runs(experiment.of_kind("fixed"), PONDER, rival)
        yield check(f"loops that a ponder refit saves on {name}", values, SAVING, "share")


def _c6(experiment: Experiment) -> Iterator[Check]:
    gated = experiment.of_kind("gate")
    refits = PONDER + MARGINAL_UTILITY
    gains = _within_runs(gated, refits, GATE)
    yield check("loops that the best refit saves on the model's own gate", gains, SAVING, "share", below=True)
    values = _between_runs(experiment, gated, refits)
    yield check("loops that a fixed prior with confidence saves on that refit", values, SAVING, "share")


def _c8(experiment: Experiment) -> Iterator[Check]:
    def speedup(run: AnalysedRun, timing: Timing) -> float | None:
        return timing.speedup if run.learnt and timing.mean_depth < timing.loops else None

    values = [
        Value(variant.prior, run.seed, speedup(run, run.timing))
        for variant in experiment.of_kind("fixed")
        for run in variant.runs
        if run.timing
    ]
    yield check("measured speed-up of the fixed-prior model's policy", values, SPEEDUP, "times")


def _c9(experiment: Experiment) -> Iterator[Check]:
    """The pattern is C1's first part and C3. How weak it is can be read from the numbers."""
    if _task(experiment) == "parity":
        yield _confidence_beats_fixed_depth(experiment)
        yield from _c3(experiment)


def _within_runs(variants: Sequence[Variant], ours: Sequence[str], theirs: Sequence[str]) -> Iterator[Value]:
    """The saving of the cheapest of our readouts on the cheapest of theirs, on one trajectory."""
    for variant in variants:
        for run in variant.runs:
            first, second = cheapest(run.analysis, ours), cheapest(run.analysis, theirs)
            if first and second:
                needs_loops = run.forced_exits[0] < run.forced_exits[-1] - TOLERANCE
                yield Value(
                    variant.prior, run.seed, saving(first, second) if run.learnt and needs_loops else None
                )


def _between_runs(experiment: Experiment, gated: Sequence[Variant], theirs: Sequence[str]) -> Iterator[Value]:
    """The saving of the fixed-prior model's confidence on these readouts of the gated model."""
    for variant in gated:
        for fixed, run in experiment.pairs(variant):
            first, second = cheapest(fixed.analysis, BY_CONFIDENCE), cheapest(run.analysis, theirs)
            if first and second:
                yield Value(
                    variant.prior, run.seed, saving(first, second) if _either_learnt(fixed, run) else None
                )


def _ordering(variants: Sequence[Variant], split: str, signals: Sequence[str]) -> Iterator[Value]:
    """A signal that is the same at every difficulty orders nothing, and counts as 0."""
    for variant in variants:
        for run in variant.runs:
            if (found := getattr(run.analysis, split)) and (ordering := found.ordering):
                value = fmean(ordering.get(name) or 0 for name in signals)
                yield Value(variant.prior, run.seed, value if run.learnt else None)


def _change(experiment: Experiment, gated: Variant) -> Iterator[Value]:
    """The loop and the sign come from validation data and are the same for all seeds, so noise cancels."""
    pairs = list(experiment.pairs(gated))

    def differences(split: str) -> np.ndarray:
        return np.array(
            [
                np.subtract(*(getattr(run.analysis.frontiers["fixed"], split).accuracy for run in pair))
                for pair in pairs
            ]
        )

    if pairs:
        seen = differences("validation").mean(0)
        loop = np.abs(seen).argmax()
        for pair, change in zip(pairs, differences("test")[:, loop] * np.sign(seen[loop]), strict=True):
            yield Value(gated.prior, pair[0].seed, float(change) if _either_learnt(*pair) else None)


def _either_learnt(first: AnalysedRun, second: AnalysedRun) -> bool:
    return first.learnt or second.learnt
