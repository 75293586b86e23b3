"""The matrix products of language models, by the quickest library that PyTorch has for this CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.fingerprints import checksum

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
        self.packed: Tensor | None = None  # only inside `packed_weights`

    def forward(self, x: Tensor) -> Tensor:
        if (packed := self.packed) is not None and _is_inference(x):
            return torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
        return fast_linear(x, self.weight)


_COPIES = WeakKeyDictionary[Linear, tuple[str, Tensor]]()  # each layer's packed weight, after its checksum


@contextmanager
def packed_weights(network: nn.Module) -> Iterator[None]:
    """Use matrices that are laid out as oneDNN reads them, which it otherwise does in every product.

    For the few rows of a step of generation, that takes longer than the arithmetic.
    """
    layers = [each for each in network.modules() if isinstance(each, Linear) and _suits_onednn(each.weight)]
    room = MOST_PACKED_BYTES
    try:
        for layer in layers:
            if layer.weight.nbytes <= room:
                room -= layer.weight.nbytes
                layer.packed = _packed(layer)
        yield
    finally:
        for layer in layers:
            layer.packed = None


def _packed(layer: Linear) -> Tensor:
    """PyTorch does not count a change through `.data`, so only the values show that a copy is still right."""
    now = checksum([layer.weight])
    if layer not in _COPIES or _COPIES[layer][0] != now:
        _COPIES[layer] = now, torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
    return _COPIES[layer][1]


def _suits_onednn(weight: Tensor) -> bool:
    return (
        PREFERS_ONEDNN and weight.numel() >= LARGE_WEIGHT and weight.is_cpu and weight.dtype == torch.float32
    )


def _is_inference(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and x.numel() > 0
