"""Seeded splits and samples. Order comes from hashes, so no library's generator can change it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from haltwise.errors import InputError
from haltwise.storage import digest
from haltwise.tasks.choice.item import Item
from haltwise.tasks.choice.question import Question, QuestionSet


class Splits:
    """A task's two splits. Validation is read when first asked for, as a folder may hold only the test."""

    def __init__(self, validation: Callable[[], QuestionSet], test: QuestionSet) -> None:
        self._read_validation = validation
        self.test = test

    @cached_property
    def validation(self) -> QuestionSet:
        return self._read_validation()


def groups(items: Sequence[Item]) -> list[str]:
    """Each item's group: a name that duplicates share, or "" for an item that has none."""
    fingerprints = [item.fingerprint() for item in items]
    counts = Counter(fingerprints)
    return [fingerprint if counts[fingerprint] > 1 else "" for fingerprint in fingerprints]


def shuffled(items: Sequence[Item], seed: int) -> list[list[int]]:
    """The items' positions with duplicates together, in an order that the rows' own does not affect."""
    together = defaultdict(list)
    for position, item in enumerate(items):
        together[digest(seed, item.fingerprint())].append(position)
    return [together[key] for key in sorted(together)]


def cut(order: Sequence[list[int]], fraction: float) -> tuple[list[int], list[int]]:
    """The positions of validation and test, each ascending. Validation has `fraction` of the groups."""
    if len(order) < 2:
        raise InputError("validation and test need at least two different questions, besides any shots")
    count = min(max(round(fraction * len(order)), 1), len(order) - 1)
    return flattened(order[:count]), flattened(order[count:])


def flattened(order: Sequence[list[int]]) -> list[int]:
    return sorted(position for group in order for position in group)


def sample(questions: Sequence[Question], limit: int | None, seed: int) -> tuple[Question, ...]:
    """At most `limit` questions, in their own order. A larger limit keeps all that a smaller one kept."""
    if limit is None:
        return tuple(questions)
    kept = set(sorted((question.id for question in questions), key=lambda id_: digest(seed, id_))[:limit])
    return tuple(question for question in questions if question.id in kept)
