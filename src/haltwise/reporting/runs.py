"""What belongs to single runs, and is not averaged: diagnoses, policies and failures."""

from collections.abc import Iterator, Sequence

from haltwise.reporting.pieces import Note, Table, interval, number, readout_name
from haltwise.utils.storage import Json


def featured(experiment: Json, runs: Sequence[Json]) -> list[Json]:
    """The finding's models at their first shared seed. These runs are described in full."""
    leading = [run for name in experiment["leading"] for run in runs if run["variant"] == name]
    seeds = [run["seed"] for run in leading]
    return [run for run in leading if run["seed"] == max(seeds, key=seeds.count)]


def finished(summary: Json, experiment: Json) -> list[Json]:
    return [r for r in summary["runs"] if r["experiment"] == experiment["name"] and r["status"] == "finished"]


def overview(runs: Sequence[Json]) -> Table:
    """Narrow enough for a terminal."""
    rows = []
    for run in runs:
        test, timing = (run["policy"] or {}).get("test", {}), run["timing"] or {}
        accuracies = run["first_loop_accuracy"], run["accuracy"], test.get("accuracy")
        others = test.get("depth"), timing.get("speedup")
        rows.append([run["name"], *(number(each, ".1%") for each in accuracies), *map(number, others)])
    header = ["Run", "Loop 1", "Full depth", "Policy", "Depth", "Speed-up"]
    return Table("runs", "Test accuracy, and the policy's mean depth and speed-up", "", header, rows)


def diagnosis_note(run: Json) -> Iterator[Note]:
    if found := run["diagnosis"]:
        against = f" against {found['against']}" if found["against"] else ""
        lists = {"Evidence": found["findings"], "What to try next": found["next_steps"]}
        yield Note(f"Diagnosis of {run['name']}{against}", found["verdict"], lists)


def diagnoses(runs: Sequence[Json]) -> Iterator[Table]:
    def gap(found: Json | None) -> str:
        return "not judged" if found is None else interval(found, spec=".1f")

    rows = [
        [
            run["name"],
            found["bottleneck"],
            readout_name(found["examined"]["readout"]),
            readout_name(found["best"]["readout"]),
            number(found["budget"]),
            gap(found["readout_gap"]),
            gap(found["trajectory_gap"]),
        ]
        for run in runs
        if (found := run["diagnosis"])
    ]
    if rows:
        yield Table(
            "diagnoses",
            "Each run's bottleneck",
            "Gaps are points of test accuracy at the budget of mean depth, with paired 95% intervals. A run "
            "with a gate is held to the fixed-prior run of its prior and seed. In a fixed-prior run the "
            "examined readout is fixed depth, so a readout gap there is what exiting early gains.",
            ["Run", "Bottleneck", "Examined", "Best readout", "Budget", "Readout gap", "Trajectory gap"],
            rows,
            words=4,
        )


def evidence(runs: Sequence[Json]) -> Iterator[Table]:
    def column(found: Json) -> dict[str, str]:
        oracles, errors = found["oracles"], found["forced_exits"]["calibration_error"]
        at_depth = "{accuracy:.1%} in {depth:.2f} loops".format_map
        cells = {
            "Oracle: the earliest correct loop": at_depth(oracles["earliest_correct"]),
            "Oracle: the answer stays final": at_depth(oracles["settled"]),
            "Overthinking: right, then wrong at the end": f"{found['overthinking']:.1%}",
            "Calibration error by loop, in points": ", ".join(f"{100 * error:.0f}" for error in errors),
        }
        for null in found["nulls"]:
            cells["Its policy"] = at_depth(null)
            cells["Null: mixed fixed depths"] = at_depth(null | {"accuracy": null["mixed"]})
            cells["Null: the policy's depths, shuffled"] = at_depth(null | {"accuracy": null["shuffled"]})
        return cells

    columns = [column(run["evidence"]) for run in runs]
    yield Table(
        "evidence",
        "Oracles and null baselines, on test data",
        "Oracles see the future, and so bound any readout. A policy has earned something only above both "
        "nulls.",
        ["Measure", *(run["name"] for run in runs)],
        [[name, *(cells[name] for cells in columns)] for name in columns[0]],
    )


def policy_note(run: Json) -> Iterator[Note]:
    if policy := run["policy"]:
        test = policy["test"]
        measured = (
            f"On test data it is {test['accuracy']:.1%} accurate in {test['depth']:.2f} loops, "
            f"against {run['accuracy']:.1%} at full depth."
        )
        yield Note(f"Policy of {run['name']}", f"{policy['calibration']['statement']} {measured}")


def policies(runs: Sequence[Json]) -> Iterator[Table]:
    rows = []
    for run in runs:
        if policy := run["policy"]:
            calibration, test = policy["calibration"], policy["test"]
            method = calibration["method"].replace("too few", "too few examples")
            if method == "certified" and calibration["p_value"] is None:
                method = "no early exit certified"
            rows.append(
                [
                    run["name"],
                    calibration["policy"],
                    method + ", but at chance" * calibration["chance_warning"],
                    f"{run['accuracy']:.1%}",
                    f"{test['accuracy']:.1%}",
                    number(test["depth"]),
                    number(calibration["fixed_depth"], "d"),
                ]
            )
    if rows:
        yield Table(
            "policies",
            "Each run's policy, on test data",
            "Each was chosen on validation data, and is in its run's policy.json.",
            ["Run", "Policy", "Status", "Full depth", "Accuracy", "Mean depth", "Certified fixed depth"],
            rows,
            words=3,
        )


def slices(runs: Sequence[Json]) -> Iterator[Table]:
    rows = [
        [
            run["name"],
            f"{kind} {each['label']}",
            str(each["rows"]),
            f"{each['drop']:.1%}",
            number(each["depth"]),
        ]
        for run in runs
        if run["policy"]
        for kind in ("difficulty", "class")
        for each in run["policy"]["calibration"][f"by_{kind}"]
    ]
    if rows:
        yield Table(
            "policy-slices",
            "The drop by difficulty and class",
            "Measured on validation data. The guarantee is for all examples together, not for a slice. "
            "Classes go by their numbers, from 0.",
            ["Run", "Slice", "Examples", "Drop", "Mean depth"],
            rows,
            words=2,
        )


def troubles(summary: Json) -> Iterator[Table]:
    rows = [
        [run["name"], run["status"], run["error"] or ""]
        for run in summary["runs"]
        if run["status"] != "finished" or run["error"]
    ]
    if rows:
        caption = "Only finished runs count in the results. The same study command takes up the others."
        yield Table(
            "troubles", "Runs that are not complete", caption, ["Run", "Status", "Error"], rows, words=3
        )
