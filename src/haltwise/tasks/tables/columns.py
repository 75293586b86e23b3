"""Which column of a table holds what. This is the one list of usual column names."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from haltwise.tasks.tables.cells import Row, as_label, as_text, column_name, is_empty
from haltwise.tasks.tables.delimited import Headings
from haltwise.utils.errors import InputError, unknown

# By role. The option that names a role's column is ROLE_column.
USUAL = {
    "text": ("text", "input", "sentence", "question", "question_stem", "question_text", "prompt", "query"),
    "answer": ("label", "target", "answer", "answerkey", "answer_key", "correct_answer", "correct", "gold"),
    "id": ("id",),
    "difficulty": ("difficulty",),
    "group": ("group",),
}
CATEGORIES = ("class", "category")  # the labels, in a table that has no other column for them
PAIRS = (
    *((f"{stem}{gap}1", f"{stem}{gap}2") for stem in ("sentence", "question", "text") for gap in ("", "_")),
    ("premise", "hypothesis"),
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("question", "sentence"),
)
PASSAGES = ("passage", "context", "story", "article", "paragraph", "scenario", "ctx", "document")
NO_COLUMN = "none"  # as the answer's column: the file has no labels, whatever its columns are called

_PAIRED = {name for pair in PAIRS for name in pair}
_ABOUT_THE_ROW = re.compile(
    r"expla|rationale|reason|solution|support|fact|subject|topic|source|note|^exp$|label|categor|intent"
)
# Four words, or as much of a script that is written without spaces.
_PROSE = re.compile(r"(?:(?<!\S)\W?[^\W\d_]+\W?(?!\S).*?){4}|[\u0e00-\u0eff\u2e80-\u9fff]{6}", re.DOTALL)
_SAMPLED_ROWS = 200

Columns = dict[str, str]  # names, by role


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a kind of input reads from a table.

    A role's column is the one that the user named, or else the one that the model remembers from its
    training, or else the one that has a name of this kind's own, or else a usual name.
    """

    needs_columns: ClassVar[bool] = False  # otherwise a file may also have one input on each line

    roles: tuple[str, ...] = tuple(USUAL)
    remembered: Mapping[str, str] = field(default_factory=dict)
    own_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def headings(self, named: Columns) -> Headings:
        usual = [*USUAL["text"], *USUAL["answer"], *CATEGORIES, "id"]
        usual += _PAIRED if "pair" in self.roles else ()
        usual += (name for names in self.own_names.values() for name in names)
        return Headings({*named.values(), *self.remembered.values()} - {NO_COLUMN}, usual)

    def find(self, rows: list[Row], named: Columns) -> Columns:
        """Each role's column, where the table has one. A text is required, and none may go unread."""
        present = present_columns(rows)
        found = self.columns_among(present, named)
        if "text" not in found:
            raise InputError(
                f"has no column of texts, only {', '.join(present):.200}; name it with --text-column"
            )
        is_chosen = "text" in named or found["text"] == self.remembered.get("text")
        if not is_chosen and (unread := unread_text(rows, found.values())):
            as_pair = f", and add --pair-column {unread} to read both" if "pair" in self.roles else ""
            raise InputError(
                f"the column {unread!r} holds text that would not be read. Give --text-column "
                f"{found['text']} to read that column alone{as_pair}"
            )
        return found

    def columns_among(self, present: list[str], named: Columns) -> Columns:
        roles = list(self.roles)
        if named.get("answer") == NO_COLUMN and NO_COLUMN not in present:
            roles.remove("answer")
        found = {role: existing_column(name, present) for role, name in named.items() if role in roles}
        for role, name in self.remembered.items():
            if role in roles and name in present and name not in found.values():
                found.setdefault(role, name)
        if "pair" in roles and "pair" not in found and "text" not in named:
            for first, second in PAIRS:
                if {first, second} <= set(present) and found.get("text", first) == first:
                    found |= {"text": first, "pair": second}
                    break
        for role in roles:
            taken = [name for other, name in found.items() if other != "id"]
            if role not in found and (usual := self._by_name(role, present, taken)):
                found[role] = usual
        return found

    def usual_names(self, role: str, present: list[str]) -> list[Sequence[str]]:
        """The names to look for, in order of preference."""
        return [self.own_names.get(role, ()), USUAL.get(role, ()), CATEGORIES if role == "answer" else ()]

    def lacks_input(self, row: Row, columns: Columns) -> bool:
        return any(is_empty(row.cells.get(columns[role])) for role in ("text", "pair") if role in columns)

    def text(self, cell: Any) -> str:
        """A cell of the texts' column."""
        return as_text(cell)

    def label(self, cell: Any) -> Any:
        """A cell of the answers' column, in a form that can be compared and hashed."""
        return as_label(cell)

    def _by_name(self, role: str, present: list[str], taken: list[str]) -> str | None:
        for names in self.usual_names(role, present):
            found = [name for name in present if name in names and name not in taken]
            if len(found) > 1:
                either = " or ".join(map(repr, found))
                raise InputError(f"the {role} could be in the column {either}; name it with --{role}-column")
            if found:
                return found[0]
        return None


def named_columns(options: object) -> Columns:
    """The columns that some options name, by role."""
    names = {role: getattr(options, f"{role}_column", None) for role in (*USUAL, "pair")}
    return {role: column_name(name) for role, name in names.items() if name}


def present_columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def existing_column(name: str, present: Sequence[str]) -> str:
    """Return a column's normalised name, or raise an error if the file lacks it."""
    if column_name(name) not in present:
        raise unknown("column", name, present)
    return column_name(name)


def unread_text(rows: list[Row], read: Collection[str | None]) -> str | None:
    """A column that is not read, though its name or its cells suggest that the answer depends on it."""
    sample = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    for name in present_columns(sample):
        if name in read or _ABOUT_THE_ROW.search(name):
            continue
        cells = [cell for row in sample if (cell := row.cells.get(name))]
        prose = sum(isinstance(cell, str) and bool(_PROSE.search(cell[:200])) for cell in cells)
        if (cells and (name in PASSAGES or name in _PAIRED)) or prose > len(sample) / 2:
            return name
    return None
