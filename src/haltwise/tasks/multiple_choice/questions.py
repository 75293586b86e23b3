"""Multiple-choice questions, their prompt templates, and their seeded splits.

An `Item` is a question as it was read, and a `Template` formats it as a `Question` for a language model.
Splits and samples are ordered by hashes, so they do not depend on any library's random generator.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from string import ascii_uppercase
from typing import Any

from haltwise.tasks.options import Normalisation
from haltwise.tasks.tables.cells import checked, column_name, fold
from haltwise.utils.errors import InputError
from haltwise.utils.storage import digest

MAX_CHARACTERS = 100_000  # of a question with its choices, and of a template
MAX_CHOICES = 256
LETTERS = ascii_uppercase

# str.format is avoided, because its fields can reach attributes. Here a field is only ever a key.
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


@dataclass(frozen=True)
class Question:
    """A formatted question: a prompt, and the continuations to score."""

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
        """Return the whole prompt, without its first `dropped_shots` shots."""
        return self.header + "".join(self.shots[dropped_shots:]) + self.text


@dataclass(frozen=True)
class QuestionSet:
    """The questions of one split, with the settings that produced them."""

    questions: tuple[Question, ...]
    task: str
    split: str
    seed: int
    prompt: dict[str, Any]  # JSON: the settings that formatted the prompts, which a policy is tied to
    normalisation: Normalisation  # "characters" is lm-evaluation-harness's acc_norm


@dataclass(frozen=True)
class Item:
    """A question as it was read from a file, before a template is applied."""

    fields: dict[str, str]  # what a template can name; the main text is "question"
    choices: tuple[str, ...]
    answer: int | None
    id: str
    difficulty: float | None = None

    def __post_init__(self) -> None:
        if not 2 <= len(self.choices) <= MAX_CHOICES:
            raise InputError(f"a question needs 2 to {MAX_CHOICES} choices, not {len(self.choices)}")
        _check_size(len(checked("".join((*self.fields.values(), *self.choices)))))

    def with_choices_shuffled(self, seed: int) -> "Item":
        order = sorted(range(len(self.choices)), key=lambda at: digest(seed, self.fields, self.choices[at]))
        answer = None if self.answer is None else order.index(self.answer)
        return replace(self, choices=tuple(self.choices[at] for at in order), answer=answer)

    def fingerprint(self) -> str:
        """Return a hash that duplicates share, whatever their case, spacing and order of choices."""
        fields = {name: fold(text) for name, text in self.fields.items()}
        return digest(fields, sorted(map(fold, self.choices)))


class Template:
    """A prompt with {column} fields. With {choices}, the choices are listed and their letters are scored."""

    def __init__(self, text: str) -> None:
        _check_size(len(text))
        self.text = text
        self._uses = [column_name(match[1]) for match in _FIELD.finditer(text) if match[1] is not None]
        self.lettered = "choices" in self._uses
        self.fields = [name for name in dict.fromkeys(self._uses) if name != "choices"]

    def format(
        self, item: Item, *, shots: tuple[str, ...] = (), header: str = "", group: str = ""
    ) -> Question:
        scored = tuple(LETTERS[: len(item.choices)]) if self.lettered else item.choices
        if len(scored) < len(item.choices):
            raise InputError(
                f"question {item.id} has {len(item.choices)} choices, but there are only {len(LETTERS)} "
                "letters; take {choices} out of the template"
            )
        listing = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, item.choices, strict=False))
        values = item.fields | {"choices": listing}
        _check_size(sum(len(values[name]) for name in self._uses))
        text = _FIELD.sub(
            lambda match: match[0][0] if match[1] is None else values[column_name(match[1])], self.text
        )
        return Question(
            text=text,
            choices=tuple(f" {choice}" for choice in scored),
            answer=item.answer,
            shots=shots,
            header=header,
            id=item.id,
            group=group,
            difficulty=item.difficulty,
            names=item.choices if self.lettered else (),
        )

    def shot(self, item: Item) -> str:
        """Format an item with its answer, as a few-shot example."""
        if item.answer is None:
            raise InputError(f"question {item.id} has no answer, so it cannot be a shot; use --shots 0")
        question = self.format(item)
        return f"{question.text}{question.choices[item.answer]}\n\n"


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"{characters:,} characters are too many for a question; at most {MAX_CHARACTERS:,}")


class Splits:
    """A task's two splits. Validation is read when first asked for, as a folder may hold only the test."""

    def __init__(self, validation: Callable[[], QuestionSet], test: QuestionSet) -> None:
        self._read_validation = validation
        self.test = test

    @cached_property
    def validation(self) -> QuestionSet:
        return self._read_validation()


def groups(items: Sequence[Item]) -> list[str]:
    """Return each item's group: a name that duplicates share, or "" for an item without duplicates."""
    fingerprints = [item.fingerprint() for item in items]
    counts = Counter(fingerprints)
    return [fingerprint if counts[fingerprint] > 1 else "" for fingerprint in fingerprints]


def shuffled(items: Sequence[Item], seed: int) -> list[list[int]]:
    """Shuffle the items' indices in groups of duplicates. The order of the rows has no effect."""
    together = defaultdict(list)
    for position, item in enumerate(items):
        together[digest(seed, item.fingerprint())].append(position)
    return [together[key] for key in sorted(together)]


def cut(order: Sequence[list[int]], fraction: float) -> tuple[list[int], list[int]]:
    """Split groups into sorted validation and test indices. Validation gets `fraction` of the groups."""
    if len(order) < 2:
        raise InputError("validation and test need at least two different questions, besides any shots")
    count = min(max(round(fraction * len(order)), 1), len(order) - 1)
    return flattened(order[:count]), flattened(order[count:])


def flattened(order: Sequence[list[int]]) -> list[int]:
    return sorted(position for group in order for position in group)


def sample(questions: Sequence[Question], limit: int | None, seed: int) -> tuple[Question, ...]:
    """Sample at most `limit` questions, in order. A larger limit keeps all that a smaller one keeps."""
    if limit is None:
        return tuple(questions)
    kept = set(sorted((question.id for question in questions), key=lambda id_: digest(seed, id_))[:limit])
    return tuple(question for question in questions if question.id in kept)
