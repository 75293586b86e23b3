"""Live exit against our own full depth and against the plain baseline.

python benchmarks/exit.py runs/quick/fixed-uniform-seed0    a trained run, under its policy
python benchmarks/exit.py                                   the paper's size, with replayed depths
"""

import copy
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import plain
import torch
import tyro
from ratios import ratio, untrained
from torch import Tensor

import haltwise as hw
from haltwise.core.losses import Gate
from haltwise.core.policy import live_readout
from haltwise.core.readouts import READOUTS
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.sources.trained import stored_settings
from haltwise.inference.engine import Batches, LivePolicy, run
from haltwise.inference.inputs.base import BATCH_VALUES
from haltwise.inference.timing import interleave, time_policies
from haltwise.models import checkpoint
from haltwise.models.transformer.live import LiveTransformer, State
from haltwise.tasks.sequence import Examples
from haltwise.utils.devices import choose_device, choose_dtype, describe

REPLAYED_MEAN_DEPTH = 1.26  # the paper's, for top-1 on MANO
CERTAIN = 1000.0


class Replay:
    """An untrained model that turns certain at a planned depth. Its logits and signal are still computed.

    The plan travels in the examples' `difficulty`, and the state is (the model's, loops left to run).
    """

    def __init__(self, model: LiveTransformer) -> None:
        self.model, self.loops = model, model.loops

    def start(self, inputs: Examples) -> tuple[State, Tensor]:
        return self.model.start(inputs), torch.from_numpy(inputs.difficulty).to(self.model.device)

    def step(self, state: tuple[State, Tensor], loop: int) -> tuple[State, Tensor]:
        return self.model.step(state[0], loop), state[1] - 1

    def observe(self, state: tuple[State, Tensor], fields: Collection[str]) -> dict[str, Tensor]:
        return {
            "logits": self.model.observe(state[0], fields)["logits"]
            * (CERTAIN**2) ** (state[1][:, None] == 0)
        }

    def select(self, state: tuple[State, Tensor], rows: Tensor) -> tuple[State, Tensor]:
        return self.model.select(state[0], rows), state[1][rows]

    def merge(self, states: Sequence[tuple[State, Tensor]]) -> tuple[State, Tensor]:
        return self.model.merge([state[0] for state in states]), torch.cat([state[1] for state in states])


def with_planned_depths(examples: Examples, loops: int) -> Examples:
    """The extra loops go to examples with a probability proportional to their operations."""
    slots = np.repeat(np.arange(len(examples)), loops - 1)
    weights = examples.difficulty[slots] / examples.difficulty[slots].sum()
    extra = round((REPLAYED_MEAN_DEPTH - 1) * len(examples))
    taken = np.random.default_rng(0).choice(slots, extra, replace=False, p=weights)
    return replace(examples, difficulty=1 + np.bincount(taken, minlength=len(examples)))


def main(
    trained: Path | None = None,
    /,
    *,
    rows: int = 512,
    batch_sizes: tuple[int, ...] = (1, 256, 0),
    rows_at_batch_1: int = 100,
    repeats: int = 7,
    never: tuple[str, ...] = tuple(READOUTS),
    compile: bool = False,
) -> None:
    """A batch size of 0 is the default, sized in tokens. `never` are readouts to time when nothing exits."""
    device = choose_device()
    if trained:
        settings, network = stored_settings(RunFolder(trained)), checkpoint.load(RunFolder(trained).model)[0]
        policy = hw.Policy.load(RunFolder(trained).policy)
        network.gate = network.gate or Gate("linear", settings.model.width, 0)  # for `never` to time
    else:
        (settings, network), policy = untrained("paper"), hw.Policy("margin", CERTAIN / 100)
    loops, network = settings.model.loops, network.to(device)
    live = LiveTransformer(copy.deepcopy(network), choose_dtype("auto", device), compile=compile)
    model = live if trained else Replay(live)
    early = LivePolicy(live_readout(policy), policy.threshold, policy.max_depth or loops)
    full = LivePolicy.fixed(loops)
    test = settings.task.model_copy(update={"test_examples": max(rows, rows_at_batch_1)}).split("test")

    def batches_of(size: int) -> Batches:
        examples = test[: rows_at_batch_1 if size == 1 else rows]
        examples = examples if trained else with_planned_depths(examples, loops)
        tokens = 2**62 if size else BATCH_VALUES[device.type] // settings.model.width
        return Batches(examples, examples.lengths, tokens, size or sys.maxsize)

    print(f"{describe(device)}; {policy if trained else 'replayed depths'}")
    for size in batch_sizes:
        batches = batches_of(size)
        [timing] = time_policies(model, batches, [early], device=device, repeats=repeats)
        least, most = timing.speedup_range
        plain_size = size or round(batches.most_tokens / batches.tokens.max())
        sides = {
            "plain": lambda: plain.predict(network, batches.inputs, plain_size),  # noqa: B023
            "policy": lambda: run(model, batches, early),  # noqa: B023
        }
        agreement = np.mean(sides["plain"]() == run(live, batches, full)[0])
        seconds = interleave(sides, repeats, device)
        print(
            f"batch {size or 'default'}, {timing.rows} rows: depth {timing.mean_depth:.2f} "
            f"({timing.token_weighted_depth:.2f} by token), full depth {timing.full_seconds:.3f} s, "
            f"speed-up {timing.speedup:.2f}× ({least:.2f} to {most:.2f}), "
            f"ceiling {timing.ceiling:.2f}×, realised {timing.realised_saving:.0%}; "
            f"against plain {ratio(seconds['plain'], seconds['policy'])}, same answers {agreement:.1%}",
            flush=True,
        )

    batches = batches_of(batch_sizes[-1])
    for readout in (READOUTS[name] for name in never):
        unreachable = -np.inf if readout.stops == "below" else np.inf
        sides = {
            "full": lambda: run(live, batches, full),
            "never": lambda: run(live, batches, LivePolicy(readout, unreachable, loops)),  # noqa: B023
        }
        sides["never"]()
        seconds = interleave(sides, repeats, device)
        print(
            f"{readout.name} never exiting, time over full depth: {ratio(seconds['never'], seconds['full'])}"
        )


if __name__ == "__main__":
    tyro.cli(main)
