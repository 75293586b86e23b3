"""Entities in sequences of tags, grouped as transformers' "simple" aggregation groups them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

OUTSIDE = "O"


def entity_type(tag: str) -> str:
    return tag[2:] if tag.startswith(("B-", "I-")) else tag


def entity_ends(tags: NDArray, names: Sequence[str], mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """[..., P]: where an entity ends, a number that tells its start and its type; and elsewhere -1.

    An entity is a run of one type, which a B- tag begins anew. Masked positions are outside.
    """
    types = list(dict.fromkeys([OUTSIDE, *map(entity_type, names)]))
    tags = np.where(mask, tags, 0)
    kind = np.array([types.index(entity_type(name)) for name in names])[tags] * mask
    begins = np.array([name.startswith("B-") for name in names])[tags]
    begins[..., 0] = True
    begins[..., 1:] |= kind[..., 1:] != kind[..., :-1]
    starts = np.maximum.accumulate(begins * np.arange(tags.shape[-1]), -1)
    return np.where(np.roll(begins, -1, -1) & (kind > 0), starts * len(types) + kind, -1)


def entities(tags: NDArray, names: Sequence[str], mask: NDArray[np.bool_]) -> list[tuple[int, int, str]]:
    """One row's entities: each one's first and last position, and its type."""
    ends = entity_ends(tags, names, mask)
    count = len({OUTSIDE, *map(entity_type, names)})
    return [
        (int(ends[end] // count), int(end), entity_type(names[tags[end]]))
        for end in np.flatnonzero(ends >= 0)
    ]
