"""A table's cell as text, a class or a difficulty, however its file typed it."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from string import punctuation
from typing import Any
from unicodedata import normalize

from haltwise.errors import InputError, log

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


def warn_of_alike(classes: Iterable[str]) -> None:
    """Such as 1 and 1.0, or Yes and yes: they may be meant as one, but it is not certain."""
    first_of: dict[str, str] = {}
    for name in classes:
        bare = re.sub(r"\.0+$", "", fold(name)).lstrip("\"'(").rstrip(punctuation)
        if bare and first_of.setdefault(bare, name) != name:
            log.warning("the labels %r and %r are taken as two classes", first_of[bare], name)


def fold(text: str) -> str:
    """Equal for texts that differ only in case and spacing."""
    return " ".join(normalize("NFKC", text).casefold().split())
