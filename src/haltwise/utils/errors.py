"""The error for bad input, the helpers that word its messages, and the logger for warnings."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any

# Things that the user should know, but that stop nothing, are warnings on this logger.
log = logging.getLogger("haltwise")


class InputError(ValueError):
    """A file, array or setting is wrong. The message names the place, the cause and the fix."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest as a suggestion."""
    known = list(known)
    nearest = get_close_matches(name, known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return InputError(f"unknown {what} {name!r}; {hint}")


def check_type(role: str, value: object, kind: type, hint: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{role} must be a {kind.__name__}, not a {type(value).__name__}; {hint}")


def check_list(role: str, values: object, kind: type, hint: str) -> None:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"give {role} as a list, not a {type(values).__name__}; {hint}")
    for value in values if isinstance(values, Collection) else ():  # an iterator can be read only once
        check_type(f"each of {role}", value, kind, hint)


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Put `place`, such as a file or a line, before any InputError raised inside, unless it is None."""
    try:
        yield
    except InputError as error:
        if place is None:
            raise
        raise InputError(f"{place}: {error}") from None


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        from importlib.metadata import requires  # slow to import

        # They are named one by one, since pip may not know where haltwise came from.
        listed = (each.partition(";") for each in requires("haltwise") or ())
        packages = " ".join(
            f'"{name.strip()}"' for name, _, marker in listed if extra in re.split("['\"]", marker)
        )
        raise InputError(f"this needs the {extra} extra: pip install {packages}") from None


# Control characters but for newline and tab, those that reorder text on the screen, and what XML lacks.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: object) -> str:
    """Users' text, with the characters spelt out that a terminal would obey or a chart could not hold."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def escape_json(value: Any) -> Any:
    """A JSON value with the control characters escaped in all of its keys and strings."""
    if isinstance(value, dict):
        return {escape_control_characters(key): escape_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_json(item) for item in value]
    return escape_control_characters(value) if isinstance(value, str) else value
