"""A command's --help, with the flags that commands share set apart in groups."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, field, make_dataclass
from typing import Annotated, Any

import docstring_parser
from tyro.conf import OmitArgPrefixes, Positional, arg

from haltwise.utils.config import Settings

# Each group's title, with its flags. A parameter that is a class of settings stands for its fields.
GROUPS = {
    "guarantee": ("max_drop", "max_difference", "confidence", "difference", "against", "max_class_drop"),
    "decoding": ("max_new_tokens", "temperature", "top_p", "seed", "stop", "lossless", "draft_tokens"),
    "chat": ("chat", "system", "thinking"),
    "reading": ("reading", "text_column", "pair_column", "answer_column", "classes", "encoding"),
    "loading": ("loading", "revision"),
    "extension": ("signals", "imports", "baseline"),
    "hardware": ("device", "dtype", "batch_size", "compile", "workers", "slurm", "sbatch"),
    "output": ("verbose", "json"),
}


def grouped(command: Callable[..., Any]) -> type:
    """A dataclass with the command's flags, which tyro shows in a box for each group."""
    documented = docstring_parser.parse(command.__doc__ or "")
    helps = {each.arg_name: each.description for each in documented.params}
    flags = {
        name: _flags(each, helps.get(name)) for name, each in inspect.signature(command).parameters.items()
    }
    groups = []
    for title, names in GROUPS.items():
        if members := [flag for name in names for flag in flags.pop(name, [])]:
            group = make_dataclass(title, members, kw_only=True, frozen=True, namespace={"__doc__": " "})
            hint: Any = Annotated[group, OmitArgPrefixes, arg(name=title)]
            groups.append((title, hint, field(default=group())))
    own = [flag for each in flags.values() for flag in each]
    return make_dataclass("Flags", own + groups, kw_only=True, namespace={"__doc__": documented.description})


def _flags(parameter: inspect.Parameter, help: str | None) -> list[tuple[str, Any, Any]]:
    """The dataclass fields that stand for one parameter."""
    if isinstance(parameter.default, Settings):
        fields = type(parameter.default).model_fields.items()
        return [_field(name, each.annotation, each.default, each.description) for name, each in fields]
    hint = parameter.annotation
    hint = Annotated[hint, Positional] if parameter.kind is parameter.POSITIONAL_ONLY else hint
    default = MISSING if parameter.default is parameter.empty else parameter.default
    return [_field(parameter.name, hint, default, help)]


def _field(name: str, hint: Any, default: Any, help: str | None) -> tuple[str, Any, Any]:
    shown = arg(help=help and " ".join(help.split()), help_behavior_hint=_default_hint)
    return name, Annotated[hint, shown], field(default=default)


def _default_hint(default: str) -> str:
    return "" if default in ("None", "False", "True", "", "''") else f"(default: {default})"
