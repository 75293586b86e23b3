"""A run's analysis and diagnosis, each kept in its folder."""

from collections.abc import Sequence

from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.jobs import job_for
from haltwise.experiments.results.records import analyse_records, diagnose_records
from haltwise.training.trainer import read_log
from haltwise.utils.storage import Json, digest, read_json, write_json

CURVE_POINTS = 40


def analyse_run(folder: RunFolder) -> None:
    """Write the policy and then the analysis, whose presence marks this stage as done."""
    if folder.analysis.exists():
        return
    settings, harder = folder.settings(), folder.record("harder")
    content, policy = analyse_records(
        *_records(folder), Trajectories.load(harder) if harder.exists() else None, settings.analysis
    )
    if policy:
        policy.save(folder.policy)
    training = _thinned(read_log(folder.log))
    write_json(
        folder.analysis,
        "summary",
        {"type": "analysis", **content, "overlap": job_for(settings).overlap(), "training": training},
    )


def diagnose_run(folder: RunFolder, reference: RunFolder | None) -> Json:
    """Diagnose an analysed run. The result is kept until either run's analysis changes."""
    folders = [folder, reference] if reference else [folder]
    file, inputs = folder / "diagnosis.json", digest(*(each.analysis.read_bytes() for each in folders))
    if file.exists() and (stored := read_json(file, "summary")).get("inputs") == inputs:
        return stored["diagnosis"]
    ours, *theirs = (_records(each, hidden=folder.settings().analysis.fit_gates) for each in folders)
    diagnosis = diagnose_records(*ours, reference=theirs[0] if theirs else None)
    write_json(file, "summary", {"type": "diagnosis", "inputs": inputs, "diagnosis": diagnosis})
    return diagnosis


def _records(folder: RunFolder, *, hidden: bool = True) -> tuple[Trajectories, Trajectories]:
    validation, test = (Trajectories.load(folder.record(split)) for split in ("validation", "test"))
    return (validation, test) if hidden else (validation._without("hidden"), test._without("hidden"))


def _thinned(entries: Sequence[Json]) -> list[Json]:
    """Evenly spaced entries, the last among them."""
    kept = entries[:: -(len(entries) // CURVE_POINTS + 1)][::-1]
    return [{name: entry[name] for name in ("step", "seconds", "loss", "accuracy")} for entry in kept]
