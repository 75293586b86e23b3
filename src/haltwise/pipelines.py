"""`haltwise.pipeline`: a folder under its own policy, called as transformers' pipeline is."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.special import expit, softmax

from haltwise.core.policy import Policy
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.loading import load
from haltwise.inference.model import Model, runner_of
from haltwise.inference.predictions import Predictions
from haltwise.utils.errors import InputError, unknown
from haltwise.utils.storage import Json, PathLike

Function = Literal["softmax", "sigmoid", "none"]

FUNCTIONS: dict[str, Any] = {
    "softmax": lambda logits: softmax(logits, -1),
    "sigmoid": expit,
    "none": np.asarray,
}
_BEST_ONLY: Any = object()  # no top_k was given, which transformers tells from a top_k of 1


def pipeline(folder: PathLike, *, device: str = "auto", dtype: str = "auto", **defaults: Any) -> Any:
    """Open an export or a run's folder as transformers' pipeline for its task, under the folder's policy.

    `defaults` are options for every call, such as `top_k` or `batch_size`.
    """
    file = Path(folder).expanduser() / "policy.json"
    if not file.is_file():
        raise InputError(
            f"{folder}: has no policy.json; give the --out of haltwise speedup, finetune or export"
        )
    policy = Policy.load(file)
    model = load(folder, like=policy, device=device, dtype=dtype)
    runner = runner_of(model)
    if not isinstance(runner.inputs, TextInputs):
        raise InputError(f"{folder}: is no model of texts, so it has no pipeline; open it with haltwise.load")
    if runner.backend.info.own_policy:
        return TextClassification(model, None, defaults)
    runner.resolve(policy)  # which refuses another model's policy now, and not at the first call
    return TextClassification(model, policy, defaults)


class Pipeline:
    """Texts are always padded, and truncated to the model's length."""

    def __init__(self, model: Model, policy: Policy | None, defaults: Json) -> None:
        self.model = model
        self.policy = policy
        self.defaults = defaults
        self.inputs: TextInputs = runner_of(model).inputs
        self.names = self.inputs.exits.class_names

    def __call__(self, inputs: Any, *more: Any, **options: Any) -> Any:
        options = self.defaults | options
        for name in ("padding", "truncation"):
            options.pop(name, None)
        longest = self.inputs.tokenizer.longest
        if options.pop("max_length", None) not in (None, longest):
            raise InputError(
                f"max_length cannot be changed: the policy is for texts of up to {longest} tokens"
            )
        return self.answer(inputs, *more, **options)

    def answer(self, inputs: Any, *more: Any, **options: Any) -> Any:
        raise NotImplementedError

    def predict(self, rows: Any, batch_size: int | None) -> Predictions:
        return self.model.predict(rows, policy=self.policy, batch_size=batch_size)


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
        function = (function_to_apply or "softmax").lower()
        if function not in FUNCTIONS:
            raise unknown("function_to_apply", function, FUNCTIONS)
        is_one = isinstance(inputs, str | Mapping)
        found = self.predict([*map(_as_text, [inputs] if is_one else _as_list(inputs))], batch_size)
        scores = FUNCTIONS[function](found.logits) if len(found) else []
        results: list[Any] = []
        for row in scores:
            best = np.argsort(-row, kind="stable")[: 1 if top_k is _BEST_ONLY else top_k]
            labelled = [{"label": self.names[each], "score": float(row[each])} for each in best]
            results.append(labelled[0] if top_k is _BEST_ONLY else labelled)
        return results[0] if is_one else results


def _as_list(inputs: Any) -> list[Any]:
    if not isinstance(inputs, Iterable) or hasattr(inputs, "columns"):
        raise InputError(f"give a text or a list of texts, not a {type(inputs).__name__}")
    return list(inputs)


def _as_text(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    if "text" not in given or given.keys() - {"text", "text_pair"}:
        raise InputError(f'a dict must have "text", and may have "text_pair", not {list(given)!r:.80}')
    return given["text"] if given.get("text_pair") is None else (given["text"], given["text_pair"])
