"""An experiment's tables, of means over seeds. An empty one is not yielded."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from haltwise.analysis.fit_gate import REFITS
from haltwise.core.readouts import FIXED, READOUTS
from haltwise.experiments.summary import ExperimentSummary, FinishedRun, VariantSummary
from haltwise.reporting.names import best_variants, model_name, readout_name
from haltwise.reporting.pieces import Columns, Table, mean_sd, sentences, table

DEPTH_AT = (
    "D@X is the least mean depth on the test frontier that scores X%, so it picks its point with test "
    "labels; N/A is never. The last column is the depth that comes within one point of the model's own full "
    "depth, mixing neighbouring points."
)

Side = tuple[VariantSummary, str]  # with a readout


def objectives(experiment: ExperimentSummary) -> Iterator[Table]:
    variants = best_variants(experiment)
    sides = [
        (variant, name)
        for variant in variants
        for name in dict.fromkeys([*([FIXED.name] if variant.beta is None else []), variant.readout])
    ]
    title = f"D@X by {'training objective' if variants[0].prior else 'model'}"
    yield from _depths(experiment, sides, title, name="objectives", caption=DEPTH_AT, shown_rows=40)
    if len(variants) < len(experiment.variants):
        gated = [(variant, variant.readout) for variant in experiment.variants if variant.beta is not None]
        caption = "The best β has the highest validation score, averaged over seeds and all budgets of depth."
        yield from _depths(experiment, gated, "D@X for every β", name="betas", caption=caption)


def readouts(experiment: ExperimentSummary) -> Iterator[Table]:
    variants = [variant for variant in best_variants(experiment) if variant.beta is None]
    sides = [(variant, name) for variant in variants for name in variant.readouts if name not in REFITS]
    if len(sides) > len(variants):
        yield from _depths(experiment, sides, "D@X by readout", name="readouts", shown_rows=26)


def refits(experiment: ExperimentSummary) -> Iterator[Table]:
    sides = [
        (variant, name)
        for variant in best_variants(experiment)
        if (fitted := [name for name in variant.readouts if name in REFITS])
        for name in (variant.readout, *fitted)
    ]
    caption = "Beside each model's own readout."
    return _depths(experiment, sides, "D@X of the refitted gates", name="refits", caption=caption)


def timing(experiment: ExperimentSummary, runs: Sequence[FinishedRun]) -> Iterator[Table]:
    def column(key: str, spec: str) -> Callable[[Any], str]:
        return lambda variant: mean_sd(variant.timing.get(key), spec, seeds=len(variant.seeds))

    columns: Columns = {
        "Model": model_name,
        "Mean depth": column("mean_depth", ".2f"),
        "By tokens": column("token_weighted_depth", ".2f"),
        "Full depth, s": column("full_seconds", ".3f"),
        "Policy, s": column("policy_seconds", ".3f"),
        "F, s": column("fixed_seconds", ".3f"),
        "L, s": column("loop_seconds", ".3f"),
        "Speed-up": column("speedup", ".2f"),
        "Ceiling": column("ceiling", ".2f"),
        "Realised saving": column("realised_saving", ".0%"),
    }
    timings = [run.timing for run in runs if run.timing]
    counts = " or ".join(f"{rows:,}" for rows in sorted({each.rows for each in timings}))
    caption = (
        f"For {counts} {'tokens generated at batch 1' if runs[0].perplexity else 'test examples'}, on "
        f"{'; '.join(dict.fromkeys(each.hardware for each in timings))}. The speed-up is against the same "
        "engine at full depth with no signals. The ceiling estimates what the skipped work could give, from "
        "the time of one depth, L, and of all else, F; the realised saving is the share of that "
        "achieved."
    )
    timed = [variant for variant in best_variants(experiment) if variant.timing]
    return table("Measured time under each model's policy", timed, columns, name="time", caption=caption)


def timing_by_readout(experiment: ExperimentSummary, measure: str) -> Iterator[Table]:
    def column(key: str, spec: str) -> Callable[[Any], str]:
        return lambda side: mean_sd(_found(side).timing.get(key), spec, seeds=len(side[0].seeds))

    columns: Columns = {
        "Model": lambda side: model_name(side[0]),
        "Readout": lambda side: readout_name(side[1]),
        measure.capitalize(): lambda side: mean_sd(_found(side).operating_point.get("accuracy"), ".1%"),
        "Mean depth": column("mean_depth", ".2f"),
        "Seconds": column("policy_seconds", ".3f"),
        "Speed-up": column("speedup", ".2f"),
    }
    sides = [
        (variant, name)
        for variant in best_variants(experiment)
        for name, found in variant.readouts.items()
        if found.timing and found.operating_point
    ]
    caption = (
        f"Each readout at its cheapest validation point within {100 * experiment.analysis.max_drop:g}% of "
        f"full depth, which is uncertified. The {measure} is on all test examples, and the rest on the "
        "timed ones."
    )
    return table(
        "Measured time by readout",
        sides,
        columns,
        name="time-by-readout",
        caption=caption,
        words=2,
        shown_rows=20,
    )


def ordering(experiment: ExperimentSummary) -> Iterator[Table]:
    def column(signal: str) -> Callable[[Any], str | None]:
        return lambda row: mean_sd(row[2][signal], seeds=len(row[0].seeds)) if signal in row[2] else None

    variants = best_variants(experiment)
    ranges = [(v, "training" if v.prior else "test", v.ordering, v.forced_exits[-1]) for v in variants]
    ranges += [(v, "harder", v.harder_ordering, v.harder_accuracy) for v in variants]
    ranges.sort(key=lambda row: variants.index(row[0]))
    columns: Columns = {
        "Model": lambda row: model_name(row[0]),
        "Range": lambda row: row[1],
        "Full depth": lambda row: mean_sd(row[3], ".1%"),
        **{name: column(name) for name, each in READOUTS.items() if each.featured},
    }
    caption = sentences(
        "Spearman's correlation of difficulty with a signal's means, averaged over depths: at 1, harder "
        "always looks harder.",
        any(variant.harder_ordering for variant in variants)
        and "In the harder range it starts from the hardest trained level.",
    )
    ordered = [row for row in ranges if row[2]]
    return table("Difficulty ordering", ordered, columns, name="ordering", caption=caption, words=2)


def _found(side: Side) -> Any:
    variant, readout = side
    return variant.readouts[readout]


def _depths(
    experiment: ExperimentSummary, sides: Sequence[Side], title: str, **options: Any
) -> Iterator[Table]:
    def depth_at(index: int) -> Callable[[Any], str]:
        return lambda side: mean_sd(_found(side).depth_at[index], seeds=len(side[0].seeds))

    most = max(len(variant.seeds) for variant in experiment.variants)
    columns: Columns = {
        "Model": lambda side: model_name(side[0], beta=True),
        "Readout": lambda side: readout_name(side[1]),
        "Full depth": lambda side: mean_sd(side[0].forced_exits[-1], ".1%", seeds=most),
        **{
            f"D@{100 * target:g}": depth_at(at) for at, target in enumerate(experiment.analysis.targets or ())
        },
        "Within a point": lambda side: mean_sd(_found(side).depth_needed, seeds=len(side[0].seeds)),
    }
    return table(title, sides, columns, words=2, **options)
