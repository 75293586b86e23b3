"""Tells a weight that was initialised again from one that belongs to another model.

A program that sets no seed builds its model with new random weights each time, and must still resume. Those
have the distribution that they had before, and are independent of the earlier ones. Trained weights are
either distributed otherwise, or close to those that they were trained from.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from haltwise.models.fingerprints import checksum

SIGNS = 128
FEWEST_VALUES = 32  # fewer say too little about their distribution, unless they are all equal
SURE = 7  # standard errors, which no redrawn tensor of any model should reach


class Sketch(NamedTuple):
    """A few numbers that stand for a tensor."""

    checksum: str
    size: int
    mean: float
    spread: float  # the mean distance from the mean, which rare large values move little
    signs: str  # for evenly spaced values, "+" where one is above the mean and otherwise "-"


def sketch(weight: Tensor) -> Sketch:
    values = weight.detach().flatten().float().nan_to_num()
    centred = values - values.mean()
    above = centred[:: len(values) // SIGNS | 1][:SIGNS] > 0
    signs = "".join("+" if each else "-" for each in above.tolist())
    mean, spread = (float(each.mean().nan_to_num()) for each in (values, centred.abs()))
    return Sketch(checksum([weight]), len(values), mean, spread, signs)


def is_redrawn(stored: Sequence, now: Sketch) -> bool:
    """Whether a tensor is the stored one, or could be another draw of the same initialisation."""
    before = Sketch(*stored)
    if before.checksum == now.checksum:
        return True
    if now.size < FEWEST_VALUES:
        return now.size == 1 or (len({*before.signs}) > 1) == (len({*now.signs}) > 1)
    noise = SURE * 2 * max(before.spread, now.spread) / math.sqrt(now.size)
    is_alike = abs(before.mean - now.mean) < noise and abs(before.spread - now.spread) < noise
    return is_alike and _correlation(before.signs, now.signs) < SURE / math.sqrt(len(now.signs))


def _correlation(first: str, second: str) -> float:
    """Of two rows of signs. It is 0 where either has only one kind."""
    count = len(first)
    ours = first.count("+") / count
    theirs = second.count("+") / count
    both = sum(a == b == "+" for a, b in zip(first, second, strict=True)) / count
    return (both - ours * theirs) / (math.sqrt(ours * (1 - ours) * theirs * (1 - theirs)) or 1)
