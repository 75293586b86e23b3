"""A question as it was read, and the template that turns it into one that a model can be asked."""

import re
from dataclasses import dataclass
from string import ascii_uppercase

from haltwise.errors import InputError
from haltwise.storage import digest
from haltwise.tasks.choice.question import Question
from haltwise.tasks.table import column_name
from haltwise.tasks.values import fold

MAX_CHARACTERS = 100_000  # of a question with its choices, and of a template
MAX_CHOICES = 256
LETTERS = ascii_uppercase

# Not str.format, whose fields reach attributes: here a field is only ever a key.
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


@dataclass(frozen=True)
class Item:
    fields: dict[str, str]  # what a template can name; the main text is "question"
    choices: tuple[str, ...]
    answer: int | None
    id: str
    difficulty: float | None = None

    def __post_init__(self) -> None:
        if not 2 <= len(self.choices) <= MAX_CHOICES:
            raise InputError(f"a question needs 2 to {MAX_CHOICES} choices, not {len(self.choices)}")
        text = "".join((*self.fields.values(), *self.choices))
        _check_size(len(text))
        if re.search("[\ud800-\udfff]", text):
            raise InputError("holds half of a Unicode surrogate pair, which is not text; remove it")

    def fingerprint(self) -> str:
        """Equal for duplicates: the same text and choices, whatever their case, spacing and order."""
        fields = {name: fold(text) for name, text in self.fields.items()}
        return digest(fields, sorted(map(fold, self.choices)))


class Template:
    def __init__(self, text: str) -> None:
        _check_size(len(text))
        self.text = text
        self._uses = [column_name(match[1]) for match in _FIELD.finditer(text) if match[1] is not None]
        self.lettered = "choices" in self._uses
        self.fields = [name for name in dict.fromkeys(self._uses) if name != "choices"]

    def pose(self, item: Item, *, shots: tuple[str, ...] = (), header: str = "", group: str = "") -> Question:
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
        if item.answer is None:
            raise InputError(f"question {item.id} has no answer, so it cannot be a shot; use --shots 0")
        question = self.pose(item)
        return f"{question.text}{question.choices[item.answer]}\n\n"


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"{characters:,} characters are too many for a question; at most {MAX_CHARACTERS:,}")
