"""Who owns a folder. Its manifest says what its results are of, so that no other work mixes with them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, read_json


class Owner(NamedTuple):
    """A kind of work that fills a folder."""

    name: str  # as a message says it
    manifest: str  # its file
    kind: str  # of that file
    results: tuple[str, ...]  # patterns for the files that it would resume from, or replace


def stored_manifest(folder: Path, owner: Owner) -> Json | None:
    """The folder's manifest, if it has any results. Results without a manifest are refused."""
    result = next((path for pattern in owner.results for path in folder.glob(pattern)), None)
    if result is None:
        return None
    if not (folder / owner.manifest).exists():
        raise InputError(f"{result} exists but is not {owner.name}'s; use another --out")
    try:
        return read_json(folder / owner.manifest, owner.kind)
    except InputError as error:
        raise InputError(f"{error}; restore that file, or delete its folder") from None


def claim(folder: Path, owner: Owner, changes: Callable[[Json], Iterable[str]]) -> Json | None:
    """Refuse a folder that holds other results than these, and return its manifest if it holds any.

    `changes` is given that manifest, and yields a phrase for each difference, such as "other data".
    """
    stored = stored_manifest(folder, owner)
    change = None if stored is None else next(iter(changes(stored)), None)
    if change:
        raise InputError(
            f"{folder} holds {owner.name} with {change}; use another --out, or delete the folder"
        )
    return stored
