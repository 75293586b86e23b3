"""The paper's second half: its Table 3, on Ouro, and its claim C7 held to measured evaluations."""

from collections.abc import Sequence
from dataclasses import replace

from scipy.special import ndtri

from haltwise.analysis.compare import Lead
from haltwise.analysis.frontiers import TOLERANCE
from haltwise.experiments.settings import EvaluationSettings
from haltwise.experiments.summary import Check, Claim, FinishedRun, PublishedResult, Summary
from haltwise.paper.checks import CONFIDENCE, FAILS, HOLDS, INCONCLUSIVE, Value, check, conclude, inconclusive
from haltwise.paper.claims import CLAIMS

# Accuracy in % and mean depth of the gate, and then of the best readout.
TABLE_3 = {
    "Ouro-1.4B": {
        "mmlu": (67.6, 3.75, 67.3, 3.86),
        "arc_easy": (82.9, 2.72, 83.2, 2.69),
        "arc_challenge": (59.8, 2.65, 59.5, 3.12),
        "openbookqa": (42.8, 3.13, 41.6, 2.95),
        "hellaswag": (72.8, 3.94, 72.9, 3.13),
        "commonsense_qa": (74.7, 3.43, 74.9, 3.93),
    },
    "Ouro-2.6B": {
        "mmlu": (74.4, 3.33, 74.7, 3.30),
        "arc_easy": (87.2, 3.68, 87.2, 3.92),
        "arc_challenge": (66.6, 3.38, 65.8, 2.90),
        "openbookqa": (43.4, 3.78, 41.6, 2.63),
        "hellaswag": (77.5, 2.93, 77.6, 3.69),
        "commonsense_qa": (81.1, 2.49, 80.5, 2.37),
    },
}
PAIRS = sum(map(len, TABLE_3.values()))


def published(name: str, task: str, settings: EvaluationSettings) -> PublishedResult | None:
    """The paper's figures for the model of this name, if it has any for this task."""
    if task not in TABLE_3.get(name, ()):
        return None
    gate, gate_depth, best, best_depth = TABLE_3[name][task]
    given = settings.model_dump(exclude_defaults=True, exclude={"task", "data", "revision", "confidence"})
    return PublishedResult(
        gate={"accuracy": gate / 100, "depth": gate_depth},
        best={"accuracy": best / 100, "depth": best_depth},
        departures=tuple(sorted(key for key in given if key != "model" or given[key] != f"ByteDance/{name}")),
    )


def with_claim(summary: Summary) -> Summary:
    """A study of evaluations with C7, and with a finding that says how it fared."""
    c7 = claim(summary.finished)
    mean, greatest = (each.mean for each in c7.checks)
    if not summary.finished:
        outcome = ""
    elif mean is None or greatest is None:
        outcome = " None is of a model with a gate that scores above chance, as claim C7 needs."
    else:
        status = c7.status if c7.status in (HOLDS, FAILS) else f"is {c7.status}"
        outcome = (
            f" At equal depth, the best readout minus the gate is {100 * mean:+.1f} points on average and "
            f"{100 * greatest:+.1f} at most: claim C7 {'; '.join([status, *c7.notes])}."
        )
    return replace(summary, claims=(c7,), finding=summary.finding + outcome)


def claim(runs: Sequence[FinishedRun]) -> Claim:
    """C7, from each run's `lead_over_gate`. The margin is the tolerance that every claim uses."""
    gated = [run for run in runs if run.lead_over_gate and run.labelled]
    leads = [
        run.lead_over_gate if (run.accuracy or 0) > run.evidence.majority_rate else None for run in gated
    ]
    # Two models are measured on the same questions, so the independent unit is the benchmark.
    values = [
        Value("", run.task or "", lead.value if lead else None)
        for run, lead in zip(gated, leads, strict=True)
    ]
    statistic = "mean lead of the best readout over the gate, at equal depth"
    competitive = check(statistic, values, TOLERANCE, "points", below=True)
    if competitive.seeds == 1:
        competitive = inconclusive(competitive, "one task has no spread")
    papers = [run.paper for run in gated if run.paper]
    notes = [f"on {len(papers)} of the paper's {PAIRS} pairs"] if len(papers) < PAIRS else []
    if departures := sorted({key for paper in papers for key in paper.departures}):
        notes.append(f"unlike the paper in: {', '.join(departures)}")
    checks = [competitive, _greatest_lead(list(filter(None, leads)), competitive)]
    return replace(conclude("C7", *CLAIMS["C7"], checks), notes=tuple(notes))


def _greatest_lead(leads: Sequence[Lead], competitive: Check) -> Check:
    """Some pair must show a lead beyond the margin. Bonferroni's bounds hold for all pairs at once."""
    found = replace(competitive, statistic="greatest lead in any pair", side="above", sd=None, notes=())
    if not leads:
        return found
    widen = float(ndtri(1 - (1 - CONFIDENCE) / len(leads)) / ndtri(0.975))  # from a 95% interval
    low = max(lead.value + widen * (lead.low - lead.value) for lead in leads)
    high = max(lead.value + widen * (lead.high - lead.value) for lead in leads)
    status = HOLDS if low > TOLERANCE else FAILS if high < TOLERANCE else INCONCLUSIVE
    return replace(found, mean=max(lead.value for lead in leads), low=low, high=high, status=status)
