"""What all pipelines share."""

from collections.abc import Callable, Iterable
from typing import Any

from haltwise.core.policy import Policy
from haltwise.inference.exits import Exits
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.runner import Runner
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json


class Pipeline:
    """Texts are always padded, and truncated to the model's length."""

    def __init__(self, runner: Runner[TextInputs], policy: Policy, defaults: Json) -> None:
        self.runner = runner
        self.policy = policy
        self.defaults = defaults
        self.exits = runner.inputs.exits

    def __call__(self, inputs: Any, *more: Any, **options: Any) -> Any:
        options = self.defaults | options
        for name in ("padding", "truncation"):
            options.pop(name, None)
        longest = self.runner.inputs.tokenizer.longest
        if options.pop("max_length", None) not in (None, longest):
            raise InputError(
                f"max_length cannot be changed: the policy is for texts of up to {longest} tokens"
            )
        return self.answer(inputs, *more, **options)

    answer: Callable[..., Any]  # takes a call's inputs and its own options

    def run(self, rows: list[Any], batch_size: int | None = None) -> Exits:
        return self.runner.predict(self.dataset(rows), self.policy, batch_size)

    def dataset(self, rows: list[Any]) -> Dataset:
        return self.runner.inputs.from_program(Dataset(inputs=rows), None, self.policy)


def as_list(inputs: Any) -> list[Any]:
    if not isinstance(inputs, Iterable) or hasattr(inputs, "columns"):
        raise InputError(f"give a text or a list of texts, not a {type(inputs).__name__}")
    return list(inputs)
