"""The groups of flags that commands take for language models."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

from tyro.conf import arg

from haltwise.experiments.evaluation.settings import LoadOptions
from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError

S = TypeVar("S", bound=Settings)


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def given(flags: Settings) -> dict[str, Any]:
    return flags.model_dump(exclude_defaults=True)


def allow_only(flags: Settings, allowed: Collection[str], reason: str) -> None:
    """A flag that would do nothing is refused."""
    if others := [name for name in given(flags) if name not in allowed]:
        raise InputError(f"{flag(others[0])} does not apply {reason}; leave it out")


def parse_flags(settings: type[S], values: Mapping[str, Any]) -> S:
    """A complaint names the flag, not the setting."""
    try:
        return settings.parse(values)
    except InputError as error:
        raise InputError(re.sub(r"^\w+(?=:)", lambda name: flag(name[0]), str(error))) from None


class _Questions(QuestionOptions):
    def __init__(self, **values: Any) -> None:
        """tyro calls this, and would let pydantic's own error through."""
        super().__init__(**dict(parse_flags(QuestionOptions, values)))


QuestionFlags = Annotated[_Questions, arg(name="")]
LoadingFlags = Annotated[LoadOptions, arg(name="")]
DEFAULT_QUESTIONS, DEFAULT_LOAD = _Questions(), LoadOptions()
