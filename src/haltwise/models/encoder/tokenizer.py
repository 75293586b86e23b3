"""An encoder's tokenizer, which takes texts or pairs of texts and truncates them to the model's length."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from haltwise.models.encoder.config import ENCODER_FAMILIES, is_built_in
from haltwise.models.encoder.exits import Tokens
from haltwise.models.encoder.truncation import Text, Truncation
from haltwise.models.fingerprints import tokenizer_fingerprint
from haltwise.models.hub import read_optional
from haltwise.models.tokenizer_files import (
    SETTINGS,
    TokenLimit,
    is_bare,
    open_with_transformers,
    read_tokenizer,
)
from haltwise.utils.errors import InputError

EXITS = "exits.safetensors"
_OWN_FILES = (EXITS, "export.json")  # either marks a folder that haltwise wrote


class EncoderTokenizer:
    """A folder's tokenizer: as it was trained if haltwise saved it, and otherwise as transformers opens it.

    `embeddings` is the size of the model's vocabulary. `backend` itself neither pads nor truncates.
    """

    def __init__(self, folder: Path, longest: int, embeddings: int | None = None) -> None:
        if any((folder / name).is_file() for name in _OWN_FILES) or is_bare(folder):
            self.backend = read_tokenizer(folder)
            side = (self.backend.truncation or {}).get("direction", "right")
            own = read_optional(folder / SETTINGS).get("model_max_length")
            _switch_off_batching(self.backend)
        else:
            opened = open_with_transformers(folder, _usual_algorithm(folder))
            self.backend = opened.backend_tokenizer
            side = opened.truncation_side
            own = opened.model_max_length
            _switch_off_batching(self.backend)
            if "token_type_ids" not in opened.model_input_names:
                _give_one_token_type(self.backend)
        self.longest = int(min(longest, own)) if isinstance(own, int | float) and own > 0 else longest
        least = self.backend.num_special_tokens_to_add(is_pair=True) + 2
        if self.longest < least:
            raise InputError(f"a text must be allowed at least {least} tokens, not {self.longest}")
        self._truncation = Truncation(self.backend, self.longest, side)
        self._limit = TokenLimit(self.backend, embeddings, folder) if embeddings else None
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = np.array([number for number, token in added.items() if token.special], np.int32)

    def encode(self, texts: Sequence[Text]) -> tuple[list[Tokens], int]:
        """Each text's tokens, and the number of texts that were truncated."""
        try:
            tokens, truncated = self._truncation.encode(texts)
        except (TypeError, UnicodeEncodeError):
            raise InputError("a text is not valid Unicode; remove its unpaired surrogates") from None
        if not all(map(len, tokens)):
            raise InputError("a text gives no tokens, because the tokenizer adds no special ones; remove it")
        if self._limit:
            self._limit.check(each[:, 0] for each in tokens)
        return tokens, truncated

    def with_places(self, text: str) -> Any:
        """One text's encoding, with each token's place in it. It is truncated as `encode` truncates."""
        return self._placing.encode(text)

    @cached_property
    def _placing(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.to_json())

    def fingerprint(self) -> str:
        return tokenizer_fingerprint(self.backend, self.longest, self._truncation.side)

    def to_json(self) -> str:
        """A tokenizer.json that gives these tokens by itself, truncation included."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        copy.enable_truncation(self.longest, direction=self._truncation.side)
        return str(copy.to_str())

    def with_padding(self) -> str:
        """A tokenizer.json that also pads each batch on the right. Under a mask, any token will do.

        It lacks the added tokens that have no embedding, so that no text can index beyond a graph's weights.
        """
        stored = json.loads(self.to_json())
        if self._limit:
            added = stored["added_tokens"]
            stored["added_tokens"] = [token for token in added if token["id"] < self._limit.embeddings]
        copy = tokenizers.Tokenizer.from_str(json.dumps(stored))
        token = next(
            filter(lambda each: copy.token_to_id(each) is not None, ("[PAD]", "<pad>")),
            str(copy.id_to_token(0)),
        )
        copy.enable_padding(pad_id=copy.token_to_id(token), pad_token=token)
        return str(copy.to_str())


def _usual_algorithm(folder: Path) -> str | None:
    config = read_optional(folder / "config.json")
    return ENCODER_FAMILIES[config["model_type"]].algorithm if is_built_in(config) else None


def _switch_off_batching(backend: tokenizers.Tokenizer) -> None:
    """Some files switch on padding and truncation of their own."""
    backend.no_padding()
    backend.no_truncation()


def _give_one_token_type(backend: tokenizers.Tokenizer) -> None:
    """Make every token's type 0, as a model takes it when it is given none, and keep the special tokens."""
    text = f"a {backend.id_to_token(0)}"  # gives a token, even where unknown letters are dropped
    single = backend.encode(text)
    pair = backend.encode(text, text)
    if any(single.type_ids) or any(pair.type_ids):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=_template(single),
            pair=_template(pair),
            special_tokens=list(_special_tokens(single) | _special_tokens(pair)),
        )


def _template(encoding: Any) -> list[str]:
    """The special tokens that were added to an encoding, with $A and $B in place of its texts."""
    template = []
    for text, run in groupby(zip(encoding.sequence_ids, encoding.tokens, strict=True), itemgetter(0)):
        template += [token for _, token in run] if text is None else [("$A", "$B")[text]]
    return template


def _special_tokens(encoding: Any) -> set[tuple[str, int]]:
    each = zip(encoding.sequence_ids, encoding.tokens, encoding.ids, strict=True)
    return {(token, number) for text, token, number in each if text is None}
