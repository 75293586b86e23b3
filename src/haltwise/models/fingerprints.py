"""The hashes by which a certificate names a model."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import tokenizers
import torch
from torch import Tensor

from haltwise.utils.storage import digest

_SAMPLED = 4096  # weights of each tensor
_SAMPLED_TOKENS = 256
# Case, accents, digits, spacing, punctuation and other scripts: what a tokenizer's settings decide.
_PROBES = ("Ab CD ef", "Élan naïve ﬁ", "12345 6.7", " a  b\n\n1.\tc ", "it's (a-b)!", "中文 😀")


class Fingerprints(NamedTuple):
    """A model's hashes, which are the same on any device. None is unknown."""

    model: str | None = None  # of samples of its weights, and its settings. Stored policies hold the formula
    weights: str | None = None  # of every weight and buffer
    tokenizer: str | None = None


def sample(tensor: Tensor) -> Tensor:
    # An odd stride, so that the samples do not all fall in one column.
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLED | 1].to("cpu", torch.float32)


def version_of(tensor: Tensor) -> tuple[int, int]:
    """What changes when a tensor is replaced or changed in place, unless that is done through `.data`."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def bit_sum(tensor: Tensor) -> int:
    """The sum of a tensor's bits as integers, which any one changed value alters. It is exact and quick."""
    kind = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return int(tensor.detach().contiguous().flatten().view(kind).sum(dtype=kind))


def checksum(tensors: Iterable[Tensor]) -> str:
    """A hash of every value. The sums notice any change, and the samples that of the order."""
    return digest(*(digest(bit_sum(each), sample(each).numpy().tobytes()) for each in tensors))


def tokenizer_fingerprint(backend: tokenizers.Tokenizer, *settings: Any) -> str:
    """A hash of what a tokenizer does to some texts. Its file would change with the library's version."""
    size = backend.get_vocab_size()
    own_words = backend.decode(list(range(0, size, size // _SAMPLED_TOKENS | 1)))
    tokens = []
    for text in (own_words, *_PROBES):
        with suppress(Exception):  # all that tokenizers raises, where it has no token for unknown words
            pair = backend.encode(text, text)
            tokens.append((backend.encode(text).ids, pair.ids, pair.type_ids))
    return digest(tokens, settings)
