"""Find, download and load a language model's checkpoint, and save one in Ouro's format."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from haltwise.models import hub
from haltwise.models.encoder.checkpoint import is_encoder
from haltwise.models.fingerprints import Fingerprints, sample, tokenizer_fingerprint
from haltwise.models.hub import MAX_LOOPS, read_object
from haltwise.models.lm.dory import Dory
from haltwise.models.lm.huginn import Huginn
from haltwise.models.lm.llama import Llama
from haltwise.models.lm.network import Network
from haltwise.models.lm.ouro import ACTOuro, Ouro
from haltwise.models.lm.tokenizer import LENSES, PROVENANCE, Tokenizer
from haltwise.models.tokenizer_files import NAMED_TEMPLATES, SETTINGS_FILES, TEMPLATE
from haltwise.models.weights import Loaded, index_tensors, load_state
from haltwise.utils.devices import dtype_name, on_meta_device
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import (
    Json,
    PathLike,
    atomic,
    digest,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
    write_text,
)

# The registry of families, by the model_type in config.json. All else about a family is in its class.
FAMILIES: dict[str, type[Network]] = {
    "ouro": Ouro,
    "ouro_act": ACTOuro,
    "huginn_raven": Huginn,
    "llama": Llama,
    "dory": Dory,
}

# The files to download, which include no code and no pickles.
_MODEL_FILES = ("config.json", "generation_config.json", PROVENANCE, LENSES, *hub.WEIGHT_FILES)
FILES = [*_MODEL_FILES, hub.TOKENIZER, *SETTINGS_FILES, TEMPLATE, NAMED_TEMPLATES]


# transformers' options that change even greedy text, with the values at which they do nothing.
NEUTRAL_DECODING: Json = {
    **dict.fromkeys(("repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    **{key: [] for key in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")},
}


@dataclass(frozen=True)
class Checkpoint:
    """A loaded language model."""

    network: Network
    tokenizer: Tokenizer
    fingerprints: Fingerprints
    decoding_options: tuple[str, ...] = ()  # those that its generation_config.json sets, and are not applied


def build(config_path: Path, **options: Any) -> Network:
    """Build the network that a config.json describes, on the meta device."""
    stored = read_object(config_path)
    with error_context(config_path):
        kind = stored.get("model_type")
        if isinstance(kind, str) and kind not in FAMILIES and is_encoder(kind):
            raise InputError(f"this is an encoder ({kind}), and a language model is needed here")
        if not isinstance(kind, str) or kind not in FAMILIES:
            raise InputError(f"the model_type {kind!r} is not implemented, only {', '.join(FAMILIES)}")
        family = FAMILIES[kind]
        config = family.config_class.from_json(stored)
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() - set(family.options):
        raise InputError(f"the option {name} does not apply to {family.__name__} models; leave it out")
    with on_meta_device():
        return family(config, **options)


def read_checkpoint(
    folder: PathLike,
    *,
    exits: Sequence[int] | None = None,
    seed: int | None = None,
    loops: int | None = None,
    device: torch.device,
    dtype: torch.dtype,
) -> Checkpoint:
    """Load a checkpoint folder of any family.

    `exits` lists Llama's exit layers, `seed` draws Huginn's first state, and `loops` overrides the
    config's.
    """
    folder = Path(folder)
    if loops is not None and not (isinstance(loops, int) and 1 <= loops <= MAX_LOOPS):
        raise InputError(f"loops must be a whole number from 1 to {MAX_LOOPS}, not {loops!r}")
    if seed is not None and not (isinstance(seed, int) and seed >= 0):
        raise InputError(f"the seed must be a whole number of at least 0, not {seed!r}")
    if (folder / PROVENANCE).is_file():
        read_json(folder / PROVENANCE, "checkpoint")  # refuses a newer format
    header = read_tensors(folder / LENSES, "lenses")[1] if (folder / LENSES).is_file() else {}
    exits = header.get("exits") if exits is None else exits
    network = build(folder / "config.json", exits=exits, seed=seed, loops=loops)
    if loops is not None and loops > (trained := build(folder / "config.json").trained_loops):
        log.warning(f"this model was trained with {trained} loops; with {loops} its output may be worse")
    tokenizer = Tokenizer.load(folder, len(network.embeddings))
    samples, sums = load_weights(network, folder, device, dtype)
    weights = digest(*samples)
    if header:
        lenses = _add_lenses(network, folder, header.get("exits"))
        weights = digest(weights, digest(*lenses.samples))
        sums += lenses.sums
    config = network.config.model_dump(exclude_defaults=True)
    fingerprints = Fingerprints(
        digest(weights, config, tokenizer.vocabulary, network.depths, seed),
        digest(sums),
        tokenizer_fingerprint(tokenizer.backend, tokenizer.prefix),
    )
    defaults = hub.read_optional(folder / "generation_config.json")
    changed = (key for key, neutral in NEUTRAL_DECODING.items() if defaults.get(key) not in (None, neutral))
    return Checkpoint(network, tokenizer, fingerprints, tuple(changed))


def load_tokenizer(folder: Path) -> Tokenizer:
    """A checkpoint's tokenizer, which refuses the tokens that its model has no embeddings for."""
    return Tokenizer.load(folder, len(build(folder / "config.json").embeddings))


def save_ouro(
    network: Ouro,
    tokenizer: Tokenizer,
    folder: PathLike,
    *,
    act: bool = False,
    provenance: Mapping[str, Any] | None = None,
) -> None:
    """Write the files that a released Ouro has, with the weights in the network's own dtype.

    With `act`, the model type is another, since Ouro's own code would not mix the loops.
    """
    folder = Path(folder)
    config = network.config
    weights = {name: weight.contiguous() for name, weight in network.state_dict().items()}
    with atomic(folder / hub.WEIGHTS) as temporary:
        save_file(weights, temporary, metadata={"format": "pt"})
    tokenizer.save(folder)
    write_json(folder / PROVENANCE, "checkpoint", provenance or {})
    stored = config.model_dump(exclude={"rope_interleaved", "partial_rotary_factor", "mlp_bias"}) | {
        "architectures": ["OuroForCausalLM"],
        "model_type": "ouro_act" if act else "ouro",
        "layer_types": ["full_attention"] * config.num_hidden_layers,
        "bos_token_id": tokenizer.bos,
        "eos_token_id": list(tokenizer.eos) if tokenizer.eos[1:] else next(iter(tokenizer.eos), None),
        "torch_dtype": dtype_name(network.embeddings.dtype),
        "total_ut_steps": network.loops,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
    }
    write_text(folder / "config.json", json.dumps(stored, indent=1, sort_keys=True) + "\n")


def save_lenses(lenses: nn.Module, exits: Sequence[int], source: Path, folder: Path) -> None:
    """Write a copy of the checkpoint in `source`, with lenses for its exits."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {file for pattern in _MODEL_FILES for file in source.glob(pattern)}
    for file in files | {*hub.weight_files(source)}:
        shutil.copyfile(file, folder / file.name)
    # The copied configs hold these ids. As named tokens, they could change what a chat template writes.
    replace(Tokenizer.load(source), bos=None, eos=()).save(folder)
    write_tensors(folder / LENSES, "lenses", lenses.state_dict(), {"exits": list(exits)})


def locate(source: PathLike, revision: str | None = None) -> Path:
    """Return a language model's folder, downloaded if need be."""
    return hub.locate(source, revision, FILES, build)


def load_weights(network: Network, folder: Path, device: torch.device, dtype: torch.dtype) -> Loaded:
    """Fill a network that was built on the meta device."""
    tensors = index_tensors(hub.weight_files(folder), network.tensor_name)
    optional = network.optional_tensors()
    # Of two tied tensors, a file may hold either one.
    for name, weight in network.state_dict(keep_vars=True).items():
        for other in optional.keys() & tensors.keys():
            if optional[other] is weight:
                tensors.setdefault(name, tensors[other])
    loaded = load_state(network, tensors, folder / "config.json", spare=optional, device=device, dtype=dtype)
    for name, values in network.optional_tensors().items():
        if name in tensors and values is not None and not _nearly_equal(tensors[name].read(), values):
            raise InputError(
                f"{tensors[name].file}: the tensor {name} has other values than config.json implies; "
                "check that the config belongs to these weights"
            )
    return loaded


def _add_lenses(network: Network, folder: Path, exits: Any) -> Loaded:
    """Give a loaded Llama its lenses."""
    if not isinstance(network, Llama) or list(network.exits) != exits:
        raise InputError(
            f"{folder / LENSES}: these lenses are for a Llama with the exits {exits!r:.80}; choose no other "
            "exits"
        )
    lenses = network.new_lenses()
    loaded = load_state(lenses, index_tensors([folder / LENSES]), folder / "config.json")
    network.lenses = lenses.to(network.embeddings)
    return loaded


def _nearly_equal(stored: Tensor, values: Tensor) -> bool:
    """Return whether samples of two tensors are equal, up to rounding to 16 bits."""
    return stored.numel() == values.numel() and sample(stored).allclose(sample(values), 1e-2, 2e-3)
