"""The inputs of a `Contest`: a query with its documents, or a text with the labels that it might have.

A dataset has a row for each query or text. The model runs on pairs, of which one query's are a batch, and a
record has a row for each pair.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from haltwise.core.contest import NEAR
from haltwise.core.labels import Labels
from haltwise.core.policy import Policy
from haltwise.inference.engine import Batches
from haltwise.inference.exits import Exits, concatenate_padded
from haltwise.inference.inputs.texts import TextInputs, tokenise
from haltwise.tasks import queries
from haltwise.tasks.base import Dataset, as_rows
from haltwise.tasks.options import TextOptions
from haltwise.tasks.queries import Queries, as_query, ndcg
from haltwise.tasks.tables.reader import Table
from haltwise.utils.errors import InputError, error_context

Pair = tuple[str, str]


@dataclass(frozen=True)
class Lists(Batches):
    """Each list of candidates is a batch of its own."""

    ends: Sequence[int] = ()

    def __iter__(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        for start, end in pairwise([0, *self.ends]):
            if end > start:
                yield np.arange(start, end), self.inputs[start:end]


class CandidateInputs(TextInputs):
    unit = "candidate"
    timed_rows = 32

    @abstractmethod
    def pairs(self, given: Any) -> list[Pair]:
        """One input's candidates."""

    def model_inputs(self, data: Dataset) -> list[Pair]:
        return [pair for each in data.inputs for pair in self.pairs(each)]

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        tokens = tokenise(self.tokenizer, self.model_inputs(data))
        lengths = np.array([len(each) for each in tokens], np.int64)
        return Lists(tokens, lengths, self.batch_tokens, len(tokens), ends=self.ends(data))

    def record_rows(self, data: Dataset) -> Dataset:
        owners = np.repeat(np.arange(len(data)), np.diff([0, *self.ends(data)]))
        rows = data.take(owners)
        groups = owners if data.groups is None else rows.groups
        return replace(rows, labels=Labels(), ids=None, groups=groups)

    def own_logits(self, logits: NDArray) -> NDArray:
        return logits[..., :1]

    def by_input(self, data: Dataset, exits: Exits) -> Exits:
        """An input's logits are its candidates' scores, and its depth is their mean."""
        if not len(data):
            return exits
        logits = np.empty((0, 2), np.float32) if exits.logits is None else exits.logits
        lists = [slice(*each) for each in pairwise([0, *self.ends(data)])]
        scores = concatenate_padded(
            [final_scores(logits[each], exits.depths[each])[None] for each in lists], -np.inf
        )
        depths = np.array([exits.depths[each].mean() if each.stop > each.start else 0.0 for each in lists])
        confidence = np.array(
            [softmax(each).max() if np.any(each != -np.inf) else 1 for each in scores], np.float32
        )
        return Exits(self._answers(scores), depths, confidence, None, scores.shape[1], scores)

    def _answers(self, scores: NDArray) -> NDArray[np.int64]:
        return scores.argmax(1)

    def ends(self, data: Dataset) -> list[int]:
        """Where each input's candidates end."""
        return np.cumsum([len(self.pairs(each)) for each in data.inputs], dtype=int).tolist()


class LabelCandidates(CandidateInputs):
    """Texts for zero-shot classification. A table's own labels are not read."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.answer_names = self.exits.candidate_labels

    @property
    def graph_names(self) -> tuple[str, ...]:
        """The hypotheses."""
        return tuple(self.exits.hypothesis_template.format(label) for label in self.exits.candidate_labels)

    def pairs(self, given: str) -> list[Pair]:
        if not isinstance(given, str):
            raise InputError("zero-shot classification takes single texts, and these are pairs")
        return [(given, hypothesis) for hypothesis in self.graph_names]

    def from_table(self, table: Table, options: TextOptions, policy: Policy | None) -> Dataset:
        return replace(super().from_table(table, options, policy), labels=Labels(None, self.answer_names))


class DocumentCandidates(CandidateInputs):
    """Queries for a reranker. A query's answer is the indices of its top documents, and then -1."""

    reads_in_parts = False  # a query's documents may be on rows that lie far apart
    answers_empty = False
    timed_rows = 8

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.answer_names = None

    def pairs(self, given: queries.Query) -> list[Pair]:
        return [(given.text, document) for document in given.documents]

    def from_program(self, data: Dataset, labels: Any, policy: Policy | None) -> Dataset:
        if labels is not None:
            raise InputError("a reranker's record takes no labels; it is judged by its own top documents")
        rows = []
        for row, each in enumerate(as_rows(data.inputs)):
            with error_context(f"the input at index {row}"):
                rows.append(as_query(each))
        return replace(Queries(**vars(data)), inputs=rows)

    def other_metrics(self, data: Dataset, logits: NDArray, depths: NDArray[np.int64]) -> dict[str, float]:
        top_k = self.exits.top_k
        found = []
        for query, each in zip(data.inputs, pairwise([0, *self.ends(data)]), strict=True):
            if query.relevance:
                scores = final_scores(logits[slice(*each)], depths[slice(*each)])
                found.append(ndcg(np.argsort(-scores, kind="stable"), query.relevance, top_k))
        return {f"nDCG@{top_k}": float(np.nanmean(found))} if np.isfinite(found).any() else {}

    def _answers(self, scores: NDArray) -> NDArray[np.int64]:
        order = np.argsort(-scores, 1, kind="stable")[:, : self.exits.top_k]
        return np.where(np.take_along_axis(scores, order, 1) == -np.inf, -1, order)


def final_scores(logits: NDArray, depths: NDArray[np.int64]) -> NDArray[np.float32]:
    """One list's scores, from a `Contest`'s logits at each candidate's exit.

    Those that ran deepest keep their own. Each other lies below all that went on, by its gap when it stopped.
    """
    scores = logits[:, 0].copy()
    for depth in np.unique(depths)[-2::-1]:
        stopped = depths == depth
        scores[stopped] = scores[depths > depth].min() - (logits[stopped, 1] - scores[stopped]).clip(min=NEAR)
    return scores
