"""Importing the user's own code. Call these only with what the user typed, never with a stored name."""

import re
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from haltwise.utils.errors import InputError, unknown
from haltwise.utils.storage import digest

_REFERENCE = re.compile(r"(.+\.py|(?!\d)\w+(?:\.\w+)*):(\w+)")

# The classes and functions that code outside haltwise has registered. A worker process imports them again.
EXTENSIONS: list[Any] = []


def is_reference(text: object) -> bool:
    """Whether this names a Python object, as FILE.py:NAME or module:NAME."""
    return isinstance(text, str) and bool(_REFERENCE.fullmatch(text)) and not Path(text).exists()


def import_object(reference: str, role: str) -> Any:
    """The object that FILE.py:NAME or module:NAME names. `role` says in a message what it is for."""
    if not (found := _REFERENCE.fullmatch(reference)):
        raise InputError(f"name the {role} {reference!r} as FILE.py:NAME or module:NAME")
    module = import_source(found[1])
    if not hasattr(module, found[2]):
        own = [name for name, value in vars(module).items() if _module_of(value) == module.__name__]
        raise InputError(f"{found[1]}: {unknown(role, found[2], own or ['(it defines nothing)'])}")
    return getattr(module, found[2])


def import_source(source: str) -> ModuleType:
    """Import a file, or a module by name. It may import its neighbours, as it could under `python`."""
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    if path and not path.is_file():
        raise InputError(f"{source}: no such file")
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(path) if path else import_module(source)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {source}: {error}") from None


def reference_to(definition: Any) -> str | None:
    """How another process can import a function or a class. None for one in a notebook or the main script."""
    module = sys.modules.get(_module_of(definition))
    name = getattr(definition, "__qualname__", "")
    if not name.isidentifier() or not getattr(module, "__file__", None) or module is sys.modules["__main__"]:
        return None
    assert module
    return f"{module.__name__ if module.__package__ else module.__file__}:{name}"


def note_extension(definition: Any) -> bool:
    """Remember a registered class or function if it is from outside haltwise, and return whether it is."""
    if outside := _module_of(definition).partition(".")[0] != "haltwise":
        EXTENSIONS.append(definition)
    return outside


def _module_of(definition: Any) -> str:
    return getattr(definition, "__module__", None) or ""


def _import_file(path: Path) -> ModuleType:
    """Once, under the file's own name unless another module has that."""
    for name in (path.stem, f"{path.stem}_{digest(str(path))}"):
        if name not in sys.modules:
            break
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == path:
            return sys.modules[name]
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
