"""Typed settings, registries of settings classes, and pydantic's complaints reworded as one plain message."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from haltwise.utils.errors import InputError, unknown
from haltwise.utils.imports import note_extension


class Settings(BaseModel):
    """An immutable group of settings. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise setting_error(cls, error) from None


def omitted(default: Any, **limits: Any) -> Any:
    """A field that is not stored at its default, so that files which do not use it stay as they were."""
    return Field(default, exclude_if=lambda value: value == default, **limits)


class SettingError(InputError):
    """A setting has a bad value. `wants_list` is set where one value was given in place of several."""

    def __init__(self, key: str, cause: str, wants_list: bool = False) -> None:
        super().__init__(key, cause, wants_list)
        self.key = key
        self.cause = cause
        self.wants_list = wants_list

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}" if self.key else self.cause


S = TypeVar("S", bound=Settings)


class Registry(Mapping[str, type[S]], Generic[S]):
    """Settings classes by name, such as all the objectives. A class's name is the default of its field `key`.

    A field that is annotated `Annotated[Base, registry]` is parsed as the class that its table names.
    """

    __hash__ = object.__hash__

    def __init__(self, key: str, entries: Iterable[type[S]], *, default: str | None = None) -> None:
        self.key = key
        self.default = default
        self.entries: dict[str, type[S]] = {}
        for entry in entries:
            self.register(entry)

    def register(self, entry: type[S]) -> type[S]:
        """A class decorator that adds an entry."""
        name = entry.model_fields[self.key].default
        if not isinstance(name, str):
            raise InputError(f'{entry.__name__} needs a name: give it the field {self.key}: str = "my-name"')
        if self.entries.get(name, entry).__module__ != entry.__module__:
            raise InputError(f"{entry.__name__}: the {self.key} {name!r} is taken; choose another")
        self.entries[name] = entry
        note_extension(entry)
        return entry

    def __getitem__(self, name: str) -> type[S]:
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        as_its_own_class = core_schema.simple_ser_schema("any")
        return core_schema.no_info_plain_validator_function(self._parse, serialization=as_its_own_class)

    def _parse(self, values: Any) -> S:
        if isinstance(values, tuple(self.values())):
            return cast(S, values)
        if not isinstance(values, Mapping):
            raise ValueError(f"give a table of settings, not {values!r:.80}")
        name = values.get(self.key, self.default)
        if not isinstance(name, str) or name not in self:
            raise PydanticCustomError("no_entry", "", {"key": self.key, "name": name, "known": list(self)})
        for key in sorted(values.keys() - self[name].model_fields.keys()):
            if any(key in entry.model_fields for entry in self.values()):
                raise PydanticCustomError("other_entry", "", {"key": key, "name": name})
        return self[name].model_validate(values)


def flag(setting: str) -> str:
    """A setting's name on the command line."""
    return f"--{setting.replace('_', '-')}"


def given(settings: Settings) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    return settings.model_dump(exclude_defaults=True)


def check_apply(names: Iterable[str], allowed: Collection[str], where: str) -> None:
    """Refuse a setting that was given but would do nothing."""
    for name in names:
        if name not in allowed:
            raise InputError(f"{flag(name)} does not apply {where}; leave it out")


def dotted_keys(settings: type[BaseModel]) -> list[str]:
    """Every key that these settings take, such as train.steps, with those of every registered class."""
    keys = []
    for name, field in settings.model_fields.items():
        keys.append(name)
        registered = (
            entry for each in field.metadata if isinstance(each, Registry) for entry in each.values()
        )
        for kind in (field.annotation, *get_args(field.annotation), *registered):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in dotted_keys(kind)]
    return list(dict.fromkeys(keys))


def setting_error(settings: type[BaseModel], invalid: ValidationError) -> InputError:
    # A misspelt key also shows as a missing one; the misspelling is the cause.
    problem = min(invalid.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    keys = dotted_keys(settings)
    context = problem.get("ctx", {})
    # A location also names the member of a union that was tried, which is no key of the user's.
    names = {name for key in keys for name in key.split(".")}
    parts = [str(part) for part in problem["loc"]]
    place = ".".join(part for part in parts if part in names)
    match problem["type"]:
        case "extra_forbidden":
            return unknown("setting", ".".join([*(p for p in parts[:-1] if p in names), parts[-1]]), keys)
        case "other_entry":
            return InputError(
                f"{place}.{context['key']} does not apply to {context['name']}; leave it out, or set it in "
                "its own [[grid]]"
            )
        case "no_entry" if context["name"] is None:
            return InputError(f"{place}.{context['key']} is missing")
        case "no_entry":
            error = unknown(f"{place}.{context['key']}", str(context["name"]), context["known"])
            return InputError(f"{error} (one of your own needs --import FILE.py)")
        case "missing":
            return InputError(f"{place} is missing")
        case "value_error":
            return SettingError(place, str(context["error"]))
    wanted = problem["msg"].partition(", unable to parse")[0].partition(" or instance of")[0]
    cause = f"{wanted[0].lower()}{wanted[1:]}, not {problem['input']!r:.80}"
    return SettingError(place, cause, wants_list=problem["type"] == "tuple_type")
