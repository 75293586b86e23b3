"""An objective, a readout, a task and a model family of your own. docs/studies.md explains each.

haltwise study examples/extension.toml --import examples/extension.py
"""

from typing import ClassVar

import numpy as np
import torch
from torch import nn

from haltwise.core.readouts import register_readout
from haltwise.models.registry import MODELS, ModelFamily, SequenceNetwork
from haltwise.tasks.registry import TASKS
from haltwise.tasks.sequence import MARKER, Examples, SyntheticTask, Vocabulary
from haltwise.training.objectives import OBJECTIVES, Objective, Outputs


@OBJECTIVES.register
class Focal(Objective):
    """The fixed prior with a focal loss, so that each loop attends to what it still gets wrong."""

    kind: str = "focal"
    gamma: float = 2.0

    def loss(self, outputs: Outputs) -> tuple[torch.Tensor, torch.Tensor]:
        doubt = 1 - (-outputs.losses.detach()).exp()  # [M, T]
        return (doubt**self.gamma * outputs.losses) @ outputs.prior, outputs.prior


@register_readout(reads="logits", stops="below", family="confidence", featured=True)
def gini(logits: torch.Tensor) -> torch.Tensor:
    return 1 - logits.softmax(-1).square().sum(-1)


@TASKS.register
class Largest(SyntheticTask):
    """What is the largest of these digits? Difficulty is their number."""

    difficulty_name: ClassVar[str] = "digits"

    name: str = "largest"

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(symbols=(*"0123456789", MARKER), classes=10)

    def length(self, difficulty: int) -> int:
        return difficulty

    def draw(self, difficulty: np.ndarray, rng: np.random.Generator) -> Examples:
        rows = [rng.integers(10, size=count) for count in difficulty]
        return Examples.from_lists(rows, [row.max() for row in rows], difficulty)

    def read(self, text: str, vocabulary: Vocabulary) -> list[int]:
        return vocabulary.encode(text.split())


class CausalConvolution(nn.Module):
    """A block on [N, L, D] in which a token sees itself and the `reach` tokens before it."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        self.convolution = nn.Conv1d(width, width, kernel_size=reach + 1, padding=reach)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mixed = self.convolution(self.norm(x).mT).mT[:, : x.shape[1]]
        return x + self.out(mixed.relu())


@MODELS.register
class Convolution(ModelFamily):
    """A looped convolution: each loop sees further back, so a long input needs more of them."""

    name: str = "convolution"
    reach: int = 2

    def build(self, *, vocabulary: int, classes: int, gate: str | None) -> SequenceNetwork:
        block = nn.Sequential(*(CausalConvolution(self.width, self.reach) for _ in range(self.layers)))
        return SequenceNetwork(block, self, vocabulary=vocabulary, classes=classes, gate=gate)
