"""Measured time of generation under a policy, against full depth."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from haltwise.hardware import describe
from haltwise.models.language.tokenizer import Ids
from haltwise.runtime.exit import LivePolicy
from haltwise.runtime.language.cache import Window
from haltwise.runtime.language.decoder import Decoder
from haltwise.runtime.language.generation import Generator
from haltwise.runtime.timing import LEAST_POSSIBLE_SAVING, Stopwatch, Timing, interleave, seconds_of


@dataclass(frozen=True)
class GenerationTiming:
    """Times are medians, in seconds, for all the prompts, and include reading them."""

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

    def _by_token(self) -> Timing:
        """As the timing of any other model, with tokens for its rows. Lossless mode has none."""
        shared = {name: value for name, value in vars(self).items() if name in Timing.__annotations__}
        return Timing(
            **shared,
            full_seconds=self.tokens / self.full_tokens_per_second,
            policy_seconds=self.tokens / self.policy_tokens_per_second,
            token_weighted_depth=self.mean_cost,
            rows=self.tokens,
        )


def time_generation(early: Generator, prompts: Sequence[Ids], repeats: int) -> GenerationTiming:
    """The generator must have no stops, so that both sides write the same number of tokens."""
    network, lossless = early.network, early.decoding.lossless
    device, loops = network.embeddings.device, network.loops
    full = replace(
        early, policy=LivePolicy.fixed(loops), decoding=early.decoding.model_copy(update={"lossless": False})
    )
    in_loops = Stopwatch(device)

    class Clocked(Decoder):
        def loop(self, state: Tensor, loop: int, window: Window) -> Tensor:
            return in_loops.run(super().loop, state, loop, window)

    # The first run of each side is its warm-up. Timing each loop stalls a GPU, so that has its own run.
    made = early.run(prompts)
    full.run(prompts)
    clocked = seconds_of(lambda: replace(full, make_decoder=Clocked).run(prompts), device)
    seconds = interleave(
        {"full": lambda: full.run(prompts), "policy": lambda: early.run(prompts)}, repeats, device
    )
    slow, fast = statistics.median(seconds["full"]), statistics.median(seconds["policy"])
    looping = in_loops.seconds / clocked
    # A first token is part of reading its prompt. A layer that only fills the cache is not wholly skipped.
    work = np.mean([network.cost(depth) for row in made for depth in row.depths[1:]])
    possible = looping * (1 - float(work) / loops)
    ratios, tokens = np.divide(seconds["full"], seconds["policy"]), sum(len(row.depths) for row in made)
    drafted = sum(row.drafted for row in made)
    return GenerationTiming(
        speedup=slow / fast,
        ceiling=None if lossless else 1 / (1 - possible),
        realised_saving=None
        if lossless or possible < LEAST_POSSIBLE_SAVING
        else (1 - fast / slow) / possible,
        speedup_range=(float(ratios.min()), float(ratios.max())),
        full_tokens_per_second=tokens / slow,
        policy_tokens_per_second=tokens / fast,
        loop_seconds=slow * looping / loops,
        fixed_seconds=slow * (1 - looping),
        mean_depth=float(np.mean([row.depths for row in made])),
        mean_cost=float(np.mean([row.cost for row in made])),
        acceptance_rate=sum(row.accepted for row in made) / drafted if drafted else None,
        loops=loops,
        prompts=len(prompts),
        tokens=tokens,
        repeats=repeats,
        hardware=describe(device),
    )
