"""Attention that reads keys and values where they lie in the cache, for float32 on a CPU.

Tokens that are at different loops have theirs in different layers of the cache, and PyTorch's attention would
need them copied together. Here each score is an entry of a sparse product, and each output a weighted bag.
"""

import warnings
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


class InPlaceAttention:
    """For one query of each of N tokens, in any layer.

    `entries` [N, L] are the cache's entries that each attends to, ascending, and `bias` [N, L] is its mask.
    """

    def __init__(
        self, entries: NDArray[np.int64], bias: NDArray[np.float32], heads: int, kv_heads: int
    ) -> None:
        _mention_sparse_tensors()
        self.kv_heads = kv_heads
        # An entry is 2 * kv_heads vectors: its keys, and then its values.
        keys = entries[:, None] * 2 * kv_heads + (np.arange(heads) * kv_heads // heads)[:, None]
        self.keys = torch.from_numpy(keys.reshape(-1, entries.shape[1]))  # [N * heads, L]
        self.reach = int(keys.max()) + 1
        self.starts = torch.arange(0, keys.size + 1, entries.shape[1])
        self.pattern = torch.sparse_csr_tensor(
            self.starts,
            self.keys.view(-1),
            torch.from_numpy(bias.repeat(heads, 0).ravel()),
            (len(self.keys), self.reach),
            check_invariants=False,
        )

    def __call__(self, queries: Tensor, entries: Tensor) -> Tensor:
        """`queries` are [N, 1, heads, head size], and a layer's `entries` [any, 2, kv_heads, head size]."""
        size = queries.shape[-1]
        vectors = entries.view(-1, size)
        scores = torch.sparse.sampled_addmm(
            self.pattern, queries.reshape(-1, size), vectors[: self.reach].T, alpha=size**-0.5
        )
        shares = scores.values().view_as(self.keys).softmax(1).view(-1)
        mixed = F.embedding_bag(
            self.keys.view(-1),
            vectors[self.kv_heads :],
            self.starts,
            mode="sum",
            per_sample_weights=shares,
            include_last_offset=True,
        )
        return mixed.view(queries.shape)


@cache
def _mention_sparse_tensors() -> None:
    """PyTorch says once that this layout is in beta, which is nothing that a user can act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1).to_sparse_csr()
