"""The paper's claims (Popescu et al., arXiv:2607.20519), each as statistics with margins.

Most use the *saving*: the share of loops that one frontier saves on another, on test data, at one point
under the lower of their two full-depth accuracies. It is D@X with an X that both always reach, and like
D@X it reads the test frontier. Readouts and β are chosen on validation data. `checks` has the rule
that turns seeds into a status. The margins are smallest effects that would matter, not fitted to results.
"""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np

from haltwise.experiments.results.checks import FAILS, HOLDS, INCONCLUSIVE, Value, check, conclude
from haltwise.experiments.results.experiment import Experiment, Finished, Variant
from haltwise.experiments.results.frontiers import (
    CONFIDENCE,
    CONVERGENCE,
    MARGINAL_UTILITY,
    PONDER,
    TOLERANCE,
    cheapest,
    saving,
)
from haltwise.utils.storage import Json

SAVING = 0.05  # of the rival's loops: a smaller saving would be lost in the noise of a timing
ORDERING = 0.5  # Spearman: nearer to a perfect order than to none
CHANGE = 0.05  # in forced-exit accuracy: five times the tolerance
SPEEDUP = 1 / (1 - SAVING)  # the same saving, in time

FIXED, GATE = ("fixed",), ("gate",)


def _confidence_beats_fixed_depth(experiment: Experiment) -> Json:
    values = _within_runs(experiment.of_kind("fixed"), CONFIDENCE, FIXED)
    return check("loops that confidence saves on fixed depth", values, SAVING, "share")


def _c1(experiment: Experiment) -> Iterator[Json]:
    yield _confidence_beats_fixed_depth(experiment)
    values = _within_runs(experiment.of_kind("fixed"), CONFIDENCE, CONVERGENCE)
    yield check("loops that confidence saves on convergence", values, SAVING, "share")


def _c2(experiment: Experiment) -> Iterator[Json]:
    for split, where in (("evidence", "in"), ("harder", "beyond")):
        values = _ordering(experiment.of_kind("fixed"), split, CONFIDENCE)
        yield check(
            f"difficulty ordering of confidence {where} the training range", values, ORDERING, "number"
        )


def _c3(experiment: Experiment) -> Iterator[Json]:
    """Where the deeper model also ends more accurate, the frontiers cross, and neither beats the other."""
    for gate in ("linear gate", "MLP gate"):
        variants = [variant for variant in experiment.of_kind("gate") if variant.objective == gate]
        values = _between_runs(experiment, variants, GATE)
        found = check(
            f"loops that a fixed prior with confidence saves on the {gate}", values, SAVING, "share"
        )
        pairs = [pair for variant in variants for pair in experiment.pairs(variant) if _either_learnt(*pair)]
        lead = fmean(a.forced_exits[-1] - b.forced_exits[-1] for a, b in pairs) if pairs else 0
        if (found["status"] == HOLDS and lead < -TOLERANCE) or (
            found["status"] == FAILS and lead > TOLERANCE
        ):
            better = "fixed-prior" if lead > 0 else "gate's"
            note = f"but the {better} model ends {100 * abs(lead):.1f} points more accurate"
            found |= {"status": INCONCLUSIVE, "notes": [*found["notes"], note]}
        yield found


def _c4(experiment: Experiment) -> Iterator[Json]:
    gated = experiment.of_kind("gate")
    changes = [value for variant in gated for value in _change(experiment, variant)]
    yield check(
        "points of forced-exit accuracy changed, at the loop that changes most", changes, CHANGE, "points"
    )
    yield check("difficulty ordering of the gate", _ordering(gated, "evidence", GATE), ORDERING, "number")


def _c5(experiment: Experiment) -> Iterator[Json]:
    for rival, name in ((FIXED, "fixed depth"), (MARGINAL_UTILITY, "a marginal-utility refit")):
        values = _within_runs(experiment.of_kind("fixed"), PONDER, rival)
        yield check(f"loops that a ponder refit saves on {name}", values, SAVING, "share")


def _c6(experiment: Experiment) -> Iterator[Json]:
    gated, refits = experiment.of_kind("gate"), PONDER + MARGINAL_UTILITY
    gains = _within_runs(gated, refits, GATE)
    yield check("loops that the best refit saves on the model's own gate", gains, SAVING, "share", below=True)
    values = _between_runs(experiment, gated, refits)
    yield check("loops that a fixed prior with confidence saves on that refit", values, SAVING, "share")


def _c8(experiment: Experiment) -> Iterator[Json]:
    def speedup(run: Finished, timing: Json) -> float | None:
        return timing["speedup"] if run.learnt and timing["mean_depth"] < timing["loops"] else None

    values = [
        Value(variant.prior, run.seed, speedup(run, run.timing))
        for variant in experiment.of_kind("fixed")
        for run in variant.runs
        if run.timing
    ]
    yield check("measured speed-up of the fixed-prior model's policy", values, SPEEDUP, "times")


def _c9(experiment: Experiment) -> Iterator[Json]:
    """The pattern is C1's first part and C3. How weak it is can be read from the numbers."""
    if experiment.variants[0].settings.task.name == "parity":
        yield _confidence_beats_fixed_depth(experiment)
        yield from _c3(experiment)


# Each claim, the paper's figure for it, and its checks.
CLAIMS: dict[str, tuple[str, str, Callable[[Experiment], Iterator[Json]]]] = {
    "C1": (
        "A fixed prior with a confidence readout beats fixed depth; convergence readouts are weaker",
        "D@95, margin against fixed depth: 2.19 against 4.50 (uniform), 1.38 against 2.50 (λ = 0.3)",
        _c1,
    ),
    "C2": (
        "Such trajectories reflect difficulty, beyond the training range too",
        "Ordering at λ = 0.3: entropy 0.98, margin 0.98, KL 0.87, hidden 0.69",
        _c2,
    ),
    "C3": (
        "They beat jointly trained gates, linear or MLP",
        "D@95, margin against linear and MLP gates: 2.19 against 4.49 and 4.30 (uniform), "
        "1.38 against 2.80 and 3.58 (λ = 0.3)",
        _c3,
    ),
    "C4": (
        "The gate's objective changes the trajectory, though its exit mass follows difficulty",
        "The linear-gate model (λ = 0.3, β = 0.1) ends at 76.1%",
        _c4,
    ),
    "C5": (
        "A new gate on a frozen fixed-prior trajectory exits early and well; ponder beats marginal utility",
        "Its Figure 6a",
        _c5,
    ),
    "C6": (
        "A new gate on a frozen jointly trained trajectory gains nothing: the trajectory is the bottleneck",
        "Its Appendix H",
        _c6,
    ),
    "C7": (
        "Ouro's gate is competitive, but not always on the frontier",
        "Its Table 3 and Figure 7",
        lambda _: iter(()),  # it is about pretrained models, which a study does not train
    ),
    "C8": ("Fewer loops save time", "MANO, top-1: 1.26 of 6 loops, 1.36× faster", _c8),
    "C9": (
        "Parity shows the same pattern, more weakly",
        "Accuracy % / loops at λ = 0.3: top-1 99.0 / 1.24, linear gate 98.8 / 1.42, MLP gate 98.7 / 2.28",
        _c9,
    ),
}


def evaluate(experiment: Experiment) -> list[Json]:
    return [
        {"id": name, "claim": claim, "paper": paper, **conclude(list(checks(experiment)))}
        for name, (claim, paper, checks) in CLAIMS.items()
    ]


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
            first, second = cheapest(fixed.analysis, CONFIDENCE), cheapest(run.analysis, theirs)
            if first and second:
                yield Value(
                    variant.prior, run.seed, saving(first, second) if _either_learnt(fixed, run) else None
                )


def _ordering(variants: Sequence[Variant], split: str, signals: Sequence[str]) -> Iterator[Value]:
    """A signal that is the same at every difficulty orders nothing, and counts as 0."""
    for variant in variants:
        for run in variant.runs:
            if ordering := (run.analysis[split] or {}).get("ordering"):
                value = fmean(ordering.get(name) or 0 for name in signals)
                yield Value(variant.prior, run.seed, value if run.learnt else None)


def _change(experiment: Experiment, gated: Variant) -> Iterator[Value]:
    """The loop and the sign come from validation data and are the same for all seeds, so noise cancels."""
    pairs = list(experiment.pairs(gated))

    def differences(split: str) -> np.ndarray:
        return np.array(
            [np.subtract(*(run.frontier("fixed")[split]["accuracy"] for run in pair)) for pair in pairs]
        )

    if pairs:
        seen = differences("validation").mean(0)
        loop = np.abs(seen).argmax()
        for pair, change in zip(pairs, differences("test")[:, loop] * np.sign(seen[loop]), strict=True):
            yield Value(gated.prior, pair[0].seed, float(change) if _either_learnt(*pair) else None)


def _either_learnt(first: Finished, second: Finished) -> bool:
    return first.learnt or second.learnt
