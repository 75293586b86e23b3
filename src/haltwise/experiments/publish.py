"""Stores a summary in its folder, and checks a stored one against the runs that lie beside it."""

from dataclasses import replace
from pathlib import Path

from haltwise.experiments.folder import REPORT, RUN, RunFolder
from haltwise.experiments.privacy import MISTAKE_COLUMNS, saved_mistakes, with_texts, without_texts
from haltwise.experiments.results import write_result
from haltwise.experiments.settings import RunOptions
from haltwise.experiments.sources.registry import source_of
from haltwise.experiments.sources.trained import TrainedModel, stored_settings
from haltwise.experiments.summary import FinishedRun, Summary, SummaryType
from haltwise.experiments.verify import check_model, is_reported
from haltwise.training.objectives import slug
from haltwise.utils.errors import InputError
from haltwise.utils.folders import claim
from haltwise.utils.storage import write_csv


def claim_report(out: Path, kind: SummaryType) -> None:
    """Refuse a folder whose report is of another type. One of the same type is made again at will."""
    claim(
        out,
        REPORT,
        lambda stored: (
            [] if stored.get("type", kind) == kind else [f"another kind of results ({stored['type']})"]
        ),
    )


def publish(summary: Summary, out: Path, *, embed_texts: bool) -> Summary:
    """Write summary.json. The texts of a study's mistakes are gathered into one file beside it."""
    summary = for_sharing(summary, out, embed_texts=embed_texts)
    write_result(RunFolder(out).summary, summary)
    folders = {run.name: folder_of(summary, run, out) for run in summary.finished if run.private}
    if folders and all(folder.path != out for folder in folders.values()):
        rows = [[name, *row.values()] for name, folder in folders.items() for row in saved_mistakes(folder)]
        if any(folder.mistakes.exists() for folder in folders.values()):
            write_csv(RunFolder(out).mistakes, ("run", *MISTAKE_COLUMNS), rows)
    return summary


def for_sharing(summary: Summary, out: Path, *, embed_texts: bool) -> Summary:
    def shared(run: FinishedRun) -> FinishedRun:
        return with_texts(run, folder_of(summary, run, out)) if embed_texts else without_texts(run)

    runs = (shared(run) if isinstance(run, FinishedRun) else run for run in summary.runs)
    return replace(summary, runs=tuple(runs))


def folder_of(summary: Summary, run: FinishedRun, out: Path) -> RunFolder:
    if RunFolder(out).holds_a_job():
        return RunFolder(out)
    return RunFolder(out / (slug(run.name) if summary.type == "records" else run.name))


def check_runs(summary: Summary, out: Path) -> None:
    """Refuse to report a certificate whose run is here, but no longer has that policy or that model."""
    for run in summary.finished:
        folder = folder_of(summary, run, out)
        is_here = folder.policy.exists() or (folder.path / RUN.manifest).exists()
        if not run.policy or not is_here:
            continue
        if not is_reported(folder.saved_policy(), run):
            raise InputError(
                f"{folder.policy}: is missing, or is not the policy that the summary reports; run the "
                "command that made this folder again"
            )
        source = _source_without_code(folder)
        if source and source.has_model:
            check_model(folder, source.load_to_check)


def _source_without_code(folder: RunFolder) -> TrainedModel | None:
    """The source of a trained run, unless opening its model would take code of the user's."""
    try:
        source = source_of(stored_settings(folder), folder.path, RunOptions())
    except InputError:  # it has no such manifest, or one that names an extension
        return None
    return source if isinstance(source, TrainedModel) and not source.runs_users_code else None
