"""What a page is made of, and how its numbers and names are written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from haltwise.utils.storage import Json


@dataclass(frozen=True)
class Figure:
    kind: ClassVar[str] = "figure"

    name: str  # of its files
    title: str
    caption: str
    spec: Json  # Vega-Lite


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"

    name: str  # of its file
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1  # how many columns, from the left, hold words and not numbers
    shown_rows: int = 16  # a longer table is folded away


@dataclass(frozen=True)
class Note:
    """A paragraph, with lists under headings."""

    kind: ClassVar[str] = "note"

    title: str
    text: str
    lists: dict[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """Prompts, each with its continuation as (text, depth) for each token."""

    kind: ClassVar[str] = "sample"

    title: str
    loops: int
    texts: Sequence[tuple[str, Sequence[tuple[str, int]]]]


Piece = Figure | Table | Note | Sample


@dataclass(frozen=True)
class Part:
    """One experiment's share of a page."""

    name: str  # starts the names of its files; a lone part needs none
    finding: str
    facts: dict[str, str]
    sections: dict[str, list[Piece]]

    def stem(self, piece: Figure | Table) -> str:
        safe = "".join(letter if letter.isalnum() or letter in "._-" else "_" for letter in self.name)
        return f"{safe}-{piece.name}".lstrip("-.")

    def pieces(self) -> Iterator[Piece]:
        for pieces in self.sections.values():
            yield from pieces


def number(value: float | None, spec: str = ".2f") -> str:
    return "N/A" if value is None else format(value, spec)


def mean_sd(spread: Json | None, spec: str = ".2f", *, seeds: int | None = None) -> str:
    """A mean over seeds. Where only some of `seeds` have a value, it says how many."""
    if spread is None or spread["mean"] is None:
        return "N/A"
    text = format(spread["mean"], spec)
    if spread["sd"] is not None:
        text += " ± " + format(spread["sd"], spec).removesuffix("%")
    return text if seeds in (None, spread["n"]) else f"{text} ({spread['n']} of {seeds} seeds)"


def interval(found: Json, scale: int = 100, spec: str = "+.1f") -> str:
    """By default a difference in points."""
    value, low, high = (format(scale * found[key], spec) for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def readout_name(name: str) -> str:
    if name.startswith("fitted_"):
        _, gate, objective = name.split("_", 2)
        return f"{'MLP' if gate == 'mlp' else gate} refit, {objective.replace('_', ' ')}"
    return "fixed depth" if name == "fixed" else name


def model_name(variant: Json, *, prior: bool = True, beta: bool = False) -> str:
    shown = [variant["objective"], *[variant["prior"]] * prior]
    return ", ".join(shown + ([f"β = {variant['beta']:g}"] if beta and variant["beta"] is not None else []))


def best_variants(experiment: Json) -> list[Json]:
    """Each objective at its best β, with a prior's variants together."""
    priors = [variant["prior"] for variant in experiment["variants"]]
    return sorted((v for v in experiment["variants"] if v["best"]), key=lambda v: priors.index(v["prior"]))
