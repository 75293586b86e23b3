"""Training steps per second against the plain baseline: python benchmarks/training.py demo"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Literal

import plain
import torch
import tyro
from ratios import ratio, untrained

from haltwise.inference.timing import interleave
from haltwise.training.batching import PackedBatches
from haltwise.training.loss_modules import LossModule
from haltwise.training.trainer import Step, should_compile
from haltwise.utils.devices import choose_device, choose_dtype, describe

WARM_UP_STEPS = 5


def main(
    size: Literal["demo", "paper"],
    /,
    *,
    batch: int | None = None,
    steps: int = 10,
    repeats: int = 15,
    threads: int | None = None,
    compile: Literal["auto", "true", "false"] = "auto",
    profile: bool = False,
) -> None:
    """Both sides make their own batches inside the timing. `steps` are timed together."""
    torch.set_num_threads(threads or torch.get_num_threads())
    overrides = [f"train.compile={compile}", *([f"train.batch={batch}"] if batch else [])]
    settings, network = untrained(size, *overrides)
    device, network.gate = choose_device(), None
    stream, compiled = settings.task.stream(settings.train.batch, 0), should_compile(settings.train, device)
    baseline = plain.Trainer(copy.deepcopy(network).to(device), settings.train)
    batches = PackedBatches(
        stream, gpu=device.type == "cuda", static_shapes=compiled or device.type == "cuda"
    )
    objective = LossModule(network, settings.objective, settings.model.loops).to(device)
    with torch.no_grad():
        torch.testing.assert_close(
            objective(batches(0).to(device))[0], baseline.loss(stream(0)), atol=0.02, rtol=0
        )
    step = Step(objective, settings.train, choose_dtype("auto", device))

    def stepping(one: Callable[[int], object]) -> Callable[..., object]:
        numbers = itertools.count()
        return lambda count=steps: [one(next(numbers)) for _ in range(count)]

    sides = {
        "plain": stepping(lambda n: baseline.step(stream(n))),
        "ours": stepping(lambda n: step(n, batches(n))),
    }
    sides["plain"](1)
    start = time.perf_counter()
    sides["ours"](WARM_UP_STEPS if device.type == "cuda" else 1)
    print(f"{describe(device)}; batch {settings.train.batch} as {list(batches(0).tokens.shape)}")
    print(f"warm-up: {time.perf_counter() - start:.1f} s; compiled: {compiled}")
    seconds = interleave(sides, repeats, device)
    for name, each in seconds.items():
        print(f"{name}: {1000 * statistics.median(each) / steps:.1f} ms a step")
    print(f"speed-up: {ratio(seconds['plain'], seconds['ours'])}")
    if profile:
        with torch.profiler.profile() as profiler:
            interleave({"ours": sides["ours"]}, 1, device)
        key = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        for event in sorted(profiler.key_averages(), key=lambda event: -getattr(event, key))[:30]:
            print(f"{getattr(event, key) / steps / 1000:8.2f} ms {event.count // steps:5}× {event.key:.90}")


if __name__ == "__main__":
    tyro.cli(main)
