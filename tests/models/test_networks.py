"""The forward passes against their authors' outputs and against transformers."""

import copy
import json

import numpy as np
import pytest
import torch
from helpers.tiny_lm import CONFIGS, all_logits, byte_tokenizer, open_model, write_checkpoint
from safetensors.torch import load_file

from haltwise.models.lm.chat import Chat
from haltwise.models.lm.checkpoint import build, save_ouro
from haltwise.models.lm.network import RMSNorm
from haltwise.models.lm.ouro import Ouro, OuroConfig
from haltwise.models.lm.products import Linear, fast_linear, packed_weights
from haltwise.models.lm.tokenizer import Tokenizer

IDS = torch.randint(3, 250, (70,), generator=torch.Generator().manual_seed(0))
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["tiny-ouro", "tiny-huginn"])
def test_reference_checkpoints(test_data, name):
    folder = test_data / "checkpoints" / name
    model, expected = open_model(folder), load_file(folder / "expected.safetensors")
    network = model._network
    close(all_logits(network, expected["input_ids"]), expected["logits"])
    if name == "tiny-ouro":
        hidden = torch.cat(network(expected["input_ids"][None]))
        close(hidden, expected["hidden"])
        close(network.gate(hidden), expected["gate_logits"])
    for case in json.loads((folder / "expected.json").read_text(encoding="utf-8")):
        np.testing.assert_allclose(model.score(case["prompt"], case["choices"]), case["logprobs"], atol=3e-4)


@pytest.mark.parametrize("name", ["Ouro-1.4B", "Ouro-2.6B"])
def test_released_configs_ask_for_the_released_tensors(test_data, name):
    folder = test_data / "checkpoints" / "released"
    network = build(folder / f"{name}.config.json")
    shapes = json.loads((folder / f"{name}.tensor-shapes.json").read_text(encoding="utf-8"))
    assert {name: list(tensor.shape) for name, tensor in network.state_dict().items()} == shapes
    assert network.loops == 4


def test_a_loop_of_ouro_is_gemma2(folders, ouro):
    from transformers import Gemma2Config, Gemma2Model

    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = Gemma2Config(
        **{key: CONFIGS["ouro"][key] for key in sizes},
        num_key_value_heads=4,
        head_dim=8,
        query_pre_attn_scalar=8,
        hidden_activation="silu",
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        layer_types=["full_attention"] * 2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    norms = {
        "input_layernorm_2": "post_attention_layernorm",
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "post_attention_layernorm_2": "post_feedforward_layernorm",
    }
    stored = {name: value.float() for name, value in load_file(folders["ouro"] / "model.safetensors").items()}
    gemma = Gemma2Model(config).eval()
    gemma.load_state_dict(
        {
            ".".join(norms.get(part, part) for part in name.split(".")[1:]): value - float("norm" in name)
            for name, value in stored.items()
            if name.startswith("model.") and "early_exit" not in name
        }
    )
    state, network = stored["model.embed_tokens.weight"][IDS][None], ouro._network
    for ours, logits in zip(network(IDS[None]), all_logits(network, IDS), strict=True):
        state = gemma(inputs_embeds=state, use_cache=False).last_hidden_state
        close(ours, state)
        close(logits, state[0] @ stored["lm_head.weight"].T)
        gate = state @ stored["model.early_exit_gate.weight"][0] + stored["model.early_exit_gate.bias"]
        close(network.gate(ours), gate)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": False, "num_key_value_heads": 4, "head_dim": 16, "rms_norm_eps": 1e-2},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 500.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    ],
)
def test_llama_is_transformers_llama(tmp_path, options):
    from transformers import LlamaForCausalLM

    theirs = LlamaForCausalLM.from_pretrained(
        write_checkpoint(tmp_path, "llama", **options), dtype=torch.float32
    )
    output = theirs(IDS[None], output_hidden_states=True)
    early = [theirs.lm_head(theirs.model.norm(output.hidden_states[layer])) for layer in (1, 3)]
    close(all_logits(open_model(tmp_path, exits=[1, 3])._network, IDS), torch.cat([*early, output.logits]))
    theirs.save_pretrained(tmp_path / "again", max_shard_size="40KB")  # in the newest spelling, and sharded
    byte_tokenizer().save(str(tmp_path / "again" / "tokenizer.json"))
    assert (tmp_path / "again" / "model.safetensors.index.json").exists()
    close(all_logits(open_model(tmp_path / "again")._network, IDS)[-1], output.logits[0])


def test_default_exits_are_evenly_spaced(tmp_path):
    assert open_model(write_checkpoint(tmp_path, "llama", num_hidden_layers=12))._network.exits == (
        2,
        4,
        6,
        8,
        10,
        12,
    )


def test_huginn_starts_from_zero_or_from_its_seed(folders):
    def scores(seed):
        return open_model(folders["huginn"], seed=seed).score("2 + 2 =", [" 4", " 5"])

    assert (scores(None) == scores(None)).all()
    assert (scores(1) == scores(1)).all()
    assert len({scores(seed).tobytes() for seed in (None, 0, 1)}) == 3
    first = open_model(folders["huginn"], seed=0)._network._first_states / 0.4**0.5
    assert first.abs().max() <= 3
    assert first.std() == pytest.approx(0.9866, abs=0.02)  # of a normal cut at 3σ


def test_ouro_trains_and_is_saved_in_its_own_format(tmp_path):
    network = Ouro(OuroConfig.from_json(CONFIGS["ouro"])).initialise(torch.Generator().manual_seed(0))
    optimiser, losses = torch.optim.SGD(network.parameters(), 0.3), []
    for _ in range(8):
        logits = network.head(torch.cat(network(IDS[None, :-1])))
        losses.append(torch.nn.functional.cross_entropy(logits.mT, IDS[1:].expand(4, -1)))
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] - 0.2
    assert all(weight.grad.any() for name, weight in network.named_parameters() if "exit" not in name)
    save_ouro(network, Tokenizer(byte_tokenizer(), 1, (0, 2), Chat({"default": "{{ messages }}"})), tmp_path)
    model = open_model(tmp_path)
    assert all_logits(model._network, IDS).equal(all_logits(network, IDS))
    tokenizer = model._tokenizer
    assert (tokenizer.bos, tokenizer.eos, tokenizer.chat_template) == (1, (0, 2), "{{ messages }}")
    assert "gate" not in model.record([("a", [" b", " c"])]).readouts  # it was never trained
    assert open_model(tmp_path, dtype=torch.bfloat16)._runner.fingerprint == model._runner.fingerprint


@pytest.mark.parametrize("shape", [(), (1, 1), (2,), (16, 1), (3, 5), (65,), (0,)])
def test_the_product_for_inference_equals_the_plain_one(shape, monkeypatch):
    monkeypatch.setattr("haltwise.models.lm.products.PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    x, weight = torch.randn(*shape, 512)[..., :256], torch.randn(1100, 256)
    with torch.inference_mode():
        torch.testing.assert_close(fast_linear(x, weight), x @ weight.T, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.neg_(),
        lambda layer: layer.weight.data.neg_(),
        lambda layer: layer.weight.data[7, 3].add_(1),
        lambda layer: layer.bfloat16().float(),
    ],
)
def test_packed_weights_give_the_plain_product_and_never_go_stale(change, monkeypatch):
    monkeypatch.setattr("haltwise.models.lm.products.PREFERS_ONEDNN", True)
    monkeypatch.setattr("haltwise.models.lm.products.MOST_PACKED_BYTES", 2**21)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(Linear(256, 1100), Linear(256, 1100))
    layer, beyond_the_limit = layers
    x = torch.randn(13, 1, 512)[..., :256]

    def check(each):
        torch.testing.assert_close(each(x), x @ layer.weight.T, atol=1e-4, rtol=0)

    with packed_weights(layers):
        assert layer.packed is not None and beyond_the_limit.packed is None
        assert layer(x).requires_grad
    with torch.no_grad():
        change(layer)
        check(layer)
        check(copy.deepcopy(layer))
        with packed_weights(layers):
            check(layer)


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e6])
def test_the_norm_for_inference_equals_the_plain_one(scale):
    torch.manual_seed(0)
    norm, x = RMSNorm(24, 1e-5), scale * torch.randn(3, 5, 24)
    torch.nn.init.normal_(norm.weight)
    with torch.no_grad():
        found = norm(x)
    torch.testing.assert_close(found, x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight)
