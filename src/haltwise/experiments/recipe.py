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
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import digest, read_text
from haltwise.version import __version__

BUILT_IN = Path(__file__).with_name("recipes")
MOST_POINTS = 10_000
# In a file, these start at its folder.
PATHS = ("task.path", "task.test", "task.tokenizer", "start", "model.source")

Overrides = Mapping[str, Any] | Sequence[str]


@dataclass(frozen=True)
class Point:
    """One combination of a grid's values."""

    experiment: str  # its grid's name, if that has one
    swept: dict[str, Any]  # the values that it took from lists, by dotted key
    settings: dict[str, Any]  # nested, as in the file


@dataclass(frozen=True)
class Recipe:
    """A recipe that has been read, with its grids expanded."""

    source: str | None  # as the user gave it
    name: str
    description: str
    folder: Path  # where its relative paths start
    points: list[Point]
    paper: bool  # whether its report is set against arXiv:2607.20519
    fingerprint: str | None  # of a built-in recipe's text
    overridden: frozenset[str]  # the keys that the user set

    @property
    def evaluates(self) -> bool:
        """Whether its runs evaluate models that exist, and train nothing."""
        return any("evaluate" in point.settings for point in self.points)


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def read_recipe(source: str, overrides: Overrides = ()) -> Recipe:
    """Read a file or a built-in recipe. An override is `key=value`, or `grid.key=[values]` for a sweep."""
    fingerprint = None
    if Path(source).is_file() or source.endswith(".toml"):
        text = read_text(source)
        folder = Path(source).resolve().parent
    elif source in built_in_recipes():
        text = read_text(BUILT_IN / f"{source}.toml")
        folder = Path.cwd()
        fingerprint = digest(text)
    else:
        raise unknown("recipe", source, built_in_recipes())
    with error_context(source):
        try:
            content = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"not valid TOML: {error}") from None
        return _recipe(source, Path(source).stem, _extended(content), overrides, folder, fingerprint)


def _extended(content: dict[str, Any]) -> dict[str, Any]:
    """With the settings and the grids of the built-in recipe that it `extends`."""
    if (name := content.pop("extends", None)) is None:
        return content
    if name not in built_in_recipes():
        raise unknown("recipe", str(name), built_in_recipes())
    base = tomllib.loads(read_text(BUILT_IN / f"{name}.toml"))
    own = content.pop("grid", [])
    grids = [*base.pop("grid", []), *(own if isinstance(own, list) else [own])]
    return _nested(_flat(base) | _flat(content)) | {"grid": grids}


def finetuning_recipe(name: str, content: dict[str, Any], overrides: Overrides) -> Recipe:
    """The recipe that `finetune` makes of its arguments. Its defaults are this release's."""
    recipe = _recipe(None, name, content, overrides, Path.cwd(), digest(__version__))
    return replace(recipe, overridden=recipe.overridden | _flat(content).keys())


def _recipe(
    source: str | None,
    name: str,
    content: dict[str, Any],
    overrides: Overrides,
    folder: Path,
    fingerprint: str | None,
) -> Recipe:
    description = str(content.pop("description", ""))
    grids = content.pop("grid", None) or [{}]
    grids = grids if isinstance(grids, list) else [grids]
    if not all(isinstance(grid, dict) for grid in grids):
        raise InputError("a grid is a table: write [[grid]], then its settings")
    if isinstance(overrides, str):
        raise InputError('give overrides as a dict, such as {"train.steps": 1000}')
    changes = _flat(overrides) if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    paper = changes.pop("paper", content.pop("paper", False))
    if not isinstance(paper, bool):
        raise InputError(f"paper must be true or false, not {paper!r}")
    overridden = frozenset(key.removeprefix("grid.") for key in changes)
    points = _points(content, grids, changes)
    return Recipe(source, name, description, folder, points, paper, fingerprint, overridden)


def _points(
    content: Mapping[str, Any], tables: list[dict[str, Any]], overrides: Mapping[str, Any]
) -> list[Point]:
    base = _flat(content)
    grids = [_flat(table) for table in tables]
    for key, value in overrides.items():
        if isinstance(value, Path):
            value = str(value)
        elif isinstance(value, tuple | range):
            value = list(value)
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
    """Whether a value names a file. A benchmark's name does not, though its data's folder may share it."""
    if key in ("evaluate.model", "model.source") and ".py:" in value.name:
        return True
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
        # Another task or model family has other settings, so it starts from its own defaults.
        names = {"task.name": base.get("task.name"), "model.name": base.get("model.name", "transformer")}
        fresh = tuple(
            key.removesuffix("name")
            for key, name in names.items()
            if _is_other(key, changes.get(key, name), name)
        )
        kept = {key: value for key, value in base.items() if not key.startswith(fresh)}
        varied = {key: value for key, value in swept.items() if len(lists[key]) > 1}
        points.append(Point(experiment, varied, _nested(kept | changes)))
    return points


def _is_other(key: str, name: Any, usual: Any) -> bool:
    """Whether a grid's task or model is of another kind than the recipe's. A subclass is not."""
    if name == usual or key != "model.name":
        return name != usual
    from haltwise.models.registry import MODELS  # which needs PyTorch, unlike the list of recipes

    family, base = MODELS.get(str(name)), MODELS.get(str(usual))
    return not (family and base and issubclass(family, base))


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
