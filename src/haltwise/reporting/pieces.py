"""The pieces that a terminal, a notebook and a page all show, and how their numbers are written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from haltwise.utils.storage import Json

if TYPE_CHECKING:
    from haltwise.analysis.statistics import Interval, Spread


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]  # None is a cell that does not apply
    _: KW_ONLY
    name: str = ""  # of its file, on a page
    caption: str = ""
    words: int = 1  # how many columns, from the left, hold words and not numbers
    shown_rows: int = 16  # on a page, a longer table is folded away

    @classmethod
    def of_columns(cls, title: str, columns: Mapping[str, Sequence[object]]) -> "Table":
        """A table of the columns that have any cell."""
        shown = {heading: cells for heading, cells in columns.items() if any(cells)}
        return cls(title, list(shown), list(zip(*shown.values(), strict=True)))


Columns = dict[str, Callable[[Any], object]]  # by heading, what gives an item's cell


def table(title: str, items: Sequence[Any], columns: Columns, **options: Any) -> Iterator[Table]:
    """A table with a row for each item, if there are any. A column whose cells are all None is left out."""
    cells = {heading: [*map(getter, items)] for heading, getter in columns.items()}
    shown = {heading: each for heading, each in cells.items() if any(cell is not None for cell in each)}
    if shown:
        yield Table(title, list(shown), list(zip(*shown.values(), strict=True)), **options)


@dataclass(frozen=True)
class Facts:
    """Short values, each under its name."""

    kind: ClassVar[str] = "facts"

    values: Mapping[str, str]


@dataclass(frozen=True)
class Figure:
    kind: ClassVar[str] = "figure"

    title: str
    spec: Json  # Vega-Lite
    _: KW_ONLY
    name: str = ""  # of its files
    caption: str = ""


@dataclass(frozen=True)
class Note:
    """A paragraph, with lists under headings."""

    kind: ClassVar[str] = "note"

    text: str
    title: str = ""
    lists: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """Prompts, each with its continuation as (text, depth) for each token."""

    kind: ClassVar[str] = "sample"

    title: str
    loops: int
    texts: Sequence[tuple[str, Sequence[tuple[str, int]]]]


Piece = Figure | Table | Note | Facts | Sample


@dataclass(frozen=True)
class Part:
    """One experiment's share of a page."""

    name: str  # starts the names of its files; a lone part needs none
    finding: str  # unless the page has it already
    sections: dict[str, list[Piece]]  # by heading; an empty one is not shown

    def stem(self, piece: Figure | Table) -> str:
        safe = "".join(letter if letter.isalnum() or letter in "._-" else "_" for letter in self.name)
        return f"{safe}-{piece.name}".lstrip("-.")

    def pieces(self) -> Iterator[Piece]:
        for pieces in self.sections.values():
            yield from pieces


@dataclass
class Page:
    type: str
    name: str
    description: str
    headline: str
    details: str
    opening: Part
    experiments: dict[str, Part]  # by name
    footnote: str = ""

    @property
    def parts(self) -> list[Part]:
        return [self.opening, *self.experiments.values()]


def number(value: float | None, spec: str = ".2f") -> str:
    return "N/A" if value is None else format(value, spec)


def cell(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


def mean_sd(spread: "Spread | None", spec: str = ".2f", *, seeds: int | None = None) -> str:
    """A mean over seeds. Where only some of `seeds` have a value, it says how many."""
    if spread is None or spread.mean is None:
        return "N/A"
    text = format(spread.mean, spec)
    if spread.sd is not None:
        text += " ± " + format(spread.sd, spec).removesuffix("%")
    return text if seeds in (None, spread.n) else f"{text} ({spread.n} of {seeds} seeds)"


def interval(found: "Interval", scale: int = 100, spec: str = "+z.1f") -> str:
    """A value with its interval, by default as a difference in points."""
    value, low, high = (format(scale * each, spec) for each in (found.value, found.low, found.high))
    return f"{value} [{low}, {high}]"


def speedup_with_range(timing: Any) -> str:
    """Any timing's speed-up, with its range over the repeats."""
    least, most = timing.speedup_range
    return f"{timing.speedup:.2f}× ({least:.2f} to {most:.2f})"


def sentences(*parts: object) -> str:
    """A caption, from those of its sentences that are not None or False."""
    return " ".join(part for part in parts if isinstance(part, str) and part)
