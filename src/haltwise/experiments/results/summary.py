"""A study's summary: everything that its report shows, as one JSON file."""

from pathlib import Path
from typing import Any

from haltwise.experiments.folder import RunFolder
from haltwise.experiments.plan import Run
from haltwise.experiments.recipe import Recipe
from haltwise.experiments.results import claims
from haltwise.experiments.results.experiment import Experiment, Finished, experiments
from haltwise.experiments.results.finding import finding
from haltwise.experiments.results.run import diagnose_run
from haltwise.experiments.results.seeds import over_seeds
from haltwise.utils.errors import InputError, log
from haltwise.utils.progress import progress
from haltwise.utils.storage import Json, read_json, write_json

DIGITS = 5


def summarise(out: Path, recipe: Recipe, runs: list[Run]) -> Json:
    """Write `summary.json` and `summary-compact.json`. Runs that have no analysis are only listed."""
    finished, entries = [], {}
    for run in runs:
        entry = {"name": run.name, "experiment": run.experiment, "variant": run.variant}
        result, status = _load(RunFolder(out / run.name), run)
        entries[run.name] = entry | {"seed": run.settings.seed} | status
        finished += [result] if result else []
    groups = experiments(finished)
    with progress("diagnosing", len(finished)) as advance:
        for experiment in groups:
            for each, reference in experiment.with_references():
                entries[each.run.name] |= {"experiment": experiment.name} | _results(out, each, reference)
                advance(1)
    described = [_experiment(experiment) for experiment in groups]
    summary = {
        "type": "study",
        "name": recipe.name,
        "description": recipe.description,
        "finding": described[0]["finding"] if described else "No run has finished, so nothing was measured.",
        "experiments": described,
        "runs": list(entries.values()),
    }
    summary = _rounded(summary)
    write_json(out / "summary.json", "summary", summary)
    write_json(out / "summary-compact.json", "summary", compact(summary))
    return summary


def compact(summary: Json) -> Json:
    """The findings, claims and main tables, without curves: small enough to commit."""

    def variant(full: Json) -> Json:
        readouts = full["readouts"] if full["best"] else {full["readout"]: full["readouts"][full["readout"]]}
        shown = {"fixed", "entropy", "top1", "margin", "kl", "hidden_l2", "gate"}
        kept = {
            name: _without(each, "frontier", "timing") | {"speedup": (each["timing"] or {}).get("speedup")}
            for name, each in readouts.items()
            if name in shown
        }
        orderings = {
            key: {name: each for name, each in full[key].items() if name in shown and full["best"]}
            for key in ("ordering", "harder_ordering")
        }
        return _without(full, "by_difficulty", "training", "timing") | {"readouts": kept} | orderings

    def run(full: Json) -> Json:
        policy, diagnosis, timing = (full.get(key) or {} for key in ("policy", "diagnosis", "timing"))
        return _without(full, "experiment", "policy", "diagnosis", "timing", "evidence", "perplexity") | {
            "policy": policy.get("calibration", {}).get("policy"),
            "policy_test": policy.get("test"),
            "bottleneck": diagnosis.get("bottleneck"),
            "speedup": timing.get("speedup"),
            "realised_saving": timing.get("realised_saving"),
        }

    return summary | {
        "type": "compact study",
        "experiments": [
            each | {"variants": [*map(variant, each["variants"])]} for each in summary["experiments"]
        ],
        "runs": [*map(run, summary["runs"])],
    }


def _load(folder: RunFolder, run: Run) -> tuple[Finished | None, Json]:
    """A run that failed after its analysis, while it was being timed, still has its results."""
    error = folder.cause_of_failure()
    if not folder.analysis.exists():
        return None, {"status": "unfinished" if error is None else "failed", "error": error}
    try:
        timing = read_json(folder.timing, "summary") if folder.timing.exists() else None
        result = Finished(run, read_json(folder.analysis, "summary"), timing)
    except InputError as unreadable:
        return None, {"status": "failed", "error": f"{unreadable}; delete that file to have it made again"}
    return result, {"status": "finished", "error": error}


def _results(out: Path, finished: Finished, reference: Finished | None) -> Json:
    name, against, diagnosis = finished.run.name, reference.run.name if reference else None, None
    if finished.analysis["loops"] > 1:
        try:
            diagnosis = diagnose_run(RunFolder(out / name), RunFolder(out / against) if against else None)
            diagnosis |= {"against": against}
        except InputError as error:
            log.warning("%s is not diagnosed: %s", name, error)
    return _of_text(RunFolder(out / name), finished) | {
        "accuracy": finished.forced_exits[-1],
        "first_loop_accuracy": finished.forced_exits[0],
        "evidence": {
            key: finished.analysis["evidence"][key]
            for key in ("forced_exits", "oracles", "overthinking", "nulls")
        },
        "policy": finished.analysis["policy"],
        "diagnosis": diagnosis,
        "timing": finished.timing,
    }


def _of_text(folder: RunFolder, finished: Finished) -> Json:
    """Each readout's test frontier in perplexity, and what real exits cost. Other tasks have neither."""
    curves = {name: frontier["test"] for name, frontier in finished.analysis["frontiers"].items()}
    if "perplexity" not in curves.get("fixed", ()):
        return {}
    generation = read_json(folder.generation, "summary") if folder.generation.exists() else None
    return {
        "perplexity": {name: _without(curve, "accuracy") for name, curve in curves.items()},
        "generation": generation,
    }


def _experiment(experiment: Experiment) -> Json:
    settings, analysis = experiment.variants[0].settings, experiment.variants[0].runs[0].analysis
    best = {variant.name for variant in experiment.best}
    return {
        "name": experiment.name,
        "task": str(settings.task),
        "difficulty_name": settings.task.difficulty_name,
        "settings": settings.model_dump(mode="json", exclude={"seed", "objective"}),
        "validation_rows": analysis["validation_rows"],
        "test_rows": analysis["test_rows"],
        "majority_rate": analysis["evidence"]["majority_rate"],
        "overlap": analysis["overlap"],
        **finding(experiment),
        "variants": [over_seeds(variant, best=variant.name in best) for variant in experiment.variants],
        "claims": claims.evaluate(experiment),
    }


def _without(content: Json, *keys: str) -> Json:
    return {key: value for key, value in content.items() if key not in keys}


def _rounded(value: Any) -> Any:
    """To significant digits, which halves the file."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value
