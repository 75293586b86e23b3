"""`finetune --heads-only` on a Llama-style model."""

import numpy as np
import pytest
import torch
from helpers import naive_lm as naive
from helpers.tiny_lm import all_logits, middling, open_model

import haltwise as hw
from haltwise.experiments.sources.lenses import LensLossModule
from haltwise.training.batching import window_batch
from haltwise.training.objectives import Distillation

SMALL = {
    "train.steps": 40,
    "train.batch": 4,
    "model.block": 32,
    "task.held_out_texts": 3,
    "model.exits": [1, 3],
}
IDS = list(range(40, 70))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    words, rng = ["tide", "moon", "sea", "rises", "the"], np.random.default_rng(0)
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("\n".join(f'"{" ".join(rng.choice(words, 20))}"' for _ in range(60)), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def run(folders, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("lenses")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("haltwise.commands.write_page", lambda page, folder: None)
        hw.finetune(folders["llama"], text, heads_only=True, out=out, overrides=SMALL)
    return out


def test_exits_agree_more_with_the_last_layer_which_is_unchanged(folders, run):
    before, after = hw.load(folders["llama"], exits=[1, 3]), hw.load(run)
    old, new = (each.record_text(["the moon rises the sea the tide rises"]) for each in (before, after))
    np.testing.assert_array_equal(old.loss[:, -1], new.loss[:, -1])
    assert new.agrees[:, :-1].mean() > old.agrees[:, :-1].mean() + 0.1
    assert old.origin.model != new.origin.model
    assert hw.Trajectories.load(run / "test.safetensors").origin.model == new.origin.model


def test_the_loss_is_the_loaded_models_cross_entropy_against_its_last_layer(folders, run):
    network = open_model(run / "model")._network
    module = LensLossModule(open_model(folders["llama"], exits=[1, 3])._network, Distillation())
    module.network.layers.load_state_dict(network.lenses.state_dict())
    log_p = all_logits(network, IDS[:-1]).log_softmax(-1)
    loss, _ = module(window_batch(np.array([IDS])))
    torch.testing.assert_close(loss, -(log_p[-1].exp() * log_p).sum(-1).mean())
    assert all("network.layers" in name for name in module.state_dict())


def test_generation_goes_through_the_lenses(run):
    model = hw.load(run)
    policy = middling(model, "top1")
    for prompt, made in zip(
        ["the", "sea"],
        model.generate(["the", "sea"], policy=policy, max_new_tokens=6, stop_tokens=()),
        strict=True,
    ):
        assert (made.token_ids.tolist(), made.depths.tolist()) == naive.with_exits(model, prompt, 6, policy)


def test_other_exits_are_refused(run):
    with pytest.raises(hw.InputError, match=r"exits \[1, 3, 4\]"):
        hw.load(run, exits=[2])


def test_the_command(cli, folders, text, tmp_path):
    command = ("finetune", folders["llama"], "--task", text, "--out", tmp_path)
    assert "Add --heads-only" in cli(*command).err
    assert "--test does not apply" in cli(*command, "--heads-only", "--test", text).err
    assert (
        "already share one trained head" in cli("finetune", folders["ouro"], *command[2:], "--heads-only").err
    )
    [plan] = cli(*command, "--heads-only", "--set", "task.held_out_texts=3", "--dry-run", "--json").json[
        "runs"
    ]
    assert plan["tokens"] == 200 * 2 * 128 and plan["seconds"] > 0
