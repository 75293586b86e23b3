"""Generate for batches of prompts: a token at a time, or by drafting early and verifying at full depth."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from haltwise.models.language import Network, Tokenizer
from haltwise.models.language.tokenizer import Ids
from haltwise.runtime.exit import LivePolicy
from haltwise.runtime.language.cache import rows_that_fit
from haltwise.runtime.language.continuation import Continuation, Decoding, Generation, Token
from haltwise.runtime.language.decoder import Decoder


@dataclass(frozen=True)
class Generator:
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
            # A prompt's random numbers do not depend on its place, but each repeat of it has its own.
            repeats[prompt.tobytes()] += 1
            random = np.random.default_rng(
                [decoding.seed, repeats[prompt.tobytes()], len(prompt), *prompt.tolist()]
            )
            continuations.append(Continuation(index, prompt, decoding, self.tokenizer, random, on_token))
        waiting = sorted(continuations, key=lambda row: -len(row.prompt))
        while waiting:
            length = (
                len(waiting[0].prompt) + decoding.max_new_tokens + decoding.lossless * decoding.draft_tokens
            )
            size = decoding.batch_size or rows_that_fit(self.network, length)
            batch, waiting = waiting[:size], waiting[size:]
            self._finish(batch, self.make_decoder(self.network, len(batch), length))
        return [row.result() for row in continuations]

    def _finish(self, rows: list[Continuation], decoder: Decoder) -> None:
        loops, costs = self.network.loops, self._costs()
        logits = decoder.read_prompts([row.prompt for row in rows])
        for row, token in zip(rows, self._choose(logits, rows), strict=True):
            row.work += loops
            row.add(token, loops)
        advance = self._draft_and_verify if self.decoding.lossless else self._step
        while _drop_finished(rows, decoder):
            newest = torch.tensor([row.ids[-1] for row in rows], device=decoder.device)
            advance(rows, decoder, newest, np.array([row.position for row in rows]), costs)

    def _step(
        self, rows: list[Continuation], decoder: Decoder, newest: Tensor, positions: Ids, costs: np.ndarray
    ) -> None:
        logits, depths = decoder.step(newest, positions, self.policy)
        for row, token, depth in zip(rows, self._choose(logits, rows), depths.tolist(), strict=True):
            row.work += costs[depth]
            row.add(token, depth)

    def _draft_and_verify(
        self, rows: list[Continuation], decoder: Decoder, newest: Tensor, positions: Ids, costs: np.ndarray
    ) -> None:
        """Keep the drafts that full depth would have written, and then full depth's own next token."""
        loops, count = self.network.loops, min(self.decoding.draft_tokens, max(row.room for row in rows) - 1)
        ids, depths = [newest], np.empty((len(rows), count), np.int64)
        for ahead in range(count):
            logits, depths[:, ahead] = decoder.step(ids[-1], positions + ahead, self.policy)
            ids.append(logits.argmax(-1))
        drafts = torch.stack(ids, 1)
        verified = decoder.verify(drafts, positions).argmax(-1)
        for row, draft, truth, depth in zip(
            rows, drafts[:, 1:].tolist(), verified.tolist(), depths, strict=True
        ):
            row.work += costs[depth].sum() + loops * (count + 1)
            usable = min(count, row.room)
            for ahead, token in enumerate(truth):
                accepted = ahead < count and draft[ahead] == token
                row.accepted += accepted
                row.add(token, int(depth[ahead]) if accepted else loops)
                if row.ending or not accepted:
                    break
            row.drafted += min(usable, ahead + 1) if row.ending else usable  # none past the end

    def _costs(self) -> np.ndarray:
        """[T + 1]: the work in loops of a token of each depth, with the looks that did not end it."""
        network = self.network
        look = network.logits_cost if self.policy.reads_logits else 0
        return np.array([0, *(network.cost(d) + look * (d - 1) for d in range(1, network.loops + 1))], float)

    def _choose(self, logits: Tensor, rows: list[Continuation]) -> list[int]:
        if not self.decoding.temperature:
            return logits.argmax(-1).tolist()
        uniform = torch.tensor([row.random.random() for row in rows], device=logits.device)
        return sample(logits, uniform, self.decoding.temperature, self.decoding.top_p).tolist()


def sample(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> Tensor:
    """[n, V] to [n], by inverting the cumulative distribution at each row's own random number."""
    logits = logits.float()
    p = ((logits - logits.amax(-1, keepdim=True)) / temperature).nan_to_num(0, neginf=-torch.inf).softmax(-1)
    if top_p < 1:  # keep the fewest likeliest tokens that reach top_p
        ordered, order = p.sort(descending=True, stable=True)
        p = p.scatter(1, order, ordered.masked_fill(ordered.cumsum(-1) - ordered >= top_p, 0))
    cumulative = p.cumsum(-1)
    drawn = uniform[:, None].clamp(min=1e-30) * cumulative[:, -1:]
    return (cumulative < drawn).sum(-1)


def _drop_finished(rows: list[Continuation], decoder: Decoder) -> bool:
    """The last row takes each finished one's place, so that finished rows cost nothing. True if any go on."""
    for place in reversed(range(len(rows))):
        if rows[place].ending:
            last = rows.pop()
            if place < len(rows):
                rows[place] = last
                decoder.cache.move(len(rows), place, last.position)
    return bool(rows)
