"""Read a checkpoint's safetensors files into a network, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from haltwise.errors import InputError, located
from haltwise.models.language.config import read_object
from haltwise.models.language.network import Network
from haltwise.storage import digest

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SAMPLED = 4096  # weights of each tensor, for the fingerprint


def load_weights(network: Network, folder: Path, device: torch.device, dtype: torch.dtype) -> str:
    """Fill a network that was built on the meta device. Returns a fingerprint of the stored weights."""
    wanted = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    homes = _survey(folder, wanted, set(network.derived()))
    weights, samples = {}, []
    for name in sorted(wanted):
        # A file is opened anew for each tensor, so that the pages already read do not stay mapped.
        with _open(homes[name]) as file:
            stored = file.get_tensor(name)
            samples.append(_sample(stored).numpy().tobytes())
            weights[name] = stored.to(device, dtype, copy=True)
            if not torch.stack(weights[name].aminmax()).isfinite().all():
                raise InputError(f"the tensor {name} has a NaN, or a value beyond the range of {dtype}")
    network.load_state_dict(weights, assign=True)
    for name, values in network.derived().items():
        if name in homes and values is not None:
            with _open(homes[name]) as file:
                if not _alike(file.get_tensor(name), values):
                    raise InputError(f"the tensor {name} is not what config.json implies; mend the config")
    return digest(*samples)


def _survey(folder: Path, wanted: dict[str, list[int]], optional: set[str]) -> dict[str, Path]:
    """Each tensor's file. All names and shapes are checked before any weight is read."""
    homes: dict[str, Path] = {}
    for path in _files(folder):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118
                shape, kind = file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()
                if name in homes:
                    raise InputError(f"the tensor {name} is in {homes[name].name} too")
                if name not in wanted and name not in optional:
                    raise InputError(f"unexpected tensor {name}: config.json describes another model")
                if shape != wanted.get(name, shape):
                    raise InputError(f"the tensor {name} is {shape}, but config.json implies {wanted[name]}")
                if kind not in ("BF16", "F16", "F32", "F64"):
                    raise InputError(f"the tensor {name} is {kind}; quantised weights are not implemented")
                homes[name] = path
    if missing := sorted(wanted.keys() - homes.keys()):
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(
            f"{folder}: the weights lack the tensor {missing[0]}{others}, which config.json implies"
        )
    return homes


def _files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder}: has neither {WEIGHTS} nor {INDEX}. Pickled weights (.bin, .pt) can run code, so "
            "they are never loaded; convert them to safetensors"
        )
    shards = read_object(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{folder / INDEX}: has no weight_map")
    names = sorted({str(name) for name in shards.values()})
    for name in names:
        # Judged by name, since the hub's cache is made of links. Windows knows both separators.
        if PureWindowsPath(name).name != name or name == "..":
            raise InputError(
                f"{folder / INDEX}: {name!r} points outside the folder; shards must lie beside it"
            )
    return [folder / name for name in names]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with located(path):
        if not path.is_file():
            raise InputError("no such file; download or copy the checkpoint again")
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except SafetensorError as error:
            raise InputError(f"truncated, or not a safetensors file ({error}); fetch it again") from None


def _sample(tensor: Tensor) -> Tensor:
    # An odd stride, so that the samples do not all fall in one column.
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLED | 1].to("cpu", torch.float32)


def _alike(stored: Tensor, values: Tensor) -> bool:
    """Equal but for rounding to 16 bits."""
    return stored.numel() == values.numel() and _sample(stored).allclose(_sample(values), 1e-2, 2e-3)
