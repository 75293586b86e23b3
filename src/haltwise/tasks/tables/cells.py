"""A table's rows, and their cells as text or numbers."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from unicodedata import normalize

from haltwise.utils.errors import InputError

SURROGATE = re.compile("[\ud800-\udfff]")
_DIFFICULTIES = {"easy": 1.0, "medium": 2.0, "hard": 3.0}
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]++|True|False"""
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})[\s,]*+)*+\]")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")


class Row(NamedTuple):
    """A row of a table, with its place in the file for error messages."""

    place: str  # "line 7", or "row 7" where a file has no lines
    cells: dict[str, Any]  # by `column_name`


@lru_cache(maxsize=4096)
def column_name(heading: str) -> str:
    """Normalise a heading's case and spacing, so that " Choice 1" and "choice-1" become "choice_1"."""
    return re.sub(r"[\s_-]+", "_", heading.replace("\ufeff", "").strip().casefold())


def column_names(headings: Iterable[str]) -> list[str]:
    """The normalised headings of one table, of which no two may be the same."""
    names = [column_name(heading) for heading in headings]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"two columns are called {name!r:.80}; rename one")
        seen.add(name)
    return names


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def checked(cell: Any) -> Any:
    """A cell as it is, unless it is a string that no tokenizer or file could take."""
    if isinstance(cell, str) and not cell.isascii() and SURROGATE.search(cell):
        raise InputError("holds half of a Unicode surrogate pair, such as a cut emoji; remove it")
    return cell


def as_text(cell: Any) -> str:
    """Convert a scalar cell to text, which is empty if the value is missing."""
    if is_empty(cell):
        return ""
    if not isinstance(cell, str | int | float | Decimal | date):
        raise InputError(f"expected text or a number, not {cell!r:.60}")
    return str(checked(cell)).replace("\r\n", "\n").strip()


def as_label(cell: Any) -> str:
    """A label as text, so that a number reads the same from CSV and JSON. A data frame saves 3 as 3.0."""
    if isinstance(cell, list):
        raise InputError(f"the label {cell!r:.60} is a list, but this model is not multi-label")
    text = as_text(cell)
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def as_list(cell: Any) -> list[Any] | None:
    """A cell's items, if it is a list or the text that JSON, Python or NumPy writes for one."""
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, list | tuple) else None
    cell = cell.strip()
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if not _LIST.fullmatch(cell):
        return None
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(item) for item in re.findall(_ITEM, cell)]
    return None


def as_difficulty(cell: Any) -> float | None:
    text = as_text(cell)
    if not text:
        return None
    if fold(text) in _DIFFICULTIES:
        return _DIFFICULTIES[fold(text)]
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise InputError(
        f"the difficulty must be a number such as 2 or 0.5, or easy, medium or hard, not {text!r:.40}; "
        "correct it, or rename the column so that it is not read as the difficulty"
    )


def fold(text: str) -> str:
    """Normalise a text for comparisons that ignore case and spacing."""
    return " ".join(normalize("NFKC", text).casefold().split())
