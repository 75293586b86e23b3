"""The matrix products of language models, by the quickest library that PyTorch has for this CPU."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.fingerprints import version_of

LARGE_WEIGHT = 2**18  # a smaller product does not repay a call of oneDNN
MOST_PACKED_BYTES = 2**31  # a packed matrix is a second copy
# MKL is the quicker library on Intel's CPUs, and slow on AMD's, which alone have the instructions SSE4a.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("sse4a", False)


def fast_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x Wᵀ, through oneDNN where that is quicker: in float32 inference on an AMD CPU."""
    if _suits_onednn(weight) and _is_inference(x):
        return F.linear(x.to_mkldnn(), weight).to_dense()
    return F.linear(x, weight)


class Linear(nn.Linear):
    """A linear layer without a bias that uses `fast_linear`, or its packed weight if it has one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.packed: Tensor | None = None
        self.packed_from: tuple[int, int] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is not None and self.packed_from == version_of(self.weight) and _is_inference(x):
            return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, "none", [], "")
        return fast_linear(x, self.weight)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """A move or a cast drops the packed copy, since the new weight may get the old one's address."""
        self.packed = self.packed_from = None
        return super()._apply(*arguments, **options)

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"packed": None, "packed_from": None}  # which cannot be copied


def pack_weights(network: nn.Module) -> None:
    """Lay the matrices out as oneDNN reads them, which it otherwise does in every product.

    For the few rows of a step of generation, that takes longer than the arithmetic.
    """
    if not PREFERS_ONEDNN:
        return
    room = MOST_PACKED_BYTES
    for layer in network.modules():
        if isinstance(layer, Linear) and _suits_onednn(layer.weight) and layer.weight.nbytes <= room:
            room -= layer.weight.nbytes
            if layer.packed_from != version_of(layer.weight):
                layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
                layer.packed_from = version_of(layer.weight)


def _suits_onednn(weight: Tensor) -> bool:
    return (
        PREFERS_ONEDNN and weight.numel() >= LARGE_WEIGHT and weight.is_cpu and weight.dtype == torch.float32
    )


def _is_inference(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and x.numel() > 0
