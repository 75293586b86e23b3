"""A checkpoint's tokenizer.json, with its special tokens and its chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from haltwise.models.hub import read_object, read_tokenizer
from haltwise.models.lm import chat
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import read_text, write_text

Ids = NDArray[np.int64]

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# A chat stops on these too, where the vocabulary has them: configs often name only one end token.
_ENDS_OF_TURN = ("<|im_end|>", "<|endoftext|>", "<|end_turn|>", "<|eot_id|>")


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizers.Tokenizer` with its BOS and EOS ids and its chat template."""

    backend: tokenizers.Tokenizer
    bos: int | None = None
    eos: tuple[int, ...] = ()
    chat_template: str | None = field(default=None, repr=False)
    tool_template: str | None = field(default=None, repr=False)  # replaces it in a chat that has tools
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # by name, such as pad_token

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Load a folder's tokenizer.json, and the special tokens and chat template from its other files."""
        backend = read_tokenizer(folder)
        paths = [folder / f"{name}config.json" for name in ("tokenizer_", "generation_", "")]
        files = {path: read_object(path) if path.is_file() else {} for path in paths}
        settings = files[paths[0]]
        older = read_object(file) if (file := folder / "special_tokens_map.json").is_file() else {}
        # transformers reads that older file only where the newer one has no list of added tokens.
        settings |= {} if "added_tokens_decoder" in settings else older
        extra = each if isinstance(each := settings.get("extra_special_tokens"), dict) else {}
        names = {
            key: _token_name(value) for key, value in (settings | extra).items() if key.endswith("_token")
        }
        bos, eos = (_ids_of(kind, backend, files) for kind in ("bos", "eos"))
        templates = _templates(folder, settings.get("chat_template"))
        special = {key: name for key, name in names.items() if name is not None}
        return cls(
            backend, next(iter(bos), None), eos, templates.get("default"), templates.get("tool_use"), special
        )

    def save(self, folder: Path) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": self.chat_template}
        write_text(folder / "tokenizer.json", self.backend.to_str())
        write_text(
            folder / "tokenizer_config.json",
            json.dumps(settings | self._bos_eos | dict(self.special_tokens), indent=1) + "\n",
        )

    @property
    def prefix(self) -> int | None:
        """The token that stands for an empty prompt."""
        return self.bos if self.bos is not None else next(iter(self.eos), None)

    @property
    def chat_eos(self) -> tuple[int, ...]:
        ends = (self.backend.token_to_id(name) for name in _ENDS_OF_TURN)
        return (*self.eos, *(token for token in ends if token is not None))

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary))

    @cached_property
    def _appended(self) -> int:
        """How many special tokens the tokenizer puts after a text."""
        is_special = self.backend.encode("a").special_tokens_mask
        return is_special[::-1].index(0) if 0 in is_special else 0

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Return whether the text's length alone proves that it has more tokens than this."""
        return len(text) > tokens * self._longest_token

    def encode(self, texts: Sequence[str], *, special: bool = True) -> list[Ids]:
        """Tokenise texts that the model will continue, so no end token is appended.

        As in lm-eval, no special tokens are added to a text that starts with its own BOS.
        """
        start = self._token_text(self.prefix)
        adding = special and not (start and any(text.startswith(start) for text in texts))
        if special and not adding and len(texts) > 1:
            return [self.encode([text])[0] for text in texts]
        try:
            encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=adding)
        except TypeError:
            raise InputError("the text is not valid Unicode; remove its unpaired surrogates") from None
        end = -self._appended if adding and self._appended else None
        return [np.array(encoding.ids[:end], np.int64) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def render_chat(
        self, messages: chat.Messages, options: Mapping[str, Any], warn: Callable[[str], object] = log.warning
    ) -> str:
        """Format a chat as the prompt for the assistant's next turn."""
        if not (template := (options.get("tools") and self.tool_template) or self.chat_template):
            raise InputError("this checkpoint has no chat template; give it a plain prompt")
        return chat.render(template, messages, self.special_tokens, options, warn)

    @property
    def _bos_eos(self) -> dict[str, str | None]:
        return {"bos_token": self._token_text(self.bos), "eos_token": self._token_text(*self.eos[:1])}

    def _token_text(self, token: int | None = None) -> str | None:
        return None if token is None else self.backend.id_to_token(token)


def _token_name(stored: Any) -> str | None:
    name = stored.get("content") if isinstance(stored, dict) else stored
    return name if isinstance(name, str) else None


def _templates(folder: Path, stored: Any) -> dict[Any, Any]:
    """The chat templates by name. Files take the place of those in tokenizer_config.json."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE}
    if found := {name: read_text(path) for name, path in files.items() if path.is_file()}:
        return found
    if isinstance(stored, list):
        return {each.get("name"): each.get("template") for each in stored if isinstance(each, dict)}
    return {"default": stored}


def _ids_of(kind: str, backend: tokenizers.Tokenizer, files: dict[Path, dict[str, Any]]) -> tuple[int, ...]:
    """Return all the ids that the files give for "bos" or "eos", by name or by number."""
    found = []
    for path, content in files.items():
        name = _token_name(content.get(f"{kind}_token"))
        given = backend.token_to_id(name) if isinstance(name, str) else content.get(f"{kind}_token_id")
        for token in given if isinstance(given, list) else [] if given is None else [given]:
            if not isinstance(token, int) or not 0 <= token < 2**32 or backend.id_to_token(token) is None:
                raise InputError(f"{path}: {kind}_token_id {token!r} is not a token of tokenizer.json")
            found.append(token)
    return tuple(dict.fromkeys(found))
