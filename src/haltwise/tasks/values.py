"""A table's cell as text or as a difficulty, however its file typed it."""

import math
import re
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any
from unicodedata import normalize

from haltwise.errors import InputError

_DIFFICULTIES = {"easy": 1.0, "medium": 2.0, "hard": 3.0}


def as_text(cell: Any) -> str:
    """A single value as text, which is empty where the value is missing."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float | Decimal | date):
        raise InputError(f"expected text or a number, not {cell!r:.60}")
    return str(cell).replace("\r\n", "\n").strip()


def as_difficulty(cell: Any) -> float | None:
    if not (text := as_text(cell)):
        return None
    if fold(text) in _DIFFICULTIES:
        return _DIFFICULTIES[fold(text)]
    with suppress(ValueError):
        # A decimal comma, unless it could as well separate thousands.
        number = float(re.sub(r"^(-?0),|,(?!\d{3}$)", r"\1.", text))
        if math.isfinite(number):
            return number
    raise InputError(
        f"the difficulty must be a number such as 2 or 0.5, or easy, medium or hard, not {text!r:.40}; "
        "mend it, or rename the column"
    )


def fold(text: str) -> str:
    """Equal for texts that differ only in case and spacing."""
    return " ".join(normalize("NFKC", text).casefold().split())
