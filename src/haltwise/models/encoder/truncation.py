"""Truncation of texts and pairs in bounded memory, with the result of transformers' `truncation=True`.

`tokenizers` tokenises all of a text before it truncates, and keeps what overflows: for a pair, every
combination of the two texts' pieces. Here only a window at the kept end of a text is tokenised.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers

from haltwise.models.encoder.exits import Tokens

Text = str | tuple[str, str]

CHUNK = 512  # rows that are tokenised at once
MARGIN = 128  # tokens between those that are kept and a window's edge, where a word may be cut in two
CHARACTERS_PER_TOKEN = 8  # for the first window, which grows if it has too few tokens
WIDEST = 2**20  # characters in a window
PIECE = 2**15  # characters that are tokenised at once to count a text's tokens


@dataclass(frozen=True)
class Truncation:
    """Cuts a text, or the longer text of a pair first, on one side."""

    backend: tokenizers.Tokenizer  # with no truncation of its own
    longest: int
    side: str

    def encode(self, texts: Sequence[Text]) -> tuple[list[Tokens], int]:
        """Each row's tokens, and the number of rows that were truncated."""
        width = CHARACTERS_PER_TOKEN * (self.longest + MARGIN)
        rows = []
        truncated = 0
        for first in range(0, len(texts), CHUNK):
            chunk = texts[first : first + CHUNK]
            windows = [self._window(text, width) for text in chunk]
            encodings = self.backend.encode_batch_fast(windows)
            for text, window, encoding in zip(chunk, windows, encodings, strict=True):
                if len(encoding) <= self.longest and window == text:
                    rows.append(_tokens(encoding))
                else:
                    tokens, is_truncated = self._truncate(text, encoding, width)
                    rows.append(tokens)
                    truncated += is_truncated
        return rows, truncated

    def _window(self, text: Text, width: int) -> Any:
        if not isinstance(text, str):
            return self._window(text[0], width), self._window(text[1], width)
        return text[-width:] if self.side == "left" else text[:width]

    def _truncate(self, text: Text, encoding: Any, width: int) -> tuple[Tokens, bool]:
        """A row's tokens, from the encoding of its window of that width, and whether any were cut off."""
        parts = [text] if isinstance(text, str) else list(text)
        owners = np.array(encoding.sequence_ids, float)  # NaN for a special token that was added
        places = [np.flatnonzero(owners == number) for number in range(len(parts))]
        counts = [len(each) for each in places]
        is_cut = [len(part) > width for part in parts]
        is_narrow = (cut and count < self.longest + MARGIN for cut, count in zip(is_cut, counts, strict=True))
        if any(is_narrow) and width < WIDEST:
            width = min(4 * width, WIDEST)
            return self._truncate(text, self.backend.encode_batch_fast([self._window(text, width)])[0], width)
        room = self.longest - (len(encoding) - sum(counts))
        if len(parts) == 2 and room % 2 and min(counts) > room // 2:  # the longer text gets the odd token
            counts = [self._count(parts[n]) if is_cut[n] else counts[n] for n in range(2)]
        keep = np.isnan(owners)
        for own, share in zip(places, _shares(counts, room), strict=True):
            keep[(own[::-1] if self.side == "left" else own)[:share]] = True
        return _tokens(encoding)[keep], any(is_cut) or not keep.all()

    def _count(self, text: str) -> int:
        """The number of tokens in a text of any length. Its pieces end before a space where there is one."""
        count = 0
        start = 0
        while start < len(text):
            end = start + PIECE
            if end < len(text):
                end = max(text.rfind(" ", start + 1, end), 0) or end
                end = start + len(text[start:end].rstrip()) if text[start:end].strip() else end
            count += len(self.backend.encode_batch_fast([text[start:end]], add_special_tokens=False)[0])
            start = end
        return count


def _shares(counts: list[int], room: int) -> list[int]:
    """The most tokens that each text keeps. The shorter of a pair, or the first of equals, may have half."""
    if len(counts) == 1:
        return [room]
    shorter = min(*counts, room // 2)
    return [shorter, room - shorter] if counts[0] <= counts[1] else [room - shorter, shorter]


def _tokens(encoding: Any) -> Tokens:
    return np.array([encoding.ids, encoding.type_ids], np.int32).T
