"""A command's --help, which has a box for each group of flags, and leaves out defaults that say nothing."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, field, fields, is_dataclass, make_dataclass
from typing import Annotated, Any

import docstring_parser
from tyro.conf import OmitArgPrefixes, Positional, arg

from haltwise.utils.config import Settings

Flag = tuple[str, Any, Any]  # as `make_dataclass` takes a field


def grouped(command: Callable[..., Any]) -> type:
    """A dataclass with the command's flags. A parameter that is a group of them gives its box a title."""
    documented = docstring_parser.parse(command.__doc__ or "")
    helps = {each.arg_name: each.description for each in documented.params}
    own = []
    groups = []
    for name, parameter in inspect.signature(command).parameters.items():
        if members := _members(parameter.default):
            group = make_dataclass(name, members, kw_only=True, frozen=True, namespace={"__doc__": " "})
            hint: Any = Annotated[group, OmitArgPrefixes, arg(name=name)]
            groups.append((name, hint, field(default=group())))
            continue
        hint = parameter.annotation
        hint = Annotated[hint, Positional] if parameter.kind is parameter.POSITIONAL_ONLY else hint
        default = MISSING if parameter.default is parameter.empty else parameter.default
        own.append(_flag(name, hint, default, helps.get(name)))
    return make_dataclass("Flags", own + groups, kw_only=True, namespace={"__doc__": documented.description})


def _members(group: object) -> list[Flag]:
    if isinstance(group, Settings):
        declared = type(group).model_fields.items()
        return [_flag(name, each.annotation, each.default, each.description) for name, each in declared]
    return (
        [_flag(each.name, each.type, each.default, None) for each in fields(group)]
        if is_dataclass(group)
        else []
    )


def _flag(name: str, hint: Any, default: Any, help: str | None) -> Flag:
    shown = arg(help=help and " ".join(help.split()), help_behavior_hint=_default_hint)
    return name, Annotated[hint, shown], field(default=default)


def _default_hint(default: str) -> str:
    return "" if default in ("None", "False", "True", "", "''") else f"(default: {default})"
