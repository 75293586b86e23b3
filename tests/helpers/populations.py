"""Populations whose true risk is known.

A population is a fixed table of simulated rows. Validation sets are drawn from it with replacement, so a
policy's drop on the whole table is exactly its risk.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import haltwise as hw

MAX_DROP, CLASS_DROP, CONFIDENCE = 0.02, 0.06, 0.95
ROWS, CHOICES, SETS = 40_000, 4, 200


@dataclass
class Population:
    """A table, and how a certificate for it is asked for. `other` is a second model's logits."""

    logits: NDArray
    labels: NDArray | None
    options: dict[str, Any] = field(default_factory=dict)
    other: NDArray | None = None
    group: int = 1  # consecutive rows that are drawn together

    @cached_property
    def table(self) -> hw.Trajectories:
        return hw.Trajectories.from_arrays(self.logits, labels=self.labels)

    @cached_property
    def scores(self) -> NDArray:
        """[N, T], worked out here and not by haltwise."""
        answers = self.logits.argmax(-1)
        right = answers == (answers[:, -1] if self.labels is None else self.labels)[:, None]
        return right.mean(2) if right.ndim == 3 else right.astype(float)

    def calibrated(self, rows: NDArray, **options: Any) -> hw.Policy:
        labels = None if self.labels is None else self.labels[rows]
        groups = np.arange(len(rows)) // self.group
        val = hw.Trajectories.from_arrays(self.logits[rows], labels=labels, groups=groups)
        if self.other is not None:
            options["against"] = hw.Trajectories.from_arrays(self.other[rows], ids=val.ids)
        return hw.calibrate(val, max_drop=MAX_DROP, confidence=CONFIDENCE, **options | self.options)

    def outcome(self, policy: hw.Policy) -> tuple[bool, float]:
        """Whether the policy breaks what it claims, and its true mean depth."""
        depths, claim = policy.depths(self.table), policy.calibration or {}
        reference = self.scores[:, claim.get("reference_depth", 0) - 1]
        if self.other is not None:
            reference = self.other[:, -1].argmax(-1) == self.labels
        drop = reference - self.scores[np.arange(len(depths)), depths - 1]
        broken = drop.mean() > MAX_DROP and claim["method"] != "drifted"
        if "max_class_drop" in claim:
            broken |= any(drop[self.labels == label].mean() > CLASS_DROP for label in range(CHOICES))
        return bool(broken), float(depths.mean())

    def outcomes(self, units: int, sets: int = SETS, **options: Any) -> Iterator[tuple[bool, float]]:
        for seed in range(sets):
            drawn = np.random.default_rng(seed).integers(len(self.logits) // self.group, size=units)
            rows = (drawn[:, None] * self.group + np.arange(self.group)).ravel()
            yield self.outcome(self.calibrated(rows, **options))

    def possible(self) -> float:
        """The mean depth of the cheapest policy within the budget, found with the whole table."""
        return self.outcome(self.calibrated(np.arange(len(self.logits)), certify=False))[1]


def populations() -> dict[str, Population]:
    """All have six loops."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CHOICES, size=ROWS)

    def model(skill: list[float], noise: list[float], ease: NDArray, truth: NDArray = labels) -> NDArray:
        """Logits with a lasting bias for each row, fresh noise at each loop, and a pull towards the label."""
        by_loop = (1, -1, *[1] * truth.ndim)
        pull = (np.eye(CHOICES)[truth] * ease[..., None])[:, None] * np.reshape(skill, by_loop)
        fresh = rng.normal(size=pull.shape) * np.reshape(noise, by_loop)
        return (pull + fresh + rng.normal(size=pull[:, :1].shape)).astype(np.float32)

    def flipping(harmed: float, rescued: float) -> NDArray:
        """Five loops that give one answer, which differs from the sixth's in these fractions of the rows."""
        place = rng.permutation(ROWS) / ROWS
        wrong = np.stack([place < harmed] * 5 + [place >= 1 - rescued], 1)
        return 3 * np.eye(CHOICES, dtype=np.float32)[(labels[:, None] + wrong) % CHOICES]

    ease, rising, calm = rng.uniform(1, 3, ROWS), [0.6, 1.1, 1.5, 1.8, 2, 2.1], [0.4, 0.3, 0.2, 0.1, 0.1, 0]
    settling, cells = model(rising, calm, ease), rng.integers(CHOICES, size=(ROWS // 4, 9))
    wavering = model([0.3, 0.5, 0.65, 0.7, 0.7, 0.7], [0.8, 0.5, 0.3, 0.2, 0.2, 0.2], ease)
    overthinking = model([0.6, 1.3, 1.8, 1.8, 1.4, 1], calm, ease)
    by_text = model(rising, calm, np.repeat(ease[: ROWS // 10], 10))
    grids = model(rising, calm, np.repeat(ease[: len(cells), None] / 2, 9, 1), cells)
    return {
        "Answers settle": Population(settling, labels),
        "Answers flip both ways": Population(wavering, labels),
        "Just over the budget: 2.1% harmed": Population(flipping(0.021, 0), labels, {"readouts": []}),
        "Just over the budget: 6.1% harmed, 4% rescued": Population(
            flipping(0.061, 0.04), labels, {"readouts": []}
        ),
        "No labels": Population(settling, None),
        "Groups of ten rows": Population(by_text, labels, group=10),
        "Against the best fixed depth": Population(overthinking, labels, {"against": "best"}),
        "Against another model": Population(settling, labels, other=model([1.9] * 6, [0] * 6, ease)),
        "A bound of 6% for each class": Population(settling, labels, {"max_class_drop": CLASS_DROP}),
        "By position": Population(grids, cells, {"by_position": True}),
    }
