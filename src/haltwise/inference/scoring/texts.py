"""Texts and prompts as token ids, and the record whose rows are their tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.core.arrays import as_ids, describe_rows
from haltwise.core.readouts import Readout
from haltwise.core.recorder import Recorder
from haltwise.inference.engine import Batches
from haltwise.inference.scoring.scorer import head_chunks
from haltwise.inference.scoring.tree import Tree
from haltwise.models.lm.network import Network
from haltwise.models.lm.tokenizer import Ids, Tokenizer
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.progress import Advance
from haltwise.utils.storage import digest


@dataclass(frozen=True)
class Span:
    """A stretch of a text that is read on its own. Each token of `prompt` predicts the next."""

    prompt: Ids
    targets: Ids

    @property
    def tokens(self) -> int:
        return len(self.prompt)


@dataclass(frozen=True)
class TextReader:
    network: Network
    tokenizer: Tokenizer

    def texts(self, texts: Any) -> list[Ids]:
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
        read, context = [], self.network.context_length
        for index, prompt in enumerate(_listed(prompts, "prompts"), start=1):
            with error_context(f"prompt {index}"):
                if chat:
                    prompt = self.tokenizer.render_chat(_messages(prompt), options or {})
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

    def spans(self, texts: Sequence[Ids], window: int | None) -> list[Span]:
        """In order, so that every token but each text's first is a target once."""
        context = self.network.context_length
        if window is not None and not 1 <= window <= context:
            raise InputError(f"the window must be from 1 to the model's context of {context:,}, not {window}")
        step = window or context
        return [
            Span(ids[:-1][start : start + step], ids[1:][start : start + step])
            for ids in texts
            for start in range(0, len(ids) - 1, step)
        ]

    def _ids(self, text: Any, *, special: bool = True) -> Ids:
        if isinstance(text, str):
            return self.tokenizer.encode([text], special=special)[0]
        ids, size = np.asarray(text.cpu() if isinstance(text, Tensor) else text), len(self.network.embeddings)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= size)).any():
            raise InputError(f"must be a string, or token ids from 0 to {size - 1}; messages need chat=True")
        return ids.astype(np.int64)


def _listed(items: Any, what: str) -> Any:
    if isinstance(items, str):
        raise InputError(f"give a list of {what}, not one string")
    return items


def _messages(prompt: Any) -> list[Mapping[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list | tuple) and all(
        isinstance(turn, Mapping) and "role" in turn for turn in prompt
    ):
        return list(prompt)
    raise InputError('must be a string, or a list of messages such as {"role": "user", "content": "Hi"}')


@torch.inference_mode()
def record_tokens(
    network: Network,
    texts: Sequence[Ids],
    batches: Batches,
    readouts: Sequence[Readout],
    hidden_bytes: int,
    advance: Advance,
) -> Recorder:
    """`batches` has the texts' spans. Logits exist only for a chunk of tokens at a time."""
    names, counts = [digest(ids) for ids in texts], [len(ids) - 1 for ids in texts]
    own = as_ids([f"{index} {name}" for index, name in enumerate(names)])
    described = {"groups": as_ids(names).repeat(counts), "ids": own.repeat(counts) + np.arange(sum(counts))}
    recorder = Recorder(
        describe_rows(sum(counts), described), readouts=readouts, keep_logits=False, hidden_bytes=hidden_bytes
    )
    firsts, has_gate = batches.tokens.cumsum() - batches.tokens, network.has_gate

    def observations(loops: list[tuple[Tensor, Tensor]], nodes: Tensor) -> Iterator[dict[str, Tensor]]:
        for hidden, features in loops:
            seen = {"logits": network.head(features[0, nodes]), "hidden": hidden[0, nodes]}
            yield seen | ({"gate_logits": network.gate(seen["hidden"])} if has_gate else {})

    for places, spans in batches:
        tree = Tree([span.prompt for span in spans], network)
        state, loops = network.embed(tree.ids, tree), []
        for loop in range(1, network.loops + 1):
            state = network.loop(state, loop, tree)
            loops.append((network.hidden(state).contiguous(), network.features(state, tree)))
        rows = np.concatenate([firsts[place] + np.arange(batches.tokens[place]) for place in places])
        nodes = tree.tensor(np.concatenate(tree.paths))
        labels = torch.from_numpy(np.concatenate([span.targets for span in spans]))
        for chunk in head_chunks(network, len(rows)):
            recorder.add(rows[chunk], observations(loops, nodes[chunk]), labels[chunk])
        advance(len(rows))
    return recorder
