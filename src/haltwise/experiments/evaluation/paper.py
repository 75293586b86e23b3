"""The paper's Table 3 (Popescu et al., arXiv:2607.20519), and its claim C7 held to measured results."""

from collections.abc import Sequence

from scipy.special import ndtri

from haltwise.experiments.evaluation.settings import Evaluation
from haltwise.experiments.results.checks import CONFIDENCE, FAILS, HOLDS, INCONCLUSIVE, Value, check, conclude
from haltwise.experiments.results.claims import CLAIMS
from haltwise.experiments.results.frontiers import TOLERANCE
from haltwise.utils.storage import Json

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


def paper_row(name: str, task: str, settings: Evaluation) -> Json | None:
    """The paper's figures for the model of this name, and the settings in which this evaluation departs."""
    if task not in TABLE_3.get(name, ()):
        return None
    gate, gate_depth, best, best_depth = TABLE_3[name][task]
    given = settings.model_dump(exclude_defaults=True, exclude={"task", "data", "revision", "confidence"})
    return {
        "gate": {"accuracy": gate / 100, "depth": gate_depth},
        "best": {"accuracy": best / 100, "depth": best_depth},
        "departures": sorted(key for key in given if key != "model" or given[key] != f"ByteDance/{name}"),
    }


def claim(runs: Sequence[Json]) -> Json:
    """C7, from each finished run's `lead_over_gate`. The margin is the tolerance that every claim uses."""
    gated = [run for run in runs if run["lead_over_gate"] and run["labelled"]]
    leads = [run["lead_over_gate"] if _above_chance(run) else None for run in gated]
    # Two models are judged on the same questions, so the independent unit is the benchmark.
    tasks = sorted({run["task"] for run in gated})
    values = [
        Value("", tasks.index(run["task"]), lead and lead["value"])
        for run, lead in zip(gated, leads, strict=True)
    ]
    statistic = "mean lead of the best readout over the gate, at equal depth"
    competitive = check(statistic, values, TOLERANCE, "points", below=True)
    if competitive["seeds"] == 1:
        competitive |= {"status": INCONCLUSIVE, "notes": [*competitive["notes"], "one task has no spread"]}
    found = conclude([competitive, _greatest_lead(list(filter(None, leads)), competitive)])
    papers = [run["paper"] for run in gated if run["paper"]]
    departures = sorted({key for paper in papers for key in paper["departures"]})
    notes = [f"on {len(papers)} of the paper's {PAIRS} pairs"] * (len(papers) < PAIRS)
    notes += [f"unlike the paper in: {', '.join(departures)}"] * bool(departures)
    text, paper, _ = CLAIMS["C7"]
    return {"id": "C7", "claim": text, "paper": paper, **found, "notes": notes}


def _above_chance(run: Json) -> bool:
    return run["accuracy"] > run["evidence"]["majority_rate"]


def _greatest_lead(leads: Sequence[Json], competitive: Json) -> Json:
    """Some pair must show a lead beyond the margin. Bonferroni's bounds hold for all pairs at once."""
    found: Json = competitive | {
        "statistic": "greatest lead in any pair",
        "side": "above",
        "sd": None,
        "notes": [],
    }
    if not leads:
        return found
    widen = float(ndtri(1 - (1 - CONFIDENCE) / len(leads)) / ndtri(0.975))  # from a 95% interval
    low, high = (
        max(lead["value"] + widen * (lead[end] - lead["value"]) for lead in leads) for end in ("low", "high")
    )
    status = HOLDS if low > TOLERANCE else FAILS if high < TOLERANCE else INCONCLUSIVE
    return found | {"mean": max(lead["value"] for lead in leads), "low": low, "high": high, "status": status}
