"""The one error that means "mend your input", and the pieces that its messages share."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

# Things that the user should know, but that stop nothing, are warnings on this logger.
log = logging.getLogger("haltwise")


class InputError(ValueError):
    """A file, array or setting is wrong. The message names the place, the cause and the mend."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest as a suggestion."""
    known = list(known)
    nearest = get_close_matches(name, known, n=1)
    mend = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return InputError(f"unknown {what} {name!r}; {mend}")


def check_type(role: str, value: object, kind: type, mend: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{role} must be a {kind.__name__}, not a {type(value).__name__}; {mend}")


def check_list(role: str, values: object, kind: type, mend: str) -> None:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"give {role} as a list, not a {type(values).__name__}; {mend}")
    for value in values if isinstance(values, Collection) else ():  # an iterator can be read only once
        check_type(f"each of {role}", value, kind, mend)


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place`, such as a file's name or a line, before any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise InputError(f'this needs the {extra} extra: pip install "haltwise[{extra}]"') from None
