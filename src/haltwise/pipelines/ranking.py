"""The pipelines that rank candidates: a reranker, and zero-shot classification.

A call that the policy was not certified for, such as one for more documents, runs every layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax

from haltwise.inference.inputs.candidates import LabelCandidates
from haltwise.inference.runner import Runner
from haltwise.models.options import CandidateOptions
from haltwise.pipelines.base import Pipeline, as_list
from haltwise.pipelines.texts import TextClassification
from haltwise.tasks.queries import MOST_DOCUMENTS
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json

Activation = Callable[[torch.Tensor], torch.Tensor]


class Reranking(TextClassification):
    """It also has `rank` and `predict`, as sentence-transformers' CrossEncoder has them."""

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        activation_fn: Activation | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> list[Json]:
        """The documents, best first. Past the certified top k, a score may say only where one stopped."""
        documents = as_list(documents) if not isinstance(documents, str) else documents
        data = self.dataset([(query, documents)])
        if top_k is not None and top_k < 0:
            raise InputError(f"top_k cannot be negative, as {top_k} is")
        if not documents:
            return []
        is_covered = top_k is None or top_k <= self.exits.top_k
        found = self.runner.predict(data, self.policy) if is_covered else self.runner.predict_in_full(data)
        assert found.logits is not None
        scores = self._activated(found.logits[0], activation_fn)
        return [
            {"corpus_id": int(at), "score": float(scores[at])}
            | ({"text": documents[at]} if return_documents else {})
            for at in np.argsort(-found.logits[0], kind="stable")[:top_k]
        ]

    def predict(
        self,
        pairs: Any,
        *,
        activation_fn: Activation | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Any:
        """Each pair's own score, which takes every layer."""
        pairs = as_list(pairs)
        is_one = bool(pairs) and isinstance(pairs[0], str)
        scores = self._activated(self.logits([pairs] if is_one else pairs, batch_size)[:, 0], activation_fn)
        return scores[0] if is_one else scores

    def logits(self, texts: list[Any], batch_size: int | None) -> NDArray:
        rows_of: dict[str, list[int]] = {}
        for row, pair in enumerate(texts):
            if isinstance(pair, str) or len(pair) != 2:
                raise InputError("a reranker takes pairs of a query and a document; or call its rank method")
            rows_of.setdefault(pair[0], []).append(row)
        logits = np.empty((len(texts), 1), np.float32)
        for query, rows in rows_of.items():
            for start in range(0, len(rows), MOST_DOCUMENTS):
                own = rows[start : start + MOST_DOCUMENTS]
                found = self.runner.predict_in_full(self.dataset([(query, [texts[row][1] for row in own])]))
                assert found.logits is not None
                logits[own] = found.logits.T
        return logits

    def _activated(self, logits: NDArray, activation: Activation | None) -> NDArray:
        if activation:
            return activation(torch.from_numpy(logits)).numpy()
        return logits if self.exits.raw_scores else expit(logits.astype(np.float64))


class ZeroShotClassification(Pipeline):
    """A text or a list of texts. The labels are by default those that it was certified for."""

    def answer(
        self,
        inputs: Any,
        candidate_labels: str | Sequence[str] = (),
        *,
        hypothesis_template: str | None = None,
        multi_label: bool = False,
        batch_size: int | None = None,
    ) -> Any:
        if multi_label:
            raise InputError("multi_label is not supported: this model keeps only each text's best label")
        chosen = CandidateOptions.parse(
            {"candidate_labels": candidate_labels, "hypothesis_template": hypothesis_template}
        )
        asked = self.exits.with_options(chosen)
        texts = [inputs] if isinstance(inputs, str) else as_list(inputs)
        data = self.dataset(texts)
        labels = self.exits.candidate_labels
        if (
            set(asked.candidate_labels) == set(labels)
            and asked.hypothesis_template == self.exits.hypothesis_template
        ):
            found = self.runner.predict(data, self.policy)
        else:
            own = self.runner.inputs
            own.warn_once("these are not the labels and template that were certified, so every layer runs")
            other = LabelCandidates(own.tokenizer, asked, own.batch_tokens, own.most_padding)
            found = Runner(self.runner.backend, other).predict_in_full(data)
            labels = asked.candidate_labels
        results = []
        for text, logits in zip(texts, () if found.logits is None else found.logits, strict=True):
            order = np.argsort(-logits, kind="stable")
            scores = softmax(logits)[order].tolist()
            results.append({"sequence": text, "labels": [labels[each] for each in order], "scores": scores})
        return results[0] if isinstance(inputs, str) else results
