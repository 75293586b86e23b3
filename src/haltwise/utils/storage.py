"""Files, written atomically. Stored ones are JSON or safetensors, stamped with a kind and a version."""

import codecs
import csv
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TextIO

from safetensors import SafetensorError, safe_open

from haltwise.migrations import migrate
from haltwise.utils.errors import InputError, error_context
from haltwise.version import __version__

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]
Json = dict[str, Any]

# Raising a version needs a migration in migrations.py, and a new fixture beside the old one.
FORMAT_VERSIONS = {
    "checkpoint": 1,
    "export": 1,
    "lenses": 1,
    "policy": 1,
    "record": 1,
    "rows": 1,
    "run": 1,
    "summary": 1,
    "training state": 1,
}

UTF8 = "UTF-8"
LOCK_PATIENCE = 3  # seconds, for the workers of a command that was just killed to notice
_OPTIONAL = "haltwise optional"
_DRAFT = ".draft"  # ends the name of the hidden folder in which a file is written
_NEXT = ".next"  # holds files that replace their folder's together
_WRITING = "lock"  # in a draft, held by the process that writes it
_FORMULA = re.compile(r"(?![+-]?[\d.]+%?\Z)(\s*[=+\-@]|[\t\r\n])")  # a signed number is no formula


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file to write to. It replaces `path` only once it is whole and on the disk."""
    from filelock import FileLock

    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A draft is a folder, since safetensors writes through a private temporary file beside the one named.
    try:
        with (
            TemporaryDirectory(_DRAFT, f".{path.name}.", path.parent, ignore_cleanup_errors=True) as draft,
            FileLock(Path(draft, _WRITING)),
        ):
            temporary = Path(draft, "file", path.name)
            temporary.parent.mkdir()
            temporary.touch()
            mode = temporary.stat().st_mode  # what the umask allows
            yield temporary
            temporary.chmod(mode)
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"{path}: could not be written ({cause}); any earlier version is intact") from None


@contextmanager
def temporary_folder_beside(out: PathLike) -> Iterator[Path]:
    """On the disk that `out` will be on, which a cluster's nodes share."""
    parent = next(folder for folder in Path(out).absolute().parents if folder.is_dir())
    with TemporaryDirectory(prefix=".haltwise-", dir=parent) as folder:
        yield Path(folder)


def replace_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace some files of a locked folder as one, and leave its others alone.

    They first appear together in a hidden folder, which `latest_files` gives until each has its place.
    """
    _install_next(folder)
    with TemporaryDirectory(_DRAFT, ".", folder) as draft:
        for name, content in files.items():
            write_bytes(Path(draft, "file", name), content)
        try:
            Path(draft, "file").rename(folder / _NEXT)
            _install_next(folder)
        finally:
            _install_next(folder)  # after Ctrl-C too, since other programs read only the folder itself


def latest_files(folder: Path) -> Path:
    """Where the files of `replace_together` all belong together, even if it was killed."""
    return folder / _NEXT if (folder / _NEXT).is_dir() else folder


def _install_next(folder: Path) -> None:
    if not (folder / _NEXT).is_dir():
        return
    # The largest goes first, so that a full disk most likely changes nothing.
    for file in sorted((folder / _NEXT).iterdir(), key=lambda file: -file.stat().st_size):
        write_bytes(folder / file.name, file.read_bytes())
    with TemporaryDirectory(_DRAFT, ".", folder) as draft:
        (folder / _NEXT).rename(Path(draft, "file"))


def _remove_drafts(folder: Path) -> None:
    """Remove what killed writers left in a run's folder, down to its scratch/model.

    The folder's lock does not show that a writer is dead, since workers write under another process's lock.
    """
    from filelock import FileLock

    for below in ("", "*/", "*/*/"):
        # A draft has its folder `file` only once its writer holds the draft's own lock.
        for begun in list(folder.glob(f"{below}.*{_DRAFT}/file")):
            with suppress(OSError):  # which includes a lock that is held
                FileLock(begun.with_name(_WRITING)).acquire(timeout=0).lock.release()
                shutil.rmtree(begun.parent)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out, and remove the drafts that killed ones left.

    The system frees the lock when its holder dies, however it dies.
    """
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=LOCK_PATIENCE)
    except Timeout:
        raise InputError(
            f"{folder}: another process is working here; wait for it, or use another --out"
        ) from None
    with lock:
        _remove_drafts(folder)
        yield


def check_out(out: Path, *inputs: PathLike | None, suffix: str = "", folder: bool = False) -> None:
    """Refuse, before the work, an --out that could not be written or would replace one of the inputs."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if nearest == out and out.is_dir() != folder:
        raise InputError(f"{out}: exists, and is not a {'folder' if folder else 'file'}; use another --out")
    if nearest != out and not nearest.is_dir():
        raise InputError(f"{out}: {nearest} is not a folder; use another --out")
    if not os.access(nearest if nearest.is_dir() else nearest.parent, os.W_OK):
        raise InputError(f"{out}: you may not write there; use another --out")
    if out.is_file() and any(path and Path(path).is_file() and out.samefile(path) for path in inputs):
        raise InputError(f"{out}: is an input, which would be replaced; use another --out")
    if suffix and out.suffix.lower() != suffix:
        raise InputError(f"{out}: --out must end in {suffix}")


def check_replaceable(out: Path, load: Callable[[Path], object]) -> None:
    """Refuse an --out that names a file of another kind, such as a model's weights. `load` opens its own."""
    if out.is_file() and out.stat().st_size:
        try:
            load(out)
        except InputError as error:
            raise InputError(f"{error}. It would be replaced, so delete it or use another --out") from None


def codec(encoding: str) -> str:
    """The codec for an encoding that a user named. That of UTF-8 drops a byte-order mark."""
    try:
        "a".encode(encoding)  # unlike a lookup, this refuses codecs that are not for text
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}; give a name such as UTF-16 or cp1252") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


@contextmanager
def open_text(path: PathLike, encoding: str | None = None) -> Iterator[TextIO]:
    """A text file, with plain newlines. It is UTF-8, unless it is data whose `encoding` the user can name."""
    try:
        with Path(path).open(encoding=codec(encoding or UTF8)) as file:
            yield file
    except UnicodeError as error:
        raise undecodable(path, error, encoding) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def undecodable(place: object, error: UnicodeError, encoding: str | None) -> InputError:
    near = (
        f", near {error.object[max(0, error.start - 20) : error.end + 20]!r}"
        if isinstance(error, UnicodeDecodeError)
        else ""
    )
    option = ", or name its encoding with --encoding, such as UTF-16 or cp1252" if encoding else ""
    return InputError(f"{place}: not {encoding or UTF8} text{near}; save it as UTF-8{option}")


def read_text(path: PathLike, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        return file.read()


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def write_csv(path: PathLike, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    # Without the byte-order mark, Excel does not take the file for UTF-8.
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # so that no semicolon starts a cell
        for row in chain([header], rows):
            writer.writerow(
                f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row
            )


def read_json(path: PathLike, kind: str) -> dict[str, Any]:
    if Path(path).is_dir():
        raise InputError(f"{path}: is a folder; give the {kind}'s own file, such as {Path(path, kind)}.json")
    text = read_text(path)
    with error_context(path):
        return _unstamp(text, kind)


def write_json(path: PathLike, kind: str, content: Mapping[str, Any]) -> None:
    write_text(path, json_text(kind, content))


def json_text(kind: str, content: Mapping[str, Any]) -> str:
    return json.dumps(_stamp(kind, content), indent=1, allow_nan=False) + "\n"


def read_tensors(path: PathLike, kind: str, *, hint: str = "") -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """A file's tensors and header. The tensors are memory-mapped, so each is read when first used.

    `hint` is for a file that another program wrote.
    """
    with error_context(path):
        if Path(path).is_dir():
            raise InputError(f"is a folder; give the {kind}'s own file")
        if not Path(path).is_file():
            raise InputError("no such file")
        try:
            with safe_open(path, framework="pt") as stored:
                if "haltwise" not in (metadata := stored.metadata() or {}):
                    raise InputError(f"not a haltwise {kind}; {hint}" if hint else f"not a haltwise {kind}")
                header = _unstamp(metadata["haltwise"], kind) | _json_object(metadata.get(_OPTIONAL, "{}"))
                return {name: stored.get_tensor(name) for name in stored.keys()}, header  # noqa: SIM118
        except SafetensorError as error:
            if Path(path).suffix.lower() == ".json":
                raise InputError(f"a {kind} is a safetensors file, not JSON") from None
            raise InputError(f"truncated, or not a safetensors file ({error})") from None


def write_tensors(
    path: PathLike,
    kind: str,
    tensors: Mapping[str, "Tensor"],
    header: Mapping[str, Any],
    optional: Mapping[str, Any] | None = None,
) -> None:
    """Write a safetensors file. `optional` is more header, kept where a release that lacks it never looks."""
    from safetensors.torch import save_file  # imports PyTorch, which JSON files do not need

    contiguous = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    metadata = {"haltwise": json.dumps(_stamp(kind, header))}
    if optional:
        metadata[_OPTIONAL] = json.dumps(optional)
    with atomic(path) as temporary:
        save_file(contiguous, temporary, metadata=metadata)


def digest(*parts: Any) -> str:
    """A short fingerprint of bytes, contiguous arrays and JSON values."""
    sha = hashlib.sha256()
    for part in parts:
        is_buffer = isinstance(part, bytes) or hasattr(part, "__array_interface__")
        sha.update(part if is_buffer else json.dumps(part, sort_keys=True).encode())
    return sha.hexdigest()[:16]


def _stamp(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"kind": kind, "format_version": FORMAT_VERSIONS[kind], "haltwise": __version__, **content}


def _json_object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"truncated, or not JSON ({error})") from None
    return content if isinstance(content, dict) else {}


def _unstamp(text: str, kind: str) -> dict[str, Any]:
    content = _json_object(text)
    found = content.pop("kind", None)
    if found != kind:
        raise InputError(f"not a haltwise {kind}" + (f", but a {found}" if found else ""))
    version = content.pop("format_version", None)
    writer = content.pop("haltwise", None)
    if not isinstance(version, int):
        raise InputError("the format version is missing")
    if version > FORMAT_VERSIONS[kind]:
        raise InputError(
            f"format version {version}, written by haltwise {writer}, is newer than haltwise "
            f"{__version__} can read; upgrade haltwise"
        )
    return migrate(kind, content)
