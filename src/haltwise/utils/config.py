"""Typed settings, checked strictly, with pydantic's complaints reworded as one plain message."""

from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from haltwise.utils.errors import InputError, unknown


class Settings(BaseModel):
    """An immutable group of settings. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A misspelt key also shows as a missing one; the misspelling is the cause.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise _reword(cls, problem) from None


def _reword(settings: type[BaseModel], problem: Mapping[str, Any]) -> InputError:
    keys = list(dict.fromkeys(_dotted_keys(settings)))
    # A location also names the member of a union that was tried, which is no key of the user's.
    names = {name for key in keys for name in key.split(".")}
    parts = [str(part) for part in problem["loc"]]
    place = ".".join(part for part in parts if part in names)
    if problem["type"] == "extra_forbidden":
        place = ".".join([*(part for part in parts[:-1] if part in names), parts[-1]])
        if place in keys:
            return InputError(
                f"{place} does not apply to {parts[-2]}; leave it out, or set it in its own [[grid]]"
            )
        return unknown("setting", place, keys)
    if problem["type"] == "union_tag_not_found":
        return InputError(f"{place}.name is missing")
    if problem["type"] == "union_tag_invalid":
        return unknown(
            place, problem["ctx"]["tag"], problem["ctx"]["expected_tags"].replace("'", "").split(", ")
        )
    if problem["type"] == "missing":
        return InputError(f"{place} is missing")
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    else:
        wanted = problem["msg"].partition(", unable to parse")[0].partition(" or instance of")[0]
        cause = f"{wanted[0].lower()}{wanted[1:]}, not {problem['input']!r:.80}"
    return InputError(f"{place}: {cause}" if place else cause)


def _dotted_keys(settings: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in settings.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in _dotted_keys(kind)]
    return keys
