"""What exits cost in generation, where deeper loops read the entries of tokens that never ran them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from haltwise.models.language import Network
from haltwise.models.language.tokenizer import Ids
from haltwise.runtime.exit import LivePolicy
from haltwise.runtime.language.cache import rows_that_fit
from haltwise.runtime.language.continuation import Generation
from haltwise.runtime.language.decoder import Decoder
from haltwise.runtime.language.questions import Encoded
from haltwise.runtime.language.scoring import Scorer
from haltwise.runtime.language.texts import Span


@dataclass(frozen=True)
class ExitCost:
    """A measurement on these texts, and no guarantee."""

    # The texts, read token by token:
    full_perplexity: float
    recorded_perplexity: float  # what a record predicts: the exits, but with every cache entry exact
    real_perplexity: float  # with the exits really taken
    recorded_depth: float
    real_depth: float
    # Greedy continuations of the texts' beginnings:
    identical: float  # the share of them that equal full depth's
    matching_prefix: float  # the mean share of tokens before the first difference
    token_agreement: float  # the share of tokens that full depth would also write after the same text
    generated_depth: float
    texts: int
    tokens: int


@torch.inference_mode()
def read_with_exits(
    network: Network, spans: Sequence[Span], policy: LivePolicy, batch_size: int | None
) -> list[tuple[NDArray[np.float32], Ids]]:
    """Each span's losses and depths, when its own tokens are fed in and each really exits."""
    results = {}
    waiting = sorted(range(len(spans)), key=lambda place: -spans[place].tokens)
    while waiting:
        size = batch_size or rows_that_fit(network, spans[waiting[0]].tokens)
        batch, waiting = waiting[:size], waiting[size:]
        lengths = np.array([spans[place].tokens for place in batch])
        decoder = Decoder(network, len(batch), lengths[0])
        ids, targets = (
            pad_sequence([torch.from_numpy(getattr(spans[place], name)) for place in batch]).to(
                decoder.device
            )
            for name in ("prompt", "targets")
        )
        losses, depths = torch.zeros_like(ids, dtype=torch.float32), np.zeros(ids.shape, np.int64)  # [S, n]
        for position in range(lengths[0]):
            count = np.count_nonzero(lengths > position)
            at = (position, slice(count))
            logits, depths[at] = decoder.step(ids[at], np.full(count, position), policy)
            losses[at] = F.cross_entropy(logits.float(), targets[at], reduction="none")
        for row, (place, length) in enumerate(zip(batch, lengths, strict=True)):
            results[place] = (losses[:length, row].numpy(force=True), depths[:length, row])
    return [results[place] for place in range(len(spans))]


def agreement(
    scorer: Scorer, prompts: Sequence[Ids], full: Sequence[Generation], early: Sequence[Generation]
) -> dict[str, float]:
    """ExitCost's figures for continuations of equal length."""
    same = np.array([a.token_ids == b.token_ids for a, b in zip(full, early, strict=True)])
    misses = sum(
        scorer.at_depth([Encoded(prompt, [made.token_ids], np.ones(1, np.float32))], scorer.loops)[
            "misses"
        ].item()
        for prompt, made in zip(prompts, early, strict=True)
    )
    return {
        "identical": float(same.all(1).mean()),
        "matching_prefix": float(same.cumprod(1).mean()),
        "token_agreement": 1 - misses / same.size,
        "generated_depth": float(np.mean([made.depths for made in early])),
    }


def perplexity(losses: NDArray[np.float32]) -> float:
    return float(np.exp(losses.mean(dtype=np.float64)))
