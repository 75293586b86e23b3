"""Tiny random checkpoints of each family, written as their publishers write them."""

import json
import shutil

import numpy as np
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from haltwise import Policy
from haltwise.inference.language import LanguageModel
from haltwise.models.lm.attention import CausalAttention
from haltwise.models.lm.checkpoint import build, read_checkpoint

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 256 + len(SPECIAL)
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{% if enable_thinking %}<think>{% endif %}"
)
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
CONFIGS = {
    "ouro": DECODER | {"model_type": "ouro", "num_hidden_layers": 2, "total_ut_steps": 4, "rope_theta": 1e6},
    "ouro_act": DECODER | {"model_type": "ouro_act", "num_hidden_layers": 1, "total_ut_steps": 4},
    "llama": DECODER
    | {"model_type": "llama", "num_hidden_layers": 4, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "huginn": {
        "model_type": "huginn_raven",
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_heads": 4,
        "intermediate_size": 48,
        "n_layers_in_prelude": 1,
        "n_layers_in_recurrent_block": 2,
        "n_layers_in_coda": 1,
        "mean_recurrence": 4,
        "block_size": 512,
    },
    "dory": DECODER
    | {
        "model_type": "dory",
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "n_recurrent_loops": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
        "sliding_window": 5,
        "initializer_range": 0.2,
        "ngpt_alpha_init": 0.4,
    },
}


def byte_tokenizer():
    names = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return backend


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def write_checkpoint(folder, family, **options):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", CONFIGS[family] | options)
    write_json(folder / "tokenizer_config.json", {"chat_template": CHATML})
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, meta in build(folder / "config.json").state_dict().items():
        noise = 0.2 * torch.randn(meta.shape, generator=generator)
        weights[name] = (noise + ("norm" in name or "ln_f" in name)).bfloat16()
    save_file(weights, folder / "model.safetensors")
    return folder


def altered(folder, destination, *, config=None, weights=None):
    """A copy with these config options, and with `weights` applied to its dictionary of tensors."""
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    stored = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    write_json(destination / "config.json", stored | (config or {}))
    if weights:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        weights(tensors)
        save_file(tensors, destination / "model.safetensors")
    return destination


def open_model(folder, *, device="cpu", dtype=torch.float32, **options):
    return LanguageModel(read_checkpoint(folder, device=torch.device(device), dtype=dtype, **options))


@torch.no_grad()
def all_logits(network, ids):
    """[T, S, V] for one sequence, by the plain causal pass."""
    ids = torch.as_tensor(ids)[None]
    backend = CausalAttention(network.rotary, ids, network.embeddings.dtype)
    return torch.cat([network.head(network.features(state, backend)) for state in network(ids)])


def middling(model, readout, **options):
    """A policy under which some tokens exit early and some do not."""
    record = model.record_text(["The quick brown fox jumps over the lazy dog."])
    return Policy(readout, float(np.nanmedian(record.signal(readout)[:, 1:3])) + 1e-3, **options)
