"""The one loader of weights, which fills a network from safetensors files one tensor at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from haltwise.models.fingerprints import bit_sum, sample
from haltwise.utils.errors import InputError, error_context


class StoredTensor(NamedTuple):
    """A tensor in a file, which has not been read yet."""

    file: Path
    name: str
    shape: list[int]

    def read(self) -> Tensor:
        # The file is opened anew for each tensor, so that the pages already read do not stay mapped.
        with _open(self.file) as file:
            return file.get_tensor(self.name)


StoredTensors = Mapping[str, StoredTensor]


class Loaded(NamedTuple):
    """A sample and a sum of each tensor as it was stored, for fingerprints."""

    samples: list[bytes]
    sums: list[int]


def index_tensors(files: Iterable[Path], rename: Callable[[str], str] = str) -> dict[str, StoredTensor]:
    """The files' tensors, by the names that `rename` gives them. Only the files' headers are read."""
    found: dict[str, StoredTensor] = {}
    for path in files:
        with _open(path) as file:
            for stored in file.keys():  # noqa: SIM118
                name = rename(stored)
                if name in found:
                    raise InputError(f"the tensor {stored} is also in {found[name].file.name}; keep one copy")
                found[name] = StoredTensor(path, stored, file.get_slice(stored).get_shape())
    return found


def check_state(
    network: nn.Module,
    tensors: StoredTensors,
    config: Path,
    *,
    stored_name: Callable[[str], str] = str,
    spare: Collection[str] = (),
) -> None:
    """Refuse tensors whose names or shapes are not those of the network, which `config` describes.

    `stored_name` gives the key in `tensors` for one of the network's names. Keys in `spare` may go unused.
    """
    wanted = {stored_name(name): list(tensor.shape) for name, tensor in network.state_dict().items()}
    misfit = f"does not fit the model in {config.name}"
    fix = "check that the two belong together"
    for name, stored in tensors.items():
        if name not in wanted and name not in spare:
            raise InputError(f"{stored.file}: the unexpected tensor {stored.name} {misfit}; {fix}")
        if stored.shape != wanted.get(name, stored.shape):
            raise InputError(
                f"{stored.file}: the tensor {stored.name} {misfit}: it is {stored.shape}, but should be "
                f"{wanted[name]}; {fix}"
            )
    missing = sorted(wanted.keys() - tensors.keys())
    if missing:
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(
            f"{config.parent}: the weights lack the tensor {missing[0]}{others}, which {config.name} "
            f"implies; {fix}"
        )


def load_state(
    network: nn.Module,
    tensors: StoredTensors,
    config: Path,
    *,
    stored_name: Callable[[str], str] = str,
    spare: Collection[str] = (),
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    must_be_finite: bool = True,
) -> Loaded:
    """Fill a network, after `check_state`.

    A network on the meta device takes the tensors in `dtype` on `device`. Any other copies them into its own.
    """
    check_state(network, tensors, config, stored_name=stored_name, spare=spare)
    wanted = network.state_dict()
    state = {}
    loaded = Loaded([], [])
    for name in sorted(wanted):
        stored = tensors[stored_name(name)]
        tensor = stored.read()
        loaded.samples.append(sample(tensor).numpy().tobytes())
        loaded.sums.append(bit_sum(tensor))
        with error_context(f"{stored.file}: the tensor {stored.name}"):
            if wanted[name].is_floating_point():
                _check_not_quantised(tensor)
            state[name] = tensor.to(device, dtype if wanted[name].is_meta else wanted[name].dtype, copy=True)
            if must_be_finite and not torch.stack(state[name].aminmax()).isfinite().all():
                raise InputError(f"has a NaN, or a value beyond the range of {dtype}")
    network.load_state_dict(state, assign=any(tensor.is_meta for tensor in wanted.values()))
    return loaded


def _check_not_quantised(tensor: Tensor) -> None:
    if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise InputError(f"is {tensor.dtype}, and quantised weights are not implemented; use the original")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with error_context(path):
        if not path.is_file():
            raise InputError("no such file; download or copy the checkpoint again")
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except SafetensorError as error:
            raise InputError(f"truncated, or not a safetensors file ({error}); fetch it again") from None
