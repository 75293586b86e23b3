"""The two ways to open a folder's tokenizer: as its tokenizer.json says, or as transformers builds it.

transformers applies settings from other files on top of tokenizer.json, so it opens other people's
tokenizers. haltwise saves the result as one complete tokenizer.json, which `tokenizers` alone reads again.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from numpy.typing import NDArray

from haltwise.models.hub import TOKENIZER, VOCABULARY_FILES, read_optional
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, read_text

SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
SETTINGS_FILES = (SETTINGS, SPECIAL_TOKENS, "added_tokens.json")
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
PLAIN_CLASS = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is, in transformers 4 and 5


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """A folder's tokenizer.json, exactly as it is."""
    path = folder / TOKENIZER
    if not path.is_file():
        raise InputError(f"{path}: no such file; transformers' tokenizer.save_pretrained writes one")
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path}: truncated, or not a tokenizer ({error})") from None


def is_bare(folder: Path) -> bool:
    """Whether tokenizer.json is all that a folder says of its tokenizer, so that nothing is left to apply."""
    others = (*SETTINGS_FILES, TEMPLATE, NAMED_TEMPLATES)
    has_others = any(any(folder.glob(pattern)) for pattern in others)
    return (folder / TOKENIZER).is_file() and not has_others and not _named_class(folder)


def open_with_transformers(folder: Path, algorithm: str | None = None) -> Any:
    """transformers' tokenizer for a folder. No code in the folder is run, and nothing is downloaded.

    Where the files name no class, transformers takes the model type's, which keeps little of tokenizer.json
    but its vocabulary. That is right only for a file of the family's usual `algorithm`, such as "WordPiece".
    Any other file is taken as it is.
    """
    for name in SETTINGS_FILES:
        read_optional(folder / name)  # names a damaged file, which transformers does not
    has_json = (folder / TOKENIZER).is_file()
    if not has_json and not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        read_tokenizer(folder)  # refuses, where transformers would make up an empty vocabulary
    try:
        opened = _open(folder, algorithm, has_json)
    except InputError:
        raise
    except Exception as error:  # each class of tokenizer fails in its own way
        if has_json:
            read_tokenizer(folder)
        raise InputError(
            f"{folder}: transformers cannot open this tokenizer ({' '.join(str(error).split()):.300}); "
            "install any package that it names, or save the tokenizer again with save_pretrained"
        ) from None
    _check_supported(opened, folder, has_json)
    return opened


class TokenLimit:
    """The token ids that a model has embeddings for.

    A tokenizer often has a few added tokens beyond them, such as one for padding. Those do no harm until a
    text holds one.
    """

    def __init__(self, backend: tokenizers.Tokenizer, embeddings: int, folder: Path) -> None:
        self.embeddings = embeddings
        self._beyond = {number: name for name, number in backend.get_vocab().items() if number >= embeddings}
        ordinary = self._beyond.keys() - backend.get_added_tokens_decoder().keys()
        if ordinary:
            raise InputError(
                f"{folder}: the tokenizer has the token id {max(ordinary)}, but config.json has a vocabulary "
                f"of {embeddings}; it belongs to another model"
            )

    def check(self, texts: Iterable[NDArray]) -> None:
        """Refuse the ids of texts if any has no embedding."""
        for ids in texts if self._beyond else ():
            if ids.max(initial=0) >= self.embeddings:
                raise InputError(
                    f"a text holds the token {self._beyond[int(ids.max())]!r}, which the model has no "
                    "embedding for; remove it from the text, or resize the model's embeddings"
                )


def _open(folder: Path, algorithm: str | None, has_json: bool) -> Any:
    import transformers  # slow to import, and haltwise's own tokenizers do not need it

    safely: Json = {"trust_remote_code": False, "local_files_only": True}
    settings = read_optional(folder / SETTINGS)
    named = _named_class(folder)
    is_known = named and any(hasattr(transformers, name) for name in (named, named.removesuffix("Fast")))
    if not is_known and _names_own_code(settings):
        raise InputError(
            f"{folder / SETTINGS}: the tokenizer {named or 'in auto_map'} is the checkpoint's own code, "
            f"which is never run. If {TOKENIZER} does the same, remove auto_map from a copy of this file"
        )
    if has_json and not is_known and (named or not _has_algorithm(folder, algorithm)):
        # Where no class says otherwise, the token types are those of tokenizer.json.
        inputs = settings.get("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
        plain = getattr(transformers, PLAIN_CLASS)
        return plain.from_pretrained(folder, model_input_names=inputs, **safely)
    # With a config in hand, transformers does not read config.json, whose model type it may not know.
    kind = read_optional(folder / "config.json").get("model_type")
    is_its_own = kind in transformers.CONFIG_MAPPING
    config = transformers.AutoConfig.for_model(str(kind)) if is_its_own else transformers.PretrainedConfig()
    config.tokenizer_class = named
    return transformers.AutoTokenizer.from_pretrained(folder, config=config, **safely)


def _check_supported(opened: Any, folder: Path, has_json: bool) -> None:
    name = type(opened).__name__
    if not isinstance(getattr(opened, "backend_tokenizer", None), tokenizers.Tokenizer):
        raise InputError(
            f"{folder}: {name} is a slow tokenizer, which cannot be saved or exported as a {TOKENIZER}; "
            "use a checkpoint that has a fast one"
        )
    needed = [] if has_json else [file for file in opened.vocab_files_names.values() if file != TOKENIZER]
    for file in needed:
        if not (folder / file).is_file():
            raise InputError(f"{folder / file}: no such file; {name} needs it, or a {TOKENIZER}")
    if opened.split_special_tokens:
        raise InputError(
            f"{folder / SETTINGS}: split_special_tokens is not implemented, because a {TOKENIZER} cannot "
            "hold it; if no text holds a special token, remove it from a copy of this file"
        )


def _named_class(folder: Path) -> str | None:
    names = (read_optional(folder / file).get("tokenizer_class") for file in (SETTINGS, "config.json"))
    return next((str(name) for name in names if name), None)


def _names_own_code(settings: Json) -> bool:
    classes = settings.get("auto_map")
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _has_algorithm(folder: Path, algorithm: str | None) -> bool:
    return algorithm is not None and type(read_tokenizer(folder).model).__name__ == algorithm
