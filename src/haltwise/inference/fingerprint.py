"""The fingerprints of a module whose weights may change, as a user's do while it is trained."""

from itertools import chain

import torch
from torch import Tensor

from haltwise.core.protocols import modules_of
from haltwise.models.fingerprints import Fingerprints, checksum, version_of
from haltwise.utils.storage import digest

_SAMPLED_WEIGHTS = 4096
_PROBED_WEIGHTS = 16


def weights_of(module: object) -> list[Tensor]:
    """The parameters of a module, or of the modules that an adapter holds."""
    return list(chain.from_iterable(part.parameters() for part in modules_of(module)))


class ModuleFingerprints:
    """Gives a module's fingerprints, which are taken again only when its tensors may have changed.

    PyTorch counts each tensor's changes in place, but not those made through `.data`.
    So a few values are compared too: all of a small tensor's, and `_PROBED_WEIGHTS` of a large one's.
    """

    def __init__(self, module: object) -> None:
        self.module = module
        self.versions: list[tuple[int, int]] | None = None
        self.views: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        self.probed: list[Tensor] = []
        self.value = Fingerprints()

    def __call__(self) -> Fingerprints:
        weights = weights_of(self.module)
        buffers = [each for part in modules_of(self.module) for each in part.buffers() if _is_dense(each)]
        watched = weights + buffers
        versions = [version_of(each) for each in watched]
        if versions != self.versions or not all(map(torch.equal, self._probe(), self.probed)):
            self.versions = versions
            self.views = {}
            for each in watched:
                stride = 1 if each.numel() <= _SAMPLED_WEIGHTS else each.numel() // _PROBED_WEIGHTS | 1
                self.views.setdefault((each.device, each.dtype), []).append(each.detach().flatten()[::stride])
            self.probed = self._probe()
            self.value = self._take(weights)
        return self.value

    def _take(self, weights: list[Tensor]) -> Fingerprints:
        samples = [each.detach().flatten()[:: max(1, each.numel() // _SAMPLED_WEIGHTS)] for each in weights]
        arrays = [each.float().numpy(force=True).tobytes() for each in samples]
        # A buffer that a checkpoint would not hold is a cache, which running the model may change.
        states = (each for part in modules_of(self.module) for each in part.state_dict().values())
        stored = [each for each in states if _is_dense(each)]
        return Fingerprints(digest(*arrays) if arrays else None, checksum(stored) if stored else None)

    def _probe(self) -> list[Tensor]:
        return [torch.cat(views) for views in self.views.values()]


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized
