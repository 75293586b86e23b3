"""The text task's settings and splits."""

import heapq
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt

from haltwise.errors import InputError, unknown
from haltwise.settings import Settings
from haltwise.storage import digest
from haltwise.tasks.text.files import each_text

SHORTEST_HELD_OUT = 32  # characters; a shorter text may be a single token, with nothing to predict


class Text(Settings):
    """Held-out texts are drawn by seed. Their copies are kept out of training too."""

    difficulty_name: ClassVar[str] = "difficulty"
    split_names: ClassVar[tuple[str, ...]] = ("validation", "test")

    name: Literal["text"] = "text"
    path: str  # a plain or JSONL file, or a folder of them
    tokenizer: str | None = None  # a tokenizer.json or its folder; without one, a small one is trained
    vocabulary: int = Field(2048, ge=257, le=1_000_000)  # of that one
    held_out_texts: int = Field(200, ge=1, le=100_000)  # for validation, and again for test
    seed: NonNegativeInt = 42

    def __str__(self) -> str:
        return f"the text in {Path(self.path).name}"

    def split(self, name: str) -> list[str]:
        if name not in self.split_names:
            raise unknown("split", name, self.split_names)
        return [*self._held_out.values()][self.split_names.index(name) :: 2]

    def training_texts(self) -> Iterator[str]:
        return (text for text in each_text(self.path) if self._key(text) not in self._held_out)

    def _key(self, text: str) -> str:
        return digest(self.seed, text)

    @cached_property
    def _held_out(self) -> dict[str, str]:
        """The texts with the least keys, in the order of those."""
        keys = {self._key(text) for text in each_text(self.path) if len(text) >= SHORTEST_HELD_OUT}
        if len(keys) <= 2 * self.held_out_texts:
            raise InputError(
                f"{self.path}: has {len(keys):,} different texts, which leaves none to train on after "
                f"{self.held_out_texts:,} for validation and as many for test; lower task.held_out_texts"
            )
        least = set(heapq.nsmallest(2 * self.held_out_texts, keys))
        return dict(sorted((key, text) for text in each_text(self.path) if (key := self._key(text)) in least))
