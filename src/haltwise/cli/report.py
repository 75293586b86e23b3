"""`haltwise report`, and how a study ends in the terminal."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from haltwise.cli.options import Json
from haltwise.cli.output import print_json, print_table, say

if TYPE_CHECKING:
    from haltwise.reporting.pieces import Note, Table

FEW_RUNS = 6  # a larger study is printed by variant, and leaves single runs to the report


def report(folder: Path, /, *, json: Json = False) -> None:
    """Write the report and its figures again, from the folder's summary.json.

    Args:
        folder: Where a study was written.
    """
    from haltwise.reporting.files import write_report

    page = write_report(folder)
    if json:
        print_json({"report": str(page), "figures": str(folder / "figures")})
    else:
        say(f"Report: {page}")


def print_summary(summary: dict[str, Any]) -> None:
    """How a study ends: the finding, the runs, the diagnosis and the policies."""
    from haltwise.reporting import runs, tables

    experiments, few = summary["experiments"], len(summary["runs"]) <= FEW_RUNS
    if not experiments:
        say("", summary["finding"])
    for experiment in experiments:
        finished = runs.finished(summary, experiment)
        featured = runs.featured(experiment, finished)
        say("", f"{experiment['name']}: " * (len(experiments) > 1) + experiment["finding"])
        _print(runs.overview(finished) if few else next(tables.objectives(experiment)))
        for note in runs.diagnosis_note(featured[-1]):
            _print(note, lists=few)
        for run in finished if few else featured[:1]:
            for note in runs.policy_note(run):
                _print(note)
    if experiments and not few:
        _print(tables.claims_overview(experiments))
    for table in runs.troubles(summary):
        _print(table)


def _print(piece: "Note | Table", *, lists: bool = False) -> None:
    from haltwise.reporting.pieces import Table

    if isinstance(piece, Table):
        print_table(piece.header, piece.rows, title=piece.title)
        return
    say("", piece.title, piece.text)
    for heading, items in piece.lists.items() if lists else ():
        say(f"{heading}:", *(f"- {item}" for item in items))
