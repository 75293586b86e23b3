"""Batched text generation, with early exit for each token or with self-speculative decoding.

Self-speculative decoding (`lossless`) drafts tokens with early exit and verifies them at full depth, so its
text is that of greedy decoding at full depth.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from haltwise.inference.engine import LivePolicy
from haltwise.inference.generation.decoder import Decoder, Row, batches_of
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids, Tokenizer
from haltwise.utils.config import Settings
from haltwise.utils.errors import log

Ending = Literal["length", "stop token", "stop string"]

MAX_DRAFT_TOKENS = 64
# Speculative decoding reads the weights less often, but never saves arithmetic. That is what limits a CPU
# from about this many rows on.
CPU_ROWS_FOR_DRAFTS = 8
WORTHWHILE = 0.95  # of full depth's passes over the weights
_CONTEXT_TOKENS = 4  # prompt tokens to detokenise again, as a token's text can depend on earlier ones


class Decoding(Settings):
    """The options of a call to `generate`."""

    max_new_tokens: PositiveInt
    temperature: NonNegativeFloat = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: NonNegativeInt = 0
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_tokens: tuple[NonNegativeInt, ...] = ()
    lossless: bool = False
    draft_tokens: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] = 4
    batch_size: PositiveInt | None = None


class Token(NamedTuple):
    """A generated token, as it is streamed to `on_token`."""

    prompt: int  # the index of its prompt in the input
    id: int
    text: str
    depth: int


@dataclass(frozen=True, eq=False)
class Generation:
    """The text generated for one prompt. A stop token or string is among the tokens, but not in the text.

    In lossless mode every token was verified at full depth, and an accepted draft token has the depth at
    which it was drafted.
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


@dataclass(eq=False, kw_only=True)
class Continuation(Row):
    """One prompt's generation in progress, which detokenises, checks for stops and streams tokens."""

    index: int
    decoding: Decoding
    tokenizer: Tokenizer
    random: np.random.Generator
    on_token: Callable[[Token], object] | None
    ending: Ending | None = None

    def __post_init__(self) -> None:
        self.ids: list[int] = []
        self.depths: list[int] = []
        self.pieces: list[str] = []
        self.text = ""
        self._before: list[int] = self._context()
        self._undecoded: list[int] = []
        self._sent = self._sent_length = 0

    def add(self, token: int, depth: int) -> None:
        super().add(token, depth)
        self.ids.append(token)
        self.depths.append(depth)
        if token in self.decoding.stop_tokens:
            self.ending = "stop token"
        else:
            self._undecoded.append(token)
            self.ending = None if self.remaining else "length"
        piece = self._decode()
        self.pieces.append(piece)
        self.text += piece
        found = (self.text.find(stop, -len(piece) - len(stop)) for stop in self.decoding.stop)
        if (cut := min((start for start in found if start >= 0), default=None)) is not None:
            self._truncate(cut)
        if self.ending:
            self.remaining = 0
        if self.on_token:
            self._stream(self.on_token)

    def result(self) -> Generation:
        assert self.ending
        ids, depths = np.array(self.ids, np.int64), np.array(self.depths, np.int64)
        cost = float(self.work) / len(ids)
        return Generation(
            self.text, ids, depths, tuple(self.pieces), self.ending, cost, self.drafted, self.accepted
        )

    def _context(self) -> list[int]:
        """The prompt's last tokens, from the start of a character. A lone byte would spoil the next."""
        ends = (self.prompt[-count:].tolist() for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS))
        whole = (ids for ids in ends if not self.tokenizer.decode(ids).startswith("\ufffd"))
        return next(whole, self.prompt[-_CONTEXT_TOKENS:].tolist())

    def _decode(self) -> str:
        """Return the new complete characters. tokenizers' DecodeStream cannot flush the rest at the end."""
        text = self.tokenizer.decode(self._before + self._undecoded)
        if text.endswith("\ufffd") and not self.ending:
            return ""
        piece = text[len(self.tokenizer.decode(self._before)) :]
        self._before = self._undecoded
        self._undecoded = []
        return piece

    def _truncate(self, length: int) -> None:
        self.ending = "stop string"
        self.text = self.text[:length]
        start = 0
        for index, piece in enumerate(self.pieces):
            self.pieces[index] = self.text[start : start + len(piece)]
            start += len(piece)

    def _stream(self, on_token: Callable[[Token], object]) -> None:
        """Stream the new tokens, except those whose text might be the start of a stop string."""
        stops = () if self.ending else self.decoding.stop
        partial_stops = (
            size for stop in stops for size in range(1, len(stop)) if self.text.endswith(stop[:size])
        )
        certain = len(self.text) - max(partial_stops, default=0)
        for index in range(self._sent, len(self.ids)):
            piece = self.pieces[index]
            if self._sent_length + len(piece) > certain:
                break
            on_token(Token(self.index, self.ids[index], piece, self.depths[index]))
            self._sent = index + 1
            self._sent_length += len(piece)


@dataclass(frozen=True)
class Generator:
    """Generates for a list of prompts."""

    network: Network
    tokenizer: Tokenizer
    decoding: Decoding
    policy: LivePolicy
    warn: Callable[[str], object] = log.warning
    make_decoder: type[Decoder] = Decoder

    def run(
        self, prompts: Sequence[Ids], on_token: Callable[[Token], object] | None = None
    ) -> list[Generation]:
        decoding = self.decoding
        repeats = Counter[bytes]()
        continuations = []
        for index, prompt in enumerate(prompts):
            # A prompt's random numbers do not depend on its index, but each repeat of it has its own.
            repeats[prompt.tobytes()] += 1
            seed = [decoding.seed, repeats[prompt.tobytes()], len(prompt), *prompt.tolist()]
            continuations.append(
                Continuation(
                    prompt=prompt,
                    remaining=decoding.max_new_tokens,
                    index=index,
                    decoding=decoding,
                    tokenizer=self.tokenizer,
                    random=np.random.default_rng(seed),
                    on_token=on_token,
                )
            )
        drafts = decoding.draft_tokens if decoding.lossless else 0
        for rows, slots, length in batches_of(self.network, continuations, decoding.batch_size):
            decoder = self.make_decoder(self.network, self.policy, self._choose, slots, length, drafts)
            decoder.run(rows)
            if drafts:
                self._warn_if_drafts_lose(decoder, rows)
            del decoder  # each cache may take all the memory that is allowed
        return [row.result() for row in continuations]

    def _warn_if_drafts_lose(self, decoder: Decoder, rows: list[Continuation]) -> None:
        network = self.network
        counts = [len(row.ids) - 1 for row in rows]
        around_loops = network.embed_cost + network.logits_cost + network.head_cost
        steps = max(*counts, sum(counts) / decoder.slots)
        if steps and decoder.passes - around_loops > WORTHWHILE * steps * (network.loops + around_loops):
            self.warn(
                "lossless mode read the weights about as often as full depth would have, so it is "
                "probably slower: too few drafts were early and right. Try another threshold, or no policy"
            )
        elif network.embeddings.is_cpu and decoder.slots >= CPU_ROWS_FOR_DRAFTS:
            self.warn(
                f"lossless mode saves no arithmetic, so on a CPU it is seldom faster than full depth with "
                f"{CPU_ROWS_FOR_DRAFTS} prompts or more in a batch"
            )

    def _choose(self, logits: Tensor, rows: list[Continuation]) -> list[int]:
        if not self.decoding.temperature:
            return logits.argmax(-1).tolist()
        uniform = torch.tensor([row.random.random() for row in rows], device=logits.device)
        return sample(logits, uniform, self.decoding.temperature, self.decoding.top_p).tolist()


def sample(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> Tensor:
    """Sample tokens [n] from logits [n, V], by inverting the CDF at each row's uniform random number."""
    logits = logits.float()
    p = ((logits - logits.amax(-1, keepdim=True)) / temperature).nan_to_num(0, neginf=-torch.inf).softmax(-1)
    if top_p < 1:  # keep the fewest likeliest tokens that reach top_p
        ordered, order = p.sort(descending=True, stable=True)
        p = p.scatter(1, order, ordered.masked_fill(ordered.cumsum(-1) - ordered >= top_p, 0))
    cumulative = p.cumsum(-1)
    drawn = uniform[:, None].clamp(min=1e-30) * cumulative[:, -1:]
    return (cumulative < drawn).sum(-1)
