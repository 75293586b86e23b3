"""A checkpoint's tokenizer.json, with its special tokens and its chat template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import tokenizers
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from haltwise.models.hub import read_object, read_tokenizer
from haltwise.utils.errors import InputError
from haltwise.utils.storage import read_text, write_text

Ids = NDArray[np.int64]

# A chat stops on these too, where the vocabulary has them: configs often name only one end token.
_ENDS_OF_TURN = ("<|im_end|>", "<|endoftext|>", "<|end_turn|>", "<|eot_id|>")


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizers.Tokenizer` with its BOS and EOS ids and its chat template."""

    backend: tokenizers.Tokenizer
    bos: int | None = None
    eos: tuple[int, ...] = ()
    chat_template: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Load a folder's tokenizer.json, and the special tokens and chat template from its other files."""
        backend = read_tokenizer(folder)
        paths = [folder / f"{name}config.json" for name in ("tokenizer_", "generation_", "")]
        files = {path: read_object(path) if path.is_file() else {} for path in paths}
        template = files[paths[0]].get("chat_template")
        if (folder / "chat_template.jinja").is_file():
            template = read_text(folder / "chat_template.jinja")
        elif isinstance(template, list):
            defaults = [each for each in template if isinstance(each, dict) and each.get("name") == "default"]
            template = defaults[0].get("template") if defaults else None
        bos, eos = (_ids_of(kind, backend, files) for kind in ("bos", "eos"))
        return cls(backend, bos[0] if bos else None, eos, template)

    def save(self, folder: Path) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": self.chat_template}
        write_text(folder / "tokenizer.json", self.backend.to_str())
        write_text(folder / "tokenizer_config.json", json.dumps(settings | self._bos_eos, indent=1) + "\n")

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

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Return whether the text's length alone proves that it has more tokens than this."""
        return len(text) > tokens * self._longest_token

    def encode(self, texts: Sequence[str], *, special: bool = True) -> list[Ids]:
        """Tokenise texts. As in lm-eval, no special tokens are added to one that starts with its own BOS."""
        start = self._token_text(self.prefix)
        adding = special and not (start and any(text.startswith(start) for text in texts))
        if special and not adding and len(texts) > 1:
            return [self.encode([text])[0] for text in texts]
        try:
            encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=adding)
        except TypeError:
            raise InputError("the text is not valid Unicode; remove its unpaired surrogates") from None
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        """Format a chat as the prompt for the assistant's next turn."""
        if not self.chat_template:
            raise InputError("this checkpoint has no chat template; give it a plain prompt")
        defaults = {"add_generation_prompt": True} | {key: name or "" for key, name in self._bos_eos.items()}
        try:
            return self._template.render({**defaults, **options}, messages=messages)
        except (TemplateError, ArithmeticError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"the checkpoint's chat template failed: {error}") from None

    @cached_property
    def _template(self) -> Template:
        """The chat template, with the helpers that transformers offers. It is untrusted, so sandboxed."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        helpers = {"raise_exception": _fail, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.chat_template or "", helpers)

    @property
    def _bos_eos(self) -> dict[str, str | None]:
        return {"bos_token": self._token_text(self.bos), "eos_token": self._token_text(*self.eos[:1])}

    def _token_text(self, token: int | None = None) -> str | None:
        return None if token is None else self.backend.id_to_token(token)


def _fail(message: str) -> NoReturn:
    raise TemplateError(message)


def _ids_of(kind: str, backend: tokenizers.Tokenizer, files: dict[Path, dict[str, Any]]) -> tuple[int, ...]:
    """Return all the ids that the files give for "bos" or "eos", by name or by number."""
    found = []
    for path, content in files.items():
        name = content.get(f"{kind}_token")
        name = name.get("content") if isinstance(name, dict) else name
        given = backend.token_to_id(name) if isinstance(name, str) else content.get(f"{kind}_token_id")
        for token in given if isinstance(given, list) else [] if given is None else [given]:
            if not isinstance(token, int) or not 0 <= token < 2**32 or backend.id_to_token(token) is None:
                raise InputError(f"{path}: {kind}_token_id {token!r} is not a token of tokenizer.json")
            found.append(token)
    return tuple(dict.fromkeys(found))
