"""Continuous depth batching: a decoder in which no token waits for another's loops.

Every loop has the same weights, so one call of the block serves tokens that are at different loops, and new
prompts too. A token that exits waits until a call of the head is worth its weights, and its row then starts
the next token. A finished row's slot goes to the next prompt.

In speculative decoding an exit only drafts the next token. The token that made the draft stays in the batch,
a few loops ahead of its successor, and checks the draft at full depth. So every loop reads exact keys and
values, and no token runs a loop twice.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from haltwise.inference.engine import LivePolicy
from haltwise.inference.generation.cache import (
    Cache,
    JointAttention,
    PromptAttention,
    TokenAttention,
    rows_that_fit,
)
from haltwise.inference.generation.signals import ExitRule
from haltwise.models.lm.attention import AttentionBackend
from haltwise.models.lm.network import Network
from haltwise.models.lm.products import packed_weights
from haltwise.models.lm.tokenizer import Ids
from haltwise.utils.devices import varying_shapes

PREFILL_TOKENS = 2048  # the most of the prompts' tokens that are read at once, unless one prompt has more


@dataclass(eq=False, kw_only=True)
class Row:
    """A sequence for the decoder to continue. A subclass decides what it keeps, and when it is finished."""

    prompt: Ids
    remaining: int  # the most tokens that it will still take; 0 once it is finished
    work: float = 0.0  # in loops
    drafted: int = 0
    accepted: int = 0

    def add(self, token: int, depth: int) -> None:
        self.remaining -= 1


Choose = Callable[[Tensor, list[Any]], list[int]]  # from logits [n, V] and their rows to the next tokens


@dataclass(eq=False, slots=True)
class _Token:
    """A token on its way through the network, which will give the token after it."""

    id: int
    slot: int
    position: int
    lane: int  # its place in the tensors of states and of the signal's history
    may_exit: bool
    stage: Literal["new", "in prompt", "looping", "at head", "gone"] = "new"
    loops: int = 0  # those that it has run
    heads: int = 0  # the times that its logits were computed
    draft: tuple[int, int] | None = None  # the token that it drafted, and the depth at which it did


@dataclass(eq=False)
class _Prefill:
    """Prompts that were admitted together. `tokens` has the last token of each."""

    tokens: list[_Token]
    backend: PromptAttention
    state: Tensor
    loops: int = 0


@dataclass(eq=False)
class Decoder:
    """Continues rows of up to `length` tokens, `slots` of them at a time. Prompts are read at full depth.

    With `drafts`, decoding is speculative, and a row has up to that many unchecked tokens. Without
    `prefills`, a prompt is one token, which exits like any other.
    """

    network: Network
    policy: LivePolicy
    choose: Choose
    slots: int
    length: int
    drafts: int = 0
    prefills: bool = True
    passes: float = field(default=0.0, init=False)  # the weights read for tokens after the prompts, in loops

    def __post_init__(self) -> None:
        network = self.network
        readout = self.policy.readout
        lanes = self.slots * (self.drafts + 1)
        self.cache = Cache(network, self.slots, self.length)
        self.head_cost = network.head_cost
        self.rule = ExitRule(readout, self.policy, lanes) if readout else None
        self.costs = [0.0, *map(network.cost, range(1, network.loops + 1))]
        self.states: Tensor | None = None  # [lanes, 1, ...]
        self.rows: dict[int, Row] = {}  # by slot, as are their tokens, which are in order of position
        self.tokens: list[list[_Token]] = [[] for _ in range(self.slots)]
        self.reading: list[_Prefill] = []
        self.skipping: list[_Token] = []  # they have exited, and the cache still lacks their later loops

    @torch.inference_mode()
    @varying_shapes()
    def run(self, rows: Iterable[Row]) -> None:
        with packed_weights(self.network):
            self._decode(deque(rows))

    def loop(self, state: Tensor, loop: int, backend: AttentionBackend, decoding: int) -> Tensor:
        """Run one loop, in which the first tokens are `decoding`. Timing measures these calls."""
        return self.network.loop(state, loop, backend)

    def _decode(self, queue: deque[Row]) -> None:
        network = self.network
        # What it costs to start new tokens, in loops. They wait until their waiting has cost as much.
        restart = network.embed_cost + (
            0 if self.policy.reads_logits else network.logits_cost + self.head_cost
        )
        while queue or self.rows:
            if waiting := self._at("at head"):
                self._emit(waiting, self._logits(waiting, self._states_of(waiting)))
            self._fill_skipped_kv()
            self._admit(queue)
            self._embed(self._at("new"))
            idle = 0.0
            while any(batch := self._next_batch()):
                self._run_loops(*batch)
                free = min(len(queue), self.slots - len(self.rows))
                idle += (free + len(self._at("at head", "new"))) / (free + len(self.rows) or 1)
                if network.is_looped and idle > restart:
                    break

    def _at(self, *stages: str) -> list[_Token]:
        return [token for tokens in self.tokens for token in tokens if token.stage in stages]

    def _admit(self, queue: deque[Row]) -> None:
        """Give the free slots to the next rows."""
        tokens = list[_Token]()
        room = PREFILL_TOKENS - sum(len(each.state) for each in self.reading)
        for slot in range(self.slots) if queue else ():
            if slot in self.rows:
                continue
            if not queue or (len(queue[0].prompt) > room and (tokens or self.reading)):
                break
            row = self.rows[slot] = queue.popleft()
            tokens.append(self._start(slot, len(row.prompt) - 1, int(row.prompt[-1])))
            room -= len(row.prompt)
        if tokens and self.prefills:
            slots = [token.slot for token in tokens]
            backend = PromptAttention(self.cache, slots, [self.rows[slot].prompt for slot in slots])
            self.reading.append(_Prefill(tokens, backend, self.network.embed(backend.ids, backend)))
            for token in tokens:
                token.stage = "in prompt"
                token.may_exit = False

    def _start(self, slot: int, position: int, id_: int) -> _Token:
        tokens = self.tokens[slot]
        lanes = self.drafts + 1
        # A draft needs a lane, and the row must still want the token that would follow it.
        may_exit = not self.drafts or len(tokens) < min(self.drafts, self.rows[slot].remaining - 1)
        token = _Token(id_, slot, position, slot * lanes + position % lanes, may_exit)
        tokens.append(token)
        return token

    def _embed(self, tokens: list[_Token]) -> None:
        if not tokens:
            return
        ids = self.cache.tensor(np.array([[token.id] for token in tokens]))
        lanes = self._lanes(tokens)
        self._keep(lanes, self.network.embed(ids, self._backend(tokens)))
        self.passes += self.network.embed_cost
        if self.rule:
            self.rule.begin(lanes)
        for token in tokens:
            token.stage = "looping"

    def _next_batch(self) -> tuple[list[_Token], list[_Prefill]]:
        tokens = self._at("looping")
        if self.network.is_looped:
            return tokens, self.reading
        # Each loop has its own weights, so the shallowest goes first. A token that has drafted only joins in.
        pressing = [token.loops for token in tokens if not token.draft]
        pressing += [each.loops for each in self.reading]
        loops = min(pressing, default=None)
        return [each for each in tokens if each.loops == loops], [e for e in self.reading if e.loops == loops]

    def _run_loops(self, tokens: list[_Token], prefills: list[_Prefill]) -> None:
        """Run one loop on all of these, and more while no token leaves and none is waiting to join."""
        members: list[_Token | _Prefill] = [*tokens, *prefills]
        done = min(each.loops for each in members)
        count = len(tokens)
        lanes = self._lanes(tokens)
        state, backend = self._batch(tokens, lanes, prefills, done)
        is_everyone = sum(map(len, self.tokens)) == count + sum(len(each.tokens) for each in prefills)
        while True:
            done += 1
            state = self.loop(state, done, backend, count)
            self.passes += bool(tokens)
            for member in members:
                member.loops += 1
            own = state[:count] if prefills else state
            leaving, logits = self._leaving(tokens, lanes, own) if tokens else ([], None)
            if leaving or not is_everyone or any(each.loops == self.network.loops for each in prefills):
                break
        if tokens:
            self._keep(lanes, own)
        for prefill in prefills:
            prefill.state = state[count : count + len(prefill.state)]
            count += len(prefill.state)
        if prefills:
            self._finish_prompts()
        for token in leaving:
            token.stage = "at head"
        if logits is not None:
            self._emit(leaving, logits)

    def _batch(
        self, tokens: list[_Token], lanes: Tensor, prefills: list[_Prefill], done: int
    ) -> tuple[Tensor, AttentionBackend]:
        """The states of all of these as one batch, with a backend for a call after `done` loops."""
        states = []
        parts = list[tuple[TokenAttention | PromptAttention, int]]()
        if tokens:
            states.append(self._states_of(lanes))
            parts.append((self._backend(tokens, np.array([token.loops - done for token in tokens])), 0))
        for prefill in prefills:
            states.append(prefill.state)
            ahead = prefill.loops - done
            parts.append((prefill.backend, ahead and ahead * self.network.layers_per_loop))
        if len(parts) == 1:
            return states[0], parts[0][0]
        return torch.cat(states), JointAttention(self.cache, parts)

    def _leaving(
        self, tokens: list[_Token], lanes: Tensor, state: Tensor
    ) -> tuple[list[_Token], Tensor | None]:
        """The tokens that go to the head now, with their logits if the readout has computed those."""
        network = self.network
        last = self.network.loops
        logits = None
        stops = [False] * len(tokens)
        if self.rule and any(token.may_exit and token.loops < self.policy.cap for token in tokens):
            if self.policy.reads_logits:
                read = [index for index, token in enumerate(tokens) if token.may_exit or token.loops == last]
                if len(read) < len(tokens):
                    tokens = [tokens[index] for index in read]
                    lanes = lanes[read]
                    state = state[read]
                values = logits = self._logits(tokens, state)
            else:
                values = network.hidden(state[:, 0])
                values = network.gate(values) if self.rule.readout.reads == "gate_logits" else values
            stops = self.rule.stops(values, lanes, [token.loops for token in tokens])
        chosen = [
            index
            for index, (token, stop) in enumerate(zip(tokens, stops, strict=True))
            if token.loops == last or (token.may_exit and (stop or token.loops == self.policy.cap))
        ]
        return [tokens[index] for index in chosen], logits[chosen] if logits is not None and chosen else None

    def _finish_prompts(self) -> None:
        """Send the last token of each prompt that has run every loop to the head."""
        network = self.network
        for prefill in [each for each in self.reading if each.loops == network.loops]:
            self.reading.remove(prefill)
            if network.logits_cost:
                network.features(prefill.state, prefill.backend)  # for its keys and values
            self._keep(self._lanes(prefill.tokens), prefill.state[prefill.backend.ends])
            for token in prefill.tokens:
                token.stage = "at head"
                token.loops = network.loops

    def _logits(self, tokens: list[_Token], state: Tensor) -> Tensor:
        self.passes += self.network.logits_cost + self.head_cost
        for token in tokens:
            token.heads += 1
        return self.network.head(self.network.features(state, self._backend(tokens))[:, 0])

    def _emit(self, tokens: list[_Token], logits: Tensor) -> None:
        """Choose the token after each of these, as a draft or for good."""
        chosen = self.choose(logits, [self.rows[token.slot] for token in tokens])
        for token, id_ in zip(tokens, chosen, strict=True):
            if token.stage == "gone":  # it followed a draft that has just been rejected
                continue
            if self.drafts and token.loops < self.network.loops:
                token.stage = "looping"
                token.may_exit = False
                token.draft = (id_, token.loops)
                self._start(token.slot, token.position + 1, id_)
            else:
                self._commit(token, id_)

    def _commit(self, token: _Token, id_: int) -> None:
        """Add a token's successor to its row. Any later tokens stay only if they came from the same id."""
        row = self.rows[token.slot]
        tokens = self.tokens[token.slot]
        # A policy that never exits has drafted at full depth.
        draft = token.draft or ((id_, token.loops) if self.drafts and token.may_exit else None)
        is_accepted = draft is not None and draft[0] == id_
        row.add(id_, draft[1] if draft and is_accepted else token.loops)
        row.drafted += draft is not None
        row.accepted += is_accepted
        row.work += self.costs[token.loops] + self.network.logits_cost * (token.heads - 1)
        del tokens[0]
        if not (is_accepted and row.remaining):
            for dropped in tokens:
                dropped.stage = "gone"
                row.drafted += bool(dropped.draft and row.remaining)
                row.work += dropped.loops and self.network.work(dropped.loops)
                row.work += self.network.logits_cost * dropped.heads
            tokens.clear()
        if not row.remaining:
            del self.rows[token.slot]
        elif not tokens:
            self._start(token.slot, token.position + 1, id_)
            if token.loops < self.network.loops:
                self.skipping.append(token)

    def _fill_skipped_kv(self) -> None:
        tokens = self.skipping
        self.skipping = []
        if tokens and self.network.is_looped:
            self.cache.copy_to_later_loops(*np.array([(t.slot, t.position, t.loops) for t in tokens]).T)
        elif tokens:
            for loop in range(min(token.loops for token in tokens) + 1, self.network.loops + 1):
                earlier = [token for token in tokens if token.loops < loop]
                self.network.fill_skipped_kv(self._states_of(earlier), loop, self._backend(earlier))

    def _backend(self, tokens: Sequence[_Token], ahead: Ids | int = 0) -> TokenAttention:
        slots, positions = np.array([t.slot for t in tokens]), np.array([t.position for t in tokens])
        return TokenAttention(self.cache, slots, positions, ahead)

    def _lanes(self, tokens: Sequence[_Token]) -> Tensor:
        return self.cache.tensor(np.array([token.lane for token in tokens], np.int64))

    def _states_of(self, tokens: Sequence[_Token] | Tensor) -> Tensor:
        assert self.states is not None
        return self.states.index_select(0, tokens if isinstance(tokens, Tensor) else self._lanes(tokens))

    def _keep(self, lanes: Tensor, state: Tensor) -> None:
        if self.states is None:
            self.states = state.new_empty(self.slots * (self.drafts + 1), *state.shape[1:])
        self.states.index_copy_(0, lanes, state)


def batches_of(
    network: Network, rows: Sequence[Row], batch_size: int | None
) -> list[tuple[list[Any], int, int]]:
    """Rows in groups that share a cache, longest first, each with its cache's slots and length.

    Shorter rows get a cache of their own once twice as many of them would fit.
    """
    groups: list[tuple[list[Row], int, int]] = []
    for row in sorted(rows, key=lambda row: -len(row.prompt) - row.remaining):
        length = len(row.prompt) + row.remaining
        slots = batch_size or rows_that_fit(network, length)
        if not groups or slots >= 2 * groups[-1][1]:
            groups.append(([], slots, length))
        groups[-1][0].append(row)
    return [(members, min(slots, len(members)), length) for members, slots, length in groups]
