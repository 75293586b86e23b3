"""A question as a language model is asked it, and a split of them."""

from dataclasses import dataclass
from typing import Any, Literal

Normalisation = Literal["none", "characters"]


@dataclass(frozen=True)
class Question:
    text: str  # the question's own part of the prompt
    choices: tuple[str, ...]  # the continuations to score, each with its joining space
    answer: int | None = None
    shots: tuple[str, ...] = ()  # solved examples, each with the blank line after it
    header: str = ""  # comes once, before the shots
    id: str = ""
    group: str = ""  # shared by duplicates; empty where the question stands alone
    difficulty: float | None = None
    names: tuple[str, ...] = ()  # what the user calls each choice, where not its own text

    def prompt(self, *, dropped_shots: int = 0) -> str:
        """A prompt that is too long loses its first shots."""
        return self.header + "".join(self.shots[dropped_shots:]) + self.text


@dataclass(frozen=True)
class QuestionSet:
    questions: tuple[Question, ...]
    task: str
    split: str
    seed: int
    prompt: dict[str, Any]  # JSON: the settings that posed the questions, which a policy is tied to
    normalisation: Normalisation  # "characters" is lm-evaluation-harness's acc_norm
