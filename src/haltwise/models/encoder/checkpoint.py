"""Load an encoder from transformers' files, and save one so that transformers opens it again.

The backbone, and any classifier that it came with, keep transformers' names in model.safetensors. What
haltwise adds, its heads and its gate, goes in a file beside it.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from safetensors.torch import save_file
from torch import Tensor

from haltwise.core.labels import check_class_names
from haltwise.core.losses import GateKind
from haltwise.models import hub
from haltwise.models.encoder.config import EncoderConfig
from haltwise.models.encoder.network import Encoder, Heads
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.utils.config import Settings, omitted
from haltwise.utils.devices import on_meta_device
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import (
    Json,
    PathLike,
    atomic,
    digest,
    read_tensors,
    read_text,
    write_tensors,
    write_text,
)

EXITS = "exits.safetensors"
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "vocab.txt", "added_tokens.json")
FILES = ["config.json", *hub.WEIGHT_FILES, EXITS, "tokenizer.json", *TOKENIZER_FILES]
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # the first BERTs'


class Exits(Settings):
    """The header of the file of exits."""

    class_names: tuple[str, ...]
    heads: Heads | None
    gate: GateKind | None
    longest: PositiveInt  # in tokens
    numbered: (
        bool  # whether a file may give a class by its number, which an alphabetical order does not allow
    )
    labels: tuple[str, ...] = ()  # as the training file wrote each class
    columns: dict[str, str]  # the names of the training file's columns, by the option that gives each
    act: bool = omitted(False)  # whether its answers are ACT's mix of its depths

    @property
    def takes_pairs(self) -> bool:
        """Whether it may have been trained on pairs of texts."""
        return "pair_column" in self.columns or not self.columns


@dataclass
class EncoderCheckpoint:
    """A loaded encoder. One without `exits` is a bare backbone, which has nothing to answer with."""

    folder: Path
    network: Encoder
    tokenizer: EncoderTokenizer
    exits: Exits | None
    trained_on: NDArray[np.int64]  # hashes of the texts that haltwise has trained it on
    fingerprint: str  # of all that decides the outputs; the same on any device and in any dtype


def locate_encoder(source: PathLike, revision: str | None = None) -> Path:
    """An encoder's folder, downloaded if need be. A run's folder stands for its model."""
    folder = hub.model_folder(source)
    return hub.locate(
        source if folder == Path(source).expanduser() else folder, revision, FILES, EncoderConfig.read
    )


def exits_of(folder: Path) -> Exits | None:
    """The exits of a checkpoint that can classify, which are known without reading its weights."""
    exits = _read_exits(folder)[1]
    if exits:
        return exits
    config = EncoderConfig.read(folder / "config.json")
    own = _own_classes(folder, config)
    if own is None:
        return None
    return Exits(class_names=own, heads=None, gate=None, longest=config.longest, numbered=True, columns={})


def unsupported_head(folder: Path) -> str | None:
    return None


def trained_on(folder: Path) -> NDArray[np.int64]:
    return _read_exits(folder)[0].get("trained_on", torch.empty(0, dtype=torch.int64)).numpy().copy()


def longest_of(folder: Path) -> int:
    """The most tokens in a text: as an earlier run set it, or else as many as the model has positions."""
    exits = _read_exits(folder)[1]
    return exits.longest if exits else EncoderConfig.read(folder / "config.json").longest


def read_encoder(folder: Path, *, loops: int | None = None, longest: int | None = None) -> EncoderCheckpoint:
    """Load it on the CPU in float32. `loops` and `longest` replace its own depth and length."""
    config = (whole := EncoderConfig.read(folder / "config.json")).with_depth(loops)
    own, (extra, exits) = _own_classes(folder, config), _read_exits(folder)
    if exits and exits.heads and config.num_hidden_layers < whole.num_hidden_layers:
        own = None  # its place is the last depth, which is cut off
    limit = min(config.longest, longest or longest_of(folder))
    tokenizer = EncoderTokenizer(folder, limit)
    vocabulary = tokenizer.backend.get_vocab()
    if (largest := max(vocabulary.values(), default=0)) >= config.vocab_size:
        raise InputError(
            f"{folder}: the tokenizer has the token id {largest}, but config.json has a vocabulary of "
            f"{config.vocab_size}; it belongs to another model"
        )
    with on_meta_device():
        network = Encoder(config, len(own or ()))
        backbone = list(network.state_dict())
        if exits:
            network.add_exits(len(exits.class_names), exits.heads, exits.gate)
    if exits and exits.heads == "each" and network.loops > whole.num_hidden_layers:
        raise InputError(f"this model has a head for each of {whole.num_hidden_layers} depths, and no more")
    tensors, weights = _tensor_files(folder), {}
    for name, wanted in network.state_dict().items():
        stored = config.stored_name(name, _prefix(tensors, config)) if name in backbone else name
        if stored not in (tensors if name in backbone else extra):
            raise InputError(f"{folder}: the weights lack the tensor {stored}, which its settings imply")
        weights[name] = _read(*tensors[stored]) if name in backbone else extra[name].clone()
        if weights[name].shape != wanted.shape or not weights[name].isfinite().all():
            raise InputError(
                f"{folder}: the tensor {stored} has a NaN, or not the shape {list(wanted.shape)} that its "
                "settings imply"
            )
    network.load_state_dict(weights, assign=True)
    if own and not exits:
        exits = Exits(
            class_names=own, heads=None, gate=None, longest=tokenizer.longest, numbered=True, columns={}
        )
    samples = (hub.sample(weights[name]).numpy().tobytes() for name in sorted(weights))
    fingerprint = digest(*samples, config.model_dump(exclude_defaults=True), vocabulary, tokenizer.longest)
    return EncoderCheckpoint(folder, network.eval(), tokenizer, exits, trained_on(folder), fingerprint)


def save_encoder(checkpoint: EncoderCheckpoint, folder: Path) -> None:
    """Write a trained checkpoint. It takes its tokenizer's files and its pooler from the one it began as."""
    network, source, exits = checkpoint.network, checkpoint.folder, checkpoint.exits
    assert exits
    config, tensors = network.config, _tensor_files(source)
    weights = {name: weight.cpu().contiguous() for name, weight in network.state_dict().items()}
    extra = {name: weights.pop(name) for name in list(weights) if name.startswith(("heads.", "gate."))}
    prefix, was = f"{config.model_type}." if network.classifier else "", _prefix(tensors, config)
    poolers = (name for name in tensors if name.startswith(f"{was}pooler."))
    stored = {prefix + name.removeprefix(was): _read(*tensors[name]) for name in poolers}
    stored |= {config.stored_name(name, prefix): weight for name, weight in weights.items()}
    with atomic(folder / hub.WEIGHTS) as temporary:
        save_file(stored, temporary, metadata={"format": "pt"})
    extra["trained_on"] = torch.from_numpy(checkpoint.trained_on)
    write_tensors(folder / EXITS, "checkpoint", extra, exits.model_dump())
    write_text(folder / "tokenizer.json", checkpoint.tokenizer.backend.to_str())
    for name in filter(lambda name: (source / name).is_file(), TOKENIZER_FILES):
        write_text(folder / name, read_text(source / name))
    settings = hub.read_object(source / "config.json")
    dropped = ["torch_dtype", "dtype", "_name_or_path"]
    dropped += [] if network.classifier else ["architectures", "id2label", "label2id", "problem_type"]
    settings = {key: value for key, value in settings.items() if key not in dropped}
    settings[config.family.renamed.get("num_hidden_layers", "num_hidden_layers")] = network.loops
    write_text(folder / "config.json", json.dumps(settings, indent=1, sort_keys=True) + "\n")


def _read_exits(folder: Path) -> tuple[dict[str, Tensor], Exits | None]:
    if not (folder / EXITS).is_file():
        return {}, None
    tensors, header = read_tensors(folder / EXITS, "checkpoint")
    with error_context(folder / EXITS):
        return tensors, Exits.parse(header)


def _own_classes(folder: Path, config: EncoderConfig) -> tuple[str, ...] | None:
    """The classes of the checkpoint's own head, if that gives one class for a whole text."""
    stored: Json = hub.read_object(folder / "config.json")
    tensors, last = _tensor_files(folder), f"{config.family.classifier[1]}.bias"
    kinds = stored.get("architectures") or ["ForSequenceClassification"]
    if last not in tensors or not str(kinds[0]).endswith("ForSequenceClassification"):
        return None
    count, names = len(_read(*tensors[last])), stored.get("id2label") or {}
    if count < 2 or stored.get("problem_type") not in (None, "single_label_classification"):
        return None
    with error_context(folder / "config.json"):
        if not isinstance(names, dict):
            raise InputError("id2label must map each class's number to its name")
        return check_class_names([names.get(str(number), f"LABEL_{number}") for number in range(count)])


def _tensor_files(folder: Path) -> dict[str, tuple[Path, str]]:
    """Each tensor's file and its name there, by the name that transformers uses today."""
    found = {}
    for path in hub.weight_files(folder):
        with hub.open_weights(path) as file:
            for name in file.keys():  # noqa: SIM118
                old = next((old for old in _OLD_NAMES if name.endswith(old)), None)
                found[name.removesuffix(old) + _OLD_NAMES[old] if old else name] = path, name
    return found


def _prefix(tensors: dict[str, tuple[Path, str]], config: EncoderConfig) -> str:
    """A backbone's tensors have a prefix if it was saved with any head."""
    return "" if "embeddings.word_embeddings.weight" in tensors else f"{config.model_type}."


def _read(path: Path, name: str) -> Tensor:
    with hub.open_weights(path) as file:
        tensor = file.get_tensor(name)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise InputError(f"the tensor {name} is {tensor.dtype}; quantised weights are not implemented")
        return tensor.to(torch.float32, copy=True)
