"""One prompt's continuation as it grows: its text, when it stops, and what may be streamed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from haltwise.models.language import Tokenizer
from haltwise.models.language.tokenizer import Ids
from haltwise.settings import Settings

Ending = Literal["length", "stop token", "stop string"]

MOST_DRAFT_TOKENS = 64
_DECODED_AGAIN = 4  # of the prompt's tokens: a token's text can depend on those before it


class Decoding(Settings):
    max_new_tokens: PositiveInt
    temperature: NonNegativeFloat = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: NonNegativeInt = 0
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_tokens: tuple[NonNegativeInt, ...] = ()
    lossless: bool = False
    draft_tokens: Annotated[int, Field(ge=1, le=MOST_DRAFT_TOKENS)] = 4
    batch_size: PositiveInt | None = None


class Token(NamedTuple):
    prompt: int  # the place of its prompt in the input
    id: int
    text: str
    depth: int


@dataclass(frozen=True, eq=False)
class Generation:
    """What followed one prompt. A stop token or string is among the tokens, but not in the text.

    In lossless mode every token was verified at full depth, and an accepted draft has its draft's depth.
    """

    text: str
    token_ids: NDArray[np.int64]
    depths: NDArray[np.int64]  # the first is T, because it comes from reading the prompt
    pieces: tuple[str, ...] = field(repr=False)  # each token's text; a character goes to its last token
    ending: Ending
    cost: float  # the mean work for a token, in loops, with cache filling, codas and verification
    drafted: int
    accepted: int

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None


@dataclass
class Continuation:
    index: int
    prompt: Ids
    decoding: Decoding
    tokenizer: Tokenizer
    random: np.random.Generator
    on_token: Callable[[Token], object] | None
    ending: Ending | None = None
    work: float = 0.0
    drafted: int = 0
    accepted: int = 0

    def __post_init__(self) -> None:
        self.ids: list[int] = []
        self.depths: list[int] = []
        self.pieces: list[str] = []
        self.text = ""
        self._before: list[int] = self.prompt[-_DECODED_AGAIN:].tolist()
        self._undecoded: list[int] = []
        self._sent = self._sent_length = 0

    @property
    def position(self) -> int:
        """Of the newest token, which the model has not read yet."""
        return len(self.prompt) + len(self.ids) - 1

    @property
    def room(self) -> int:
        return self.decoding.max_new_tokens - len(self.ids)

    def add(self, token: int, depth: int) -> None:
        self.ids.append(token)
        self.depths.append(depth)
        if token in self.decoding.stop_tokens:
            self.ending = "stop token"
        else:
            self._undecoded.append(token)
            self.ending = None if self.room else "length"
        self.pieces.append(piece := self._decode())
        self.text += piece
        found = (self.text.find(stop, -len(piece) - len(stop)) for stop in self.decoding.stop)
        if (cut := min((start for start in found if start >= 0), default=None)) is not None:
            self._cut(cut)
        if self.on_token:
            self._send(self.on_token)

    def result(self) -> Generation:
        assert self.ending
        ids, depths = np.array(self.ids, np.int64), np.array(self.depths, np.int64)
        cost = float(self.work) / len(ids)
        return Generation(
            self.text, ids, depths, tuple(self.pieces), self.ending, cost, self.drafted, self.accepted
        )

    def _decode(self) -> str:
        """The text that is now whole. tokenizers' DecodeStream could not give up the rest at the end."""
        text = self.tokenizer.decode(self._before + self._undecoded)
        if text.endswith("\ufffd") and not self.ending:
            return ""
        piece = text[len(self.tokenizer.decode(self._before)) :]
        self._before, self._undecoded = self._undecoded, []
        return piece

    def _cut(self, length: int) -> None:
        self.ending, self.text, start = "stop string", self.text[:length], 0
        for place, piece in enumerate(self.pieces):
            self.pieces[place] = self.text[start : start + len(piece)]
            start += len(piece)

    def _send(self, on_token: Callable[[Token], object]) -> None:
        """Tokens are held back while their text might turn out to begin a stop string."""
        stops = () if self.ending else self.decoding.stop
        begun = (size for stop in stops for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        certain = len(self.text) - max(begun, default=0)
        while self._sent < len(self.ids) and self._sent_length + len(self.pieces[self._sent]) <= certain:
            on_token(
                Token(self.index, self.ids[self._sent], self.pieces[self._sent], self.depths[self._sent])
            )
            self._sent_length += len(self.pieces[self._sent])
            self._sent += 1
