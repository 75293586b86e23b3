"""A trained model's folder: `haltwise.json` and `model.safetensors`."""

from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from haltwise.core.losses import GateKind
from haltwise.models.transformer.network import LoopedTransformer, ModelSettings
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import digest, read_json, read_tensors, write_json, write_tensors

# A pretrained checkpoint has a config.json, so this name tells the two kinds of folder apart.
CONFIG = "haltwise.json"
WEIGHTS = "model.safetensors"


class Config(Settings):
    model: ModelSettings
    vocabulary: PositiveInt
    classes: PositiveInt
    gate: GateKind | None
    fingerprint: str
    about: dict[str, Any]  # the task, its alphabet and the seed, which a model knows nothing of


def save(network: LoopedTransformer, folder: Path, about: dict[str, Any]) -> None:
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    config = Config(
        model=network.settings,
        vocabulary=network.embedding.num_embeddings,
        classes=network.classes,
        gate=network.gate_kind,
        fingerprint=_fingerprint(weights),
        about=about,
    )
    write_tensors(folder / WEIGHTS, "checkpoint", weights, {"fingerprint": config.fingerprint})
    write_json(folder / CONFIG, "checkpoint", config.model_dump(mode="json"))  # last: it marks a whole folder


def load(folder: Path) -> tuple[LoopedTransformer, Config]:
    stored = read_json(folder / CONFIG, "checkpoint")
    with error_context(folder / CONFIG):
        config = Config.parse(stored)
    weights, _ = read_tensors(folder / WEIGHTS, "checkpoint")
    shape: dict[str, Any] = {"vocabulary": config.vocabulary, "classes": config.classes, "gate": config.gate}
    with torch.device("meta"):
        wanted = LoopedTransformer(config.model, **shape).state_dict()
    for name in sorted(wanted.keys() | weights.keys()):
        if name not in wanted or name not in weights or weights[name].shape != wanted[name].shape:
            raise InputError(f"{folder / WEIGHTS}: the tensor {name} does not fit the model in {CONFIG}")
    if _fingerprint(weights) != config.fingerprint:
        raise InputError(f"{folder / WEIGHTS}: these are not the weights that {CONFIG} was saved with")
    with torch.random.fork_rng(devices=[]):  # loading leaves the user's random numbers alone
        network = LoopedTransformer(config.model, **shape)
    network.load_state_dict(weights)
    return network, config


def _fingerprint(weights: dict[str, torch.Tensor]) -> str:
    return digest(*(weights[name].float().numpy() for name in sorted(weights)))
