"""The base class of every result: it becomes JSON or a DataFrame, and shows itself as text or HTML."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
from pydantic import TypeAdapter, ValidationError

from haltwise.utils import display
from haltwise.utils.errors import InputError, import_extra
from haltwise.utils.storage import Json

R = TypeVar("R", bound="Result")


@dataclass(frozen=True)
class Result:
    """A frozen dataclass of findings. `reporting.results` decides how each kind is shown.

    A field whose metadata has `apart` is stored elsewhere, and is no part of its JSON.
    """

    def to_json(self) -> Json:
        """This result as dicts, lists, text and finite numbers. None stands for what is undefined."""
        stored = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if not each.metadata.get("apart") and not (each.metadata.get("optional") and value is None):
                stored[each.name] = as_json(value)
        return stored

    def to_pandas(self) -> Any:
        """This result as a DataFrame: one row of its single values, unless its class says otherwise."""
        return data_frame([single_values(self.to_json())])

    def __str__(self) -> str:
        return display.current().as_text(self)

    def _repr_html_(self) -> str:
        return display.current().as_html(self)


def optional() -> Any:
    """A field of a Result that is None by default, and is then left out of the JSON."""
    return field(default=None, metadata={"optional": True})


def from_json(kind: type[R], stored: Any) -> R:
    """The result that `to_json` wrote, checked against its class's annotations."""
    try:
        return _adapter(cast(Any, kind)).validate_python(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        cause = "is missing" if problem["type"] == "missing" else f"is damaged ({problem['msg']})"
        raise InputError(f"{place or 'the content'} {cause}") from None


def convert(result: Result, kind: type[R], **more: Any) -> R:
    """A result of another class, from the fields that the two share and `more`."""
    shared = {each.name for each in fields(result)} & {each.name for each in fields(kind)}
    return kind(**{name: getattr(result, name) for name in shared} | more)


def as_json(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_json()
    if is_dataclass(value):
        return as_json(vars(value))
    if isinstance(value, np.ndarray | np.generic):
        return as_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def single_values(content: Json, prefix: str = "") -> Json:
    """A JSON object as one row of a table: nested keys are joined by underscores, and lists are left out."""
    row: Json = {}
    for key, value in content.items():
        if isinstance(value, dict):
            row |= single_values(value, f"{prefix}{key}_")
        elif not isinstance(value, list):
            row[prefix + key] = value
    return row


def data_frame(data: Any) -> Any:
    """A pandas DataFrame of rows or columns. pandas is imported only here."""
    return import_extra("pandas", "pandas").DataFrame(data)


@cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind)
