"""The text task: read a corpus, hold out texts, tokenise the rest, and draw training windows.

Files are read one line at a time and tokens are memory-mapped, so a corpus need not fit in memory.
"""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import tokenizers
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from haltwise.tasks.base import Dataset, Task
from haltwise.tasks.sequence import NO_TARGET, Examples
from haltwise.tasks.tables.cells import checked
from haltwise.tasks.tables.delimited import Headings
from haltwise.tasks.tables.formats import TABLES, table_rows
from haltwise.tasks.tables.lines import file_lines
from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import UTF8, PathLike, atomic, digest

SUFFIXES = (".txt", ".raw", ".jsonl")  # of the files that are read from a folder

# Plain text is cut at the first line end after this many characters. A text is the unit that splits,
# intervals and certificates take as independent.
TEXT_CHARACTERS = 1_000
LONGEST_LINE = 100_000
SHORTEST_HELD_OUT = 32  # characters; a shorter text may be a single token, with nothing to predict

END_OF_TEXT = "<|endoftext|>"
TOKEN = np.dtype("<u4")
TEXTS_AT_ONCE = 1_000
TEXTS_TO_LEARN_FROM = 50_000


def read_texts(path: PathLike, encoding: str = UTF8) -> list[str]:
    return list(each_text(path, encoding))


def each_text(path: PathLike, encoding: str = UTF8) -> Iterator[str]:
    """Yield the texts of a file, or of the files in a folder. There must be at least one."""
    found = False
    for file in text_files(path):
        with error_context(file):
            is_table = file.suffix.lower() in TABLES
            for text in _from_table(file, encoding) if is_table else _from_plain(file_lines(file, encoding)):
                found = True
                yield text
    if not found:
        raise InputError(f"{path}: has no text; give a file, or a folder of {', '.join(SUFFIXES)} files")


def text_files(path: PathLike) -> list[Path]:
    """A file, or the files in a folder, apart from hidden ones and those in hidden folders."""
    if not Path(path).is_dir():
        return [Path(path)]
    files = (file for file in Path(path).rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
    return sorted(
        file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def _from_plain(lines: Iterable[str]) -> Iterator[str]:
    """Cut plain text into texts at line ends. A short remainder joins the text before it."""
    ready = ""
    growing = ""
    for line in (part for whole in lines for part in _cut(whole)):
        growing += line
        if len(growing) >= TEXT_CHARACTERS and line.strip():
            if ready:
                yield ready
            ready = growing
            growing = ""
    if (ready + growing).strip():
        yield ready + growing


def _cut(line: str) -> Iterable[str]:
    """A line, or the parts of one that holds a whole corpus. A part ends with a word, if there are any."""
    if len(line) <= LONGEST_LINE:
        return [line]
    return (found[0] for found in re.finditer(rf".{{1,{TEXT_CHARACTERS}}}\S{{0,100}}", line, re.DOTALL))


def _from_table(file: Path, encoding: str) -> Iterator[str]:
    """The column text, with its spacing as it is."""
    for row in table_rows(file, Headings(["text"]), encoding):
        with error_context(row.place):
            text = checked(row.cells.get("text"))
            if not isinstance(text, str):
                raise InputError('has no text; give each row the column text, as in {"text": "..."}')
        if text.strip():
            yield text


def train_tokenizer(texts: Iterable[str], vocabulary: int) -> tokenizers.Tokenizer:
    """Train a byte-level BPE tokenizer like Ouro's, in which token 0 ends a text."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(islice(texts, TEXTS_TO_LEARN_FROM), trainer)
    return tokenizer


def write_tokens(
    path: Path, texts: Iterable[str], encode: Callable[[list[str]], Sequence[NDArray]], end: Sequence[int]
) -> None:
    """Write the tokens of all the texts to one file, with `end` after each text."""
    texts = iter(texts)
    with atomic(path) as temporary, temporary.open("wb") as file:
        while chunk := list(islice(texts, TEXTS_AT_ONCE)):
            for ids in encode(chunk):
                file.write(np.append(ids, end).astype(TOKEN).tobytes())


def as_examples(stretches: Sequence[NDArray[np.int64]]) -> Examples:
    """Stretches of text in which each token but the last predicts the next."""
    lengths = np.array([len(each) - 1 for each in stretches])
    present = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(present.shape, np.int32)
    targets = np.full(present.shape, NO_TARGET, np.int32)
    tokens[present] = np.concatenate([each[:-1] for each in stretches])
    targets[present] = np.concatenate([each[1:] for each in stretches])
    return Examples(tokens, lengths, targets)


def windows(path: Path, length: int, size: int, seed: int) -> Callable[[int], NDArray[np.int64]]:
    """Return a function from a step to its random windows [size, length + 1], seeded by that step."""
    tokens = np.memmap(path, TOKEN, mode="r")
    if len(tokens) <= length:
        raise InputError(
            f"the training texts have {len(tokens)} tokens, too few for model.block = {length}; "
            "lower it, or give more text"
        )

    def batch_at(step: int) -> NDArray[np.int64]:
        starts = np.random.default_rng([seed, step]).integers(len(tokens) - length, size=size)
        return tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64)

    return batch_at


class Text(Task):
    """The settings of the text task. The seed picks the held-out texts, and no copy of one is trained on."""

    name: Literal["text"] = "text"
    path: str
    encoding: str = UTF8
    tokenizer: str | None = None
    """A `tokenizer.json` or its folder. Without one, byte-level BPE is trained on up to 50,000 texts."""
    vocabulary: int = Field(2048, ge=257, le=1_000_000)
    """The size of that trained tokenizer."""
    held_out_texts: int = Field(200, ge=1, le=100_000)
    """The number for validation, and again for the test. Their duplicates are not trained on."""
    seed: NonNegativeInt = 42
    """Decides the splits."""

    def __str__(self) -> str:
        return f"the text in {Path(self.path).name}"

    @property
    def files(self) -> list[Path]:
        return text_files(self.path)

    def split(self, name: str) -> list[str]:
        if name not in self.split_names:
            raise unknown("split", name, self.split_names)
        return [*self._held_out.values()][self.split_names.index(name) :: 2]

    def dataset(self, split: str) -> Dataset:
        return Dataset(
            inputs=self.split(split), source={"task": str(self), "split": split, "seed": self.seed}
        )

    def training_texts(self) -> Iterator[str]:
        return (text for text in each_text(self.path, self.encoding) if self._key(text) not in self._held_out)

    def _key(self, text: str) -> str:
        return digest(self.seed, text)

    @cached_property
    def _held_out(self) -> dict[str, str]:
        """The texts with the smallest hashes, sorted by hash."""
        keys = {
            self._key(text) for text in each_text(self.path, self.encoding) if len(text) >= SHORTEST_HELD_OUT
        }
        if len(keys) <= 2 * self.held_out_texts:
            raise InputError(
                f"{self.path}: has {len(keys):,} different texts, which leaves none to train on after "
                f"{self.held_out_texts:,} for validation and as many for test; lower task.held_out_texts"
            )
        least = set(heapq.nsmallest(2 * self.held_out_texts, keys))
        return dict(
            sorted(
                (key, text)
                for text in each_text(self.path, self.encoding)
                if (key := self._key(text)) in least
            )
        )
