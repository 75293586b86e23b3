"""Time and peak memory of the `compare` command, start-up included, at two sizes and from both formats.

Both files have the stated number of rows, 6 loops, 5 choices, hidden states of width 8 and a gate, so
all readouts are compared. Peak memory needs a Unix.

    python benchmarks/analysis.py [--rows 250000 1000000] [--repeats 3]
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tyro

import haltwise as hw

LOOPS, CHOICES, WIDTH = 6, 5, 8
FORMATS = (".safetensors", ".npz")


def write(stem: Path, rows: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    labels = rng.integers(CHOICES, size=rows)
    drift = np.eye(CHOICES, dtype=np.float32)[labels][:, None]
    logits = (rng.standard_normal((rows, LOOPS, CHOICES), np.float32) + drift).cumsum(1)
    arrays = {
        "logits": logits,
        "labels": labels,
        "hidden": rng.standard_normal((rows, LOOPS, WIDTH), np.float32),
        "gate_logits": logits.max(-1) - 3,
    }
    np.savez(stem.with_suffix(".npz"), **arrays)
    hw.Trajectories.from_arrays(**arrays).save(stem.with_suffix(".safetensors"))


def run(val: Path, test: Path) -> tuple[float, float, float]:
    """The command's seconds on the clock, CPU seconds and peak gigabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "haltwise", "compare", val, test]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the command failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e9


def main(rows: tuple[int, ...] = (250_000, 1_000_000), repeats: int = 3) -> None:
    print("| Rows | Format | Median seconds | Range | CPU seconds | Peak GB |\n|---|---|---|---|---|---|")
    for count in rows:
        with TemporaryDirectory() as folder:
            stems = [Path(folder, name) for name in ("val", "test")]
            # A child inherits its parent's peak memory, so this process must stay small.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                list(pool.map(write, stems, [count] * 2, range(2)))
            rounds = [
                [run(*(stem.with_suffix(suffix) for stem in stems)) for suffix in FORMATS]
                for _ in range(repeats)
            ]
        for suffix, runs in zip(FORMATS, zip(*rounds, strict=True), strict=True):
            seconds, cpu, peak = zip(*runs, strict=True)
            print(
                f"| {count:,} | {suffix} | {statistics.median(seconds):.1f} | {min(seconds):.1f} to "
                f"{max(seconds):.1f} | {statistics.median(cpu):.1f} | {max(peak):.2f} |"
            )


if __name__ == "__main__":
    tyro.cli(main)
