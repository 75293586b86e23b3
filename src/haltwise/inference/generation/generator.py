"""Batched text generation, with early exit for each token or with self-speculative decoding.

Self-speculative decoding (`lossless`) drafts tokens with early exit and verifies them at full depth, so its
text is that of greedy decoding at full depth.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from haltwise.inference.engine import LivePolicy
from haltwise.inference.generation.decoder import Decoder, rows_that_fit
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids, Tokenizer
from haltwise.utils.config import Settings

Ending = Literal["length", "stop token", "stop string"]

MAX_DRAFT_TOKENS = 64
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


@dataclass
class Continuation:
    """One prompt's generation in progress, which detokenises, checks for stops and streams tokens."""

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
        self._before: list[int] = self.prompt[-_CONTEXT_TOKENS:].tolist()
        self._undecoded: list[int] = []
        self._sent = self._sent_length = 0

    @property
    def position(self) -> int:
        """The position of the newest token, which the model has not read yet."""
        return len(self.prompt) + len(self.ids) - 1

    @property
    def remaining(self) -> int:
        return self.decoding.max_new_tokens - len(self.ids)

    def add(self, token: int, depth: int) -> None:
        self.ids.append(token)
        self.depths.append(depth)
        if token in self.decoding.stop_tokens:
            self.ending = "stop token"
        else:
            self._undecoded.append(token)
            self.ending = None if self.remaining else "length"
        self.pieces.append(piece := self._decode())
        self.text += piece
        found = (self.text.find(stop, -len(piece) - len(stop)) for stop in self.decoding.stop)
        if (cut := min((start for start in found if start >= 0), default=None)) is not None:
            self._truncate(cut)
        if self.on_token:
            self._stream(self.on_token)

    def result(self) -> Generation:
        assert self.ending
        ids, depths = np.array(self.ids, np.int64), np.array(self.depths, np.int64)
        cost = float(self.work) / len(ids)
        return Generation(
            self.text, ids, depths, tuple(self.pieces), self.ending, cost, self.drafted, self.accepted
        )

    def _decode(self) -> str:
        """Return the new complete characters. tokenizers' DecodeStream cannot flush the rest at the end."""
        text = self.tokenizer.decode(self._before + self._undecoded)
        if text.endswith("\ufffd") and not self.ending:
            return ""
        piece = text[len(self.tokenizer.decode(self._before)) :]
        self._before, self._undecoded = self._undecoded, []
        return piece

    def _truncate(self, length: int) -> None:
        self.ending, self.text, start = "stop string", self.text[:length], 0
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
            if self._sent_length + len(piece := self.pieces[index]) > certain:
                break
            on_token(Token(self.index, self.ids[index], piece, self.depths[index]))
            self._sent, self._sent_length = index + 1, self._sent_length + len(piece)


@dataclass(frozen=True)
class Generator:
    """Generates for a list of prompts, in batches of similar length."""

    network: Network
    tokenizer: Tokenizer
    decoding: Decoding
    policy: LivePolicy
    make_decoder: Callable[[Network, int, int], Decoder] = Decoder

    @torch.inference_mode()
    def run(
        self, prompts: Sequence[Ids], on_token: Callable[[Token], object] | None = None
    ) -> list[Generation]:
        decoding, repeats = self.decoding, Counter[bytes]()
        continuations = []
        for index, prompt in enumerate(prompts):
            # A prompt's random numbers do not depend on its index, but each repeat of it has its own.
            repeats[prompt.tobytes()] += 1
            seed = [decoding.seed, repeats[prompt.tobytes()], len(prompt), *prompt.tolist()]
            random = np.random.default_rng(seed)
            continuations.append(Continuation(index, prompt, decoding, self.tokenizer, random, on_token))
        waiting = sorted(continuations, key=lambda row: -len(row.prompt))
        while waiting:
            lookahead = decoding.draft_tokens if decoding.lossless else 0
            length = len(waiting[0].prompt) + decoding.max_new_tokens + lookahead
            size = decoding.batch_size or rows_that_fit(self.network, length)
            batch, waiting = waiting[:size], waiting[size:]
            self._run_batch(batch, self.make_decoder(self.network, len(batch), length))
        return [row.result() for row in continuations]

    def _run_batch(self, rows: list[Continuation], decoder: Decoder) -> None:
        loops = self.network.loops
        logits = decoder.prefill([row.prompt for row in rows])
        for row, token in zip(rows, self._choose(logits, rows), strict=True):
            row.work += loops
            row.add(token, loops)
        advance = self._speculative_step if self.decoding.lossless else self._step
        while _drop_finished(rows, decoder):
            newest = torch.tensor([row.ids[-1] for row in rows], device=decoder.device)
            advance(rows, decoder, newest, np.array([row.position for row in rows]))

    def _step(self, rows: list[Continuation], decoder: Decoder, newest: Tensor, positions: Ids) -> None:
        logits, depths = decoder.step(newest, positions, self.policy)
        for row, token, depth in zip(rows, self._choose(logits, rows), depths.tolist(), strict=True):
            row.work += self._costs[depth]
            row.add(token, depth)

    def _speculative_step(
        self, rows: list[Continuation], decoder: Decoder, newest: Tensor, positions: Ids
    ) -> None:
        """Draft tokens with early exit, keep those that full depth confirms, and add its next token."""
        loops, count = (
            self.network.loops,
            min(self.decoding.draft_tokens, max(row.remaining for row in rows) - 1),
        )
        ids, depths = [newest], np.empty((len(rows), count), np.int64)
        for ahead in range(count):
            logits, depths[:, ahead] = decoder.step(ids[-1], positions + ahead, self.policy)
            ids.append(logits.argmax(-1))
        drafts = torch.stack(ids, 1)
        verified = decoder.verify(drafts, positions).argmax(-1).tolist()
        for row, (_, *draft), full_depth, depth in zip(rows, drafts.tolist(), verified, depths, strict=True):
            row.work += self._costs[depth].sum() + loops * (count + 1)
            usable = min(count, row.remaining)
            for ahead, token in enumerate(full_depth):
                accepted = ahead < count and draft[ahead] == token
                row.accepted += accepted
                row.add(token, int(depth[ahead]) if accepted else loops)
                if row.ending or not accepted:
                    break
            row.drafted += min(usable, ahead + 1) if row.ending else usable  # not those past the end

    @cached_property
    def _costs(self) -> np.ndarray:
        """A token's work in loops for each depth [T + 1], including earlier head evaluations."""
        network = self.network
        head_cost = network.logits_cost if self.policy.reads_logits else 0
        return np.array(
            [0, *(network.cost(d) + head_cost * (d - 1) for d in range(1, network.loops + 1))], float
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


def _drop_finished(rows: list[Continuation], decoder: Decoder) -> bool:
    """Replace each finished row by the last, so that it costs nothing. Return whether any remain."""
    for index in reversed(range(len(rows))):
        if rows[index].ending:
            last = rows.pop()
            if index < len(rows):
                rows[index] = last
                decoder.cache.move(len(rows), index, last.position)
    return bool(rows)
