"""A language model as a LoopedModel whose rows are questions, and whose logits are the choices' scores."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.inference.backend import ModelInfo, TorchBackend
from haltwise.inference.engine import Batches
from haltwise.inference.scoring.questions import Encoded
from haltwise.inference.scoring.tree import Tree, TreeBatches
from haltwise.models.lm.checkpoint import Checkpoint
from haltwise.models.lm.network import Network
from haltwise.utils.devices import varying_shapes

# The head is applied in chunks of this many logits.
CPU_LOGITS = 2**22
GPU_LOGITS = 2**26
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192


def head_chunks(network: Network, count: int) -> Iterator[slice]:
    step = max(1, (CPU_LOGITS if network.embeddings.is_cpu else GPU_LOGITS) // len(network.embeddings))
    return (slice(start, start + step) for start in range(0, count, step))


class ChoiceLayout:
    """A batch's tree, and the nodes at which the choices' tokens are predicted."""

    def __init__(self, questions: Sequence[Encoded], network: Network) -> None:
        self.questions = questions
        self.network = network
        columns = len(questions[0].divisors)
        cells, prompts, choices = zip(
            *(
                (row * columns + column, question.prompt, choice)
                for row, question in enumerate(questions)
                for column, choice in enumerate(question.choices)
            ),
            strict=True,
        )
        self.rows = np.array(cells) // columns  # of each path
        self.tree = tree = Tree(
            [np.concatenate([p, c[:-1]]) for p, c in zip(prompts, choices, strict=True)], network
        )
        readers = [path[len(prompt) - 1 :] for path, prompt in zip(tree.paths, prompts, strict=True)]
        self.prompt_ends = tree.tensor(
            np.array([nodes[0] for nodes in readers])[np.array(cells) % columns == 0]
        )
        # One entry for each token of each choice, in the order of the nodes that predict them.
        order = np.concatenate(readers).argsort(kind="stable")
        nodes, self.reader = np.unique(np.concatenate(readers)[order], return_inverse=True)
        self.nodes = tree.tensor(nodes)
        self.targets = tree.tensor(np.concatenate(choices)[order])
        self.cells = tree.tensor(np.repeat(cells, [len(choice) for choice in choices])[order])
        self.divisors = tree.tensor(np.stack([question.divisors for question in questions]))

    def read(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """[N, C] each: the summed log-probabilities, and how many tokens are not the likeliest."""
        features = self.network.features(state, self.tree)[0, self.nodes]
        parts = []
        for chunk in head_chunks(self.network, len(features)):
            entries = slice(*self.reader.searchsorted([chunk.start, chunk.stop]))
            reader = self.tree.tensor(self.reader[entries] - chunk.start)
            log_p = self.network.head(features[chunk]).log_softmax(-1, dtype=torch.float32)
            chosen = log_p[reader, self.targets[entries]]
            parts.append(torch.stack([chosen, chosen < log_p.amax(-1)[reader]], -1))
        totals = self.divisors.new_full((self.divisors.numel(), 2), -torch.inf)
        totals.index_fill_(0, self.cells, 0).index_add_(0, self.cells, torch.cat(parts))
        return totals[:, 0].view_as(self.divisors), totals[:, 1].view_as(self.divisors)


@dataclass
class ScorerState:
    layout: ChoiceLayout
    nodes: Tensor  # [1, nodes, ...]: the network's state


class Scorer:
    """A LoopedModel over tokenised questions. The gate and the hidden state are the last prompt token's."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.loops = network.loops
        self.has_gate = network.has_gate
        self.logits_cost = network.logits_cost + network.head_cost  # for a token that goes through the head

    def start(self, inputs: Sequence[Encoded]) -> ScorerState:
        layout = ChoiceLayout(inputs, self.network)
        return ScorerState(layout, self.network.embed(layout.tree.ids, layout.tree))

    def step(self, state: ScorerState, loop: int) -> ScorerState:
        return ScorerState(state.layout, self.network.loop(state.nodes, loop, state.layout.tree))

    def observe(self, state: ScorerState, fields: Collection[str]) -> dict[str, Tensor]:
        """Beside logits, it can give the "sums" that they come from, and the "misses" of greedy decoding."""
        layout = state.layout
        seen = {}
        if "logits" in fields:
            sums, misses = layout.read(state.nodes)
            seen = {name: each for name, each in {"sums": sums, "misses": misses}.items() if name in fields}
            seen["logits"] = sums / layout.divisors
        if "hidden" in fields or "gate_logits" in fields:
            seen["hidden"] = self.network.hidden(state.nodes[0, layout.prompt_ends])
        if "gate_logits" in fields and self.has_gate:
            seen["gate_logits"] = self.network.gate(seen["hidden"])
        return seen

    def select(self, state: ScorerState, rows: Tensor) -> ScorerState:
        """Prune the tree to what these questions need."""
        old = state.layout
        kept = rows.tolist()
        new = ChoiceLayout([old.questions[row] for row in kept], self.network)
        old_paths = [old.tree.paths[path] for path in np.flatnonzero(np.isin(old.rows, kept))]
        sources = np.empty(len(new.tree), np.int64)
        sources[np.concatenate(new.tree.paths)] = np.concatenate(old_paths)
        return ScorerState(new, state.nodes[:, new.tree.tensor(sources)])

    @torch.inference_mode()
    @varying_shapes()
    def at_depth(self, inputs: Sequence[Encoded], depth: int) -> dict[str, Tensor]:
        state = self.start(inputs)
        for loop in range(1, depth + 1):
            state = self.step(state, loop)
        return self.observe(state, ("logits", "sums", "misses"))


def language_backend(checkpoint: Checkpoint) -> TorchBackend:
    network = checkpoint.network
    info = ModelInfo(
        fingerprints=lambda: checkpoint.fingerprints,
        step="loop" if network.is_looped else "exit",
        work=network.work,
        placement=(network.embeddings.device, network.embeddings.dtype),
    )
    return TorchBackend(Scorer(network), info)


def tree_batches(network: Network, items: Sequence[Any], batch_size: int | None = None) -> Batches:
    """Batches of questions or spans, in which those that share a prefix are together."""
    tokens = np.array([item.tokens for item in items], np.int64)
    most_tokens = CPU_BATCH_TOKENS if network.embeddings.is_cpu else GPU_BATCH_TOKENS
    return TreeBatches.sized(items, tokens, most_tokens, batch_size)
