"""The inputs of a language model that reads or writes text, with one exit for each token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from haltwise.core.arrays import as_ids, describe_rows
from haltwise.core.labels import Labels
from haltwise.core.policy import Policy
from haltwise.core.readouts import Observation, Readout
from haltwise.core.record_format import Provenance
from haltwise.core.recorder import Recorder
from haltwise.inference.engine import Batches, Rows
from haltwise.inference.inputs.base import Inputs
from haltwise.inference.recording import Recording
from haltwise.inference.scoring.scorer import head_chunks, tree_batches
from haltwise.inference.scoring.tree import Tree
from haltwise.models.lm.checkpoint import Checkpoint
from haltwise.models.lm.tokenizer import Ids
from haltwise.tasks.base import Dataset, check_is_rows
from haltwise.tasks.options import FileOptions
from haltwise.tasks.tables.reader import Table
from haltwise.tasks.text import read_texts
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import digest


@dataclass(frozen=True)
class Span:
    """A stretch of a text that is read on its own. Each token of `prompt` predicts the next."""

    prompt: Ids
    targets: Ids

    @property
    def tokens(self) -> int:
        return len(self.prompt)


class TokenInputs(Inputs):
    """Texts, which are read in windows of this many tokens or else of the model's context; and prompts."""

    options = FileOptions
    unit = "token"

    def __init__(self, checkpoint: Checkpoint, window: int | None = None) -> None:
        self.checkpoint = checkpoint
        self.network = checkpoint.network
        self.tokenizer = checkpoint.tokenizer
        context = self.network.context_length
        if window is not None and not 1 <= window <= context:
            raise InputError(f"the window must be from 1 to the model's context of {context:,}, not {window}")
        self.window = window or context

    def from_table(self, table: Table, options: FileOptions, policy: Policy | None) -> Dataset:
        return Dataset(inputs=table.column("text"), source={"task": table.name})

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        return tree_batches(self.network, self.spans(self.texts(data.inputs)), batch_size)

    def task(
        self, task: str | None, split: str | None, options: Any, policy: Policy | None, *, timed: bool = False
    ) -> Dataset:
        if policy and policy.calibrated_for.prompt is not None:
            raise InputError(
                f"{task}: is read as plain text, but the policy is for questions; save them as .csv"
            )
        log.info(f"{task} is read as plain text, with a row for each token; questions go in a .csv file")
        file = Path(str(task))
        return Dataset(inputs=read_texts(file, options.encoding)[: options.limit], source={"task": file.name})

    def recording(
        self,
        module: Any,
        data: Dataset,
        origin: Provenance,
        readouts: Sequence[Readout],
        batch_size: int | None,
        hidden_bytes: float,
    ) -> Recording:
        """A row for each token but a text's first, and a group for each text."""
        with error_context(data.source.get("task")):
            texts = self.texts(data.inputs)
        names = [digest(ids) for ids in texts]
        counts = [len(ids) - 1 for ids in texts]
        own = as_ids([f"{index} {name}" for index, name in enumerate(names)])
        columns = {"groups": as_ids(names).repeat(counts), "ids": own.repeat(counts) + np.arange(sum(counts))}
        recorder = Recorder(
            describe_rows(sum(counts), columns),
            Labels(np.concatenate([ids[1:] for ids in texts]).astype(np.int64)),
            readouts=readouts,
            keep_logits=False,
            hidden_bytes=hidden_bytes,
        )
        batches = self.batches(Dataset(inputs=texts), batch_size)
        return _TokenRecording(module, data, batches, recorder, origin)

    def texts(self, texts: Any) -> list[Ids]:
        """Each text's token ids."""
        read = []
        for index, text in enumerate(_listed(texts, "texts"), start=1):
            with error_context(f"text {index}"):
                read.append(self._ids(text))
                if len(read[-1]) < 2:
                    raise InputError("has fewer than two tokens, so nothing in it can be predicted")
        if not read:
            raise InputError("there are no texts")
        return read

    def prompts(
        self, prompts: Any, new_tokens: int, *, chat: bool = False, options: Mapping[str, Any] | None = None
    ) -> list[Ids]:
        """Each prompt's token ids, which must leave room in the context for `new_tokens`."""
        if options and not chat:
            raise InputError("chat options apply only to a chat (chat=True, --chat)")
        read = []
        context = self.network.context_length
        for index, prompt in enumerate(_listed(prompts, "prompts"), start=1):
            with error_context(f"prompt {index}"):
                if chat:
                    prompt = self.tokenizer.render_chat(_messages(prompt), options or {}, self.warn_once)
                huge = isinstance(prompt, str) and self.tokenizer.surely_exceeds(prompt, context)
                ids = None if huge else self._ids(prompt, special=not chat)  # a template writes its own BOS
                if ids is not None and not len(ids):
                    if self.tokenizer.prefix is None:
                        raise InputError("is empty, and the tokenizer has no start token to stand for it")
                    ids = np.array([self.tokenizer.prefix], np.int64)
                if ids is None or len(ids) + new_tokens > context:
                    raise InputError(
                        f"with {new_tokens:,} new tokens it exceeds the model's context of {context:,}; "
                        "shorten it, or ask for fewer"
                    )
                read.append(ids)
        return read

    def spans(self, texts: Sequence[Ids]) -> list[Span]:
        """The texts' windows, in order, so that every token but each text's first is a target once."""
        step = self.window
        return [
            Span(ids[:-1][start : start + step], ids[1:][start : start + step])
            for ids in texts
            for start in range(0, len(ids) - 1, step)
        ]

    def _ids(self, text: Any, *, special: bool = True) -> Ids:
        if isinstance(text, str):
            return self.tokenizer.encode([text], special=special)[0]
        ids = np.asarray(text.cpu() if isinstance(text, Tensor) else text)
        size = len(self.network.embeddings)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= size)).any():
            raise InputError(f"must be a string, or token ids from 0 to {size - 1}; messages need chat=True")
        return ids.astype(np.int64)


def _listed(items: Any, what: str) -> Any:
    check_is_rows(items, what)
    return items


def _messages(prompt: Any) -> list[Mapping[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list | tuple) and all(
        isinstance(turn, Mapping) and "role" in turn for turn in prompt
    ):
        return list(prompt)
    raise InputError('must be a string, or a list of messages such as {"role": "user", "content": "Hi"}')


class _TokenRecording(Recording):
    """A recording whose batches hold spans. Logits exist only for a chunk of tokens at a time."""

    def rows_of(self, items: Rows) -> Rows:
        return np.concatenate(
            [np.arange(self._ends[item] - self.batches.tokens[item], self._ends[item]) for item in items]
        )

    def record_batch(self, items: Rows, inputs: Any) -> None:
        network = self.model.network
        tree = Tree([span.prompt for span in inputs], network)
        state = network.embed(tree.ids, tree)
        loops = []
        for loop in range(1, network.loops + 1):
            state = network.loop(state, loop, tree)
            loops.append((network.hidden(state).contiguous(), network.features(state, tree)))

        def observations(nodes: Tensor) -> Iterator[Observation]:
            for hidden, features in loops:
                seen = {"logits": network.head(features[0, nodes]), "hidden": hidden[0, nodes]}
                yield seen | ({"gate_logits": network.gate(seen["hidden"])} if self.model.has_gate else {})

        rows = self.rows_of(items)
        nodes = tree.tensor(np.concatenate(tree.paths))
        for chunk in head_chunks(network, len(rows)):
            self.recorder.add(rows[chunk], observations(nodes[chunk]))

    @cached_property
    def _ends(self) -> Rows:
        return self.batches.tokens.cumsum()
