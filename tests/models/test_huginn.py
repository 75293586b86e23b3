"""Huginn's forward pass against its equations, computed in float64 from the checkpoint's tensors alone."""

import json

import pytest
import torch
from helpers.tiny_lm import all_logits, write_checkpoint
from safetensors.torch import load_file

from haltwise.models.lm.checkpoint import read_checkpoint

IDS = torch.randint(3, 250, (40,), generator=torch.Generator().manual_seed(0))


def naive_logits(folder, ids, first_state=None):
    """Return the logits [T, S, V] of one sequence. Nothing here comes from haltwise."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    stored = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("transformer."): tensor.double() for name, tensor in stored.items()}
    width, heads = config["n_embd"], config.get("n_heads") or config["num_attention_heads"]
    length, size = len(ids), width // heads

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config.get("norm_eps", 1e-6)).sqrt() * weights[name]

    def rope(x):  # [S, heads, size]; dimensions 2j and 2j + 1 are one pair
        rotated = torch.empty_like(x)
        for j in range(size // 2):
            angle = torch.arange(length).double()[:, None] * config.get("rope_base", 50_000) ** (
                -2 * j / size
            )
            a, b = x[..., 2 * j], x[..., 2 * j + 1]
            rotated[..., 2 * j] = a * angle.cos() - b * angle.sin()
            rotated[..., 2 * j + 1] = b * angle.cos() + a * angle.sin()
        return rotated

    def attention(x, name):
        q, k, v = (x @ rows.T for rows in weights[f"{name}.Wqkv.weight"].split(width))
        q, k, v = (part.view(length, heads, size) for part in (q, k, v))
        q_bias, k_bias = weights[f"{name}.qk_bias"]
        scores = torch.einsum("ihd,jhd->hij", rope(q + q_bias), rope(k + k_bias)) / size**0.5
        scores = scores.masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf)
        attended = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v)
        return attended.reshape(length, width) @ weights[f"{name}.proj.weight"].T

    def mlp(x, name):
        gate, up = (x @ rows.T for rows in weights[f"{name}.fc.weight"].chunk(2))
        return (gate * gate.sigmoid() * up) @ weights[f"{name}.proj.weight"].T

    def layers(x, part, count):
        for name in (f"{part}.{index}" for index in range(count)):
            x = x + attention(norm(x, f"{name}.norm_1.weight"), f"{name}.attn")
            x = norm(x, f"{name}.norm_2.weight")
            x = x + mlp(norm(x, f"{name}.norm_3.weight"), f"{name}.mlp")
            x = norm(x, f"{name}.norm_4.weight")
        return x

    embedded = layers(weights["wte.weight"][ids] * width**0.5, "prelude", config["n_layers_in_prelude"])
    state, logits = torch.zeros_like(embedded) if first_state is None else first_state.double(), []
    for _ in range(config["mean_recurrence"]):
        adapted = torch.cat([state, embedded], -1) @ weights["adapter.weight"].T
        state = layers(adapted, "core_block", config["n_layers_in_recurrent_block"])
        coda = layers(norm(state, "ln_f.weight"), "coda", config["n_layers_in_coda"])
        logits.append(norm(coda, "ln_f.weight") @ weights["wte.weight"].T)
    return torch.stack(logits).float()


@pytest.mark.parametrize(
    ("options", "seed"),
    [
        ({}, None),
        ({}, 3),
        ({"n_layers_in_prelude": 2, "n_layers_in_coda": 3, "rope_base": 50.0, "norm_eps": 0.1}, None),
    ],
)
def test_huginn_follows_its_equations(tmp_path, options, seed):
    folder = write_checkpoint(tmp_path, "huginn", **options)
    network = read_checkpoint(folder, seed=seed, device=torch.device("cpu"), dtype=torch.float32).network
    first_state = None if seed is None else network._first_states[: len(IDS)]
    expected = naive_logits(folder, IDS, first_state)
    torch.testing.assert_close(all_logits(network, IDS), expected, atol=2e-4, rtol=0)


def test_the_equations_give_the_authors_outputs(test_data):
    folder = test_data / "checkpoints" / "tiny-huginn"
    expected = load_file(folder / "expected.safetensors")
    torch.testing.assert_close(
        naive_logits(folder, expected["input_ids"]), expected["logits"], atol=2e-4, rtol=0
    )
