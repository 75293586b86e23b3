import json
import random

import numpy as np
import pytest
import torch
from helpers import tiny
from helpers.tiny_lm import altered
from safetensors.torch import load_file

import haltwise as hw
from haltwise.experiments import workers
from haltwise.experiments.plan import plan_runs
from haltwise.experiments.recipe import read_recipe
from haltwise.models.lm.ouro import Ouro, OuroConfig, TrainableOuro
from haltwise.tasks.text import Text, read_texts, windows, write_tokens
from haltwise.training.batching import window_batch
from haltwise.training.loss_modules import LossModule
from haltwise.training.objectives import OBJECTIVES

WORDS = random.Random(0)
TEXTS = [
    " ".join(f"the {WORDS.choice(['cat sat', 'dog ran', 'café shut'])}." for _ in range(8)) for _ in range(60)
]
TASK = '[task]\nname = "text"\npath = "texts.jsonl"\nheld_out_texts = 6\n'
MODEL = "[model]\nloops = 3\nlayers = 1\nwidth = 16\nheads = 2\nblock = 16\n"
TRAIN = "[train]\nsteps = 40\nbatch = 8\nwarmup = 2\nlr = 0.02\n[analysis]\nfit_gates = false\n"


def write(path, text, **options):
    path.write_text(text, **{"encoding": "utf-8"} | options)
    return path


@pytest.fixture
def recipe(tmp_path):
    write(tmp_path / "texts.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS + TEXTS[:20]))
    return write(tmp_path / "text.toml", TASK + "vocabulary = 280\n" + MODEL + TRAIN)


def test_plain_text_is_cut_at_line_ends_and_nothing_is_lost(tmp_path):
    text = "\n\n".join(TEXTS) + "\nThe end."
    texts = read_texts(write(tmp_path / "a.txt", text))
    assert "".join(texts) == text
    assert len(texts) > 4
    assert all(1000 <= len(each) < 2200 for each in texts)
    assert read_texts(write(tmp_path / "b.txt", text, encoding="utf-8-sig", newline="\r\n")) == texts
    assert read_texts(tmp_path) == texts * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"text": "a"}\n\n{"body": "b"}', "line 3: has no text"),
        (b"{", "line 1: .*not JSON"),
        (b" \n", "has no text"),
        (b"caf\xe9", "line 1: not UTF-8"),
    ],
)
def test_a_bad_text_file_is_explained(tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(hw.InputError, match=rf"^[^:]*a\.jsonl: {cause}"):
        read_texts(tmp_path / "a.jsonl")


def test_a_table_is_read_by_its_column_and_hidden_folders_are_skipped(tmp_path, write):
    write(".cache/a.txt", "hidden")
    for name in ("a.ndjson", "a.json", "a.jsonl"):
        assert read_texts(write(name, '{"text": "caf\\u00e9"}')) == ["café"]
    assert read_texts(tmp_path) == ["café"]


def test_no_copy_of_a_held_out_text_is_trained_on(recipe):
    task = Text(path=str(recipe.parent / "texts.jsonl"), held_out_texts=6)
    validation, test, training = (
        set(task.split("validation")),
        set(task.split("test")),
        set(task.training_texts()),
    )
    assert (len(validation), len(test)) == (6, 6)
    assert sorted([*validation, *test, *training]) == sorted(set(TEXTS))


def test_windows_are_stretches_of_the_stored_tokens(tmp_path):
    write_tokens(
        tmp_path / "tokens", ["a", "b"], lambda texts: [np.arange(70_000, 70_020)] * len(texts), [70_020]
    )
    at = windows(tmp_path / "tokens", 8, 50, seed=0)
    assert at(0).shape == (50, 9)
    assert set(np.diff(at(0)).flatten()) == {1, -20}
    assert np.array_equal(at(3), at(3))
    assert not np.array_equal(at(3), at(4))


@pytest.mark.parametrize("kind", ["fixed", "gate", "detached"])
def test_each_objective_applies_to_every_token(kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    ouro = Ouro(OuroConfig(vocab_size=11, total_ut_steps=2, **sizes)).initialise()
    ouro.model.early_exit_gate.weight.data.normal_()
    ids = torch.randint(11, (3, 6))
    states = ouro(ids[:, :-1])
    first, second = (
        -ouro.head(state).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0] for state in states
    )
    q = ouro.gate(states[0]).sigmoid()
    ponder = q * first + (1 - q) * second + 0.1 * (q * (2 * q).log() + (1 - q) * (2 - 2 * q).log())
    want = {"fixed": (first + second) / 2, "gate": ponder, "detached": (first + second) / 2 + ponder}[kind]
    objective = LossModule(TrainableOuro(ouro, gated=kind != "fixed"), OBJECTIVES[kind](), 2)
    torch.testing.assert_close(objective(window_batch(ids.numpy()))[0], want.mean())


def test_a_text_model_learns_opens_like_ouro_and_can_be_trained_further(cli, recipe):
    first, second = recipe.parent / "first", recipe.parent / "second"
    loss = cli("train", recipe, "--set", "objective.kind=gate", "--out", first, "--json").json["validation"][
        "loss"
    ]
    assert loss[-1] < np.log(280) / 2
    assert json.loads((first / "model" / "config.json").read_text(encoding="utf-8"))["model_type"] == "ouro"
    assert len(hw.load(first / "model").generate(["the"], max_new_tokens=4)[0].token_ids) >= 1
    record = hw.Trajectories.load(first / "test.safetensors")
    assert (record.origin.unit, record.logits, len(set(record.groups))) == ("token", None, 6)
    assert "gate" in record.readouts
    assert not (first / "scratch").exists()

    model = "[model]\nloops = 3\nblock = 16\n[train]\nsteps = 1\nbatch = 2\n"
    further = write(recipe.parent / "further.toml", 'start = "first/model"\n' + TASK + model)
    assert cli("train", further, "--out", second, "--json").json["validation"]["loss"] == pytest.approx(
        loss, abs=0.01
    )
    before, after = (load_file(run / "model" / "model.safetensors") for run in (first, second))
    assert not torch.equal(before["model.embed_tokens.weight"], after["model.embed_tokens.weight"])
    assert torch.equal(before["model.early_exit_gate.weight"], after["model.early_exit_gate.weight"])

    given = write(
        recipe.parent / "given.toml", TASK + 'tokenizer = "first/model/tokenizer.json"\n' + MODEL + TRAIN
    )
    assert cli("train", given, "--set", "train.steps=1", "--out", recipe.parent / "third").code == 0
    assert hw.load(recipe.parent / "third")._tokenizer.vocabulary == hw.load(first)._tokenizer.vocabulary


def test_a_text_model_that_act_trained_answers_with_the_mix_that_it_was_trained_on(cli, recipe):
    first, second = recipe.parent / "first", recipe.parent / "second"
    assert cli("train", recipe, "--set", "objective.kind=act", "--out", first).code == 0
    ids, plain = (
        torch.arange(20, 36),
        altered(first / "model", recipe.parent / "plain", config={"model_type": "ouro"}),
    )
    model, unmixed = hw.load(first, device="cpu"), hw.load(plain, device="cpu")
    assert model._runner.fingerprint != unmixed._runner.fingerprint
    states = torch.stack(unmixed._network(ids[None, :-1]), 2)[0].detach()  # [tokens, T, D]
    logits, gate_logits = unmixed._network.head(states), unmixed._network.gate(states)
    trained_on = [
        hw.losses.act_loss(logits[:, :depth], gate_logits[:, :depth], ids[1:], 0) for depth in (1, 2, 3)
    ]
    np.testing.assert_allclose(model.record_text([ids]).loss, torch.stack(trained_on, 1).detach(), atol=1e-4)
    assert not np.allclose(model.record_text([ids]).loss, unmixed.record_text([ids]).loss, atol=1e-3)

    further = (
        'start = "first/model"\n' + TASK + "[model]\nloops = 3\nblock = 16\n[train]\nsteps = 1\nbatch = 2\n"
    )
    assert cli("train", write(recipe.parent / "further.toml", further), "--out", second).code == 0
    np.testing.assert_allclose(
        hw.load(second).record_text([ids]).loss, unmixed.record_text([ids]).loss, atol=0.05
    )
    assert type(hw.load(second)._network) is Ouro


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.inject=true"], "model.inject is decided by Ouro's architecture"),
        (["objective.kind=gate", "objective.gate=mlp"], "linear gate only"),
        (["start=somewhere"], "model.heads is decided by the checkpoint"),
        (["task.tokenizer=a"], "task.vocabulary is decided by"),
        (["model.heads=16"], "must be even"),
    ],
)
def test_settings_that_do_not_apply_to_text_are_refused(recipe, overrides, cause):
    with pytest.raises(hw.InputError, match=cause):
        plan_runs(read_recipe(str(recipe), overrides))


def test_a_text_studys_report_has_perplexity_and_text_coloured_by_depth(cli, recipe, monkeypatch):
    monkeypatch.setattr(workers, "launch_locally", tiny.in_this_process)
    write(recipe.parent / "texts.jsonl", "".join(json.dumps({"text": f"<b>{text}"}) + "\n" for text in TEXTS))
    settings = ("--set", "analysis.certify=false", "--set", "analysis.max_drop=0.2", "--device", "cpu")
    [run] = cli("study", recipe, *settings, "--out", recipe.parent / "out", "--json").json["runs"]
    test = hw.Trajectories.load(recipe.parent / "out" / run["name"] / "test.safetensors")
    assert run["perplexity"]["fixed"]["perplexity"] == pytest.approx(np.exp(test.loss.mean(0)), rel=1e-3)
    assert run["generation"]["cost"]["full_perplexity"] == pytest.approx(
        np.exp(test.loss[:, -1].mean()), rel=1e-3
    )
    assert "&lt;b&gt;" not in (recipe.parent / "out" / "report.html").read_text(encoding="utf-8")
    assert cli("report", recipe.parent / "out", "--embed-texts").code == 0
    page = (recipe.parent / "out" / "report.html").read_text(encoding="utf-8")
    assert "<i>&lt;b&gt;" in page
    assert 'title="depth 3" style="--deep: 1.0"' in page
    assert (recipe.parent / "out" / "figures" / "perplexity.pdf").exists()
