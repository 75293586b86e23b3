"""A batch of token sequences as a prefix tree, so that every shared prefix is computed once.

A question's choices branch from its prompt, and questions branch from the shots that they share. The
nodes lie in one row, depth first, so there is no padding and no cache: a layer takes all of them at once,
and each attends to its ancestors. Node j is an ancestor of node i exactly when j ≤ i < ends[j].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise.inference.engine import Batches
from haltwise.models.lm.attention import Rotation, additive_mask, attention
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids

# Queries attend in blocks. Small blocks waste less on masked pairs; a GPU wants few, large calls.
CPU_BLOCK = 128
GPU_BLOCK = 1024
MAX_AFTER_PREFIX = 8192  # tokens by which a batch may grow to make use of a long shared prefix


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def tree_order(sequences: Sequence[Ids]) -> list[int]:
    """Return an order in which sequences with a common prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


class Tree:
    """The attention backend for a tree's tokens `ids` [1, nodes]. `paths` has each sequence's nodes."""

    def __init__(self, sequences: Sequence[Ids], network: Network) -> None:
        ids, positions, ends = np.empty((3, sum(map(len, sequences))), np.int64)
        self.paths = [ids[:0]] * len(sequences)
        size = 0
        previous = ids[:0]
        path = ids[:0]
        for index in tree_order(sequences):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            new = np.arange(size, size + len(sequence) - shared)
            ids[new] = sequence[shared:]
            positions[new] = np.arange(shared, len(sequence))
            size = size + len(new)
            previous = sequence
            path = np.concatenate([path[:shared], new])
            ends[path] = size
            self.paths[index] = path
        self.device = network.embeddings.device
        dtype = network.embeddings.dtype
        self.ids, self.positions = self.tensor(ids[None, :size]), self.tensor(positions[None, :size])
        self.rotate = Rotation(network.rotary, self.positions, dtype)
        self.blocks = list(self._blocks(ends[:size], dtype))

    def __len__(self) -> int:
        return self.ids.shape[1]

    def tensor(self, array: NDArray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        attended = [
            attention(
                queries[:, block],
                keys.index_select(1, visible),
                values.index_select(1, visible),
                mask(window),
            )
            for block, visible, mask in self.blocks
        ]
        return torch.cat(attended, 1)

    def _blocks(self, ends: Ids, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, "BlockMask"]]:
        """Yield each block of queries, the nodes that any of them attends to, and their mask."""
        step = CPU_BLOCK if self.ids.is_cpu else GPU_BLOCK
        for start in range(0, len(ends), step):
            stop = min(start + step, len(ends))
            visible = np.flatnonzero(ends[:stop] > start)
            nodes = torch.arange(start, stop, device=self.device)[:, None]
            mask = BlockMask(
                nodes, self.tensor(visible), self.tensor(ends[visible]), self.positions[0], dtype
            )
            yield slice(start, stop), mask.visible, mask


class BlockMask:
    """A block's attention mask. It is cached across layers, unless such masks would fill the memory."""

    MAX_CACHED_COLUMNS = 4096

    def __init__(
        self, nodes: Tensor, visible: Tensor, ends: Tensor, positions: Tensor, dtype: torch.dtype
    ) -> None:
        self.nodes = nodes
        self.visible = visible
        self.ends = ends
        self.positions = positions
        self.dtype = dtype
        self.kept: dict[int | None, Tensor] = {}  # by sliding window

    def __call__(self, window: int | None) -> Tensor:
        if window in self.kept:
            return self.kept[window]
        attends = (self.visible <= self.nodes) & (self.nodes < self.ends)
        if window:
            attends &= self.positions[self.nodes] - self.positions[self.visible] < window
        mask = additive_mask(attends, self.dtype)
        if len(self.visible) <= self.MAX_CACHED_COLUMNS:
            self.kept[window] = mask
        return mask


@dataclass(frozen=True)
class TreeBatches(Batches):
    """Batches that group inputs by the prefix of their `prompt`, and count shared tokens once."""

    def __iter__(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        prompts = [item.prompt for item in self.inputs]
        rows: list[int] = []
        spent = 0
        for row in tree_order(prompts):
            shared = shared_length(prompts[rows[-1]], prompts[row]) if rows else 0
            # Every batch computes the shared prefix again, so it should be a small part of each.
            budget = max(self.most_tokens, shared + min(7 * shared, MAX_AFTER_PREFIX))
            if rows and (spent + self.tokens[row] - shared > budget or len(rows) == self.most_rows):
                yield np.array(rows), [self.inputs[row] for row in rows]
                rows = []
                spent = 0
                shared = 0
            rows.append(row)
            spent += self.tokens[row] - shared
        if rows:
            yield np.array(rows), [self.inputs[row] for row in rows]
