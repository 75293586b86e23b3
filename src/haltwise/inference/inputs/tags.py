"""The inputs of a tagger, which has a position for each token but the two special ones."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.core.entities import entities
from haltwise.core.losses import NO_LABEL
from haltwise.core.policy import Policy
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.recording import Recording
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.tasks.base import Dataset
from haltwise.tasks.options import TextOptions
from haltwise.tasks.tables.reader import Table
from haltwise.tasks.tags import as_matrix, repeat_tags


class TagInputs(TextInputs):
    def from_table(self, table: Table, options: TextOptions, policy: Policy | None) -> Dataset:
        return with_token_tags(super().from_table(table, options, policy), self.tokenizer)

    def recording(self, module: Any, data: Dataset, *arguments: Any) -> Recording:
        """A record has one width, to which a mask has each batch padded."""
        if data.mask is None and data.labels.numbers is None and len(data):
            longest = max(map(len, self.tokenizer.encode(data.inputs)[0]))
            data = replace(data, mask=np.ones((len(data), longest), bool))
        return super().recording(module, data, *arguments)


def with_token_tags(data: Dataset, tokenizer: EncoderTokenizer) -> Dataset:
    """The rows with a tag for each token in place of each word, and with their entities as their answers."""

    class Tagged(Dataset):
        def answer(self, row: int, number: Any, mask: NDArray[np.bool_] | None = None) -> str:
            text = self.inputs[row]
            places = tokenizer.with_places(text).offsets
            counted = np.asarray(number) >= 0 if mask is None else mask
            found = entities(np.asarray(number), self.labels.class_names or (), counted)
            return "; ".join(
                f"{text[places[first][0] : places[last][1]].strip()} ({kind})" for first, last, kind in found
            )

    names = data.labels.class_names
    words = data.labels.numbers
    if words is not None and names:
        rows = [
            _token_tags(text, tags, tokenizer, names) for text, tags in zip(data.inputs, words, strict=True)
        ]
        data = replace(data, labels=replace(data.labels, numbers=as_matrix(rows)))
    return Tagged(**vars(data))


def _token_tags(text: str, tags: NDArray, tokenizer: EncoderTokenizer, names: tuple[str, ...]) -> NDArray:
    """A token belongs to the word in which it ends."""
    words = text.split()
    ends = list(accumulate(words, lambda end, word: text.index(word, end) + len(word), initial=0))[1:]
    places = tokenizer.with_places(text).offsets[1:-1]
    counts = np.bincount(np.searchsorted(ends, [end for _, end in places]), minlength=len(words))
    inner = repeat_tags(tags[: len(words)], counts, names)
    # A text without tokens is judged at its first special one.
    return np.r_[NO_LABEL if len(inner) else tags[0], inner, NO_LABEL]
