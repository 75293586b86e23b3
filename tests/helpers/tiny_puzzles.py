"""Tiny random checkpoints of TRM and HRM."""

import numpy as np
import torch
import yaml
from safetensors.torch import save_file

D, HEADS, P = 8, 2, 16
TRM = {
    "name": "recursive_reasoning.trm@TinyRecursiveReasoningModel_ACTV1",
    "H_layers": 0,
    "puzzle_emb_len": 3,
}
KINDS = {
    "trm": TRM | {"pos_encodings": "rope"},
    "mlp_t": TRM | {"pos_encodings": "none", "mlp_t": True, "no_ACT_continue": False},
    "hrm": {
        "name": "hrm.hrm_act_v1@HierarchicalReasoningModel_ACTV1",
        "H_layers": 1,
        "pos_encodings": "learned",
    },
}
PUZZLES = np.random.default_rng(0).integers(1, 11, (40, P))


def write_solver(folder, kind="trm", identifiers=1, **changes):
    arch = {
        "H_cycles": 2,
        "L_cycles": 3,
        "L_layers": 2,
        "halt_max_steps": 3,
        "hidden_size": D,
        "num_heads": HEADS,
    }
    arch |= {"expansion": 4, "puzzle_emb_ndim": 12, "loss": {"loss_type": "stablemax_cross_entropy"}} | KINDS[
        kind
    ]
    length = P + arch.get("puzzle_emb_len", 2)
    shapes = {
        "H_init": [D],
        "L_init": [D],
        "embed_tokens.embedding_weight": [11, D],
        "lm_head.weight": [11, D],
    }
    shapes |= {"q_head.weight": [2, D], "q_head.bias": [2], "puzzle_emb.weights": [identifiers, 12]}
    shapes |= {"embed_pos.embedding_weight": [length, D]} if kind == "hrm" else {}
    layer = {"mlp.gate_up_proj": [512, D], "mlp.down_proj": [D, 256]}
    if kind == "mlp_t":
        layer |= {"mlp_t.gate_up_proj": [512, length], "mlp_t.down_proj": [length, 256]}
    else:
        layer |= {"self_attn.qkv_proj": [3 * D, D], "self_attn.o_proj": [D, D]}
    for level in "HL":
        for index in range(arch[f"{level}_layers"]):
            shapes |= {f"{level}_level.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) * shape[-1] ** -0.5 for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(
        {f"_orig_mod.model.inner.{name}": each for name, each in weights.items()},
        folder / "model.safetensors",
    )
    (folder / "all_config.yaml").write_text(yaml.safe_dump({"arch": arch | changes}), encoding="utf-8")
    return arch, {name: each.double().numpy() for name, each in weights.items()}
