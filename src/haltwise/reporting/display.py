"""How a result or a record shows itself in Python: as text, or in a notebook."""

from haltwise.reporting import terminal
from haltwise.reporting.example import show_row
from haltwise.reporting.results import pieces_of
from haltwise.utils.result import Result

__all__ = ["as_html", "as_text", "show_row"]


def as_text(result: Result) -> str:
    return terminal.as_text(pieces_of(result))


def as_html(result: Result) -> str:
    """Text, tables and a chart, with no script."""
    from haltwise.reporting.files import notebook_html  # imports the chart library, which is slow

    return notebook_html(result, pieces_of(result))
