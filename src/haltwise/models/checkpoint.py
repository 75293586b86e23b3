"""The folder of a model that was trained on a sequence task: `haltwise.json` and `model.safetensors`."""

from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from haltwise.core.losses import GateKind
from haltwise.models.registry import AnyModel
from haltwise.models.weights import check_state, index_tensors, load_state
from haltwise.utils.config import Settings, omitted
from haltwise.utils.devices import on_meta_device
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import Json, digest, read_json, read_tensors, write_json, write_tensors

# A pretrained checkpoint has a config.json, so this name tells the two kinds of folder apart.
CONFIG = "haltwise.json"
WEIGHTS = "model.safetensors"


class Architecture(Settings):
    """All that decides the shapes of a network's weights, and how it is run."""

    model: AnyModel
    vocabulary: PositiveInt
    classes: PositiveInt
    gate: GateKind | None
    act: bool = False  # whether its answers are ACT's mix of its loops
    halts_apart: bool = omitted(False)  # whether ACT also freezes each token where that halts

    def build(self) -> Any:
        return self.model.build(vocabulary=self.vocabulary, classes=self.classes, gate=self.gate)


class Config(Architecture):
    fingerprint: str
    about: Json  # the task, its vocabulary and the seed, which a model knows nothing of


def save(network: torch.nn.Module, architecture: Architecture, about: Json, folder: Path) -> None:
    # Copies, because safetensors refuses weights that share memory.
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
    config = Config(**dict(architecture), fingerprint=_fingerprint(weights), about=about)
    write_tensors(folder / WEIGHTS, "checkpoint", weights, {"fingerprint": config.fingerprint})
    write_json(folder / CONFIG, "checkpoint", config.model_dump(mode="json"))  # last: it marks a whole folder


def load(folder: Path) -> tuple[Any, Config]:
    stored = read_json(folder / CONFIG, "checkpoint")
    with error_context(folder / CONFIG):
        config = Config.parse(stored)
    read_tensors(folder / WEIGHTS, "checkpoint")  # refuses a newer format
    tensors = index_tensors([folder / WEIGHTS])
    with on_meta_device():
        outline = config.build()
    check_state(outline, tensors, folder / CONFIG)  # before a wrong size can fill the memory
    with torch.random.fork_rng(devices=[]):  # loading leaves the user's random numbers alone
        network = config.build()
    # The fingerprint covers every value, and a registered model may hold a mask of infinities.
    load_state(network, tensors, folder / CONFIG, must_be_finite=False)
    if _fingerprint(network.state_dict()) != config.fingerprint:
        raise InputError(f"{folder / WEIGHTS}: these are not the weights that {CONFIG} was saved with")
    return network, config


def _fingerprint(weights: dict[str, torch.Tensor]) -> str:
    return digest(*(weights[name].float().contiguous().numpy() for name in sorted(weights)))
