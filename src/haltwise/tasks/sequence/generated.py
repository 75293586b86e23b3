"""What MANO and parity share: seeded splits, balanced over a range of difficulty."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from haltwise.errors import InputError, unknown
from haltwise.settings import Settings
from haltwise.tasks.sequence.examples import MARKER, MOST_TOKENS, Alphabet, Examples
from haltwise.tasks.sequence.order import Stream, shuffled_passes

SPLITS = ("train", "validation", "test", "harder")
MOST_EXAMPLES = 10_000_000

Count = Annotated[int, Field(ge=1, le=MOST_EXAMPLES)]


class Generated(Settings):
    difficulty_name: ClassVar[str]

    difficulty: tuple[PositiveInt, PositiveInt]  # the least and the greatest
    harder: tuple[PositiveInt, PositiveInt] | None = None  # the range of a split beyond that
    targets: Literal["answer", "all"] = "answer"
    marker: bool = True  # whether a constant last token asks for the answer
    data: Literal["fresh", "fixed"] = "fresh"
    train_examples: Count = 50_000  # where the data is fixed
    validation_examples: Count = 50_000
    test_examples: Count = 50_000  # and in the harder split
    seed: NonNegativeInt = 42  # of the training split; each further split takes the next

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
    def alphabet(self) -> Alphabet: ...

    @abstractmethod
    def length(self, difficulty: int) -> int:
        """Tokens without the marker."""

    @abstractmethod
    def draw(self, difficulty: NDArray[np.int64], rng: np.random.Generator) -> Examples:
        """One example of each difficulty given, with all its targets and no marker."""

    @abstractmethod
    def read(self, text: str, alphabet: Alphabet) -> list[int]:
        """A well-formed input's tokens, without the marker."""

    @property
    def longest(self) -> int:
        return self.length((self.harder or self.difficulty)[1]) + self.marker

    @property
    def mean_tokens(self) -> float:
        return sum(map(self.length, self.difficulty)) / 2 + self.marker

    @property
    def split_names(self) -> tuple[str, ...]:
        """The splits that a run records."""
        return SPLITS[1:] if self.harder else SPLITS[1:3]

    def encode(self, text: str, alphabet: Alphabet) -> list[int]:
        # An apostrophe is what keeps a spreadsheet from taking "+ 1 2" for a formula.
        bare = text.strip().removeprefix("'").removesuffix(MARKER)
        return self.read(bare, alphabet) + [alphabet.token_of[MARKER]] * self.marker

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
        return self._balanced(levels, sizes.get(name, self.test_examples), rng)

    def stream(self, size: int, seed: int) -> Stream:
        """The training batch of each step. It depends on the step alone, so training can resume anywhere."""
        if self.data == "fixed":
            return shuffled_passes(self.split("train"), size, seed)
        # The 1 keeps these seeds apart from the splits', since trailing zeros do not change a seed.
        return lambda step: self._balanced(
            self.difficulty, size, np.random.default_rng([self.seed, seed, step, 1])
        )

    def _balanced(self, levels: tuple[int, int], count: int, rng: np.random.Generator) -> Examples:
        each = rng.permutation(np.arange(levels[0], levels[1] + 1))
        examples = self.draw(rng.permutation(np.resize(each, count)), rng)
        if self.marker:
            examples = examples.followed_by(self.alphabet().token_of[MARKER])
        return examples if self.targets == "all" else examples.answers_alone()
