"""A language model as a LoopedModel whose rows are questions, and whose logits are the choices' scores.

Record all depths of a set of questions in one pass.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.core.arrays import as_array, describe_rows, whole_numbers
from haltwise.core.readouts import Readout
from haltwise.core.recorder import Recorder
from haltwise.inference.engine import Batches, unroll
from haltwise.inference.scoring.questions import Encoded, choice_lengths
from haltwise.inference.scoring.tree import Tree
from haltwise.models.lm.network import Network
from haltwise.tasks.multiple_choice.questions import Question
from haltwise.utils.errors import InputError
from haltwise.utils.progress import Advance
from haltwise.utils.storage import digest

# The head is applied in chunks of this many logits.
CPU_LOGITS, GPU_LOGITS = 2**22, 2**26


def head_chunks(network: Network, count: int) -> Iterator[slice]:
    step = max(1, (CPU_LOGITS if network.embeddings.is_cpu else GPU_LOGITS) // len(network.embeddings))
    return (slice(start, start + step) for start in range(0, count, step))


class Layout:
    """A batch's tree, and the nodes at which the choices' tokens are predicted."""

    def __init__(self, questions: Sequence[Encoded], network: Network) -> None:
        self.questions, self.network = questions, network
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
        self.nodes, self.targets = tree.tensor(nodes), tree.tensor(np.concatenate(choices)[order])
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
class State:
    layout: Layout
    nodes: Tensor  # [1, nodes, ...]: the network's state


class Scorer:
    """The gate and the hidden state are read at the prompt's last token."""

    def __init__(self, network: Network) -> None:
        self.network, self.loops, self.has_gate = network, network.loops, network.has_gate

    def start(self, inputs: Sequence[Encoded]) -> State:
        layout = Layout(inputs, self.network)
        return State(layout, self.network.embed(layout.tree.ids, layout.tree))

    def step(self, state: State, loop: int) -> State:
        return State(state.layout, self.network.loop(state.nodes, loop, state.layout.tree))

    def observe(self, state: State, fields: Collection[str]) -> dict[str, Tensor]:
        """Logits come with the "sums" that they were made from, and the "misses" of greedy decoding."""
        layout, seen = state.layout, {}
        if "logits" in fields:
            seen["sums"], seen["misses"] = layout.read(state.nodes)
            seen["logits"] = seen["sums"] / layout.divisors
        if "hidden" in fields or "gate_logits" in fields:
            seen["hidden"] = self.network.hidden(state.nodes[0, layout.prompt_ends])
        if "gate_logits" in fields and self.has_gate:
            seen["gate_logits"] = self.network.gate(seen["hidden"])
        return seen

    def select(self, state: State, rows: Tensor) -> State:
        """Prune the tree to what these questions need."""
        old, kept = state.layout, rows.tolist()
        new = Layout([old.questions[row] for row in kept], self.network)
        old_paths = [old.tree.paths[path] for path in np.flatnonzero(np.isin(old.rows, kept))]
        sources = np.empty(len(new.tree), np.int64)
        sources[np.concatenate(new.tree.paths)] = np.concatenate(old_paths)
        return State(new, state.nodes[:, new.tree.tensor(sources)])

    @torch.inference_mode()
    def at_depth(self, inputs: Sequence[Encoded], depth: int) -> dict[str, Tensor]:
        state = self.start(inputs)
        for loop in range(1, depth + 1):
            state = self.step(state, loop)
        return self.observe(state, ("logits",))


@torch.inference_mode()
def record_questions(
    scorer: Scorer,
    questions: Sequence[Question],
    batches: Batches,
    given: Mapping[str, Any],
    readouts: Sequence[Readout],
    hidden_bytes: int,
    advance: Advance,
) -> Recorder:
    """`given` has the labels, difficulty, ids and groups that replace the questions' own, or None."""
    if not questions:
        raise InputError("there are no questions to record")
    # Ids and groups do not depend on a question's place, so the parts of a set can be joined.
    ids = [question.id or digest(question.text, question.choices) for question in questions]
    known = dict(given)
    for name, own in {
        "ids": lambda: ids,
        "groups": lambda: [question.group or id_ for question, id_ in zip(questions, ids, strict=True)],
        "labels": lambda: _all_or_none(questions, "answer"),
        "difficulty": lambda: _all_or_none(questions, "difficulty"),
    }.items():
        known[name] = own() if given[name] is None else given[name]
    labels = None if known["labels"] is None else _labels(known["labels"], questions)
    described = describe_rows(len(questions), known | {"tokens": batches.tokens})
    recorder = Recorder(described, readouts=readouts, hidden_bytes=hidden_bytes)
    for rows, inputs in batches:
        loops = list(unroll(scorer, inputs))
        recorder.add(rows, loops, None if labels is None else labels[rows])
        sums = torch.stack([seen["sums"] for seen in loops], 1).numpy(force=True)
        lengths = np.stack([choice_lengths(questions[row], sums.shape[-1]) for row in rows])
        recorder.store(rows, {"choice_sums": sums, "choice_lengths": lengths})
        advance(len(rows))
    return recorder


def _all_or_none(questions: Sequence[Question], name: str) -> list[Any] | None:
    values = [getattr(question, name) for question in questions]
    if all(value is None for value in values):
        return None
    if None in values:
        row = values.index(None)
        raise InputError(
            f"question {questions[row].id or row + 1} has no {name}, but others do; give all or none"
        )
    return values


def _labels(values: Any, questions: Sequence[Question]) -> torch.Tensor:
    labels = whole_numbers("labels", as_array("labels", values))
    if labels.shape != (len(questions),):
        raise InputError(f"there are {len(questions)} questions, but labels has shape {list(labels.shape)}")
    for row, (label, question) in enumerate(zip(labels, questions, strict=True)):
        if not 0 <= label < len(question.choices):
            raise InputError(
                f"question {question.id or row + 1} has the answer {label}, but its choices count from 0 to "
                f"{len(question.choices) - 1}"
            )
    return torch.from_numpy(labels)
