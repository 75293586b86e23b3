"""Load an encoder from transformers' files, and save one so that transformers opens it again.

The backbone, and any classifier that it came with, keep transformers' names in model.safetensors. What
haltwise adds, its heads and its gate, goes in a file beside it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from haltwise.core.labels import check_class_names
from haltwise.core.tasks import ENCODER_TASKS, EncoderTask, TaskName
from haltwise.models import hub
from haltwise.models.encoder.config import EncoderConfig, is_built_in
from haltwise.models.encoder.exits import WithExits
from haltwise.models.encoder.header import ExitsHeader
from haltwise.models.encoder.heads import AnyConfig, Head, own_head
from haltwise.models.encoder.network import Encoder
from haltwise.models.encoder.tokenizer import EXITS, EncoderTokenizer
from haltwise.models.encoder.wrapped import WrappedEncoder
from haltwise.models.encoder.wrapped_config import WrappedConfig, can_wrap, save_weights
from haltwise.models.fingerprints import Fingerprints, bit_sum, sample
from haltwise.models.options import CandidateOptions
from haltwise.models.tokenizer_files import SETTINGS, SETTINGS_FILES
from haltwise.models.weights import Loaded, StoredTensor, StoredTensors, index_tensors, load_state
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
_ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
_ADDED = ("heads.", "gate.")  # the tensors in the file of exits
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # the first BERTs'


@dataclass
class EncoderCheckpoint:
    """A loaded encoder. One without `exits` is a bare backbone, which has nothing to answer with."""

    folder: Path
    config: AnyConfig
    network: WithExits
    tokenizer: EncoderTokenizer
    exits: ExitsHeader | None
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


def exits_of(folder: Path) -> ExitsHeader | None:
    """The exits of a checkpoint that can answer, which are known without reading its weights."""
    exits = _read_exits(folder)
    head = None if exits else _head_of(folder)
    if not isinstance(head, Head):
        return exits
    stored = hub.read_object(folder / "config.json")
    return ExitsHeader(
        class_names=_class_names(folder, head.size),
        heads=None,
        gate=None,
        longest=config_of(folder).longest,
        numbered=True,
        columns={},
        task=head.task,
        raw_scores="Identity" in str([stored.get(key) for key in _ACTIVATION_KEYS]),
    )


def unsupported_head(folder: Path) -> str | None:
    """A phrase for the checkpoint's own head, if it has one that haltwise cannot run."""
    head = None if (folder / EXITS).is_file() else _head_of(folder)
    return head if isinstance(head, str) else None


def longest_of(folder: Path) -> int:
    """The most tokens in a text: as an earlier run set it, or else as many as the model has positions."""
    exits = _read_exits(folder)
    return exits.longest if exits else config_of(folder).longest


def tokenizer_of(folder: Path, longest: int | None = None) -> EncoderTokenizer:
    config = config_of(folder)
    return EncoderTokenizer(folder, min(config.longest, longest or longest_of(folder)), config.vocab_size)


def read_encoder(
    folder: Path,
    *,
    loops: int | None = None,
    longest: int | None = None,
    options: CandidateOptions | None = None,
    new_task: TaskName | None = None,
) -> EncoderCheckpoint:
    """Load it on the CPU in float32. `loops` and `longest` replace its own depth and length.

    With `new_task` it is loaded bare, to be given a head for that.
    """
    whole = config_of(folder)
    config = whole.with_depth(loops)
    exits = None if new_task else exits_of(folder)
    if exits and options:
        exits = exits.with_options(options)
    head = None if new_task else _head_of(folder)
    classes = head.size if isinstance(head, Head) else 0
    if exits and exits.heads and config.num_hidden_layers < whole.num_hidden_layers:
        classes = 0  # its place is the last depth, which is cut off
    tokenizer = tokenizer_of(folder, longest)
    if exits and exits.heads == "each" and config.num_hidden_layers > whole.num_hidden_layers:
        raise InputError(f"this model has a head for each of {whole.num_hidden_layers} depths, and no more")
    task = ENCODER_TASKS[new_task or (exits.task if exits else "classification")]
    if task.reads == "tokens" and tokenizer.with_places("").special_tokens_mask != [1, 1]:
        raise InputError("a tagger's tokenizer must add one special token at each end of a text")
    added = exits if (folder / EXITS).is_file() else None
    network: WithExits
    if isinstance(config, WrappedConfig):
        network, (samples, sums) = _load_wrapped(folder, config, task, classes, added)
    else:
        network, (samples, sums) = _load_built_in(folder, config, task, classes, added)
    if exits and not added:
        exits = exits.model_copy(update={"longest": tokenizer.longest})
    ranked = (
        [exits.top_k, exits.candidate_labels, exits.hypothesis_template] if exits and task.is_contest else []
    )
    vocabulary = tokenizer.backend.get_vocab()
    model = digest(*samples, config.arithmetic(), vocabulary, tokenizer.longest, *ranked)
    fingerprints = Fingerprints(model, digest(sums), tokenizer.fingerprint())
    return EncoderCheckpoint(folder, config, network.eval(), tokenizer, exits, fingerprints)


def in_transformers(folder: Path) -> Any:
    """A classifier of any family, as transformers' own model."""
    config = WrappedConfig.from_json(hub.read_object(folder / "config.json"))
    head = _head_of(folder)
    assert isinstance(head, Head)
    return config.open(folder, ENCODER_TASKS[head.task], head.size)[0]


def replace_classifier(checkpoint: EncoderCheckpoint, classes: int) -> None:
    """Give it a classifier to train, or none for 0. As in transformers, that starts from any pooler."""
    network = checkpoint.network
    tensors = _tensors(checkpoint.folder)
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
    network = checkpoint.network
    source = checkpoint.folder
    exits = checkpoint.exits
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
        settings["architectures"] = [f"{checkpoint.config.class_prefix}{network.task.architecture}"]
        settings |= {"problem_type": network.task.problem_type} if network.task.problem_type else {}
        settings["id2label"] = {str(number): name for number, name in enumerate(exits.class_names)}
        settings["label2id"] = {name: number for number, name in enumerate(exits.class_names)}
    write_text(folder / "config.json", json.dumps(settings, indent=1, sort_keys=True) + "\n")


def _load_built_in(
    folder: Path, config: EncoderConfig, task: EncoderTask, classes: int, exits: ExitsHeader | None
) -> tuple[Encoder, Loaded]:
    with on_meta_device():
        network = Encoder(config, classes, task)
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
    folder: Path, config: WrappedConfig, task: EncoderTask, classes: int, exits: ExitsHeader | None
) -> tuple[WrappedEncoder, Loaded]:
    _tensors(folder)  # names a damaged file or a pickle, which transformers does not
    with error_context(folder):
        network, names = config.load(folder, task, classes)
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
    config = network.config
    tensors = _tensors(source)
    prefix = f"{config.family.prefix}." if network.output_layer else ""
    was = _prefix(tensors, config)
    poolers = (name for name in tensors if name.startswith(f"{was}pooler.") and not network.output_layer)
    stored = {
        prefix + name.removeprefix(was): tensors[name].read().to(torch.float32, copy=True) for name in poolers
    }
    for name, weight in network.state_dict().items():
        if not name.startswith(_ADDED):
            stored[config.stored_name(name, prefix)] = weight.cpu().contiguous()
    with atomic(folder / hub.WEIGHTS) as temporary:
        save_file(stored, temporary, metadata={"format": "pt"})


def _read_exits(folder: Path) -> ExitsHeader | None:
    if not (folder / EXITS).is_file():
        return None
    _, header = read_tensors(folder / EXITS, "checkpoint")
    with error_context(folder / EXITS):
        return ExitsHeader.parse(header)


def _head_of(folder: Path) -> Head | str | None:
    return own_head(config_of(folder), hub.read_object(folder / "config.json"), _tensors(folder))


def _class_names(folder: Path, count: int) -> tuple[str, ...]:
    names = hub.read_object(folder / "config.json").get("id2label") or {}
    with error_context(folder / "config.json"):
        if not isinstance(names, dict):
            raise InputError("id2label must map each class's number to its name")
        return check_class_names([names.get(str(number), f"LABEL_{number}") for number in range(count)]) or ()


def _tensors(folder: Path) -> dict[str, StoredTensor]:
    """The checkpoint's tensors, by the names that transformers uses today."""
    return index_tensors(hub.weight_files(folder), _current_name)


def _current_name(stored: str) -> str:
    old = next((old for old in _OLD_NAMES if stored.endswith(old)), None)
    return stored.removesuffix(old) + _OLD_NAMES[old] if old else stored


def _prefix(tensors: StoredTensors, config: EncoderConfig) -> str:
    """A backbone's tensors have a prefix if it was saved with any head."""
    return "" if "embeddings.word_embeddings.weight" in tensors else f"{config.family.prefix}."
