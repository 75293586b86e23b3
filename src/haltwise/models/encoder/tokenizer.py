"""An encoder's tokenizer, which takes texts or pairs of texts and truncates them to the model's length."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer

from haltwise.models.encoder.network import Tokens
from haltwise.models.hub import read_object, read_tokenizer
from haltwise.utils.errors import InputError

Text = str | tuple[str, str]

MOST_CHARACTERS_PER_TOKEN = 100  # of a text; the rest of a huge one is cut before it is tokenised
CHUNK = 4096  # texts that are tokenised at once


class EncoderTokenizer:
    """A folder's tokenizer.json or, for an older BERT, its vocab.txt."""

    def __init__(self, folder: Path, longest: int) -> None:
        file = folder / "tokenizer_config.json"
        settings = read_object(file) if file.is_file() else {}
        if (folder / "tokenizer.json").is_file() or not (folder / "vocab.txt").is_file():
            self.backend = read_tokenizer(folder)
        else:
            self.backend = _word_piece(folder / "vocab.txt", settings)
        own = settings.get("model_max_length")
        self.longest = int(min(longest, own)) if isinstance(own, int | float) and own > 0 else longest
        if self.longest < (least := self.backend.num_special_tokens_to_add(is_pair=True) + 2):
            raise InputError(f"a text must be allowed at least {least} tokens, not {self.longest}")
        self.backend.no_padding()  # some files switch on padding and truncation of their own
        is_left = "left" in (
            settings.get("truncation_side"),
            (self.backend.truncation or {}).get("direction"),
        )
        side = "left" if is_left and settings.get("truncation_side") != "right" else "right"
        self.backend.enable_truncation(self.longest, direction=side)
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = np.array([number for number, token in added.items() if token.special], np.int32)

    def encode(self, texts: Sequence[Text]) -> tuple[list[Tokens], int]:
        """Each text's tokens, and the number of texts that were truncated."""
        most, tokens, truncated = MOST_CHARACTERS_PER_TOKEN * self.longest, [], 0
        cut = [text[:most] if isinstance(text, str) else (text[0][:most], text[1][:most]) for text in texts]
        for first in range(0, len(cut), CHUNK):
            try:
                encodings = self.backend.encode_batch_fast(cut[first : first + CHUNK])
            except TypeError:
                raise InputError("a text is not valid Unicode; remove its unpaired surrogates") from None
            tokens += [np.array([each.ids, each.type_ids], np.int32).T for each in encodings]
            truncated += sum(bool(each.overflowing) for each in encodings)
        if not all(map(len, tokens)):
            raise InputError("a text gives no tokens, because the tokenizer adds no special ones; remove it")
        return tokens, truncated

    def with_padding(self) -> str:
        """A tokenizer.json that also pads each batch on the right. Under a mask, any token will do."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        token = next(
            filter(lambda each: copy.token_to_id(each) is not None, ("[PAD]", "<pad>")),
            str(copy.id_to_token(0)),
        )
        copy.enable_padding(pad_id=copy.token_to_id(token), pad_token=token)
        return str(copy.to_str())


def _word_piece(vocabulary: Path, settings: dict) -> tokenizers.Tokenizer:
    try:
        made = BertWordPieceTokenizer(
            str(vocabulary),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{vocabulary}: is not a WordPiece vocabulary ({error})") from None
    if (file := vocabulary.with_name("added_tokens.json")).is_file():
        added = read_object(file)
        made.add_tokens(sorted(added, key=lambda token: str(added[token]).zfill(10)))
        if any(made.token_to_id(token) != number for token, number in added.items()):
            raise InputError(
                f"{file}: its ids do not follow those of vocab.txt; save a tokenizer.json instead"
            )
    return tokenizers.Tokenizer.from_str(made.to_str())
