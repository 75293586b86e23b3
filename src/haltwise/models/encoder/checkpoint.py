"""Load an encoder from transformers' files, and save one so that transformers opens it again.

The backbone, and any classifier that it came with, keep transformers' names in model.safetensors. What
haltwise adds, its heads and its gate, goes in a file beside it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from safetensors.torch import save_file
from torch import nn

from haltwise.core.labels import check_class_names
from haltwise.core.losses import GateKind
from haltwise.models import hub
from haltwise.models.encoder.config import EncoderConfig, is_built_in
from haltwise.models.encoder.exits import Heads, WithExits
from haltwise.models.encoder.heads import AnyConfig, classifier_size, other_head
from haltwise.models.encoder.network import Encoder
from haltwise.models.encoder.tokenizer import EXITS, EncoderTokenizer
from haltwise.models.encoder.wrapped import WrappedEncoder
from haltwise.models.encoder.wrapped_config import WrappedConfig, can_wrap, save_weights
from haltwise.models.fingerprints import Fingerprints, bit_sum, sample
from haltwise.models.tokenizer_files import SETTINGS, SETTINGS_FILES
from haltwise.models.weights import Loaded, StoredTensor, StoredTensors, index_tensors, load_state
from haltwise.utils.config import Settings
from haltwise.utils.devices import on_meta_device
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import (
    PathLike,
    atomic,
    digest,
    read_tensors,
    read_text,
    write_tensors,
    write_text,
)

FILES = ["config.json", *hub.WEIGHT_FILES, EXITS, hub.TOKENIZER, *SETTINGS_FILES]
# In a tokenizer's settings, these say where its files once lay.
_PATHS = ("name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file")
_OF_THE_OLD_MODEL = (
    *("torch_dtype", "dtype", "_name_or_path", "architectures"),
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type"),
)
_ADDED = ("heads.", "gate.")  # the tensors in the file of exits
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # the first BERTs'


class Exits(Settings):
    """The header of the file of exits."""

    class_names: tuple[str, ...]
    heads: Heads | None
    head_width: NonNegativeInt = 0  # of their hidden layer, if they have one
    gate: GateKind | None
    longest: PositiveInt  # in tokens
    # Whether a file may give a class by its number, which an alphabetical order does not allow.
    numbered: bool
    labels: tuple[str, ...] = ()  # as the training file wrote each class
    columns: dict[str, str]  # the names of the training file's columns, by the option that gives each
    act: bool = False  # whether its answers are ACT's mix of its depths

    @property
    def takes_pairs(self) -> bool:
        """Whether it may have been trained on pairs of texts."""
        return "pair_column" in self.columns or not self.columns


@dataclass
class EncoderCheckpoint:
    """A loaded encoder. One without `exits` is a bare backbone, which has nothing to answer with."""

    folder: Path
    config: AnyConfig
    network: WithExits
    tokenizer: EncoderTokenizer
    exits: Exits | None
    fingerprints: Fingerprints


def is_encoder(model_type: str) -> bool:
    return is_built_in({"model_type": model_type}) or can_wrap(model_type)


def config_of(folder: Path) -> AnyConfig:
    file = folder / "config.json"
    stored = hub.read_object(file)
    with error_context(file):
        if is_built_in(stored):
            return EncoderConfig.from_json(stored)
        if not can_wrap(stored.get("model_type")):
            raise InputError(
                f"the model_type {stored.get('model_type')!r} is no encoder that transformers has"
            )
        return WrappedConfig.from_json(stored)


def locate_encoder(source: PathLike, revision: str | None = None) -> Path:
    """An encoder's folder, downloaded if need be. A run's folder stands for its model."""
    folder = hub.model_folder(source)
    return hub.locate(
        source if folder == Path(source).expanduser() else folder,
        revision,
        FILES,
        lambda file: config_of(file.parent),
    )


def exits_of(folder: Path) -> Exits | None:
    """The exits of a checkpoint that can classify, which are known without reading its weights."""
    exits = _read_exits(folder)
    if exits:
        return exits
    config = config_of(folder)
    own = _own_classes(folder, config)
    if own is None:
        return None
    return Exits(class_names=own, heads=None, gate=None, longest=config.longest, numbered=True, columns={})


def unsupported_head(folder: Path) -> str | None:
    """A phrase for the checkpoint's own head, if that is anything but a classifier with one class for a text.

    A backbone that is bare, or has only the heads that pretrained it, gives None.
    """
    if (folder / EXITS).is_file():
        return None
    config = folder / "config.json"
    return other_head(config_of(folder), hub.read_object(config), _tensors(folder))


def longest_of(folder: Path) -> int:
    """The most tokens in a text: as an earlier run set it, or else as many as the model has positions."""
    exits = _read_exits(folder)
    return exits.longest if exits else config_of(folder).longest


def tokenizer_of(folder: Path, longest: int | None = None) -> EncoderTokenizer:
    config = config_of(folder)
    return EncoderTokenizer(folder, min(config.longest, longest or longest_of(folder)), config.vocab_size)


def read_encoder(folder: Path, *, loops: int | None = None, longest: int | None = None) -> EncoderCheckpoint:
    """Load it on the CPU in float32. `loops` and `longest` replace its own depth and length."""
    config = (whole := config_of(folder)).with_depth(loops)
    own = _own_classes(folder, config)
    exits = _read_exits(folder)
    if exits and exits.heads and config.num_hidden_layers < whole.num_hidden_layers:
        own = None  # its place is the last depth, which is cut off
    tokenizer = tokenizer_of(folder, longest)
    if exits and exits.heads == "each" and config.num_hidden_layers > whole.num_hidden_layers:
        raise InputError(f"this model has a head for each of {whole.num_hidden_layers} depths, and no more")
    network: WithExits
    if isinstance(config, WrappedConfig):
        network, (samples, sums) = _load_wrapped(folder, config, len(own or ()), exits)
    else:
        network, (samples, sums) = _load_built_in(folder, config, len(own or ()), exits)
    if own and not exits:
        exits = Exits(
            class_names=own, heads=None, gate=None, longest=tokenizer.longest, numbered=True, columns={}
        )
    vocabulary = tokenizer.backend.get_vocab()
    model = digest(*samples, config.arithmetic(), vocabulary, tokenizer.longest)
    fingerprints = Fingerprints(model, digest(sums), tokenizer.fingerprint())
    return EncoderCheckpoint(folder, config, network.eval(), tokenizer, exits, fingerprints)


def in_transformers(folder: Path) -> Any:
    """A classifier of any family, as transformers' own model."""
    config = WrappedConfig.from_json(hub.read_object(folder / "config.json"))
    return config.open(folder, len(_own_classes(folder, config_of(folder)) or ()))[0]


def replace_classifier(checkpoint: EncoderCheckpoint, classes: int) -> None:
    """Give it a classifier to train, or none for 0. As in transformers, that starts from any pooler."""
    network, tensors = checkpoint.network, _tensors(checkpoint.folder)
    network.replace_classifier(classes)
    if not isinstance(network, Encoder) or not network.classifier:
        return
    prefix = _prefix(tensors, network.config)
    for name, weight in network.classifier[0].state_dict().items():
        stored = network.config.stored_name(f"classifier.0.{name}", prefix)
        if "pooler" in stored and stored in tensors and list(tensors[stored].shape) == list(weight.shape):
            weight.copy_(tensors[stored].read())


def save_encoder(checkpoint: EncoderCheckpoint, folder: Path) -> None:
    """Write a trained checkpoint. It takes its tokenizer's files and its pooler from the one it began as."""
    network, source, exits = checkpoint.network, checkpoint.folder, checkpoint.exits
    assert exits
    if isinstance(network, WrappedEncoder):
        save_weights(network, folder)
        settings = hub.read_object(folder / "config.json")
    else:
        assert isinstance(network, Encoder)
        _save_built_in(network, source, folder)
        depth = network.config.family.renamed.get("num_hidden_layers", "num_hidden_layers")
        settings = hub.read_object(source / "config.json") | {depth: network.loops}
    extra = {name: weight.cpu() for name, weight in network.state_dict().items() if name.startswith(_ADDED)}
    write_tensors(folder / EXITS, "checkpoint", extra, exits.model_dump())
    write_text(folder / hub.TOKENIZER, checkpoint.tokenizer.to_json())
    for name in filter(lambda name: (source / name).is_file(), (*SETTINGS_FILES, "vocab.txt")):
        text = read_text(source / name)
        if name == SETTINGS:
            kept = {key: value for key, value in hub.read_object(source / name).items() if key not in _PATHS}
            text = json.dumps(kept, indent=1) + "\n"
        write_text(folder / name, text)
    settings = {key: value for key, value in settings.items() if key not in _OF_THE_OLD_MODEL}
    if network.output_layer:
        settings["architectures"] = [f"{checkpoint.config.class_prefix}ForSequenceClassification"]
        settings["id2label"] = {str(number): name for number, name in enumerate(exits.class_names)}
        settings["label2id"] = {name: number for number, name in enumerate(exits.class_names)}
    write_text(folder / "config.json", json.dumps(settings, indent=1, sort_keys=True) + "\n")


def _load_built_in(
    folder: Path, config: EncoderConfig, classes: int, exits: Exits | None
) -> tuple[Encoder, Loaded]:
    with on_meta_device():
        network = Encoder(config, classes)
        if exits:
            network.add_exits(len(exits.class_names), exits.heads, exits.gate, exits.head_width)
    tensors = _tensors(folder) | index_tensors([folder / EXITS] if exits else [])
    prefix = _prefix(tensors, config)
    return network, load_state(
        network,
        tensors,
        folder / "config.json",
        stored_name=lambda name: name if name.startswith(_ADDED) else config.stored_name(name, prefix),
        spare=tensors,  # such as a pooler, a pretraining head, or layers beyond `loops`
    )


def _load_wrapped(
    folder: Path, config: WrappedConfig, classes: int, exits: Exits | None
) -> tuple[WrappedEncoder, Loaded]:
    _tensors(folder)  # names a damaged file or a pickle, which transformers does not
    with error_context(folder):
        network, names = config.load(folder, classes)
    if exits:
        with on_meta_device():
            network.add_exits(len(exits.class_names), exits.heads, exits.gate, exits.head_width)
        added = nn.ModuleDict({"heads": network.heads} | ({"gate": network.gate} if network.gate else {}))
        tensors = index_tensors([folder / EXITS])
        load_state(added, tensors, folder / "config.json", spare=tensors)
    weights = [
        each for name, each in network.state_dict().items() if name in names or name.startswith(_ADDED)
    ]
    return network, Loaded([sample(each).numpy().tobytes() for each in weights], [*map(bit_sum, weights)])


def _save_built_in(network: Encoder, source: Path, folder: Path) -> None:
    config, tensors = network.config, _tensors(source)
    prefix = f"{config.family.prefix}." if network.classifier else ""
    was = _prefix(tensors, config)
    poolers = (name for name in tensors if name.startswith(f"{was}pooler.") and not network.classifier)
    stored = {
        prefix + name.removeprefix(was): tensors[name].read().to(torch.float32, copy=True) for name in poolers
    }
    for name, weight in network.state_dict().items():
        if not name.startswith(_ADDED):
            stored[config.stored_name(name, prefix)] = weight.cpu().contiguous()
    with atomic(folder / hub.WEIGHTS) as temporary:
        save_file(stored, temporary, metadata={"format": "pt"})


def _read_exits(folder: Path) -> Exits | None:
    if not (folder / EXITS).is_file():
        return None
    _, header = read_tensors(folder / EXITS, "checkpoint")
    with error_context(folder / EXITS):
        return Exits.parse(header)


def _own_classes(folder: Path, config: AnyConfig) -> tuple[str, ...] | None:
    """The classes of the checkpoint's own head, if that gives one class for a whole text."""
    count = classifier_size(config, _tensors(folder))
    if not count or unsupported_head(folder):
        return None
    names = hub.read_object(folder / "config.json").get("id2label") or {}
    with error_context(folder / "config.json"):
        if not isinstance(names, dict):
            raise InputError("id2label must map each class's number to its name")
        return check_class_names([names.get(str(number), f"LABEL_{number}") for number in range(count)])


def _tensors(folder: Path) -> dict[str, StoredTensor]:
    """The checkpoint's tensors, by the names that transformers uses today."""
    return index_tensors(hub.weight_files(folder), _current_name)


def _current_name(stored: str) -> str:
    old = next((old for old in _OLD_NAMES if stored.endswith(old)), None)
    return stored.removesuffix(old) + _OLD_NAMES[old] if old else stored


def _prefix(tensors: StoredTensors, config: EncoderConfig) -> str:
    """A backbone's tensors have a prefix if it was saved with any head."""
    return "" if "embeddings.word_embeddings.weight" in tensors else f"{config.family.prefix}."
