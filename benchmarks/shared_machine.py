"""How long OpenMP's threads should wait for work, on an idle machine and beside a busy program.

python benchmarks/shared_machine.py

OpenMP reads its settings as it is loaded, so each has a process of its own. These take turns.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch
import tyro

import haltwise as hw
from haltwise.inference.timing import interleave

SETTINGS = {
    "PyTorch's default": {},
    "passive": {"OMP_WAIT_POLICY": "PASSIVE"},
    "1,000 spins": {"GOMP_SPINCOUNT": "1000"},
    "10,000 spins": {"GOMP_SPINCOUNT": "10000"},
    "one thread": {"OMP_NUM_THREADS": "1"},
}
JOBS = ("the demo's model", "DistilBERT", "SmolLM2")


def job(name: str) -> Callable[[], object]:
    if name == "the demo's model":
        from ratios import untrained

        from haltwise.inference.engine import Batches, LivePolicy, run
        from haltwise.models.transformer.live import LiveTransformer

        settings, network = untrained("demo")
        examples = settings.task.stream(1500, 0)(0)
        batches = Batches.sized(examples, examples.lengths, 8192, None)
        return partial(run, LiveTransformer(network), batches, LivePolicy.fixed(settings.model.loops))
    if name == "DistilBERT":
        model = hw.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english", device="cpu")
        return partial(model.predict, ["A quiet film, and a good one."] * 8, batch_size=1)
    model = hw.load("HuggingFaceTB/SmolLM2-135M", device="cpu")
    return partial(model.generate, ["The tide"], max_new_tokens=4)


def serve() -> None:
    """Run the job that each line names, and answer when it is done."""
    jobs = {name: job(name) for name in JOBS}
    for line in sys.stdin:
        jobs[line.strip()]()
        print(flush=True)


def ask(server: subprocess.Popen, name: str) -> None:
    print(name, file=server.stdin, flush=True)
    if not server.stdout.readline():
        raise RuntimeError("a process has died")


def main(*, repeats: int = 7) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, __file__, "serve"]
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(subprocess.Popen(command, env=os.environ | each, **pipes))
            for name, each in SETTINGS.items()
        }
        for machine in ("idle", "shared"):
            if machine == "shared":
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            for name in JOBS:
                sides = {setting: partial(ask, server, name) for setting, server in servers.items()}
                interleave(sides, machine == "idle", torch.device("cpu"))
                usual, *_ = seconds = [*map(median, interleave(sides, repeats, torch.device("cpu")).values())]
                shares = (
                    f"{setting} {each / usual:.2f}" for setting, each in zip(SETTINGS, seconds, strict=True)
                )
                print(f"{machine}, {name}, in units of {usual:.2f} s: {'; '.join(shares)}", flush=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else tyro.cli(main, description=__doc__)
