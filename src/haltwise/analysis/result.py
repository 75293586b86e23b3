"""What every result can do: become plain JSON, and read well as text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]  # None is a cell that does not apply

    def __str__(self) -> str:
        lines = [["n/a" if cell is None else str(cell) for cell in row] for row in (self.header, *self.rows)]
        first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
        aligned = ("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in lines)
        return "\n".join(["", self.title, *aligned, ""])


Block = str | Table


@dataclass(frozen=True)
class Result:
    def to_json(self) -> dict[str, Any]:
        """Dicts, lists, text and finite numbers; None stands for what is undefined."""
        return {field.name: plain(getattr(self, field.name)) for field in fields(self)}

    def __str__(self) -> str:
        return "\n".join(map(str, self._blocks())).replace("\n\n\n", "\n\n").strip()

    def _repr_html_(self) -> str:
        from haltwise.reporting.notebook import notebook_html  # the one import against the flow of data

        return notebook_html(self.to_json(), self._blocks())

    def _blocks(self) -> Iterator[Block]:
        """The paragraphs and tables that `str` and the commands show."""
        yield repr(self)


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def cell(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)
