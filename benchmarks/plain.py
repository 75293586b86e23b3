"""The baseline: the same weights, run the plain way. Padded batches, eager PyTorch, all loops.

It is written fairly: a batch is padded only to its own longest example, attention is PyTorch's fused
kernel, the head is applied only where there is a target, and a GPU gets bfloat16.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from haltwise.core import losses
from haltwise.models.transformer.network import LoopedTransformer
from haltwise.tasks.sequence import NO_TARGET, Examples
from haltwise.training.optimisers import Muon, TrainSettings


def states(network: LoopedTransformer, tokens: Tensor) -> Iterator[Tensor]:
    """[B, L] to each loop's output [B, L, D]."""
    settings, (rows, length) = network.settings, tokens.shape
    x = embedded = network.embed(tokens, torch.arange(length, device=tokens.device))
    for loop in range(settings.loops):
        x = x + embedded if loop and settings.inject else x
        for layer in network.layers:
            q, k, v = (
                part.view(rows, length, settings.heads, -1).transpose(1, 2)
                for part in layer.project(x).chunk(3, -1)
            )
            if network.rope_cos_sin is not None:
                cos, sin = network.rope_cos_sin[:length, : q.shape[-1] // 2].unbind(-1)
                q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = layer.finish(x, attended.transpose(1, 2).flatten(2))
        x = network.leave_loop(x)
        yield x


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)


def precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


@torch.inference_mode()
def predict(network: LoopedTransformer, examples: Examples, batch_size: int) -> NDArray[np.int64]:
    device, answers = network.embedding.weight.device, []
    for start in range(0, len(examples), batch_size):
        batch = examples[start : start + batch_size]
        with precision(device):
            for x in states(network, torch.from_numpy(batch.tokens[:, : batch.lengths.max()]).to(device)):  # noqa: B007
                pass
        last = x[torch.arange(len(batch)), torch.from_numpy(batch.lengths - 1)]
        answers.append(network.head(network.hidden(last)).argmax(-1))
    return torch.cat(answers).numpy(force=True)


class Trainer:
    """Fixed-prior training under the uniform prior, with PyTorch's default AdamW."""

    def __init__(self, network: LoopedTransformer, settings: TrainSettings) -> None:
        self.network, self.clip, self.device = network, settings.clip, network.embedding.weight.device
        self.prior = losses.prior("uniform", network.settings.loops).to(self.device)
        matrices = [p for p in network.layers.parameters() if p.ndim == 2 and settings.optimiser == "muon"]
        others = [p for p in network.parameters() if p not in set(matrices)]
        self.optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(others, lr=settings.lr)]
        if matrices:
            self.optimisers.append(Muon(matrices, lr=torch.tensor(settings.muon_lr), weight_decay=0.1))

    def loss(self, batch: Examples) -> Tensor:
        tokens = torch.from_numpy(batch.tokens[:, : batch.lengths.max()]).to(self.device)
        places = np.nonzero(batch.targets != NO_TARGET)
        targets = torch.from_numpy(batch.targets[places]).long().to(self.device)
        read = tuple(torch.from_numpy(index).to(self.device) for index in places)
        with precision(self.device):
            logits = (self.network.head(self.network.hidden(x[read])) for x in states(self.network, tokens))
            by_loop = torch.stack([F.cross_entropy(each, targets) for each in logits])
        return losses.fixed_prior_loss(by_loop, self.prior)

    def step(self, batch: Examples) -> None:
        self.loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.clip)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad()
