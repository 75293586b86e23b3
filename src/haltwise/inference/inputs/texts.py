"""The inputs of a text classifier, in PyTorch or exported: texts, or pairs of texts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.core.policy import Policy
from haltwise.core.tasks import ENCODER_TASKS
from haltwise.inference.engine import Batches
from haltwise.inference.inputs.base import Inputs
from haltwise.inference.recording import Recording
from haltwise.models.encoder.exits import Tokens
from haltwise.models.encoder.header import ExitsHeader
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.models.encoder.trained_on import trained_on
from haltwise.tasks.base import Dataset, as_rows
from haltwise.tasks.classification import READERS
from haltwise.tasks.options import TextOptions
from haltwise.tasks.queries import Query
from haltwise.tasks.tables import formats
from haltwise.tasks.tables.cells import checked
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.labels import Classes
from haltwise.tasks.tables.reader import Table
from haltwise.tasks.texts import Text, is_among, joined, row_hashes
from haltwise.utils.errors import InputError, error_context, log


class TextInputs(Inputs):
    """`folder` is the model's, by which the texts that haltwise trained it on are known."""

    options = TextOptions
    answers_empty = True

    def __init__(
        self,
        tokenizer: EncoderTokenizer,
        exits: ExitsHeader,
        batch_tokens: int,
        most_padding: float,
        folder: Path | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.exits = exits
        self.batch_tokens = batch_tokens
        self.most_padding = most_padding
        self.folder = folder
        self.answer_names = exits.class_names
        self.loss = ENCODER_TASKS[exits.task].loss
        self.readouts = ENCODER_TASKS[exits.task].readouts

    def layout(self, options: TextOptions, policy: Policy | None) -> Layout:
        columns = self.exits.columns
        return READERS[self.exits.task].layout(
            remembered={option.removesuffix("_column"): columns[option] for option in columns}
        )

    def from_table(self, table: Table, options: TextOptions, policy: Policy | None) -> Dataset:
        check_pairs(self.exits, are_pairs="pair" in table.columns)
        classes = classes_of(self.exits).renamed(options.classes)
        return READERS[self.exits.task].from_table(table, classes, options.classes)

    def from_program(self, data: Dataset, labels: Any, policy: Policy | None) -> Dataset:
        texts = [_as_text(each, row) for row, each in enumerate(as_rows(data.inputs))]
        for are_pairs in {isinstance(text, tuple) for text in texts}:
            check_pairs(self.exits, are_pairs=are_pairs)
        empty = [row for row, text in enumerate(texts) if _is_empty(text)]
        if empty:
            log.warning(
                f"empty texts, whose answers mean nothing: {len(empty):,}, the first at index {empty[0]}"
            )
        return super().from_program(replace(data, inputs=texts), labels, policy)

    def model_inputs(self, data: Dataset) -> list[Any]:
        """The texts or pairs that the model runs on."""
        return data.inputs

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        is_a_part = len(data) == formats.PART_ROWS and data.source.get("task")
        tokens = tokenise(self.tokenizer, data.inputs, data.ids[0] if is_a_part else None)
        lengths = np.array([len(each) for each in tokens], np.int64)
        return Batches.sized(
            tokens, lengths, self.batch_tokens, batch_size, most_padding=self.most_padding, mask=data.mask
        )

    def read(self, path: Path, options: TextOptions, policy: Policy | None = None) -> Dataset:
        data = super().read(path, options, policy)
        return with_copies_joined(data, self.tokenizer) if self.joins_copies else data

    def held_out(self, path: Path, options: TextOptions) -> Dataset:
        data = self.read(path, options)
        seen = self._seen(data)
        if seen.any():
            log.warning(f"{path}: {seen.sum():,} rows are left out, because the model was trained on them")
        return data.take(np.flatnonzero(~seen))

    def recording(self, module: Any, data: Dataset, *arguments: Any) -> Recording:
        return super().recording(module, replace(data, trained_on=self._seen(data)), *arguments)

    def _seen(self, data: Dataset) -> NDArray[np.bool_]:
        if self.folder is None or not len(known := trained_on(self.folder)):
            return np.zeros(len(data), bool)
        return is_among(hashes_of(data, self.tokenizer), known)


def hashes_of(data: Dataset, tokenizer: EncoderTokenizer) -> NDArray[np.int64]:
    """A query is known by its own text."""
    texts = [each.text if isinstance(each, Query) else each for each in data.inputs]
    return row_hashes(texts, tokenizer.encode(texts)[0])


def with_copies_joined(data: Dataset, tokenizer: EncoderTokenizer) -> Dataset:
    """The rows, with one group for the texts that the model sees as the same tokens."""
    return joined(data, hashes_of(data, tokenizer)[:, 1].tolist())


def classes_of(exits: ExitsHeader) -> Classes:
    return Classes(exits.class_names, exits.numbered, exits.labels)


def check_pairs(exits: ExitsHeader, *, are_pairs: bool) -> None:
    """Refuse pairs for a model that haltwise trained on single texts, and the other way round."""
    if ENCODER_TASKS[exits.task].is_contest:  # which makes its own
        return
    if are_pairs and not exits.takes_pairs:
        raise InputError(
            "the model was trained on single texts, and these are pairs; give one text for each row, or name "
            "a table's one column with --text-column"
        )
    if not are_pairs and "pair_column" in exits.columns:
        raise InputError(
            "the model was trained on pairs of texts, and these are single ones; give two texts for each "
            "row, or name a table's columns with --text-column and --pair-column"
        )


def tokenise(tokenizer: EncoderTokenizer, texts: Sequence[Text], start: str | None = None) -> list[Tokens]:
    """`start` is the first row's place, where these are one part of a file."""
    tokens, truncated = tokenizer.encode(texts)
    if truncated:
        log.warning(
            f"{truncated:,} of {len(texts):,} texts{f' from {start}' if start else ''} were truncated to "
            f"the model's {tokenizer.longest:,} tokens"
        )
    return tokens


def _is_empty(text: Text) -> bool:
    return not (text.strip() if isinstance(text, str) else all(part.strip() for part in text))


def _as_text(given: Any, row: int) -> Text:
    parts = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(parts, str) and parts.isascii():
        return str(parts)
    with error_context(f"the input at index {row}"):
        match parts:
            case str():
                return str(checked(parts))
            case [str() as first, str() as second]:
                return checked(first), checked(second)
        raise InputError(f"must be a text or a pair of texts, not {given!r:.60}")
