"""The columns of a table of questions, which may also have choices, and fields for a template."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from haltwise.tasks.options import QuestionOptions
from haltwise.tasks.tables.cells import Row
from haltwise.tasks.tables.columns import CATEGORIES, Columns, Layout, existing_column, present_columns
from haltwise.tasks.tables.delimited import Headings
from haltwise.utils.errors import InputError

LISTED = ("choices", "options", "endings")
NUMBERED = re.compile(r"(|choice|option|opt|answer|ending)_?(?:([a-z])|(\d{1,3}))[.)]?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class QuestionLayout(Layout):
    """A question on each row. Its template decides which columns it needs, so a text is optional here."""

    needs_columns: ClassVar[bool] = True

    roles: tuple[str, ...] = ("text", "answer", "id", "difficulty")
    fields: Sequence[str] = ()  # the columns that the user's template and --choice-columns name
    has_classes: bool = False

    def headings(self, named: Columns) -> Headings:
        headings = super().headings(named)
        return Headings([*headings.named, *self.fields], [*headings.usual, *LISTED, "a", "b", "choice_1"])

    def find(self, rows: list[Row], named: Columns) -> Columns:
        return self.columns_among(present_columns(rows), named)

    def usual_names(self, role: str, present: list[str]) -> list[Sequence[str]]:
        """Beside choices, a category is the question's subject."""
        names = super().usual_names(role, present)
        has_choices = any(name in LISTED or NUMBERED.fullmatch(name) for name in present)
        return [each for each in names if each != CATEGORIES or self.has_classes or not has_choices]

    def lacks_input(self, row: Row, columns: Columns) -> bool:
        return all(cell in (None, "") for name, cell in row.cells.items() if name != columns.get("id"))


def find_choices(present: Sequence[str], options: QuestionOptions) -> tuple[str, ...]:
    """No columns for classification, one for a list, or else one for each choice. None may go unread."""
    if options.choice_columns:
        return tuple(existing_column(name, present) for name in options.choice_columns)
    choices = choice_columns(present)
    if options.classes and choices and not (options.text_column or options.template):
        raise InputError(
            f"has choices ({', '.join(choices)}), which would not be read beside --classes; leave that out, "
            "or name the one column to read with --text-column"
        )
    if options.classes:
        return ()
    if further := _further_choice(choices, present):
        raise InputError(
            f"the column {further!r} looks like one more choice, and would not be read; list the choices' "
            f"columns, as in --choice-columns {' '.join(choices)}"
        )
    return choices


def choice_columns(present: Sequence[str]) -> tuple[str, ...]:
    """Find one column that lists the choices, or a series such as A, B, C or choice_1, choice_2."""
    series: dict[tuple[str, bool], dict[int, str]] = defaultdict(dict)
    for name in present:
        if match := NUMBERED.fullmatch(name):
            prefix, letter, number = match.groups()
            series[prefix, bool(letter)][ord(letter) - ord("a") if letter else int(number)] = name
    found: list[tuple[str, ...]] = [(name,) for name in LISTED if name in present]
    for names in series.values():
        start = end = min(names)
        while end in names:
            end += 1
        if start <= 1 and end + 1 in names:
            raise InputError(f"the choice before the column {names[end + 1]!r} has no column; add it")
        if start <= 1 and end - start >= 2:
            if names[start].rstrip(".)").endswith("b"):
                raise InputError(f"the choice before the column {names[start]!r} has no column; add it")
            found.append(tuple(names[number] for number in range(start, end)))
    if len(found) > 1:
        either = " or in ".join(", ".join(names) for names in found)
        raise InputError(f"the choices could be in {either}; name them with --choice-columns")
    return found[0] if found else ()


def _further_choice(choices: Sequence[str], present: Sequence[str]) -> str | None:
    """A column that looks like the next choice, such as "Option C (if any)"."""
    last = NUMBERED.fullmatch(choices[-1]) if choices else None
    if not last:
        return None
    prefix, letter, number = last.groups()
    following = chr(ord(letter) + 1) if letter else str(int(number) + 1)
    after = dict(pairwise(present)).get(choices[-1])
    for name in present:
        is_related = name == after or (prefix and name.startswith(prefix))
        if is_related and name not in choices and following in re.findall(r"[a-z]+|\d+", name):
            return name
    return None
