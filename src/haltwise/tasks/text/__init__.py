"""Next-token prediction on the user's own text."""

from haltwise.tasks.text.files import read_texts
from haltwise.tasks.text.task import Text

__all__ = ["Text", "read_texts"]
