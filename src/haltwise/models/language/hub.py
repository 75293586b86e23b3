"""Find a checkpoint: a folder, or a name on the Hugging Face hub."""

import re
from pathlib import Path

from haltwise.errors import InputError
from haltwise.models.language.checkpoint import PROVENANCE, build
from haltwise.models.language.weights import INDEX
from haltwise.storage import PathLike

# No code and no pickles.
FILES = [
    *("config.json", "generation_config.json", PROVENANCE, "model*.safetensors", INDEX),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
]


def locate(source: PathLike, revision: str | None = None) -> Path:
    """The checkpoint's folder. A hub name is downloaded to the hub's cache, unless it is there already."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise InputError(f"{source} is a folder, and only a hub name has a revision; leave it out")
        return path
    if path.exists():
        raise InputError(f"{source} is a file; give the checkpoint's folder")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or path.parent.is_dir():
        raise InputError(f"{source}: no such folder. A hub name looks like ByteDance/Ouro-1.4B")
    return _download(source, revision)


def _download(name: str, revision: str | None) -> Path:
    import huggingface_hub as hub  # slow to import, and a folder does not need it
    from huggingface_hub import errors

    try:
        # The config comes first, so that a model which cannot be run is refused before its weights come.
        build(Path(hub.hf_hub_download(name, "config.json", revision=revision)))
        return Path(
            hub.snapshot_download(name, revision=revision, allow_patterns=FILES, ignore_patterns="*/*")
        )
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r} on the hub; give a branch, a tag or a commit"
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on the hub, then log in with `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the hub; check the spelling, or log in if it is private"
    except errors.RemoteEntryNotFoundError:
        problem = "has no config.json on the hub; check the name and the revision"
    except (errors.LocalEntryNotFoundError, errors.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"is neither a folder nor in the hub's cache{f' at {revision!r}' if revision else ''}, and "
            f"the hub could not be reached or refused it ({cause}); check the name and the connection. "
            "Files already downloaded are kept"
        )
    raise InputError(f"{name} {problem}")
