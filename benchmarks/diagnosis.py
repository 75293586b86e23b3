"""The time that a diagnosis takes on records of Huginn's shape, with random hidden states.

python benchmarks/diagnosis.py
"""

import time

import numpy as np
import tyro

import haltwise as hw


def main(rows: int = 1500, loops: int = 32, width: int = 5280) -> None:
    def record(seed: int) -> hw.Trajectories:
        rng = np.random.default_rng(seed)
        labels = rng.integers(4, size=rows)
        logits = (rng.normal(size=(rows, loops, 4)) + np.eye(4)[labels][:, None] / 2).cumsum(1)
        hidden = rng.standard_normal((rows, loops, width), np.float32)
        return hw.Trajectories.from_arrays(logits, labels=labels, hidden=hidden)

    val, test = record(0), record(1)
    for refit in (True, False):
        start = time.perf_counter()
        hw.diagnose(val, test, refit=refit)
        print(f"refit={refit}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
