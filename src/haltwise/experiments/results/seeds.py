"""A variant's results as means and standard deviations over its seeds."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

import numpy as np

from haltwise.experiments.results.experiment import Variant
from haltwise.experiments.results.frontiers import CONFIDENCE, Curve
from haltwise.utils.storage import Json

CURVE_POINTS = 41
SHOWN_SIGNALS = ("entropy", "margin", "kl", "hidden_l2")
TIMED = (
    *("speedup", "ceiling", "realised_saving", "mean_depth", "token_weighted_depth", "rows"),
    *("full_seconds", "policy_seconds", "loop_seconds", "fixed_seconds"),
)


def spread(values: Iterable[float | None]) -> Json:
    """Over the seeds that have a value, which `n` counts."""
    found = [value for value in values if value is not None]
    return {
        "mean": fmean(found) if found else None,
        "sd": stdev(found) if found[1:] else None,
        "n": len(found),
    }


def over_seeds(variant: Variant, *, best: bool) -> Json:
    analyses = [run.analysis for run in variant.runs]
    evidence = [each["evidence"] for each in analyses]
    harder = [each["harder"] for each in analyses if each["harder"]]
    readouts = [name for name in analyses[0]["frontiers"] if all(name in a["frontiers"] for a in analyses)]
    return {
        "name": variant.name,
        "kind": variant.kind,
        "objective": variant.objective,
        "prior": variant.prior,
        "beta": None if variant.kind == "fixed" else variant.settings.objective.beta,
        "best": best,
        "steps": variant.settings.train.steps,
        "batch": variant.settings.train.batch,
        "seeds": [run.seed for run in variant.runs],
        "readout": primary_readout(variant),
        "forced_exits": [
            spread(loop) for loop in zip(*(run.forced_exits for run in variant.runs), strict=True)
        ],
        "harder_accuracy": spread(each["forced_exits"]["accuracy"][-1] for each in harder),
        "readouts": {name: _readout(variant, name) for name in readouts},
        "ordering": _ordering(evidence),
        "harder_ordering": _ordering(harder),
        "by_difficulty": [*_levels(evidence, harder=False), *_levels(harder, harder=True)],
        "timing": _timing([run.timing for run in variant.runs]),
        "training": _training([each["training"] for each in analyses]),
    }


def primary_readout(variant: Variant) -> str:
    """The gate, or else the confidence readout that needs the least validation depth over seeds."""

    def depth(name: str) -> float:
        return fmean(run.curve(name, "validation").depth_needed() for run in variant.runs)

    names = CONFIDENCE if variant.kind == "fixed" else ("gate",)
    present = [name for name in names if name in variant.runs[0].analysis["frontiers"]]
    return min(present, key=depth, default="fixed")


def _readout(variant: Variant, name: str) -> Json:
    frontiers = [run.frontier(name) for run in variant.runs]
    curves = [run.curve(name, "test") for run in variant.runs]
    return {
        "depth_at": [spread(each) for each in zip(*(f["depth_at"] for f in frontiers), strict=True)],
        "depth_needed": spread(curve.depth_needed() for curve in curves),
        "frontier": _mean_curve(curves),
        "operating_point": {
            key: spread(f["operating_point"]["test"][key] for f in frontiers) for key in ("accuracy", "depth")
        },
        "timing": _timing([(run.timing or {}).get("readouts", {}).get(name) for run in variant.runs]),
    }


def _timing(seeds: Sequence[Json | None]) -> Json | None:
    timed = list(filter(None, seeds))
    return {name: spread(each[name] for each in timed) for name in TIMED} if timed else None


def _mean_curve(curves: Sequence[Curve]) -> Json:
    """Seeds have different points, so each is read at the same depths, from where the first one starts."""
    depths = np.unique(curves[0].depth[1:])
    if not all(np.array_equal(curve.depth, curves[0].depth) for curve in curves):
        depths = np.unique(np.geomspace(min(curve.depth[1] for curve in curves), depths[-1], CURVE_POINTS))
    accuracy = np.array([np.interp(depths, curve.depth, curve.accuracy) for curve in curves])
    sd = accuracy.std(0, ddof=1).tolist() if curves[1:] else None
    return {"depth": depths.tolist(), "accuracy": accuracy.mean(0).tolist(), "sd": sd}


def _ordering(evidence: Sequence[Json]) -> Json:
    names = evidence[0]["ordering"] if evidence else ()
    return {name: spread(each["ordering"].get(name) for each in evidence) for name in names}


def _levels(evidence: Sequence[Json], *, harder: bool) -> list[Json]:
    """Seeds share their examples, and so their levels."""
    return [
        {
            "label": levels[0]["label"],
            "difficulty": levels[0]["difficulty"],
            "harder": harder,
            "accuracy": _by_loop([level["accuracy"] for level in levels]),
            "exit_mass": levels[0]["exit_mass"] and _by_loop([level["exit_mass"] for level in levels]),
            "signals": {
                name: _by_loop([level["signals"][name] for level in levels])
                for name in SHOWN_SIGNALS
                if name in levels[0]["signals"]
            },
        }
        for levels in zip(*(each["by_difficulty"] for each in evidence), strict=True)
    ]


def _training(logs: Sequence[list[Json]]) -> Json:
    """The last loop's training accuracy, at the steps that the first seed logged."""
    logs = [log for log in logs if log]
    steps = [entry["step"] for entry in logs[0]] if logs else []
    curves = [np.interp(steps, [e["step"] for e in log], [e["accuracy"][-1] for e in log]) for log in logs]
    return {"step": steps, "accuracy": np.mean(curves, 0).tolist() if logs else []}


def _by_loop(seeds: Sequence[Sequence[float | None]]) -> list[float | None]:
    return [spread(loop)["mean"] for loop in zip(*seeds, strict=True)]
