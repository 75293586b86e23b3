"""Sequence tasks, whose examples are short token sequences with one answer, and their base classes."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from haltwise.core.labels import Labels
from haltwise.tasks.base import Dataset, Task
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, unknown
from haltwise.utils.storage import Json, digest

NO_TARGET = -1
MOST_TOKENS = 1024  # in one example; evaluation is iterative, so nesting has no limit of its own
MARKER = "="


@dataclass(frozen=True)
class Examples:
    """Token sequences with their targets, as padded arrays."""

    tokens: NDArray[np.int32]  # [N, L], zero beyond each example's length
    lengths: NDArray[np.int64]  # [N]
    targets: NDArray[np.int32]  # [N, L]; the last token's is the answer
    difficulty: NDArray | None = None  # [N]
    position_difficulty: NDArray | None = None  # [N, L]

    @classmethod
    def from_lists(
        cls, sequences: Sequence[Sequence[int]], answers: Sequence[int], difficulty: NDArray | None = None
    ) -> Self:
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        present = np.arange(lengths.max(initial=0)) < lengths[:, None]
        tokens = np.zeros(present.shape, np.int32)
        targets = np.full(present.shape, NO_TARGET, np.int32)
        tokens[present] = [token for sequence in sequences for token in sequence]
        targets[np.arange(len(lengths)), lengths - 1] = answers
        return cls(tokens, lengths, targets, difficulty)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> "Examples":
        columns: Json = {name: each[rows] for name, each in vars(self).items() if each is not None}
        return Examples(**columns)

    @property
    def answers(self) -> NDArray[np.int64]:
        return self.targets[np.arange(len(self)), self.lengths - 1].astype(np.int64)

    @property
    def ids(self) -> NDArray[np.int64]:
        """A hash of each example's tokens, so that equal examples have equal ids in any split."""
        ids = np.zeros(len(self), np.uint64)
        for position, column in enumerate(self.tokens.T):
            mixed = (ids ^ (ids >> 29)) * 0x9E3779B97F4A7C15 + column.astype(np.uint64) + 1
            ids = np.where(position < self.lengths, mixed, ids)
        return ids.view(np.int64)

    def answers_alone(self) -> "Examples":
        last = np.arange(self.tokens.shape[1]) == self.lengths[:, None] - 1
        return replace(self, targets=np.where(last, self.targets, NO_TARGET))

    def padded(self, width: int) -> "Examples":
        spare = (0, 0), (0, width - self.tokens.shape[1])
        return replace(
            self,
            tokens=np.pad(self.tokens, spare),
            targets=np.pad(self.targets, spare, constant_values=NO_TARGET),
            position_difficulty=None
            if self.position_difficulty is None
            else np.pad(self.position_difficulty, spare),
        )

    def followed_by(self, marker: int) -> "Examples":
        """These examples with one more token, at which the answer is read."""
        longer = self.padded(self.tokens.shape[1] + 1)
        ends = (np.arange(len(self)), self.lengths)
        longer.tokens[ends] = marker
        longer.targets[ends] = self.answers
        if longer.position_difficulty is not None:
            longer.position_difficulty[ends] = self.difficulty
        return replace(longer, lengths=self.lengths + 1)


class Vocabulary(Settings):
    """Each token's symbol. The first `classes` of them are the possible answers."""

    symbols: tuple[str, ...]
    classes: int = Field(ge=2)

    @model_validator(mode="after")
    def _has_its_classes(self) -> Self:
        if self.classes > len(self.symbols):
            raise ValueError(f"{self.classes} classes need as many symbols, not {len(self.symbols)}")
        return self

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.symbols[: self.classes]

    @cached_property
    def token_of(self) -> dict[str, int]:
        return {symbol: token for token, symbol in enumerate(self.symbols)}

    def encode(self, symbols: Sequence[str]) -> list[int]:
        if not 1 <= len(symbols) <= MOST_TOKENS:
            raise InputError(f"an input has from 1 to {MOST_TOKENS:,} symbols, not {len(symbols):,}")
        try:
            return [self.token_of[symbol] for symbol in symbols]
        except KeyError as error:
            shown = self.symbols if len(self.symbols) <= 30 else (*self.symbols[:3], "…", *self.symbols[-5:])
            raise InputError(
                f"{error.args[0]!r:.40} is not among the model's symbols: {' '.join(shown)}"
            ) from None

    def answer(self, target: str) -> int:
        if target not in self.token_of:
            target = target.removesuffix(".0")  # as a data frame saves a column of integers
        if self.token_of.get(target, self.classes) >= self.classes:
            raise InputError(f"the target {target!r:.40} is not among the model's {self.classes} answers")
        return self.token_of[target]


Stream = Callable[[int], Examples]  # a step, from 0, to its batch


def shuffled_passes(examples: Examples, size: int, seed: int) -> Stream:
    """A stream of passes over a fixed set, each in a new order that spreads every length evenly.

    All batches then have nearly the same number of tokens, and so one shape serves them all.
    """
    count = len(examples)
    _, length_class, sizes = np.unique(examples.lengths, return_inverse=True, return_counts=True)

    @lru_cache(maxsize=2)
    def order(number: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([seed, number])
        by_length = np.lexsort((rng.random(count), length_class))
        rank = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
        return by_length[((rank + rng.random(count)) / np.repeat(sizes, sizes)).argsort()]

    def batch(step: int) -> Examples:
        passes, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
        return examples[np.concatenate([order(int(n))[places[passes == n]] for n in np.unique(passes)])]

    return batch


@dataclass(frozen=True, kw_only=True)
class SequenceDataset(Dataset):
    """A dataset of examples, which their vocabulary turns back into text."""

    inputs: Examples
    vocabulary: Vocabulary

    def text(self, row: int) -> str:
        tokens = self.inputs.tokens[row, : self.inputs.lengths[row]]
        return self.texts[row] if self.texts else " ".join(self.vocabulary.symbols[token] for token in tokens)

    def answer(self, row: int, number: Any, mask: NDArray[np.bool_] | None = None) -> str:
        if np.ndim(number):
            return " ".join(self.vocabulary.symbols[each] for each in number[: self.inputs.lengths[row]])
        return self.vocabulary.symbols[number]

    def fingerprint(self) -> str:
        return digest(
            self.inputs.ids, self.inputs.answers, np.ascontiguousarray(self.inputs.difficulty, float)
        )


class SequenceTask(Task):
    """A task that a model family can be trained on."""

    named_answers: ClassVar[bool] = False  # whether `predict` answers with symbols, not class numbers

    @abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @abstractmethod
    def split(self, name: str) -> Examples:
        """The examples of "train" or of one of `split_names`."""

    @abstractmethod
    def split_seed(self, name: str) -> int: ...

    @abstractmethod
    def encode(self, text: str, vocabulary: Vocabulary) -> list[int]:
        """The tokens of an input that a user typed."""

    @property
    @abstractmethod
    def longest(self) -> int:
        """The number of tokens in the longest example of any split."""

    @property
    @abstractmethod
    def mean_tokens(self) -> float: ...

    @property
    def draws_fresh_data(self) -> bool:
        """Whether every training step has new examples, so that there is no training set."""
        return False

    @property
    def answers_at_each_token(self) -> bool:
        """Whether a model's every token has an answer, and so can stop by itself."""
        return False

    def labels(self, examples: Examples) -> NDArray[np.int64]:
        return examples.targets.astype(np.int64) if self.answers_at_each_token else examples.answers

    def stream(self, size: int, seed: int) -> Stream:
        """The training batch of each step. It depends on the step alone, so training can resume anywhere."""
        return shuffled_passes(self.split("train"), size, seed)

    def dataset(self, split: str) -> Dataset:
        source = {"task": str(self), "split": split, "seed": self.split_seed(split)}
        return self.as_dataset(self.split(split), self.vocabulary(), source)

    def as_dataset(self, examples: Examples, vocabulary: Vocabulary, source: Json) -> Dataset:
        answers = None if (examples.answers == NO_TARGET).all() else self.labels(examples)
        by_token = examples.position_difficulty if self.answers_at_each_token else None
        return SequenceDataset(
            inputs=examples,
            labels=Labels(answers, vocabulary.class_names if self.named_answers else None),
            difficulty=examples.difficulty if by_token is None else by_token,
            ids=examples.ids,
            source=source,
            vocabulary=vocabulary,
        )


SPLITS = ("train", "validation", "test", "harder")
MOST_EXAMPLES = 10_000_000

Count = Annotated[int, Field(ge=1, le=MOST_EXAMPLES)]


class SyntheticTask(SequenceTask):
    """A task whose examples are drawn at random, in seeded splits that are balanced over difficulty."""

    difficulty: tuple[PositiveInt, PositiveInt]
    """The least and the most operations or bits. Every split is balanced over that range."""
    harder: tuple[PositiveInt, PositiveInt] | None = None
    """The range of an extra split that is never trained on; `[]` for none."""
    targets: Literal["answer", "all", "each"] = "answer"
    """`all` also trains on every sub-expression or prefix, and `each` scores every token too."""
    marker: bool = True
    """Whether a constant last token asks for the answer."""
    data: Literal["fresh", "fixed"] = "fresh"
    """`fresh` draws new examples at every step, and `fixed` repeats one training set."""
    train_examples: Count = 50_000
    """The size of a fixed training set, up to 10 million."""
    validation_examples: Count = 50_000
    """The size of the validation split, up to 10 million."""
    test_examples: Count = 50_000
    """The size of the test split, and of the harder one."""
    seed: NonNegativeInt = 42
    """Seeds the training split. Each further split takes the next number."""

    @field_validator("harder", mode="before")
    @classmethod
    def _none_in_toml(cls, harder: object) -> object:
        return None if harder in ([], "none") else harder

    @model_validator(mode="after")
    def _ranges_are_possible(self) -> Self:
        for name, (least, greatest) in (("difficulty", self.difficulty), ("harder", self.harder or (1, 1))):
            if least > greatest:
                raise ValueError(f"{name} is [least, greatest], not {[least, greatest]}")
        if self.harder and self.harder[0] <= self.difficulty[1]:
            raise ValueError(
                f"harder must start above the greatest difficulty, {self.difficulty[1]}, and is "
                f"{list(self.harder)}; raise it too, or set task.harder = [] for no such split"
            )
        if self.longest > MOST_TOKENS:
            raise ValueError(f"examples would have {self.longest:,} tokens; the limit is {MOST_TOKENS:,}")
        return self

    @abstractmethod
    def length(self, difficulty: int) -> int:
        """The number of tokens in an example of this difficulty, without the marker."""

    @abstractmethod
    def draw(self, difficulty: NDArray[np.int64], rng: np.random.Generator) -> Examples:
        """One example of each difficulty given, with all its targets and no marker."""

    @abstractmethod
    def read(self, text: str, vocabulary: Vocabulary) -> list[int]:
        """A well-formed input's tokens, without the marker."""

    @property
    def longest(self) -> int:
        return self.length((self.harder or self.difficulty)[1]) + self.marker

    @property
    def mean_tokens(self) -> float:
        return sum(map(self.length, self.difficulty)) / 2 + self.marker

    @property
    def split_names(self) -> tuple[str, ...]:
        return SPLITS[1:] if self.harder else SPLITS[1:3]

    @property
    def draws_fresh_data(self) -> bool:
        return self.data == "fresh"

    @property
    def answers_at_each_token(self) -> bool:
        return self.targets == "each"

    def encode(self, text: str, vocabulary: Vocabulary) -> list[int]:
        # An apostrophe is what keeps a spreadsheet from taking "+ 1 2" for a formula.
        bare = text.strip().removeprefix("'").removesuffix(MARKER)
        return self.read(bare, vocabulary) + ([vocabulary.token_of[MARKER]] if self.marker else [])

    def split_seed(self, name: str) -> int:
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        return self.seed + SPLITS.index(name)

    def split(self, name: str) -> Examples:
        rng = np.random.default_rng(self.split_seed(name))
        levels = self.harder if name == "harder" else self.difficulty
        if levels is None:
            raise InputError("this task has no harder split; set task.harder = [least, greatest]")
        sizes = {"train": self.train_examples, "validation": self.validation_examples}
        examples = self._balanced(levels, sizes.get(name, self.test_examples), rng)
        return examples.padded(self.longest) if self.answers_at_each_token else examples

    def stream(self, size: int, seed: int) -> Stream:
        if self.data == "fixed":
            return super().stream(size, seed)
        # The 1 keeps these seeds apart from the splits', since trailing zeros do not change a seed.
        return lambda step: self._balanced(
            self.difficulty, size, np.random.default_rng([self.seed, seed, step, 1])
        )

    def _balanced(self, levels: tuple[int, int], count: int, rng: np.random.Generator) -> Examples:
        each = rng.permutation(np.arange(levels[0], levels[1] + 1))
        examples = self.draw(rng.permutation(np.resize(each, count)), rng)
        if self.marker:
            examples = examples.followed_by(self.vocabulary().token_of[MARKER])
        return examples.answers_alone() if self.targets == "answer" else examples
