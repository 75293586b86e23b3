"""The tables of evaluations: of one in detail, and of several side by side."""

from collections.abc import Iterator, Sequence

from haltwise.reporting.pieces import Table, interval, number, readout_name
from haltwise.utils.storage import Json

ROLES = {"gate": "gate", "best": "best readout", "fixed": "fixed depth"}
PAPERS_POINTS = "The paper does not say how it picks its points, so depths need not match."


def points(run: Json) -> Table:
    """One row of the paper's Table 3, with its intervals."""
    shown = {role: point for role, point in run["table"].items() if point}
    if shown["fixed"]["depth"] == run["loops"]:
        del shown["fixed"]  # it is the last row over again
    full = run["evidence"]["forced_exits"]["accuracy"][-1]
    columns = {
        "Rule": [
            *(f"best: {p['readout']}" if role == "best" else ROLES[role] for role, p in shown.items()),
            "full depth",
        ],
        _metric(run): [*(f"{p['accuracy']:.1%}" for p in shown.values()), f"{full:.1%}"],
        "Depth": [*(number(p["depth"]) for p in shown.values()), number(run["loops"])],
    }
    if any(p["cost"] > p["depth"] for p in shown.values()):
        columns["With logits' cost"] = [*(number(p["cost"]) for p in shown.values()), number(run["loops"])]
    columns["Less full depth"] = [*(_gain(p["against_full_depth"]) for p in shown.values()), ""]
    if "gate" in shown:
        columns["Less the gate"] = [*(_gain(p["against_gate"]) for p in shown.values()), ""]
        columns["Depth less the gate's"] = [*(_depth(p["against_gate"]) for p in shown.values()), ""]
    title = f"Cheapest on validation within {100 * run['max_drop']:g}% of full depth (uncertified)"
    caption = (
        f"Measured on {run['test_rows']:,} test questions; differences are in points, with paired 95% "
        "intervals. The best readout is chosen on validation data among the paper's. The paper's Table 3."
        + " This model has no gate."
        * ("gate" not in shown)
    )
    return Table("operating-points", title, caption, list(columns), list(zip(*columns.values(), strict=True)))


def full_depth(run: Json) -> str:
    chance = run["evidence"]["majority_rate"]
    return f"acc {run['acc']:.1%}, acc_norm {run['acc_norm']:.1%}; the commonest answer scores {chance:.1%}"


def against_paper(runs: Sequence[Json]) -> Iterator[Table]:
    if any(run["paper"] for run in runs):
        yield table_3(runs)


def table_3(runs: Sequence[Json]) -> Table:
    def cell(point: Json | None) -> str:
        return f"{100 * point['accuracy']:.1f} / {point['depth']:.2f}" if point else "N/A"

    rows = [
        [
            run["name"],
            run["table"]["best"]["readout"],
            number(run["accuracy"] and 100 * run["accuracy"], ".1f"),
            *(
                cell((side or {}).get(role))
                for role in ("gate", "best")
                for side in (run["table"], run["paper"])
            ),
            _gain(run["table"]["best"]["against_gate"]) or "N/A",
        ]
        for run in runs
    ]
    departures = sorted({key for run in runs if run["paper"] for key in run["paper"]["departures"]})
    caption = (
        "Cells are accuracy % / mean depth on test data, at uncertified points. The last column is in "
        f"points, with its paired 95% interval. {PAPERS_POINTS}"
    )
    title = "The paper's Table 3, measured"
    title += f" (not a reproduction; changed: {', '.join(departures)})" * bool(departures)
    header = [
        "Run",
        "Readout",
        "Full depth",
        "Gate",
        "Paper's gate",
        "Best",
        "Paper's best",
        "Best less gate",
    ]
    return Table("table-3", title, caption, header, rows, words=2)


def forced_exits(run: Json) -> Table:
    exits, gate = run["evidence"]["forced_exits"], run["evidence"]["gate"]
    columns = {
        "Loop": [str(loop) for loop in range(1, run["loops"] + 1)],
        _metric(run): [f"{each:.1%}" for each in exits["accuracy"]],
        "Loss": [f"{each:.3f}" for each in exits["loss"]],
    }
    if gate:
        columns["Gate's exit mass"] = [f"{each:.1%}" for each in gate["exit_mass"]]
    rows = list(zip(*columns.values(), strict=True))
    return Table(
        "forced-exits", "Every question stopped at the same loop", "On test data.", list(columns), rows
    )


def leads(runs: Sequence[Json]) -> Iterator[Table]:
    rows = [
        [run["name"], lead["readout"], number(lead["budget"]), interval(lead)]
        for run in runs
        if (lead := run["lead_over_gate"])
    ]
    if rows:
        title, caption = "The best readout's lead over the gate", "In points, with paired 95% intervals."
        yield Table("leads", title, caption, ["Run", "Readout", "Mean depth", "Lead"], rows, words=2)


def diagnoses(runs: Sequence[Json]) -> Table:
    rows = [
        [
            run["name"],
            found["bottleneck"],
            *(readout_name(found[role]["readout"]) for role in ("examined", "best")),
            number(found["budget"]),
            interval(found["readout_gap"]),
        ]
        for run in runs
        if (found := run["diagnosis"])
    ]
    caption = "Only the readout gap is judged. Each run's folder has its own report, with the evidence."
    header = ["Run", "Bottleneck", "Examined", "Best readout", "Budget", "Readout gap"]
    return Table("diagnoses", "Each run's bottleneck", caption, header, rows, words=4)


def policies(runs: Sequence[Json]) -> Table:
    rows = []
    for run in runs:
        found, test = run["policy"]["calibration"], run["policy"]["test"]
        status = "certified" if found["p_value"] is not None else "no early exit certified"
        if found["method"] == "too few":
            status = f"{found['n']:,} of the {found['examples_needed']:,} examples needed"
        status += ", and at chance" * found["chance_warning"]
        rows.append([run["name"], found["policy"], status, f"{test['accuracy']:.1%}", number(test["depth"])])
    caption = "Each was chosen on validation data, and is in its run's policy.json."
    header = ["Run", "Policy", "Status", "Accuracy", "Mean depth"]
    return Table("policies", "Each run's policy, on test data", caption, header, rows, words=3)


def timing(runs: Sequence[Json]) -> Table:
    rows = [
        [
            *[run["name"]] * (len(runs) > 1),
            found["policy"] + " (uncertified)" * (not found["certified"]),
            str(found["rows"]),
            number(found["mean_depth"]),
            *(number(found[key], ".3g") for key in ("full_seconds", "policy_seconds")),
            "{:.2f}× ({:.2f} to {:.2f})".format(found["speedup"], *found["speedup_range"]),
            f"{found['ceiling']:.2f}×",
        ]
        for run in runs
        if (found := run["timing"])
    ]
    hardware = "; ".join(dict.fromkeys(run["timing"]["hardware"] for run in runs))
    caption = (
        f"A seeded sample of test questions, on {hardware}; the range is over repeats. The ceiling is an "
        "estimate. Where the policy is full depth, the cheapest uncertified point is timed in its place."
    )
    header = [*["Run"] * (len(runs) > 1), "Policy", "Questions", "Depth", "Full depth, s", "Policy, s"]
    words = 1 + (len(runs) > 1)
    return Table("time", "Measured time", caption, [*header, "Speed-up", "Ceiling"], rows, words=words)


def _metric(run: Json) -> str:
    return run["metric"] if run["labelled"] else "Agreement"


def _gain(difference: Json | None) -> str:
    return interval(difference["accuracy"]) if difference else ""


def _depth(difference: Json | None) -> str:
    return interval(difference["depth"], 1, "+.2f") if difference else ""
