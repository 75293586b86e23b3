"""From texts to memory-mapped tokens, and from those to each step's windows."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from haltwise.errors import InputError
from haltwise.storage import atomic

END_OF_TEXT = "<|endoftext|>"
TOKEN = np.dtype("<u4")
TEXTS_AT_ONCE = 1_000
TEXTS_TO_LEARN_FROM = 50_000


def train_tokenizer(texts: Iterable[str], vocabulary: int) -> tokenizers.Tokenizer:
    """Byte-level BPE, as Ouro has. Token 0 ends a text."""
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
    """All the texts in a row, each followed by `end`."""
    texts = iter(texts)
    with atomic(path) as draft, draft.open("wb") as file:
        while some := list(islice(texts, TEXTS_AT_ONCE)):
            for ids in encode(some):
                file.write(np.append(ids, end).astype(TOKEN).tobytes())


def windows(path: Path, length: int, size: int, seed: int) -> Callable[[int], NDArray[np.int64]]:
    """Each step's windows [size, length + 1], from places that depend on the step alone."""
    tokens = np.memmap(path, TOKEN, mode="r")
    if len(tokens) <= length:
        raise InputError(f"the training texts have {len(tokens)} tokens, too few for model.block = {length}")

    def at(step: int) -> NDArray[np.int64]:
        starts = np.random.default_rng([seed, step]).integers(len(tokens) - length, size=size)
        return tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64)

    return at
