"""Write docs/options.md from the descriptions in the code: python docs/make_options.py"""

import ast
import dataclasses
import inspect
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import get_args

from tyro.conf import Positional

from haltwise.cli import COMMANDS
from haltwise.cli.help import grouped
from haltwise.experiments.settings import AnalysisSettings, RunSettings
from haltwise.models.registry import MODELS
from haltwise.tasks.registry import TASKS
from haltwise.training.objectives import OBJECTIVES
from haltwise.training.optimisers import TrainSettings
from haltwise.utils.config import Settings, flag

TABLES: dict[str, Mapping[str, type[Settings]]] = {
    "task": TASKS,
    "model": MODELS,
    "objective": OBJECTIVES,
    "train": {"": TrainSettings},
    "analysis": {"": AnalysisSettings},
}
INTRODUCTION = """# Settings and flags

This page is written by `python docs/make_options.py`, from the descriptions in the code.

## Settings

These go in [a recipe](studies.md), or after `--set`. The defaults are the paper's, which need a GPU, and
[fine-tuning has its own](finetune.md#defaults).
"""


def descriptions(settings: type[Settings]) -> dict[str, str]:
    """The docstring under each field, in this class or in one that it extends."""
    found = {}
    for each in reversed(settings.__mro__[: settings.__mro__.index(Settings)]):
        for field, after in pairwise(ast.parse(inspect.getsource(each)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split())
    return found


def settings_table(kinds: Mapping[str, type[Settings]]) -> Iterator[str]:
    """A field without a description has that of another kind's field of the same name."""
    usual = {key: text for each in reversed([*kinds.values()]) for key, text in descriptions(each).items()}
    rows = defaultdict(dict)  # each kind's default, by key and meaning
    for kind, settings in kinds.items():
        described = usual | descriptions(settings)
        for key, field in settings.model_fields.items():
            if key not in TABLES:
                default = (
                    "" if field.is_required() or field.default in (None, ()) else json.dumps(field.default)
                )
                rows[key, described[key]][kind] = default
    yield "| Key | For | Default | Meaning |\n|---|---|---|---|"
    for (key, meaning), defaults in rows.items():
        if key in ("name", "kind") and len(defaults) == len(kinds) > 1:
            yield f"| `{key}` | all | | {meaning[:-1]}: {', '.join(f'`{kind}`' for kind in kinds)} |"
            continue
        first = next(iter(defaults.values()))
        others = [f"{kind}: {each or 'none'}" for kind, each in defaults.items() if each != first]
        users = "all" if len(defaults) == len(kinds) else ", ".join(defaults)
        yield f"| `{key}` | {users} | {'; '.join([first, *others])} | {meaning} |"


def flags_of(group: type) -> Iterator[tuple[str, str]]:
    """Each flag and its meaning, from the dataclass that a command's --help is made of."""
    for field in dataclasses.fields(group):
        hint, *notes = get_args(field.type)
        said = {
            key: getattr(each, key) for each in notes for key in ("name", "help") if getattr(each, key, None)
        }
        if dataclasses.is_dataclass(hint):
            yield from flags_of(hint)
        elif Positional not in notes:
            name = "no_" * (field.default is True) + said.get("name", field.name)
            yield flag(name), " ".join(said["help"].split())


def flags_table() -> Iterator[str]:
    rows = defaultdict(list)  # the commands, by flag and meaning
    for name, (module, _) in COMMANDS.items():
        command = getattr(import_module(f"haltwise.cli.{module}"), name.replace("-", "_"))
        for row in flags_of(grouped(command)):
            rows[row].append(name)
    yield "| Flag | Commands | Meaning |\n|---|---|---|"
    for (name, meaning), commands in sorted(rows.items()):
        yield f"| `{name}` | {', '.join(commands)} | {meaning} |"


def page() -> str:
    parts = [INTRODUCTION, *settings_table({"": RunSettings})]
    for name, kinds in TABLES.items():
        parts += [f"\n### {name}\n", *settings_table(kinds)]
    parts += [
        "\n## Flags\n\n`haltwise COMMAND --help` has these by command, with an example.\n",
        *flags_table(),
    ]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), encoding="utf-8")
