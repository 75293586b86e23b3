"""The runner of a text classifier, whose inputs are texts or pairs of texts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.core.act import ACT
from haltwise.core.policy import Policy
from haltwise.core.protocols import LoopedModel
from haltwise.core.record_format import Provenance
from haltwise.inference.engine import Batches
from haltwise.inference.recording import Recording
from haltwise.inference.runner import Runner
from haltwise.inference.sequence import BATCH_VALUES
from haltwise.models.encoder.checkpoint import EncoderCheckpoint, Exits
from haltwise.models.encoder.network import Tokens
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.tasks.arrays import split_dataset
from haltwise.tasks.base import Dataset, by_position
from haltwise.tasks.classification import COLUMNS, Text, Texts, is_empty, read_texts, text_hashes
from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.tasks.stream import PART_ROWS, InputFile
from haltwise.utils.config import allow_only
from haltwise.utils.errors import InputError, log


class ClassifierRunner(Runner):
    """Reads and tokenises texts for a classifier, in PyTorch or exported. Its answers are class names."""

    knows_tokens = reads_tables_in_parts = True
    batch_tokens: int

    def __init__(self, module: LoopedModel, tokenizer: EncoderTokenizer, exits: Exits) -> None:
        super().__init__(module, exits.class_names)
        self.tokenizer, self.columns, self.numbered = tokenizer, exits.columns, exits.numbered

    def dataset(self, inputs: Any, *, labels: Any = None, **columns: Any) -> Dataset:
        return super().dataset(
            [_as_text(each, row) for row, each in enumerate(by_position(inputs))], labels=labels, **columns
        )

    def read_file(self, file: InputFile, options: QuestionOptions, policy: Policy | None) -> Dataset:
        """For `predict`, which marks the rows whose label it knows. The others get the class -1."""
        texts, names = self._texts(file, options), self.answer_names or ()
        data = self._labelled(replace(texts, labels=[""] * len(texts.labels)))
        if "answer_column" in texts.columns:
            numbers = texts.numbers(names, numbered=self.numbered)
            if unknown := [row for row in np.flatnonzero(numbers < 0) if texts.labels[row]]:
                log.warning(
                    f"{file}: {texts.places[unknown[0]]}: the label {texts.labels[unknown[0]]!r:.80} is not "
                    "one of the model's classes, so such rows are not marked right or wrong"
                )
            data = replace(data, labels=replace(data.labels, numbers=numbers))
        return data.sample(options.limit, options.seed)

    def read(
        self, task: str | None, split: str | None, options: QuestionOptions, policy: Policy | None
    ) -> Dataset:
        if task is None:
            raise InputError("a classifier needs --task: a table of texts, or a file with one on each line")
        if split in (None, "all"):
            return self._labelled(self._texts(Path(task), options)).sample(options.limit, options.seed)
        return super().read(task, split, options, policy)

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        if empty := [row for row, text in enumerate(data.inputs) if is_empty(text)]:
            first = data.ids[empty[0]] if data.source.get("task") else f"index {empty[0]}"
            log.warning(f"empty texts, whose answers mean nothing: {len(empty):,}, the first at {first}")
        if "pair_column" in self.columns and any(isinstance(text, str) for text in data.inputs):
            self.warn_once("this model was trained on pairs of texts, and is being given single ones")
        tokens = tokenise(
            self.tokenizer,
            data.inputs,
            data.ids[0] if len(data) == PART_ROWS and data.source.get("task") else None,
        )
        lengths = np.array([len(each) for each in tokens], np.int64)
        return Batches.sized(tokens, lengths, self.batch_tokens, batch_size)

    def _labelled(self, texts: Texts) -> Dataset:
        return texts.dataset(self.answer_names or (), numbered=self.numbered)

    def _texts(self, file: InputFile, options: QuestionOptions) -> Texts:
        allow_only(options, ["limit", "seed", "validation_fraction", "encoding", *COLUMNS], "to a classifier")
        named = options.model_dump(include=set(COLUMNS))
        texts = read_texts(file, named, self.columns, encoding=options.encoding, analysed=options.analysed)
        return texts.without_placeholders(self.answer_names or ())


class EncoderRunner(ClassifierRunner):
    """Runs an encoder that has a classifier, in PyTorch."""

    def __init__(self, checkpoint: EncoderCheckpoint, *, device: torch.device, dtype: torch.dtype) -> None:
        if checkpoint.exits is None:
            raise InputError(
                "this encoder has no head that gives one class for a text; train one with haltwise finetune"
            )
        network = checkpoint.network.requires_grad_(False).to(device)
        for part in (network.embeddings, network.layers):  # the heads stay in float32
            part.to(dtype)
        super().__init__(
            ACT(network) if checkpoint.exits.act else network, checkpoint.tokenizer, checkpoint.exits
        )
        self.checkpoint = checkpoint
        self.batch_tokens = BATCH_VALUES[device.type] // network.config.hidden_size

    @property
    def fingerprint(self) -> str:
        return self.checkpoint.fingerprint

    def origin(self, data: Dataset, *, with_model: bool = True) -> Provenance:
        step = "loop" if self.module.config.is_looped else "layer"
        return super().origin(data, with_model=with_model).model_copy(update={"step": step})

    def read_splits(self, task: str, options: QuestionOptions) -> dict[str, Dataset]:
        data = self._labelled(self._texts(Path(task), options).complete())
        if (seen := self._seen(data)).any():
            log.warning(f"{task}: {seen.sum():,} rows are left out, because the model was trained on them")
        return split_dataset(data.take(np.flatnonzero(~seen)), options)

    def recording(self, data: Dataset, *arguments: Any, **options: Any) -> Recording:
        if seen := self._seen(data).sum():
            log.warning(
                f"the model was trained on {seen:,} of these {len(data):,} texts, which flatters its "
                "accuracy and any certificate"
            )
        return super().recording(data, *arguments, **options)

    def _seen(self, data: Dataset) -> NDArray[np.bool_]:
        return np.isin(text_hashes(data.inputs), self.checkpoint.trained_on)


def tokenise(tokenizer: EncoderTokenizer, texts: list[Text], start: str | None = None) -> list[Tokens]:
    """`start` is the first row's place, where these are one part of a file."""
    tokens, truncated = tokenizer.encode(texts)
    if truncated:
        log.warning(
            f"{truncated:,} of {len(texts):,} texts{f' from {start}' if start else ''} were truncated to "
            f"the model's {tokenizer.longest:,} tokens"
        )
    return tokens


def _as_text(given: Any, row: int) -> Text:
    if isinstance(given, str):
        return str(given)
    parts = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(parts, list | tuple) and len(parts) == 2 and all(isinstance(part, str) for part in parts):
        return parts[0], parts[1]
    raise InputError(f"the input at index {row} must be a text or a pair of texts, not {given!r:.60}")
