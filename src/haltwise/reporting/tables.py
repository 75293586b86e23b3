"""An experiment's tables of means over seeds. Each function yields none where it would be empty."""

from collections.abc import Iterator, Sequence

from haltwise.reporting.pieces import Table, best_variants, mean_sd, model_name, readout_name
from haltwise.utils.storage import Json

DEPTH_AT = (
    "D@X is the least mean depth on the test frontier with X% accuracy, so it picks its point with test "
    "labels; N/A is never. The last column is the depth that comes within one point of the model's own full "
    "depth, mixing neighbouring points."
)
ORDERED = ("entropy", "top1", "margin", "kl", "hidden_l2", "gate")


def objectives(experiment: Json) -> Iterator[Table]:
    sides = [
        (variant, readout)
        for variant in best_variants(experiment)
        for readout in dict.fromkeys([*["fixed"] * (variant["kind"] == "fixed"), variant["readout"]])
    ]
    caption = f"{DEPTH_AT} The paper's Table 2."
    yield _depths(experiment, sides, "objectives", "D@X by training objective", caption, shown_rows=40)
    if not all(variant["best"] for variant in experiment["variants"]):
        gated = [(variant, "gate") for variant in experiment["variants"] if variant["kind"] != "fixed"]
        caption = (
            "The best β has the highest validation accuracy, averaged over seeds and all budgets of depth."
        )
        yield _depths(experiment, gated, "betas", "D@X for every β", caption)


def readouts(experiment: Json) -> Iterator[Table]:
    fixed = [variant for variant in best_variants(experiment) if variant["kind"] == "fixed"]
    sides = [(v, name) for v in fixed for name in v["readouts"] if not name.startswith("fitted_")]
    if len(sides) > len(fixed):
        yield _depths(
            experiment,
            sides,
            "readouts",
            "D@X by readout, with a fixed prior",
            "The paper's Table 1.",
            shown_rows=26,
        )


def refits(experiment: Json) -> Iterator[Table]:
    sides = [
        (variant, name)
        for variant in best_variants(experiment)
        if (fitted := [name for name in variant["readouts"] if name.startswith("fitted_")])
        for name in (variant["readout"], *fitted)
    ]
    if sides:
        yield _depths(
            experiment, sides, "refits", "D@X of the refitted gates", "Beside each model's own readout."
        )


def timing(experiment: Json, runs: Sequence[Json]) -> Iterator[Table]:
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
    timed = [variant for variant in best_variants(experiment) if variant["timing"]]
    timings = [run["timing"] for run in runs if run["timing"]]
    rows = (
        "tokens generated at batch 1" if experiment["settings"]["task"]["name"] == "text" else "test examples"
    )
    if timed:
        hardware = "; ".join(dict.fromkeys(each["hardware"] for each in timings))
        yield Table(
            "time",
            "Measured time under each model's policy",
            f"For {timings[0]['rows']:,} {rows}, on {hardware}. The speed-up is against the same "
            "runtime at full depth with no signals. The ceiling estimates what the skipped loops could give, "
            "from the time of one loop, L, and outside the loops, F; the realised saving is the share of "
            "that achieved.",
            ["Model", *(title for title, _ in columns.values())],
            [
                [model_name(v)]
                + [
                    mean_sd(v["timing"][key], spec, seeds=len(v["seeds"]))
                    for key, (_, spec) in columns.items()
                ]
                for v in timed
            ],
        )


def timing_by_readout(experiment: Json) -> Iterator[Table]:
    rows = [
        [
            model_name(variant),
            readout_name(name),
            mean_sd(found["operating_point"]["accuracy"], ".1%"),
            *(
                mean_sd(found["timing"][key], spec, seeds=len(variant["seeds"]))
                for key, spec in (("mean_depth", ".2f"), ("policy_seconds", ".3f"), ("speedup", ".2f"))
            ),
        ]
        for variant in best_variants(experiment)
        for name, found in variant["readouts"].items()
        if found.get("timing")  # a summary from haltwise 0.1.0 has none
    ]
    if rows:
        yield Table(
            "time-by-readout",
            "Measured time by readout",
            "Each readout at its cheapest validation point within "
            f"{100 * experiment['settings']['analysis']['max_drop']:g}% of full depth, which is uncertified. "
            "Accuracy is on all test examples, and the rest on the timed ones. The paper's Table 4.",
            ["Model", "Readout", "Accuracy", "Mean depth", "Seconds", "Speed-up"],
            rows,
            words=2,
            shown_rows=20,
        )


def ordering(experiment: Json) -> Iterator[Table]:
    variants, rows = best_variants(experiment), []
    signals = [name for name in ORDERED if any(name in variant["ordering"] for variant in variants)]
    for v in variants:
        for split, order, accuracy in (
            ("training", v["ordering"], v["forced_exits"][-1]),
            ("harder", v["harder_ordering"], v["harder_accuracy"]),
        ):
            if order:
                cells = [mean_sd(order.get(name), seeds=len(v["seeds"])) for name in signals]
                rows.append([model_name(v), split, mean_sd(accuracy, ".1%"), *cells])
    if rows:
        yield Table(
            "ordering",
            "Difficulty ordering, and extrapolation",
            "Spearman's correlation of difficulty with a signal's means, averaged over loops: at 1, harder "
            "always looks harder. In the harder range it starts from the hardest trained level.",
            ["Model", "Range", "Full depth", *signals],
            rows,
            words=2,
        )


def claims(experiment: Json) -> Iterator[Table]:
    rows = []
    for claim in experiment["claims"]:
        measured = "\n".join(_check(check) for check in claim["checks"])
        rows.append([f"{claim['id']}. {claim['claim']}", _verdict(claim), measured, claim["paper"]])
    yield Table(
        "claims",
        "The paper's claims, on this experiment",
        "A saving is a share of the rival's loops, at an accuracy that both reach. With several seeds, the "
        "one-sided 95% bounds in brackets must clear the margin.",
        ["Claim", "Verdict", "Measured here", "In the paper"],
        rows,
        words=4,
    )


def claims_overview(experiments: Sequence[Json]) -> Table:
    rows = [
        [f"{each[0]['id']}. {each[0]['claim']}", *map(_verdict, each)]
        for each in zip(*(experiment["claims"] for experiment in experiments), strict=True)
    ]
    header = ["Claim", *(experiment["name"] or "Verdict" for experiment in experiments)]
    return Table("all-claims", "The paper's claims", "", header, rows, words=len(header))


def _verdict(claim: Json) -> str:
    return f"{claim['status']}\n{'; '.join(claim['notes'])}".strip()


def _check(check: Json) -> str:
    def show(value: float) -> str:
        forms = {"share": f"{value:.1%}", "points": f"{100 * value:.1f}", "times": f"{value:.2f}×"}
        return forms.get(check["unit"], f"{value:.2f}")

    outcome = check["status"]
    if check["mean"] is not None:
        bounds = "" if check["low"] is None else f" [{show(check['low'])}, {show(check['high'])}]"
        outcome = f"{show(check['mean'])}{bounds} (needs {check['side']} {show(check['margin'])}); {outcome}"
    statistic = check["statistic"]
    return "; ".join([f"{statistic[0].upper()}{statistic[1:]}: {outcome}", *check["notes"]]) + "."


def _depths(
    experiment: Json,
    sides: Sequence[tuple[Json, str]],
    name: str,
    title: str,
    caption: str,
    *,
    shown_rows: int = 16,
) -> Table:
    rows, most = [], max(len(variant["seeds"]) for variant in experiment["variants"])
    for variant, readout in sides:
        found, seeds = variant["readouts"][readout], len(variant["seeds"])
        rows.append(
            [
                model_name(variant, beta=True),
                readout_name(readout),
                mean_sd(variant["forced_exits"][-1], ".1%", seeds=most),
                *(mean_sd(each, seeds=seeds) for each in (*found["depth_at"], found["depth_needed"])),
            ]
        )
    targets = [f"D@{100 * target:g}" for target in experiment["settings"]["analysis"]["targets"]]
    header = ["Model", "Readout", "Full depth", *targets, "Within a point"]
    return Table(name, title, caption, header, rows, words=2, shown_rows=shown_rows)
