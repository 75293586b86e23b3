"""Tokenise questions exactly as lm-evaluation-harness does, and fit them into the model's context."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from haltwise.models.lm.tokenizer import Ids, Tokenizer
from haltwise.tasks.base import check_is_rows
from haltwise.tasks.multiple_choice.questions import Question, QuestionSet
from haltwise.tasks.options import Normalisation
from haltwise.utils.errors import InputError, error_context, unknown

MAX_CHOICE_TOKENS = 32_768  # in all the choices of one question


@dataclass(frozen=True)
class Encoded:
    """A tokenised question."""

    prompt: Ids
    choices: Sequence[Ids]
    divisors: NDArray[np.float32]  # [C], for the summed log-probabilities; C may exceed its own choices
    dropped_shots: int = 0

    @property
    def tokens(self) -> int:
        """The number of tokens that it takes alone. A choice's last token is predicted but never read."""
        return len(self.prompt) + sum(len(choice) - 1 for choice in self.choices)


def as_questions(inputs: Any) -> Sequence[Question]:
    """Return the questions of a QuestionSet, or of a list of Questions or (prompt, choices) pairs."""
    if isinstance(inputs, QuestionSet):
        return inputs.questions
    refuse_lone_question(inputs)
    return [_as_question(item, row) for row, item in enumerate(inputs)]


def refuse_lone_question(inputs: Any) -> None:
    if isinstance(inputs, str | Question | Mapping):
        raise InputError("give a list of questions, not one")
    check_is_rows(inputs, "questions")


def _as_question(item: Any, row: int) -> Question:
    match item:
        case Question():
            return item
        case (str() as prompt, [*choices]) if all(isinstance(choice, str) for choice in choices):
            return Question(prompt, tuple(choices))
        case Mapping():
            raise InputError(
                f"input {row} is a dict, but only predict and bench accept dicts, and only if all inputs are "
                "dicts and run under a policy from haltwise evaluate, which stores the prompt template; "
                'otherwise give a pair such as ("2 + 2 =", [" 4", " 5"])'
            )
    raise InputError(f'input {row} must be a pair such as ("2 + 2 =", [" 4", " 5"]), not {item!r:.80}')


def choice_lengths(question: Question, columns: int) -> NDArray[np.int64]:
    """Return the choices' lengths [C] in characters, without the leading space and padded with 0."""
    lengths = [max(1, len(choice.removeprefix(" "))) for choice in question.choices]
    return np.array(lengths + [0] * (columns - len(lengths)), np.int64)


@dataclass(frozen=True)
class QuestionEncoder:
    """Tokenises and checks questions for one model."""

    tokenizer: Tokenizer
    context_length: int

    def encode(
        self, questions: Sequence[Question], normalisation: Normalisation, *, least_choices: int = 2
    ) -> list[Encoded]:
        if normalisation not in get_args(Normalisation):
            raise unknown("normalisation", normalisation, get_args(Normalisation))
        columns = max((len(question.choices) for question in questions), default=0)
        encoded = []
        for row, question in enumerate(questions):
            with error_context(f"question {question.id or row + 1}"):
                if (count := len(question.choices)) < least_choices:
                    raise InputError(f"needs at least {least_choices} choices, but has {count}")
                divisors = np.ones(columns, np.float32)
                if normalisation == "characters":
                    divisors[:count] = choice_lengths(question, count)
                encoded.append(self._fit(question, divisors))
        return encoded

    def pair(self, prompt: str, choices: Sequence[str]) -> tuple[Ids, list[Ids]]:
        """Tokenise a prompt and its choices. Each choice is tokenised joined to the prompt, then cut off."""
        bare = prompt.rstrip()  # trailing spaces move to the choices
        if bare:
            context, *wholes = self.tokenizer.encode([bare, *(prompt + choice for choice in choices)])
            return context, [whole[len(context) :].copy() for whole in wholes]
        if (prefix := self.tokenizer.prefix) is None:
            raise InputError("the prompt is empty, and the tokenizer has no start token to stand for it")
        wholes = self.tokenizer.encode([prompt + choice for choice in choices], special=False)
        return np.array([prefix]), [whole[1:] if prefix in whole[:1] else whole for whole in wholes]

    def _fit(self, question: Question, divisors: NDArray[np.float32]) -> Encoded:
        """Tokenise a question with as many of its shots as the context holds."""
        exceeds = self.tokenizer.surely_exceeds  # refuses huge texts without tokenising them

        def without(dropped: int) -> Encoded | None:
            prompt = question.prompt(dropped_shots=dropped)
            if exceeds(prompt + max(question.choices, key=len), self.context_length + 1):
                return None
            context, choices = self.pair(prompt, question.choices)
            fits = len(context) + max(map(len, choices)) - 1 <= self.context_length
            return Encoded(context, choices, divisors, dropped) if fits else None

        too_many = InputError(f"its choices have more than {MAX_CHOICE_TOKENS:,} tokens in all; give fewer")
        if len(question.choices) > MAX_CHOICE_TOKENS or exceeds("".join(question.choices), MAX_CHOICE_TOKENS):
            raise too_many
        encoded = without(0) or without(
            bisect_left(range(len(question.shots)), True, key=lambda dropped: bool(without(dropped)))
        )
        if encoded is None:
            raise InputError(
                f"is too long, even without shots, for the model's context of {self.context_length:,} "
                "tokens; shorten it"
            )
        if sum(map(len, encoded.choices)) > MAX_CHOICE_TOKENS:
            raise too_many
        for text, tokens in zip(question.choices, encoded.choices, strict=True):
            if not len(tokens):
                raise InputError(f"the choice {text!r} adds no token to the prompt; begin it with a space")
        return encoded
