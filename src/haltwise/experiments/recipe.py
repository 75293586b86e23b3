"""A recipe: a TOML file of settings, with command-line overrides, and grids over any of them.

    [train]
    steps = 4000

    [[grid]]                    # every combination of its lists is a point
    seed = [0, 1, 2]
    objective.kind = ["fixed", "gate"]

Settings are handled here as one flat mapping of dotted keys, whatever they mean.
"""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import read_text

BUILT_IN = Path(__file__).with_name("recipes")
MOST_POINTS = 10_000
PATHS = ("task.path", "task.tokenizer", "start")  # in a file, these start at its folder


@dataclass(frozen=True)
class Point:
    experiment: str  # its grid's name, if that has one
    swept: dict[str, Any]  # the values that it took from lists, by dotted key
    settings: dict[str, Any]  # nested, as in the file


@dataclass(frozen=True)
class Recipe:
    source: str  # as the user gave it
    name: str
    description: str
    folder: Path  # where its relative paths start
    points: list[Point]


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def read_recipe(source: str, overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a file or a built-in name. An override is `key=value`, or `grid.key=[values]`."""
    if Path(source).is_file() or source.endswith(".toml"):
        text, folder = read_text(source), Path(source).resolve().parent
    elif source in built_in_recipes():
        text, folder = read_text(BUILT_IN / f"{source}.toml"), Path.cwd()
    else:
        raise unknown("recipe", source, built_in_recipes())
    with error_context(source):
        try:
            content = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"not valid TOML: {error}") from None
        description, grids = str(content.pop("description", "")), content.pop("grid", None) or [{}]
        grids = grids if isinstance(grids, list) else [grids]
        if not all(isinstance(grid, dict) for grid in grids):
            raise InputError("a grid is a table: write [[grid]], then its settings")
        return Recipe(source, Path(source).stem, description, folder, _points(content, grids, overrides))


def _points(
    content: Mapping[str, Any], tables: list[dict[str, Any]], overrides: Sequence[str]
) -> list[Point]:
    base, grids = _flat(content), [_flat(table) for table in tables]
    for key, value in map(parse_override, overrides):
        if isinstance(value, str) and _is_path(key, Path(value)):
            value = str(Path(value).resolve())  # as typed, it starts where the user is
        for grid in grids:
            if key.startswith("grid."):
                grid[key.removeprefix("grid.")] = value
            else:
                grid[key] = _Single(value)
    count = sum(math.prod(len(value) for value in grid.values() if isinstance(value, list)) for grid in grids)
    if count > MOST_POINTS:
        raise InputError(f"the grid has {count:,} points; the limit is {MOST_POINTS:,}")
    return [point for grid in grids for point in _expand(base, grid)]


def _is_path(key: str, value: Path) -> bool:
    """A benchmark's name stays one, though a folder of its data is often called the same."""
    if key == "evaluate.task":
        return value.is_file()
    return key in (*PATHS, "evaluate.model", "evaluate.data") and value.exists()


@dataclass(frozen=True)
class _Single:
    """An override, which is one value even where that is a list."""

    value: Any


def _expand(base: Mapping[str, Any], grid: Mapping[str, Any]) -> list[Point]:
    lists = {key: values for key, values in grid.items() if isinstance(values, list)}
    singles = {key: getattr(value, "value", value) for key, value in grid.items() if key not in lists}
    experiment = str(singles.pop("name", ""))
    for key, values in lists.items():
        if not values:
            raise InputError(f"grid.{key} is an empty list")
    points = []
    for combination in product(*lists.values()):
        swept = dict(zip(lists, combination, strict=True))
        changes = singles | swept
        # Another task has other settings, so it starts from its own defaults.
        new_task = changes.get("task.name", base.get("task.name")) != base.get("task.name")
        kept = {key: value for key, value in base.items() if not (new_task and key.startswith("task."))}
        varied = {key: value for key, value in swept.items() if len(lists[key]) > 1}
        points.append(Point(experiment, varied, _nested(kept | changes)))
    return points


def parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(f"write the override {text!r} as key=value, such as train.steps=1000")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        if value.startswith("[") and value.endswith("]") and value.count("[") == 1:
            return key, [parse_override(f"{key}={part}")[1] for part in value[1:-1].split(",")]
        return key, value  # a shell takes the quotes off a string


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{section} is given both as a value and as a table of settings")
        if isinstance(table.get(name), dict):
            raise InputError(
                f"{key} is a table of settings; set one of them, such as {key}.{next(iter(table[name]))}"
            )
        table[name] = value
    return nested
