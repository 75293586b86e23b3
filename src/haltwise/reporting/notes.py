"""The notes that both a single result and a summary show."""

from haltwise.analysis.verdict import Verdict
from haltwise.reporting.pieces import Note

TERMS = (
    "The readout is the signal that decides when to stop, and the trajectory is what the model answers "
    "at each depth. A gap is the score that one of them costs."
)


def verdict_note(found: Verdict, title: str = "", *, lists: bool = True) -> Note:
    listed = {"Evidence": found.findings, "What to try next": found.next_steps}
    return Note(found.verdict, title, listed if lists else {})
