"""A language model's tokenizer, with its start and end tokens and its chat templates."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from haltwise.models.hub import TOKENIZER, read_optional
from haltwise.models.lm.chat import Chat, Messages
from haltwise.models.tokenizer_files import (
    NAMED_TEMPLATES,
    PLAIN_CLASS,
    SETTINGS,
    SPECIAL_TOKENS,
    TEMPLATE,
    TokenLimit,
    is_bare,
    open_with_transformers,
    read_tokenizer,
)
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import Json, read_text, write_text

Ids = NDArray[np.int64]

PROVENANCE = "provenance.json"  # only in checkpoints that haltwise wrote
LENSES = "lenses.safetensors"  # beside a Llama's own weights, after `finetune --heads-only`
_SAVED_BY = "saved_by_haltwise"  # the key that marks a saved tokenizer's settings, which may have no model
# A chat stops on these too, where the vocabulary has them: configs often name only one end token.
_ENDS_OF_TURN = ("<|im_end|>", "<|endoftext|>", "<|end_turn|>", "<|eot_id|>")


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizers.Tokenizer` with its BOS and EOS ids and its chat template."""

    backend: tokenizers.Tokenizer
    bos: int | None = None
    eos: tuple[int, ...] = ()
    chat: Chat = field(default_factory=Chat)
    limit: TokenLimit | None = None

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()

    @classmethod
    def load(cls, folder: Path, embeddings: int | None = None) -> Self:
        """Load a folder's tokenizer: as it was trained if haltwise saved it, and otherwise by transformers.

        `embeddings` is the size of the model's vocabulary.
        """
        if _is_saved(folder) or is_bare(folder):
            backend = read_tokenizer(folder)
            chat = _saved_chat(folder)
        else:
            opened = open_with_transformers(folder)
            backend = opened.backend_tokenizer
            chat = Chat(_by_name(opened.chat_template), _special_tokens(opened.special_tokens_map))
        limit = TokenLimit(backend, embeddings, folder) if embeddings else None
        starts = _ids_of("bos", backend, chat, folder)
        ends = _ids_of("eos", backend, chat, folder)
        if embeddings:
            starts = [token for token in starts if token < embeddings]
            ends = [token for token in ends if token < embeddings]
        return cls(backend, next(iter(starts), None), tuple(ends), chat, limit)

    def save(self, folder: Path) -> None:
        """Write files that give the same tokens and prompts, both here and in transformers."""
        named = [{"name": name, "template": text} for name, text in self.chat.templates.items()]
        settings = {
            _SAVED_BY: True,
            "tokenizer_class": PLAIN_CLASS,
            "model_input_names": ["input_ids", "attention_mask"],
            "chat_template": named if self.chat.templates.keys() - {"default"} else self.chat_template,
            **self._bos_eos,
            **self.chat.special_tokens,
        }
        write_text(folder / TOKENIZER, self.backend.to_str())
        write_text(folder / SETTINGS, json.dumps(settings, indent=1) + "\n")

    @property
    def chat_template(self) -> str | None:
        return self.chat.templates.get("default")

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
        ids = [np.array(encoding.ids[:end], np.int64) for encoding in encodings]
        if self.limit:
            self.limit.check(ids)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def render_chat(
        self, messages: Messages, options: Mapping[str, Any], warn: Callable[[str], object] = log.warning
    ) -> str:
        """Format a chat as the prompt for the assistant's next turn."""
        return self.chat.render(messages, options, warn)

    @property
    def _bos_eos(self) -> dict[str, str | None]:
        return {"bos_token": self._token_text(self.bos), "eos_token": self._token_text(*self.eos[:1])}

    def _token_text(self, token: int | None = None) -> str | None:
        return None if token is None else self.backend.id_to_token(token)


def _is_saved(folder: Path) -> bool:
    is_in_a_model = (folder / PROVENANCE).is_file() or (folder / LENSES).is_file()
    return is_in_a_model or _SAVED_BY in read_optional(folder / SETTINGS)


def _saved_chat(folder: Path) -> Chat:
    """The templates and special tokens of a saved model. Lenses may lie beside their source's own files."""
    settings = read_optional(folder / SETTINGS)
    if "added_tokens_decoder" not in settings:
        settings |= read_optional(folder / SPECIAL_TOKENS)
    templates = {file.stem: read_text(file) for file in folder.glob(NAMED_TEMPLATES)}
    if (folder / TEMPLATE).is_file():
        templates["default"] = read_text(folder / TEMPLATE)
    return Chat(templates or _by_name(settings.get("chat_template")), _special_tokens(settings))


def _special_tokens(settings: Json) -> dict[str, str]:
    texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in settings.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def _ids_of(kind: str, backend: tokenizers.Tokenizer, chat: Chat, folder: Path) -> list[int]:
    """All the ids for "bos" or "eos": the tokenizer's own, and those that the model's configs give."""
    name = chat.special_tokens.get(f"{kind}_token")
    own = None if name is None else backend.token_to_id(name)
    found = [] if own is None else [own]
    for path in (folder / "generation_config.json", folder / "config.json"):
        given = read_optional(path).get(f"{kind}_token_id")
        for token in given if isinstance(given, list) else [] if given is None else [given]:
            if not isinstance(token, int) or not 0 <= token < 2**32 or backend.id_to_token(token) is None:
                raise InputError(f"{path}: {kind}_token_id {token!r} is not a token of the tokenizer")
            found.append(token)
    return list(dict.fromkeys(found))
