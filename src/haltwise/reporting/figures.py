"""An experiment's figures. Each function yields none where the experiment has nothing for it."""

from collections.abc import Iterator, Sequence

from haltwise.reporting import charts
from haltwise.reporting.charts import (
    BLUE,
    DASHED,
    DOTTED,
    GOLD,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PLUM,
    SKY,
    SOLID,
    Look,
)
from haltwise.reporting.pieces import Figure, best_variants, model_name, readout_name
from haltwise.utils.storage import Json

DEPTH = "Mean depth (loops)"
OBJECTIVES = {
    "fixed prior": Look(BLUE),
    "linear gate": Look(ORANGE),
    "MLP gate": Look(PLUM),
    "detached linear gate": Look(GREEN),
    "detached MLP gate": Look(GOLD),
}
# Confidence is blue, change in the logits green, change in the hidden state plum, and a gate orange.
READOUTS = {
    "fixed": Look(GREY, DASHED),
    "entropy": Look(SKY),
    "top1": Look(INK),
    "margin": Look(BLUE),
    "kl": Look(GREEN),
    "logit_change": Look(GREEN, DOTTED),
    "hidden_l2": Look(PLUM),
    "hidden_rms": Look(PLUM, DASHED),
    "hidden_cosine": Look(PLUM, DOTTED),
    "patience": Look(GOLD),
    "acceleration": Look(GOLD, DOTTED),
    "gate": Look(ORANGE),
    "halt": Look(ORANGE, DOTTED),
    "fitted_linear_ponder": Look(GREEN),
    "fitted_linear_marginal_utility": Look(GREEN, DOTTED),
    "fitted_mlp_ponder": Look(PLUM),
    "fitted_mlp_marginal_utility": Look(PLUM, DOTTED),
}


READOUT_LOOKS = {readout_name(name): look for name, look in READOUTS.items()}


def gates_against_priors(experiment: Json) -> Iterator[Figure]:
    rows, looks = [], {}
    for variant in best_variants(experiment):
        roomy = sum(other["prior"] == variant["prior"] for other in best_variants(experiment)) <= 2
        for readout in dict.fromkeys(
            [variant["readout"], *["fixed"] * (roomy or variant["kind"] == "fixed")]
        ):
            how = {"fixed": "fixed depth", "gate": "its gate"}.get(readout, "confidence")
            curve = f"{variant['objective']}, {how}"
            looks[curve] = Look(
                OBJECTIVES[variant["objective"]].colour, DASHED if readout == "fixed" else SOLID
            )
            points = _frontier(variant, readout, f"Prior: {variant['prior']}", curve)
            rows += points + [
                points[0]
                | {"x": at["depth"], "accuracy": at["accuracy"], "sd": None, "mark": f"{at['depth']:.2f}"}
                for at in experiment["marks"]
                if (at["variant"], at["readout"]) == (variant["name"], readout)
            ]
    dots = " Dots are the depths that the finding quotes." * bool(experiment["marks"])
    if _loops(experiment) > 1:
        yield Figure(
            "lead",
            "Accuracy against mean depth, by training objective and readout",
            "Up and to the left is better. Each curve is a frontier on test data as a threshold moves. "
            "Validation data chose the thresholds, the confidence readout and β."
            f"{dots}{_bands(experiment)} The paper's Figure 4.",
            charts.curves(rows, looks, x=DEPTH, loops=_loops(experiment), widest=680),
        )


def readout_frontiers(experiment: Json) -> Iterator[Figure]:
    shown = [
        v for v in best_variants(experiment) if v["kind"] == "fixed" or v["name"] in experiment["leading"]
    ]
    rows = [
        row
        for variant in shown
        for readout in variant["readouts"]
        if not readout.startswith("fitted_")
        for row in _frontier(variant, readout, model_name(variant), readout_name(readout), band=False)
    ]
    if _loops(experiment) > 1:
        yield Figure(
            "readouts",
            "Every readout on one trajectory",
            "A readout that compares two loops cannot exit before loop 2. The paper's Figure 2.",
            _readout_chart(experiment, rows),
        )


def refits(experiment: Json) -> Iterator[Figure]:
    rows = []
    for variant in best_variants(experiment):
        fitted = [name for name in variant["readouts"] if name.startswith("fitted_")]
        # A detached gate's trajectory is the fixed-prior one over again.
        if fitted and (variant["kind"] != "detached" or variant["name"] in experiment["leading"]):
            for readout in ("fixed", variant["readout"], *fitted):
                rows += _frontier(variant, readout, model_name(variant), readout_name(readout), band=False)
    if rows:
        yield Figure(
            "refits",
            "New gates on frozen trajectories",
            "Each refit is fitted on half of the validation data and tuned on the other half. Where a refit "
            "does no better than the model's own gate, the gate was not what held it back. The paper's "
            "Figure 6.",
            _readout_chart(experiment, rows),
        )


def forced_exits(experiment: Json) -> Iterator[Figure]:
    rows = [
        {
            "panel": f"Prior: {v['prior']}",
            "curve": v["objective"],
            "x": loop,
            "accuracy": at["mean"],
            "sd": at["sd"],
        }
        for v in best_variants(experiment)
        for loop, at in enumerate(v["forced_exits"], 1)
    ]
    yield Figure(
        "forced-exits",
        "Forced exits: the trajectory, with no readout",
        f"Test accuracy when every example stops at the same loop.{_bands(experiment)} The paper's Figure 1.",
        charts.curves(rows, OBJECTIVES, x="Loop", loops=_loops(experiment)),
    )


def exits_by_difficulty(experiment: Json) -> Iterator[Figure]:
    name = experiment["difficulty_name"].capitalize()
    if rows := _by_level(experiment, "accuracy", "accuracy"):
        dashed = " Dashed levels lie beyond the training range." * any(row["harder"] for row in rows)
        yield Figure(
            "exits-by-difficulty",
            "Forced exits by difficulty",
            f"Test accuracy at each loop, for each level of difficulty.{dashed} The paper's Figure 5.",
            charts.exits_by_difficulty(rows, difficulty=name, loops=_loops(experiment)),
        )
    if rows := [row for row in _by_level(experiment, "exit_mass", "mass") if not row["harder"]]:
        yield Figure(
            "exit-mass",
            "Where the gate exits, by difficulty",
            "The gate's mean exit distribution on test data; each row sums to 100%. The paper's Figure 5.",
            charts.exit_mass(rows, difficulty=name),
        )


def signals_by_difficulty(experiment: Json) -> Iterator[Figure]:
    variant = next(v for v in experiment["variants"] if v["name"] == experiment["leading"][0])
    rows = [
        {
            "panel": name,
            "difficulty": level["difficulty"],
            "harder": level["harder"],
            "loop": loop,
            "value": value,
        }
        for level in variant["by_difficulty"]
        for name, values in level["signals"].items()
        for loop, value in enumerate(values, 1)
        if value is not None
    ]
    if rows and len(variant["by_difficulty"]) > 1:
        shaded = " The shaded range is beyond training." * any(row["harder"] for row in rows)
        yield Figure(
            "signals",
            f"Signals by difficulty ({model_name(variant)})",
            f"Harder examples should have a lower margin, and more of the others.{shaded} The paper's Figure "
            "3.",
            charts.signals_by_difficulty(rows, difficulty=experiment["difficulty_name"].capitalize()),
        )


def training(experiment: Json) -> Iterator[Figure]:
    rows = [
        {
            "panel": f"Prior: {v['prior']}",
            "curve": v["objective"],
            "x": step,
            "accuracy": accuracy,
            "sd": None,
        }
        for v in best_variants(experiment)
        for step, accuracy in zip(v["training"]["step"], v["training"]["accuracy"], strict=True)
    ]
    if len({row["x"] for row in rows}) > 1:
        yield Figure(
            "training",
            "Accuracy during training",
            "The last loop's accuracy on the training batches.",
            charts.curves(rows, OBJECTIVES, x="Step"),
        )


def _frontier(variant: Json, readout: str, panel: str, curve: str, *, band: bool = True) -> list[Json]:
    points = variant["readouts"][readout]["frontier"]
    sds = (band and points["sd"]) or [None] * len(points["depth"])
    return [
        {"panel": panel, "curve": curve, "x": depth, "accuracy": accuracy, "sd": sd}
        for depth, accuracy, sd in zip(points["depth"], points["accuracy"], sds, strict=True)
    ]


def _readout_chart(experiment: Json, rows: Sequence[Json]) -> Json:
    return charts.curves(rows, READOUT_LOOKS, x=DEPTH, loops=_loops(experiment))


def _by_level(experiment: Json, key: str, field: str) -> list[Json]:
    return [
        {"panel": model_name(variant), "loop": loop, field: value}
        | {name: level[name] for name in ("label", "difficulty", "harder")}
        for variant in best_variants(experiment)
        for level in variant["by_difficulty"]
        for loop, value in enumerate(level[key] or (), 1)
    ]


def _loops(experiment: Json) -> int:
    return experiment["settings"]["model"]["loops"]


def _bands(experiment: Json) -> str:
    several = any(len(variant["seeds"]) > 1 for variant in experiment["variants"])
    return " Lines are means over seeds, and bands one standard deviation." * several
