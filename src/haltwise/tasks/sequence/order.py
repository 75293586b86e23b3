"""The order in which training visits a fixed set of examples."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from haltwise.tasks.sequence.examples import Examples

Stream = Callable[[int], Examples]  # a step, from 0, to its batch


def shuffled_passes(examples: Examples, size: int, seed: int) -> Stream:
    """Pass after pass, each in a new order that spreads every length evenly.

    All batches then have nearly the same number of tokens, and so one shape serves them all.
    """
    count = len(examples)
    _, length_class, sizes = np.unique(examples.lengths, return_inverse=True, return_counts=True)

    @lru_cache(maxsize=2)
    def order(number: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([seed, number])
        by_length = np.lexsort((rng.random(count), length_class))
        rank = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
        return by_length[((rank + rng.random(count)) / np.repeat(sizes, sizes)).argsort()]

    def batch(step: int) -> Examples:
        passes, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
        return examples[np.concatenate([order(int(n))[places[passes == n]] for n in np.unique(passes)])]

    return batch
