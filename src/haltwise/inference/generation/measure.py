"""Measure what early exit costs in the quality of generation, and what it saves in time.

A record cannot show the cost: after an actual exit, later tokens attend to approximate keys and values in
the loops that were skipped.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from haltwise.inference.engine import LivePolicy
from haltwise.inference.generation.decoder import Decoder, Row, batches_of
from haltwise.inference.generation.generator import Generation, Generator
from haltwise.inference.inputs.tokens import Span
from haltwise.inference.scoring.questions import Encoded
from haltwise.inference.scoring.scorer import Scorer
from haltwise.inference.timing import Stopwatch, Timing, interleave, seconds_of, speedup_over
from haltwise.models.lm.attention import AttentionBackend
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids
from haltwise.utils.devices import describe


@dataclass(frozen=True)
class ExitCost:
    """The loss of quality from early exit, as measured on some texts. It is not a guarantee."""

    # With teacher forcing on the texts:
    full_perplexity: float
    recorded_perplexity: float  # what a record predicts: the same exits, but with an exact KV cache
    real_perplexity: float  # with actual early exit
    recorded_depth: float
    real_depth: float
    # Greedy continuations of the texts' beginnings:
    identical: float  # the fraction of them that equal full depth's
    matching_prefix: float  # the mean fraction of tokens before the first difference
    token_agreement: float  # the fraction of tokens that full depth would also write after the same text
    generated_depth: float
    texts: int
    tokens: int


@dataclass(eq=False, kw_only=True)
class _Forced(Row):
    """A row whose tokens are given."""

    targets: Ids
    losses: list[float] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)

    def add(self, token: int, depth: int) -> None:
        super().add(token, depth)
        self.depths.append(depth)


def teacher_force(
    network: Network, spans: Sequence[Span], policy: LivePolicy, batch_size: int | None
) -> list[tuple[NDArray[np.float32], Ids]]:
    """Return each span's token losses and depths under teacher forcing with actual early exit."""

    def choose(logits: Tensor, rows: list[_Forced]) -> list[int]:
        targets = [int(row.targets[-row.remaining]) for row in rows]
        losses = F.cross_entropy(
            logits.float(), torch.tensor(targets, device=logits.device), reduction="none"
        )
        for row, loss in zip(rows, losses.tolist(), strict=True):
            row.losses.append(loss)
        return targets

    forced = [_Forced(prompt=span.prompt[:1], remaining=span.tokens, targets=span.targets) for span in spans]
    for rows, slots, length in batches_of(network, forced, batch_size):
        Decoder(network, policy, choose, slots, length, prefills=False).run(rows)
    return [(np.array(row.losses, np.float32), np.array(row.depths, np.int64)) for row in forced]


def agreement(
    scorer: Scorer, prompts: Sequence[Ids], full: Sequence[Generation], early: Sequence[Generation]
) -> dict[str, float]:
    """Compare early-exit continuations with full depth's of the same length, for `ExitCost`."""
    same = np.array([a.token_ids == b.token_ids for a, b in zip(full, early, strict=True)])
    misses = 0.0
    for prompt, generated in zip(prompts, early, strict=True):
        question = Encoded(prompt, [generated.token_ids], np.ones(1, np.float32))
        misses += scorer.at_depth([question], scorer.loops)["misses"].item()
    return {
        "identical": float(same.all(1).mean()),
        "matching_prefix": float(same.cumprod(1).mean()),
        "token_agreement": 1 - misses / same.size,
        "generated_depth": float(np.mean([generated.depths for generated in early])),
    }


def perplexity(losses: NDArray[np.float32]) -> float:
    return float(np.exp(losses.mean(dtype=np.float64)))


@dataclass(frozen=True)
class GenerationTiming:
    """The speed of generation under a policy. Times are medians in seconds, and include the prefill."""

    speedup: float  # full depth without signals, over the policy
    ceiling: float | None  # an estimate of the speed-up that the skipped loops could give; none if lossless
    realised_saving: float | None  # (1 - 1/speedup) / (1 - 1/ceiling)
    speedup_range: tuple[float, float]  # the least and the greatest among the repeats
    full_tokens_per_second: float
    policy_tokens_per_second: float
    loop_seconds: float  # L, one loop over all the new tokens
    fixed_seconds: float  # F, everything else: the prompts, the head, choosing tokens
    mean_depth: float
    mean_cost: float  # in loops: see Generation.cost
    acceptance_rate: float | None
    loops: int
    prompts: int
    tokens: int
    repeats: int
    hardware: str


def as_timing(timing: GenerationTiming) -> Timing:
    """Convert to the `Timing` of any other model, with tokens as rows. Lossless mode has no such form."""
    return Timing(
        **{name: value for name, value in vars(timing).items() if name in Timing.__annotations__},
        full_seconds=timing.tokens / timing.full_tokens_per_second,
        policy_seconds=timing.tokens / timing.policy_tokens_per_second,
        token_weighted_depth=timing.mean_cost,
        rows=timing.tokens,
    )


def time_generation(early: Generator, prompts: Sequence[Ids], repeats: int) -> GenerationTiming:
    """Time a generator against full depth. It must have no stops, so both write equally many tokens."""
    network = early.network
    lossless = early.decoding.lossless
    device = network.embeddings.device
    loops = network.loops
    plain = early.decoding.model_copy(update={"lossless": False})
    full = replace(early, policy=LivePolicy.fixed(loops), decoding=plain)
    in_loops = Stopwatch(device)

    class Clocked(Decoder):
        def loop(self, state: Tensor, loop: int, backend: AttentionBackend, decoding: int) -> Tensor:
            call = Stopwatch(device)
            result = call.run(super().loop, state, loop, backend, decoding)
            in_loops.seconds += call.seconds * decoding / len(state)  # without the prompts' share
            return result

    # The first run of each side is its warm-up. Timing each loop stalls a GPU, so that has its own run.
    generated = early.run(prompts)
    full.run(prompts)
    clocked = seconds_of(lambda: replace(full, make_decoder=Clocked).run(prompts), device)
    sides = {"full": lambda: full.run(prompts), "policy": lambda: early.run(prompts)}
    seconds = interleave(sides, repeats, device)
    full_seconds = statistics.median(seconds["full"])
    policy_seconds = statistics.median(seconds["policy"])
    loop_fraction = in_loops.seconds / clocked
    # The first token comes from the prefill, so it is left out. `cost` includes filling the skipped KV.
    work = np.mean([network.cost(depth) for row in generated for depth in row.depths[1:]])
    ceiling = 1 / (1 - loop_fraction * (1 - float(work) / loops))
    own = speedup_over(seconds["full"], seconds["policy"], ceiling)
    tokens = sum(len(row.depths) for row in generated)
    drafted = sum(row.drafted for row in generated)
    return GenerationTiming(
        speedup=own.speedup,
        ceiling=None if lossless else ceiling,
        realised_saving=None if lossless else own.realised_saving,
        speedup_range=own.speedup_range,
        full_tokens_per_second=tokens / full_seconds,
        policy_tokens_per_second=tokens / policy_seconds,
        loop_seconds=full_seconds * loop_fraction / loops,
        fixed_seconds=full_seconds * (1 - loop_fraction),
        mean_depth=float(np.mean([row.depths for row in generated])),
        mean_cost=float(np.mean([row.cost for row in generated])),
        acceptance_rate=sum(row.accepted for row in generated) / drafted if drafted else None,
        loops=loops,
        prompts=len(prompts),
        tokens=tokens,
        repeats=repeats,
        hardware=describe(device),
    )
