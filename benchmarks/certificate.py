"""How often a certified and an uncertified policy break their budget, where the true risk is known.

The population is a fixed table of simulated rows. Calibration sets are drawn from it with replacement,
so a policy's drop on the whole table is exactly its risk.

    python benchmarks/certificate.py
"""

from collections.abc import Iterator

import numpy as np

import haltwise as hw

LOOPS, CHOICES = 6, 5
MAX_DROP, CONFIDENCE = 0.02, 0.95


def population(rows: int = 40_000) -> hw.Trajectories:
    """Evidence for the label builds up through noise, faster in some rows than in others."""
    rng = np.random.default_rng(0)
    labels, speed = rng.integers(CHOICES, size=rows), rng.uniform(1, 3, rows)
    drift = np.eye(CHOICES)[labels] * speed[:, None]
    logits = (rng.normal(size=(rows, LOOPS, CHOICES)) + drift[:, None]).cumsum(1)
    return hw.Trajectories.from_arrays(logits, labels=labels)


def outcomes(
    table: hw.Trajectories, rows: int, certify: bool, sets: int = 200
) -> Iterator[tuple[float, float]]:
    """Each calibration set's policy: its true drop and its true mean depth."""
    for seed in range(sets):
        drawn = np.random.default_rng(seed).integers(len(table), size=rows)
        val = hw.Trajectories.from_arrays(table.logits[drawn], labels=table.labels[drawn])
        depths = hw.calibrate(val, max_drop=MAX_DROP, confidence=CONFIDENCE, certify=certify).depths(table)
        kept = table.correct[np.arange(len(table)), depths - 1]
        yield table.correct[:, -1].mean() - kept.mean(), depths.mean()


def main() -> None:
    table = population()
    print(f"{table}; max_drop {MAX_DROP}, confidence {CONFIDENCE}, 200 calibration sets\n")
    print("| Rows in a set | Choice | Sets that break the budget | Mean drop | Mean depth |")
    print("|---|---|---|---|---|")
    for rows in (500, 1000, 4000):
        for certify in (True, False):
            drops, depths = np.array(list(outcomes(table, rows, certify))).T
            print(
                f"| {rows:,} | {'certified' if certify else 'uncertified'} | "
                f"{(drops > MAX_DROP).sum()} of 200 | {drops.mean():.2%} | {depths.mean():.2f} |"
            )


if __name__ == "__main__":
    main()
