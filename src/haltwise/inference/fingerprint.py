"""The fingerprint of a module whose weights may change, as a user's do while it is trained."""

from itertools import chain

import torch
from torch import Tensor

from haltwise.core.protocols import modules_of
from haltwise.utils.storage import digest

_SAMPLED_WEIGHTS = 4096
_PROBED_WEIGHTS = 16


def weights_of(module: object) -> list[Tensor]:
    """The parameters of a module, or of the modules that an adapter holds."""
    return list(chain.from_iterable(part.parameters() for part in modules_of(module)))


class Fingerprint:
    """A hash of evenly spaced samples of some weights, which is taken again only when they may have changed.

    PyTorch counts each tensor's changes in place, but not those made through `.data`.
    So a few values are compared too: all of a small tensor's, and `_PROBED_WEIGHTS` of a large one's.
    """

    def __init__(self, module: object) -> None:
        self.module = module
        self.versions: list[tuple[int, int]] | None = None
        self.views: dict[torch.device, list[Tensor]] = {}
        self.probed: list[Tensor] = []
        self.value: str | None = None

    def __call__(self) -> str | None:
        weights = weights_of(self.module)
        versions = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights]
        if versions != self.versions or not all(map(torch.equal, self._probe(), self.probed)):
            samples = [
                each.detach().flatten()[:: max(1, each.numel() // _SAMPLED_WEIGHTS)] for each in weights
            ]
            self.versions = versions
            self.views = {}
            for weight, sample in zip(weights, samples, strict=True):
                stride = 1 if weight.numel() <= _SAMPLED_WEIGHTS else len(sample) // _PROBED_WEIGHTS + 1
                self.views.setdefault(weight.device, []).append(sample[::stride])
            self.probed = self._probe()
            arrays = (sample.float().numpy(force=True).tobytes() for sample in samples)
            self.value = digest(*arrays) if samples else None
        return self.value

    def _probe(self) -> list[Tensor]:
        return [torch.cat(views) for views in self.views.values()]
