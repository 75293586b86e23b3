"""Checkpoints in Hugging Face's format: finding and downloading one, and reading its files.

Only data is fetched and read. An option that could change the arithmetic is either implemented or refused.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import Field

from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError
from haltwise.utils.storage import PathLike, read_text

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX)
TOKENIZER = "tokenizer.json"
# What transformers builds a tokenizer from where there is no tokenizer.json.
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "*.model", "tekken.json")
RUNS = "runs"  # the folder that commands write to by default
MAX_LOOPS = 1024
Count = Annotated[int, Field(ge=1, le=MAX_LOOPS)]  # of layers or loops

# Bookkeeping, training settings and decoding defaults, which no forward pass reads.
_IGNORED_KEYS = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout|(torch_)?dtype|architectures|auto_map|model_type|use_cache"
    r"|initializer_range|pretraining_tp|is_llama_config|transformers\.js_config|unsloth_.*"
    r"|output_(attentions|hidden_states|past|scores|logits)"
    r"|return_dict.*|id2label|label2id|gradient_checkpointing|tokenizer_class|do_sample|temperature"
    r"|top_[kp]|max_(sequence_)?length"
)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".py", ".json", ".toml", ".yaml", ".safetensors", ".onnx", ".bin", ".pt")


def read_object(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files, which must hold an object."""
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: truncated, or not JSON ({error})") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    """`read_object` for a file that a checkpoint need not have."""
    return read_object(path) if path.is_file() else {}


class Config(Settings):
    """The base of the families' configs. A `Literal` field lists the values that are implemented."""

    ignored_keys: ClassVar[tuple[str, ...]] = ()  # the family's own keys that no forward pass reads

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        values = {}
        for key, value in cls.standardise(stored).items():
            field = cls.model_fields.get(key)
            if value is None or (field is None and (key in cls.ignored_keys or _IGNORED_KEYS.fullmatch(key))):
                continue
            if field is None:
                raise InputError(
                    f"the option {key} = {value!r:.80} is not implemented; if it does not change the "
                    "model's arithmetic, remove it from a copy of the checkpoint"
                )
            if get_origin(field.annotation) is Literal and value not in get_args(field.annotation):
                raise InputError(f"{key} = {value!r:.80} is not implemented, only {field.default!r}")
            values[key] = value
        return cls.parse(values)

    @classmethod
    def standardise(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the stored options under the names and in the form of this class's fields."""
        return stored


def model_folder(source: PathLike) -> Path:
    """The folder that a source names, where a run's folder stands for its model."""
    path = Path(source).expanduser()
    return path / "model" if (path / "run.json").is_file() else path


def locate_config(source: PathLike, revision: str | None) -> Path:
    """Return a checkpoint's config.json. Of a hub name, nothing else is downloaded."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise InputError(f"{source} is a folder, and only a hub name has a revision; leave it out")
        return path / "config.json"
    if path.exists():
        raise InputError(f"{source} is a file; give the checkpoint's folder")
    source = _hub_name(source, revision)
    with _hub(source, revision) as hub:
        return Path(hub.hf_hub_download(source, "config.json", revision=revision))


def locate(
    source: PathLike, revision: str | None, files: Sequence[str], check: Callable[[Path], object]
) -> Path:
    """Return a checkpoint's folder. Of a hub name, `files` are downloaded once `check` accepts its config."""
    config = locate_config(source, revision)
    if Path(source).expanduser().is_dir():
        return config.parent
    check(config)
    name = str(source)
    with _hub(name, revision) as hub:

        class Hidden(hub.utils.tqdm):  # type: ignore[name-defined]
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})

        bar = {"tqdm_class": Hidden} if _is_whole(config.parent) else {}  # it is cached
        download = partial(hub.snapshot_download, name, revision=revision, ignore_patterns="model*/*", **bar)
        folder = Path(download(allow_patterns=files))
        if not (folder / TOKENIZER).is_file():
            download(allow_patterns=VOCABULARY_FILES)
        if not _is_whole(folder):
            # Without a connection, the client returns whatever is cached. This raises in that case.
            hub.list_repo_files(name, revision=revision)
    return folder


def _hub_name(source: PathLike, revision: str | None) -> str:
    """A source that is no folder, unless it looks like a mistyped path, which the hub should not be told."""
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or source.endswith(_FILE_SUFFIXES):
        raise InputError(f"{source}: no such folder. A hub name looks like ByteDance/Ouro-1.4B")
    first = source.partition("/")[0]
    if first == RUNS:
        raise InputError(f"{source}: no such folder; check the spelling and the working directory")
    if Path(first).is_dir() and revision is None and not _is_cached(source):
        raise InputError(
            f"{source}: no such folder in {Path(first).resolve()}. If you mean the hub's model of that name, "
            f"give the revision main, or first run: hf download {source} config.json"
        )
    return source


def _is_cached(name: str) -> bool:
    with _hub(name, None) as hub:
        return isinstance(hub.try_to_load_from_cache(name, "config.json"), str)


def _is_whole(folder: Path) -> bool:
    """Whether a folder has all its weights, and a tokenizer."""
    has_tokenizer = any(any(folder.glob(pattern)) for pattern in (TOKENIZER, *VOCABULARY_FILES))
    has_weights = (folder / WEIGHTS).is_file() or (folder / INDEX).is_file()
    return has_tokenizer and has_weights and all(file.is_file() for file in weight_files(folder))


@contextmanager
def _hub(name: str, revision: str | None) -> Iterator[Any]:
    """The hub's client, with its errors reworded."""
    import huggingface_hub  # slow to import, and a folder does not need it
    from huggingface_hub import errors

    try:
        yield huggingface_hub
        return
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r} on the hub; give a branch, a tag or a commit"
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on the hub, then log in with `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the hub; check the spelling, or log in if it is private"
    except InputError:
        raise
    # The HTTP library's errors come through, as do Xet's, and their classes vary with the client's version.
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        at = f" at {revision!r}" if revision else ""
        problem = (
            f"is not a folder, the hub's cache lacks some or all of its files{at}, and "
            f"the hub could not be reached or refused it ({cause}); check the name and the connection. "
            "Files already downloaded are kept. Behind a proxy, HF_HUB_DISABLE_XET=1 may help"
        )
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            problem = "has no config.json on the hub; check the name and the revision"
    raise InputError(f"{name} {problem}")


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder}: has neither {WEIGHTS} nor {INDEX}. Pickled weights (.bin, .pt) can run code, so "
            "they are never loaded; convert them to safetensors"
        )
    shards = read_object(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{folder / INDEX}: has no weight_map; download or copy it again")
    names = sorted({str(name) for name in shards.values()})
    for name in names:
        # Only the name is checked, since the hub's cache holds symlinks. Windows paths split at / and \.
        if PureWindowsPath(name).name != name or name == "..":
            raise InputError(
                f"{folder / INDEX}: {name!r} points outside the folder; shards must lie beside it"
            )
    return [folder / name for name in names]
