"""Charts, tables and the offline page. All of it is drawn from a stored summary, and computes no result."""

from haltwise.reporting.files import write_report

__all__ = ["write_report"]
