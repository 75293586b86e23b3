"""The figures of a study and of a notebook. A function yields none where there is nothing to draw."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from haltwise.analysis.compare import Comparison
from haltwise.analysis.diagnose import Diagnosis
from haltwise.analysis.fit_gate import REFITS
from haltwise.core.readouts import FIXED, READOUTS
from haltwise.experiments.summary import ExperimentSummary, FinishedRun, VariantSummary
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
from haltwise.reporting.names import best_variants, model_name, readout_name
from haltwise.reporting.pieces import Figure, sentences
from haltwise.utils.errors import escape_json
from haltwise.utils.result import Result
from haltwise.utils.storage import Json

MODEL_COLOURS = (BLUE, ORANGE, PLUM, GREEN, GOLD, SKY, INK)
# Each family's readouts take these looks in the order of their registry.
FAMILY_LOOKS = {
    "fixed": [Look(GREY, DASHED)],
    "confidence": [Look(SKY), Look(INK), Look(BLUE), Look(SKY, DASHED), Look(BLUE, DASHED)],
    "convergence": [
        *(Look(GREEN), Look(GREEN, DOTTED), Look(PLUM), Look(PLUM, DASHED), Look(PLUM, DOTTED)),
        *(Look(GOLD), Look(GOLD, DOTTED), Look(GREEN, DASHED)),
    ],
    "gate": [Look(ORANGE), Look(ORANGE, DOTTED), Look(ORANGE, DASHED)],
    "fitted": [Look(GREEN), Look(GREEN, DOTTED), Look(PLUM), Look(PLUM, DOTTED)],
}


def readout_looks() -> dict[str, Look]:
    families = {each.name: each.family for each in (FIXED, *READOUTS.values())}
    families |= dict.fromkeys(REFITS, "fitted")
    looks = {family: cycle(each) for family, each in FAMILY_LOOKS.items()}
    return {readout_name(name): next(looks[family]) for name, family in families.items() if family in looks}


class Style(NamedTuple):
    """What a page calls its two axes."""

    measure: str = "accuracy"
    step: str = "loop"

    @property
    def depth(self) -> str:
        return f"Mean depth ({self.step}s)"


def lead(experiment: ExperimentSummary, style: Style) -> Iterator[Figure]:
    """The frontiers that the finding is about, with its points."""
    rows = []
    looks = {}
    variants = best_variants(experiment)
    for variant in variants:
        marks = [mark for mark in experiment.marks if mark.variant == variant.name]
        colour = _model_looks(experiment)[variant.objective].colour
        roomy = sum(other.prior == variant.prior for other in variants) <= 2
        readouts = [mark.readout for mark in marks if mark.readout != FIXED.name] or [variant.readout]
        readouts += [FIXED.name] if roomy or variant.beta is None else []
        for readout in dict.fromkeys(name for name in readouts if name in variant.readouts):
            curve = f"{variant.objective}, {_rule_name(readout)}" if variants[1:] else readout_name(readout)
            looks[curve] = Look(colour, DASHED if readout == FIXED.name else SOLID)
            points = _frontier(variant, readout, _panel(variant), curve)
            rows += points
            for mark in (mark for mark in marks if mark.readout == readout):
                label = f"{mark.label}, {mark.depth:.2f}" if mark.label else f"{mark.depth:.2f}"
                rows.append(
                    points[0] | {"x": mark.depth, "accuracy": mark.accuracy, "sd": None, "mark": label}
                )
    trained = any(variant.prior for variant in variants)
    is_policy = any(mark.label for mark in experiment.marks)
    caption = sentences(
        "Up and to the left is better. Each curve is a frontier on test data as a threshold moves.",
        "Validation data chose the thresholds and the "
        f"readout{', and β' if trained and variants[1:] else ''}.",
        experiment.marks
        and ("The dot is the policy." if is_policy else "Dots are the depths that the finding quotes."),
        _bands(experiment),
    )
    if experiment.loops > 1:
        by = f", by {'training objective' if trained else 'model'} and readout" if variants[1:] else ""
        spec = charts.curves(
            rows, looks, x=style.depth, title=style.measure, loops=experiment.loops, widest=680
        )
        yield Figure(
            f"{style.measure.capitalize()} against mean depth{by}", spec, name="lead", caption=caption
        )


def readout_frontiers(experiment: ExperimentSummary, style: Style) -> Iterator[Figure]:
    rows = [
        row
        for variant in best_variants(experiment)
        if variant.beta is None or variant.name in experiment.leading
        for readout in variant.readouts
        if readout not in REFITS
        for row in _frontier(variant, readout, model_name(variant), readout_name(readout), band=False)
    ]
    if experiment.loops > 1:
        spec = charts.curves(
            rows, readout_looks(), x=style.depth, title=style.measure, loops=experiment.loops
        )
        caption = "A readout that compares two depths cannot exit before depth 2."
        yield Figure("Every readout on one trajectory", spec, name="readouts", caption=caption)


def refits(experiment: ExperimentSummary, style: Style) -> Iterator[Figure]:
    rows = [
        row
        for variant in best_variants(experiment)
        if (fitted := [name for name in variant.readouts if name in REFITS])
        for readout in (FIXED.name, variant.readout, *fitted)
        for row in _frontier(variant, readout, model_name(variant), readout_name(readout), band=False)
    ]
    if rows:
        yield Figure(
            "New gates on frozen trajectories",
            charts.curves(rows, readout_looks(), x=style.depth, title=style.measure, loops=experiment.loops),
            name="refits",
            caption="Each refit is fitted on half of the validation data and tuned on the other half. "
            "Where a refit does no better than the model's own gate, the gate was not what held it back.",
        )


def forced_exits(experiment: ExperimentSummary, style: Style) -> Iterator[Figure]:
    rows = [
        {"panel": _panel(variant), "curve": variant.objective, "x": loop, "accuracy": at.mean, "sd": at.sd}
        for variant in best_variants(experiment)
        for loop, at in enumerate(variant.forced_exits, 1)
    ]
    yield Figure(
        "Forced exits: the trajectory, with no readout",
        charts.curves(
            rows,
            _model_looks(experiment),
            x=style.step.capitalize(),
            title=style.measure,
            loops=experiment.loops,
        ),
        name="forced-exits",
        caption=sentences(
            f"Test {style.measure} when every example stops at the same {style.step}.", _bands(experiment)
        ),
    )


def exits_by_difficulty(experiment: ExperimentSummary, style: Style) -> Iterator[Figure]:
    def by_level(measure: str, field: str) -> list[Json]:
        return [
            {"panel": model_name(variant), "loop": loop, field: value}
            | {"label": level.label, "difficulty": level.difficulty, "harder": level.harder}
            for variant in best_variants(experiment)
            for level in variant.by_difficulty
            for loop, value in enumerate(getattr(level, measure) or (), 1)
        ]

    name = experiment.difficulty_name.capitalize()
    if rows := by_level("accuracy", "accuracy"):
        dashed = any(row["harder"] for row in rows) and "Dashed levels lie beyond the training range."
        yield Figure(
            "Forced exits by difficulty",
            charts.exits_by_difficulty(rows, difficulty=name, title=style.measure, loops=experiment.loops),
            name="exits-by-difficulty",
            caption=sentences(
                f"Test {style.measure} at each {style.step}, for each level of difficulty.", dashed
            ),
        )
    if rows := [row for row in by_level("exit_mass", "mass") if not row["harder"]]:
        yield Figure(
            "Where the gate exits, by difficulty",
            charts.exit_mass(rows, difficulty=name),
            name="exit-mass",
            caption="The gate's mean exit distribution on test data; each row sums to 100%.",
        )


def signals_by_difficulty(experiment: ExperimentSummary) -> Iterator[Figure]:
    variant = next(
        (each for each in experiment.variants if each.name in experiment.leading[:1]), experiment.variants[0]
    )
    rows = [
        {"panel": name, "difficulty": level.difficulty, "harder": level.harder, "loop": loop, "value": value}
        for level in variant.by_difficulty
        for name, values in level.signals.items()
        for loop, value in enumerate(values, 1)
        if value is not None
    ]
    if rows and len(variant.by_difficulty) > 1:
        shaded = any(row["harder"] for row in rows) and "The shaded range is beyond training."
        yield Figure(
            f"Signals by difficulty ({model_name(variant)})",
            charts.signals_by_difficulty(rows, difficulty=experiment.difficulty_name.capitalize()),
            name="signals",
            caption=sentences("Harder examples should have a lower margin, and more of the others.", shaded),
        )


def training(experiment: ExperimentSummary, style: Style) -> Iterator[Figure]:
    rows = [
        {"panel": _panel(variant), "curve": variant.objective, "x": step, "accuracy": accuracy, "sd": None}
        for variant in best_variants(experiment)
        for step, accuracy in zip(variant.training.step, variant.training.accuracy, strict=False)
    ]
    if len({row["x"] for row in rows}) > 1:
        spec = charts.curves(rows, _model_looks(experiment), x="Step", title=style.measure)
        caption = f"The last {style.step}'s {style.measure} on the training batches."
        yield Figure(f"{style.measure.capitalize()} during training", spec, name="training", caption=caption)


def perplexity_frontiers(runs: Sequence[FinishedRun]) -> Iterator[Figure]:
    rows = [
        {"panel": run.name, "curve": readout_name(readout), "x": depth, "perplexity": perplexity}
        for run in runs
        for readout, curve in (run.perplexity or {}).items()
        for depth, perplexity in zip(curve.depth, curve.perplexity or (), strict=False)
    ]
    if rows:
        loops = len(runs[0].evidence.forced_exits.accuracy)
        yield Figure(
            "Perplexity against mean depth",
            charts.curves(rows, readout_looks(), x=Style().depth, loops=loops, y="perplexity"),
            name="perplexity",
            caption="On test texts, from the record, where every token saw a full-depth context. Lower is "
            "better.",
        )


def notebook_chart(result: Result) -> Json | None:
    """The chart that a comparison or a diagnosis has in a notebook."""
    looks = readout_looks()
    rows = list[Json]()
    if isinstance(result, Comparison):
        for name, frontier in result.frontiers.items():
            rows += [
                {"curve": readout_name(name), "x": at.test.depth, "accuracy": at.test.accuracy}
                for at in frontier.points
            ]
    elif isinstance(result, Diagnosis):
        forced = enumerate(result.evidence.forced_exits.accuracy, 1)
        rows += [{"curve": readout_name(FIXED.name), "x": loop, "accuracy": value} for loop, value in forced]
        for (role, tuned), colour in zip(result.roles.items(), (ORANGE, BLUE, GREEN), strict=False):
            curve = f"{role}: {readout_name(tuned.readout)}"
            looks[curve] = Look(colour)
            rows.append(
                {
                    "curve": curve,
                    "x": tuned.depth,
                    "accuracy": tuned.accuracy,
                    "mark": f"{tuned.accuracy:.1%}",
                }
            )
    else:
        return None
    return charts.curves(
        [escape_json(row) | {"panel": "Test data"} for row in rows],
        looks,
        x=Style().depth,
        loops=result.loops,
    )


def _frontier(
    variant: VariantSummary, readout: str, panel: str, curve: str, *, band: bool = True
) -> list[Json]:
    points = variant.readouts[readout].frontier
    sds = points.sd if band and points.sd else [None] * len(points.depth)
    return [
        {"panel": panel, "curve": curve, "x": depth, "accuracy": accuracy, "sd": sd}
        for depth, accuracy, sd in zip(points.depth, points.accuracy, sds, strict=False)
    ]


def _rule_name(readout: str) -> str:
    if readout in READOUTS and READOUTS[readout].family == "confidence":
        return "confidence"
    return "its gate" if readout == "gate" else readout_name(readout)


def _model_looks(experiment: ExperimentSummary) -> dict[str, Look]:
    labels = dict.fromkeys(variant.objective for variant in experiment.variants)
    return dict(zip(labels, map(Look, cycle(MODEL_COLOURS)), strict=False))


def _panel(variant: VariantSummary) -> str:
    return f"Prior: {variant.prior}" if variant.prior else "Test data"


def _bands(experiment: ExperimentSummary) -> str | None:
    several = any(len(variant.seeds) > 1 for variant in experiment.variants)
    return "Lines are means over seeds, and bands one standard deviation." if several else None
