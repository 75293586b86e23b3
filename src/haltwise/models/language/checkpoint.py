"""Open a checkpoint folder of any family, and write one in Ouro's format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from haltwise.errors import InputError, located, log
from haltwise.hardware import dtype_name
from haltwise.models.language.config import MOST_LOOPS, DecoderConfig, read_object
from haltwise.models.language.huginn import Huginn, HuginnConfig
from haltwise.models.language.llama import Llama
from haltwise.models.language.network import Network
from haltwise.models.language.ouro import Ouro, OuroConfig
from haltwise.models.language.tokenizer import Tokenizer
from haltwise.models.language.weights import WEIGHTS, load_weights
from haltwise.storage import PathLike, atomic, digest, read_json, write_json, write_text

PROVENANCE = "provenance.json"  # only in what haltwise wrote

# For each model_type: the network, its config, and the options of `read_checkpoint` that apply.
FAMILIES: dict[str, tuple[Any, Any, tuple[str, ...]]] = {
    "ouro": (Ouro, OuroConfig, ("loops",)),
    "huginn_raven": (Huginn, HuginnConfig, ("loops", "seed")),
    "llama": (Llama, DecoderConfig, ("exits",)),
}


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    tokenizer: Tokenizer
    fingerprint: str  # of all that decides the outputs; the same on any device and in any dtype


def build(config_path: Path, **options: Any) -> Network:
    """The network that a config.json describes, on the meta device."""
    stored = read_object(config_path)
    with located(config_path):
        kind = stored.get("model_type")
        if not isinstance(kind, str) or kind not in FAMILIES:
            raise InputError(f"the model_type {kind!r} is not implemented, only {', '.join(FAMILIES)}")
        family, config, applicable = FAMILIES[kind]
        config = config.from_json(stored)
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() - set(applicable):
        raise InputError(f"{name} does not apply to {family.__name__} models; leave it out")
    with torch.device("meta"):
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
    """`exits` are Llama's layers, `seed` draws Huginn's first state, and `loops` replaces the config's."""
    folder = Path(folder)
    if loops is not None and not (isinstance(loops, int) and 1 <= loops <= MOST_LOOPS):
        raise InputError(f"loops must be a whole number from 1 to {MOST_LOOPS}, not {loops!r}")
    if seed is not None and not (isinstance(seed, int) and seed >= 0):
        raise InputError(f"the seed must be a whole number of at least 0, not {seed!r}")
    if (folder / PROVENANCE).is_file():
        read_json(folder / PROVENANCE, "checkpoint")  # refuses a newer format
    network = build(folder / "config.json", exits=exits, seed=seed, loops=loops)
    if loops is not None and loops > (trained := build(folder / "config.json").loops):
        log.warning(f"this model was trained with {trained} loops; with {loops} its output may be worse")
    tokenizer = Tokenizer.load(folder)
    if (largest := max(tokenizer.vocabulary.values(), default=0)) >= len(network.embeddings):
        raise InputError(
            f"{folder / 'tokenizer.json'}: has the token id {largest}, but config.json has a vocabulary of "
            f"{len(network.embeddings)}; it belongs to another model"
        )
    weights = load_weights(network, folder, device, dtype)
    depths = network.exits if isinstance(network, Llama) else network.loops
    config = network.config.model_dump(exclude_defaults=True)
    return Checkpoint(network, tokenizer, digest(weights, config, tokenizer.vocabulary, depths, seed))


def save_ouro(
    network: Ouro, tokenizer: Tokenizer, folder: PathLike, *, provenance: Mapping[str, Any] | None = None
) -> None:
    """Write the files that a released Ouro has, with the weights in the network's own dtype."""
    folder, config = Path(folder), network.config
    weights = {name: weight.contiguous() for name, weight in network.state_dict().items()}
    with atomic(folder / WEIGHTS) as draft:
        save_file(weights, draft, metadata={"format": "pt"})
    tokenizer.save(folder)
    write_json(folder / PROVENANCE, "checkpoint", provenance or {})
    stored = config.model_dump(exclude={"rope_interleaved", "partial_rotary_factor", "mlp_bias"}) | {
        "architectures": ["OuroForCausalLM"],
        "model_type": "ouro",
        "layer_types": ["full_attention"] * config.num_hidden_layers,
        "bos_token_id": tokenizer.bos,
        "eos_token_id": list(tokenizer.eos) if tokenizer.eos[1:] else next(iter(tokenizer.eos), None),
        "torch_dtype": dtype_name(network.embeddings.dtype),
        "total_ut_steps": network.loops,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
    }
    write_text(folder / "config.json", json.dumps(stored, indent=1, sort_keys=True) + "\n")
