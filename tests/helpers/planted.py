"""Records whose faults are known, because they were planted."""

import numpy as np

from haltwise.core.certificate import Certificate
from haltwise.core.policy import certified_by
from haltwise.core.trajectories import Trajectories

LOOPS, CHOICES = 6, 5


def planted_arrays(seed, rows=2000, *, gate="good", ceiling=1.0, width=0, telling=True, latest=4):
    """Each row is solved from its own loop on, unless it is among the 1 - `ceiling` that never are.

    Once the answer is final the logits become confident (if `telling`), the hidden state shows it, and
    a good gate fires. The labels depend on the seed alone, so two models can share their examples.
    """
    rng = np.random.default_rng(seed)
    labels, needs = rng.integers(CHOICES, size=rows), rng.integers(1, latest + 1, rows)
    final = np.arange(1, LOOPS + 1) >= needs[:, None]
    solved = final & (rng.random(rows) < ceiling)[:, None]
    wrong = (labels[:, None] + np.where(final, 1, rng.integers(1, CHOICES, (rows, LOOPS)))) % CHOICES
    answers = np.where(solved, labels[:, None], wrong)
    sureness = 1 + rng.random((rows, LOOPS)) + 4 * final * telling
    arrays = {"logits": np.eye(CHOICES)[answers] * sureness[..., None], "labels": labels, "difficulty": needs}
    noise = rng.normal(size=(rows, LOOPS))
    gates = {"good": np.where(final, 6, -6) + noise, "noise": noise, "first": noise + 30, "last": noise - 30}
    if gate:
        arrays["gate_logits"] = gates[gate]
    if width:
        arrays["hidden"] = rng.normal(size=(rows, LOOPS, width))
        arrays["hidden"][..., 0] = 100 + final + 0.1 * rng.normal(size=(rows, LOOPS))
    return arrays


def planted(seed, rows=2000, **faults):
    return Trajectories.from_arrays(**planted_arrays(seed, rows, **faults))


def split(seed, rows=2000, **faults):
    return planted(2 * seed, rows, **faults), planted(2 * seed + 1, rows, **faults)


def gradual_arrays(seed, rows, *, width=0):
    """Evidence for the label grows loop by loop through noise, so every threshold has its own risk."""
    rng = np.random.default_rng(seed)
    labels, speed = rng.integers(CHOICES, size=rows), rng.uniform(0.5, 3, rows)
    steps = rng.normal(size=(rows, LOOPS, CHOICES)) + (np.eye(CHOICES)[labels] * speed[:, None])[:, None]
    arrays = {"logits": steps.cumsum(1), "labels": labels, "difficulty": -speed}
    if width:
        arrays["hidden"] = arrays["logits"] @ np.random.default_rng(0).normal(size=(CHOICES, width))
        arrays["gate_logits"] = arrays["logits"].max(-1) - 5
    return arrays


def gradual(seed, rows, *, width=0, **more):
    return Trajectories.from_arrays(**gradual_arrays(seed, rows, width=width) | more)


def shaped(seed, shape, gate=None, rows=3000):
    """A trajectory of a known shape. A row is right, and confident, at the loops from `first` to `last`."""
    rng = np.random.default_rng(seed)
    labels, ones, loops = rng.integers(CHOICES, size=rows), np.ones(rows), np.arange(1, LOOPS + 1)
    first, last = {
        "rising": (rng.integers(1, 5, rows), LOOPS * ones),
        "flat": (ones, LOOPS * ones),
        "overthinking": (rng.integers(1, 4, rows), rng.integers(3, LOOPS + 1, rows)),
        "last loop only": (LOOPS * ones, LOOPS * ones),
    }[shape]
    ready = (loops >= first[:, None]) & (loops <= last[:, None])
    right = ready & (rng.random(rows) < 0.9)[:, None]
    answers = (labels[:, None] + ~right * rng.integers(1, CHOICES, (rows, LOOPS))) % CHOICES
    logits = np.eye(CHOICES)[answers] * (1 + rng.random((rows, LOOPS)) + 4 * ready)[..., None]
    noise = rng.normal(size=(rows, LOOPS))
    gates = {
        "good": np.where(ready, 8, -8) + noise,
        "noise": noise - 2,
        "first": noise + 30,
        "last": noise - 30,
    }
    return Trajectories.from_arrays(logits, labels=labels, gate_logits=gates.get(gate))


def certified(policy, record):
    """The policy, as if this record had certified it."""
    return certified_by(policy, Certificate(certified=True, origin=record.origin, loops=record.loops))
