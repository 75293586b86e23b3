"""Ouro as training sees it."""

import torch
from torch import Tensor, nn

from haltwise.halting import Gate
from haltwise.models.language.ouro import Ouro


class TrainableOuro(nn.Module):
    """Each row of tokens is one window of text. Without `gated`, the checkpoint's gate stays as it is."""

    def __init__(self, ouro: Ouro, *, gated: bool) -> None:
        super().__init__()
        self.ouro, self.layers, self.gate = ouro.requires_grad_(True), ouro.model.layers, None
        ouro.model.early_exit_gate.requires_grad_(gated)
        if gated:
            self.gate = Gate("linear", ouro.config.hidden_size, 0)
            self.gate[0] = ouro.model.early_exit_gate

    def unroll(self, tokens: Tensor, positions: Tensor, read: Tensor) -> Tensor:
        return torch.stack(self.ouro(tokens), 2).flatten(0, 1).index_select(0, read)

    def head(self, hidden: Tensor) -> Tensor:
        return self.ouro.head(hidden)

    def compile_loop(self) -> None:
        self.ouro.loop = torch.compile(self.ouro.loop, dynamic=False)  # type: ignore[method-assign]
