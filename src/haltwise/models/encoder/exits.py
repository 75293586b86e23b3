"""What haltwise adds to any encoder: a head for each depth, and a gate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from haltwise.core.losses import Gate, GateKind
from haltwise.core.tasks import EncoderTask
from haltwise.utils.devices import compiled

Heads = Literal["shared", "each"]
Tokens = NDArray[np.int32]  # [L, 2]: one text's token ids and token types

MOST_KEPT_TOKENS = 2048  # a larger training batch recomputes its layers in the backward pass, to save memory


class WithExits(nn.Module, ABC):
    """An encoder with an exit at every depth, as a `LoopedModel` that also trains. Its state has a `depth`.

    The *classifier* is the family's own head. `heads` are haltwise's, which read what the `task` says.
    With both, the classifier keeps the last depth.
    """

    most_padding = math.inf  # how much longer than a batch's shortest text its longest may be

    layers: nn.ModuleList
    heads: nn.ModuleList
    gate: Gate | None

    def __init__(self, loops: int, width: int, task: EncoderTask) -> None:
        """A subclass makes its backbone, and then calls `add_exits`."""
        super().__init__()
        self.loops = loops
        self.width = width
        self.task = task

    @property
    @abstractmethod
    def output_layer(self) -> nn.Linear | None:
        """The classifier's last layer, if it has a classifier."""

    @abstractmethod
    def replace_classifier(self, classes: int) -> None:
        """Give it a classifier to train, or none for 0."""

    @abstractmethod
    def start(self, inputs: Sequence[Tokens]) -> Any: ...

    @abstractmethod
    def step(self, state: Any, loop: int) -> Any: ...

    @abstractmethod
    def select(self, state: Any, rows: Tensor) -> Any: ...

    @abstractmethod
    def mean(self, state: Any) -> Tensor:
        """[N, D] in float32."""

    @abstractmethod
    def pair_summary(self, state: Any) -> Tensor:
        """[N, 3D] in float32: the first token, and the means of the first text and of the second.

        The first text ends with the first token that is the same as the last, which is the separator.
        """

    @abstractmethod
    def tokens(self, state: Any) -> tuple[Tensor, Tensor]:
        """The states [N, L, D] in float32, padded on the right, and the texts' lengths."""

    @abstractmethod
    def classify(self, state: Any) -> Tensor:
        """The classifier's logits in float32: [N, C], or [N, L, C] for a tagger."""

    @abstractmethod
    def cast(self, dtype: torch.dtype) -> None:
        """Have the backbone run in this dtype. The heads stay in float32."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def features_width(self) -> int:
        return self.width * (3 if self.task.reads == "pair" else 1)

    def add_exits(
        self, classes: int, heads: Heads | None, gate: GateKind | None, head_width: int = 0
    ) -> None:
        """Give it new heads and a new gate, in place of any that it has."""
        depths = self.loops - (self.output_layer is not None)
        count = {None: 0, "shared": min(1, depths), "each": depths}[heads]
        self.heads = nn.ModuleList(_head(self.features_width, head_width, classes) for _ in range(count))
        self.gate = Gate(gate, self.width, self.width) if gate else None

    def head_at(self, depth: int) -> nn.Module | None:
        """None where the classifier answers."""
        if self.output_layer and (depth == self.loops or not self.heads):
            return None
        return self.heads[min(depth, len(self.heads)) - 1]

    def observe(self, state: Any, fields: Collection[str]) -> dict[str, Tensor]:
        hidden = self.mean(state)
        seen = {"hidden": hidden}
        with torch.autocast(hidden.device.type, enabled=False):  # the exits are small, and stay in float32
            if "logits" in fields:
                head = self.head_at(state.depth)
                features, mask = self.features(state, hidden)
                seen["logits"] = self.shaped(self.classify(state) if head is None else head(features))
                seen |= {} if mask is None else {"mask": mask}
            if "gate_logits" in fields and self.gate is not None:
                seen["gate_logits"] = self.gate(hidden)
        return seen

    def features(self, state: Any, mean: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the heads read. For a tagger, also the positions that count: all but the special ones."""
        if self.task.reads != "tokens":
            return (self.pair_summary(state) if self.task.reads == "pair" else mean), None
        states, lengths = self.tokens(state)
        positions = torch.arange(states.shape[1], device=states.device)
        ends = lengths[:, None] - 1
        return states, (positions >= (ends > 1)) & (positions < ends.clamp(min=1))  # an empty text keeps one

    def shaped(self, logits: Tensor) -> Tensor:
        """Each of many labels is a position, with the logits [0, z]."""
        return F.pad(logits[..., None], (1, 0)) if self.task.problem_type else logits

    def set_dropout(self, rate: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate

    def compile_loop(self) -> None:
        for layer in self.layers:
            layer.forward = compiled(layer.forward, dynamic=True)


def padded(texts: Sequence[Tokens]) -> dict[str, NDArray[np.int64]]:
    """Texts as transformers takes them: [N, L] each, padded on the right."""
    lengths = np.array([len(each) for each in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids, types = np.zeros((2, *mask.shape), np.int64)
    ids[mask], types[mask] = np.concatenate(texts).T
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": types}


def _head(width: int, hidden: int, classes: int) -> nn.Module:
    if not hidden:
        return nn.Linear(width, classes)
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, classes))
