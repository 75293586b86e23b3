"""The pipeline for text classification, with one label or many."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from haltwise.pipelines.base import Pipeline, as_list
from haltwise.utils.errors import InputError, unknown

Function = Literal["softmax", "sigmoid", "none"]

FUNCTIONS: dict[str, Any] = {
    "softmax": lambda logits: softmax(logits, -1),
    "sigmoid": expit,
    "none": np.asarray,
}
_BEST_ONLY: Any = object()  # no top_k was given, which transformers tells from a top_k of 1


class TextClassification(Pipeline):
    """A text, a dict with a `text` and a `text_pair`, or a list of either."""

    def __call__(self, inputs: Any, *more: Any, **options: Any) -> Any:
        """As in transformers, one text's result stays in a list unless the call itself gives a top_k."""
        result = super().__call__(inputs, *more, **options)
        return [result] if isinstance(inputs, str) and "top_k" not in options else result

    def answer(
        self,
        inputs: Any,
        *,
        top_k: int | None = _BEST_ONLY,
        function_to_apply: Function | None = None,
        batch_size: int | None = None,
    ) -> Any:
        function = (
            function_to_apply or ("softmax" if self.exits.task == "classification" else "sigmoid")
        ).lower()
        if function not in FUNCTIONS:
            raise unknown("function_to_apply", function, FUNCTIONS)
        is_one = isinstance(inputs, str | Mapping)
        texts = [*map(_as_text, [inputs] if is_one else as_list(inputs))]
        scores = FUNCTIONS[function](self.logits(texts, batch_size)) if texts else []
        results: list[Any] = []
        for row in scores:
            best = np.argsort(-row, kind="stable")[: 1 if top_k is _BEST_ONLY else top_k]
            labelled = [{"label": self.exits.class_names[each], "score": float(row[each])} for each in best]
            results.append(labelled[0] if top_k is _BEST_ONLY else labelled)
        return results[0] if is_one else results

    def logits(self, texts: list[Any], batch_size: int | None) -> NDArray:
        found = self.run(texts, batch_size).logits
        assert found is not None
        return self.runner.inputs.own_logits(found)


def _as_text(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    if "text" not in given or given.keys() - {"text", "text_pair"}:
        raise InputError(f'a dict must have "text", and may have "text_pair", not {list(given)!r:.80}')
    return given["text"] if given.get("text_pair") is None else (given["text"], given["text_pair"])
