"""Encoders that transformers runs, a layer at a time, against their own forward pass."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from helpers.tiny_encoder import CONFIGS, WRAPPED, drawn, oracle, write_encoder, write_table
from helpers.tiny_lm import altered

import haltwise as hw
from haltwise.models.encoder.checkpoint import exits_of, unsupported_head

TEXTS = [*(text for text, _ in drawn(30)), ("a cat", "my old saw"), "the " * 40]


@pytest.mark.parametrize("family", WRAPPED)
def test_every_depth_is_the_models_own(family, tmp_path):
    theirs = write_encoder(tmp_path, family)
    ours = hw.load(tmp_path, device="cpu")
    record = ours.record(TEXTS)
    for row, text in enumerate(TEXTS):
        own = oracle(theirs, text)
        np.testing.assert_allclose(record.logits[row, -1], own.logits[0], atol=1e-4)
        means = [torch.layer_norm(each[0], [16]).mean(0) for each in own.hidden_states[1:-1]]
        first = int(family == "deberta-v2")  # transformers may show its states from before the convolution
        np.testing.assert_allclose(record.hidden[row, first:-1], torch.stack(means[first:]), atol=1e-4)
    policy = hw.Policy("margin", np.median(record.signal("margin")[:, 1]) + 1e-3)
    for size in (1, 5, None):
        found = ours.predict(TEXTS, policy=policy, batch_size=size)
        assert found.depths.tolist() == policy.depths(record).tolist() and len(set(found.depths)) > 1
        np.testing.assert_allclose(
            found.logits, record.logits[range(len(TEXTS)), found.depths - 1], atol=1e-4
        )


def test_a_layer_runs_once_for_each_depth_and_threads_do_not_meet(tmp_path):
    write_encoder(tmp_path, "mpnet")
    model, calls = hw.load(tmp_path, device="cpu"), []
    for number, layer in enumerate(model.module.layers):
        layer.attention.register_forward_hook(lambda *_, number=number: calls.append(number))
    model.predict(TEXTS[:1], policy=hw.Policy.fixed(3))
    assert calls == [0, 1, 2]
    answer = lambda depth: model.predict(TEXTS, policy=hw.Policy.fixed(depth)).logits  # noqa: E731
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([*pool.map(answer, [1, 2, 3, 4] * 3)], [*map(answer, [1, 2, 3, 4] * 3)])


@pytest.mark.parametrize("family", ["mpnet", "modernbert", "deberta-v3"])
def test_a_bare_one_is_fine_tuned_and_opens_in_transformers(family, tmp_path, no_pages):
    write_encoder(tmp_path / "base", family, "AutoModelForMaskedLM", spread=0.1)
    settings = {"train.steps": 60, "train.lr": 0.01, "analysis.fit_gates": False, "model.loops": 3}
    table, run = write_table(tmp_path / "t.csv", drawn(500)), tmp_path / "run"
    summary = hw.finetune(tmp_path / "base", table, out=run, max_drop=0.1, overrides=settings, device="cpu")
    assert summary.policy.test.accuracy > 0.9 and summary.policy.test.depth < 3
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    found = hw.load(run, device="cpu").predict(TEXTS[:5])
    np.testing.assert_allclose(
        found.logits, [oracle(theirs, text).logits[0] for text in TEXTS[:5]], atol=1e-4
    )
    assert found.answers.tolist() == [theirs.config.id2label[each] for each in found.logits.argmax(1)]


def test_the_fixed_prior_trains_one_without_its_classifier(tmp_path, no_pages):
    write_encoder(tmp_path / "base", "mpnet", "AutoModel", spread=0.1)
    settings = {"train.steps": 60, "train.lr": 0.01, "analysis.fit_gates": False, "objective.kind": "gate"}
    table = write_table(tmp_path / "t.csv", drawn(400))
    summary = hw.finetune(tmp_path / "base", table, out=tmp_path / "run", overrides=settings, device="cpu")
    assert summary.accuracy > 0.9 and "gate" in hw.load(tmp_path / "run").record(TEXTS[:3]).readouts


@pytest.mark.parametrize("family", ["mpnet", "modernbert", "deberta-v3", "electra"])
def test_its_head_is_recognised(family, tmp_path):
    heads = {"AutoModel": None, "AutoModelForMaskedLM": None, "AutoModelForQuestionAnswering": "question"}
    for head, words in heads.items():
        write_encoder(tmp_path / head, family, head)
        assert exits_of(tmp_path / head) is None
        assert words in unsupported_head(tmp_path / head) if words else not unsupported_head(tmp_path / head)


def test_one_whose_answers_depend_on_its_padding_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(WRAPPED, "fnet", ("fnet", CONFIGS["bert"][1]))
    write_encoder(tmp_path, "fnet")
    with pytest.raises(hw.InputError, match=r"'fnet' is not supported.*logits then differ"):
        hw.load(tmp_path)


def test_damaged_weights_and_pickles_are_refused_and_no_code_is_run(tmp_path):
    write_encoder(tmp_path / "a", "mpnet")
    name = "mpnet.encoder.layer.1.output.dense.weight"
    changes = {
        "missing": (lambda tensors: tensors.pop(name), name),
        "misshapen": (lambda tensors: tensors.update({name: torch.ones(3, 3)}), name),
        "nan": (lambda tensors: tensors[name].fill_(torch.nan), "NaN"),
    }
    for folder, (change, message) in changes.items():
        with pytest.raises(hw.InputError, match=message):
            hw.load(altered(tmp_path / "a", tmp_path / folder, weights=change))
    code = {
        "auto_map": {"AutoModelForSequenceClassification": "own.Model"},
        "_attn_implementation": "a/kernel",
    }
    own = altered(tmp_path / "a", tmp_path / "own", config=code)
    (own / "own.py").write_text("raise SystemExit", encoding="utf-8")
    assert json.loads((own / "config.json").read_bytes())["auto_map"] and hw.load(own).loops == 4
    (own / "model.safetensors").rename(own / "pytorch_model.bin")
    with pytest.raises(hw.InputError, match="Pickled weights"):
        hw.load(own)
