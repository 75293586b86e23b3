"""The encoders' forward pass and files, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers.tiny_encoder import CLASSES, CONFIGS, WORDS, drawn, oracle, write_encoder
from safetensors.torch import load_file, save_file

import haltwise as hw
from haltwise.inference.engine import unroll
from haltwise.models.encoder import network as encoder
from haltwise.models.encoder.checkpoint import locate_encoder, read_encoder

TEXTS = [text for text, _ in drawn(6, longest=3) + drawn(6, longest=55)] + [
    "cat [PAD] dog",
    ("my cat", "a big saw"),
]


def each_depth(checkpoint, texts):
    """Every token's state after each depth, packed."""
    network = checkpoint.network
    state = network.start(checkpoint.tokenizer.encode(texts)[0])
    return [(state := network.step(state, loop)).x.detach() for loop in range(1, network.loops + 1)]


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    (folder / "config.json").write_text(json.dumps(config | changes), encoding="utf-8")


@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForSequenceClassification"])
@pytest.mark.parametrize("family", CONFIGS)
def test_every_token_at_every_depth_equals_transformers(family, head, tmp_path):
    theirs = write_encoder(tmp_path, family, head)
    wanted, ours = [oracle(theirs, text) for text in TEXTS], each_depth(read_encoder(tmp_path), TEXTS)
    stride = (len(wanted[0].hidden_states) - 1) // len(ours)  # a group's inner layers may be listed too
    for depth, x in enumerate(ours, 1):
        expected = torch.cat([each.hidden_states[depth * stride][0] for each in wanted])
        torch.testing.assert_close(x, expected, atol=1e-4, rtol=0)
    if "Sequence" not in head:
        with pytest.raises(hw.InputError, match="haltwise finetune"):
            hw.load(tmp_path)
        return
    model, logits = hw.load(tmp_path, device="cpu"), torch.cat([each.logits for each in wanted])
    np.testing.assert_allclose(model.record(TEXTS).logits[:, -1], logits, atol=1e-4)
    assert model.predict(TEXTS).answers.tolist() == [CLASSES[number] for number in logits.argmax(-1)]


@pytest.mark.parametrize("family", CONFIGS)
def test_a_text_gets_the_same_answer_alone_and_in_any_batch(family, tmp_path):
    write_encoder(tmp_path, family)
    model, texts = hw.load(tmp_path, device="cpu"), [text for text, _ in drawn(60, longest=40)]
    assert "passed every check" in hw.check_adapter(model, texts)
    record = model.record(texts)
    policy = hw.Policy("hidden_l2", float(np.quantile(record.signal("hidden_l2")[:, 1], 0.507)))
    assert len(set(policy.depths(record))) > 1
    for size in (None, 1, 7):
        live = model.predict(texts, policy=policy, batch_size=size)
        assert np.array_equal(live.depths, policy.depths(record))
        np.testing.assert_allclose(
            live.confidence, record.signal("top1")[range(60), live.depths - 1], atol=1e-5
        )
    np.testing.assert_allclose(model.record(texts, batch_size=1).logits, record.logits, atol=1e-4)


def test_padding_and_rows_that_have_exited_cost_no_matrix_products(tmp_path):
    write_encoder(tmp_path, "albert")
    model, rows = hw.load(tmp_path, device="cpu"), []
    record = model.record(TEXTS)
    policy = hw.Policy("top1", float(np.quantile(record.signal("top1")[:, 0], 0.51)))
    model.module.layers[0].up_proj.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    depths = model.predict(TEXTS, policy=policy).depths
    assert sum(rows) == depths @ record.tokens < 4 * record.tokens.sum()


def test_recomputing_a_large_batchs_layers_gives_the_same_gradients(tmp_path, monkeypatch):
    write_encoder(tmp_path, "albert")
    checkpoint, gradients = read_encoder(tmp_path), []
    checkpoint.network.train().set_dropout(0.2)
    for most in (10**6, 1):
        monkeypatch.setattr(encoder, "MOST_KEPT_TOKENS", most)
        torch.manual_seed(0)
        *_, last = unroll(checkpoint.network, checkpoint.tokenizer.encode(TEXTS)[0])
        gradients.append(
            torch.autograd.grad(last["logits"].square().sum(), [*checkpoint.network.parameters()])
        )
    torch.testing.assert_close(*gradients)


def test_long_texts_are_truncated_with_a_count_and_empty_ones_are_named(tmp_path, caplog):
    theirs = write_encoder(tmp_path, "roberta")
    record = hw.load(tmp_path, device="cpu").record(["cat " * 10**6, "dog", " ", ("cat " * 99, "a dog")])
    assert record.tokens.tolist() == [62, 3, 2, 62]
    np.testing.assert_allclose(record.logits[0, -1], oracle(theirs, "cat " * 60).logits[0], atol=1e-4)
    assert "2 of 4 texts were truncated to the model's 62 tokens" in caplog.text
    assert "empty texts, whose answers mean nothing: 1, the first at index 2" in caplog.text


def test_an_older_berts_files(tmp_path):
    write_encoder(tmp_path)
    before = hw.load(tmp_path, device="cpu").record(["My CAT", "plum"]).logits
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    weights = load_file(file := tmp_path / "model.safetensors")
    old = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w.clone()
        for n, w in weights.items()
    }
    save_file(old, file)
    assert np.array_equal(hw.load(tmp_path, device="cpu").record(["My CAT", "plum"]).logits, before)
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}', encoding="utf-8")
    assert not np.array_equal(hw.load(tmp_path, device="cpu").record(["My CAT"]).logits, before[:1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"num_hidden_layers": 5}, "lack the tensor bert.encoder.layer.4"),
        ({"intermediate_size": 25}, "does not fit the model"),
        ({"vocab_size": 9}, "belongs to another model"),
    ],
)
def test_what_is_not_implemented_is_refused(changes, message, tmp_path):
    write_encoder(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(hw.InputError, match=message):
        hw.load(tmp_path)


def test_albert_runs_any_number_of_loops_and_a_policy_knows_which(tmp_path):
    theirs = write_encoder(tmp_path, "albert")
    theirs.config.num_hidden_layers = 6
    longer = hw.load(tmp_path, loops=6, device="cpu").record(TEXTS[:1] * 2)
    np.testing.assert_allclose(longer.logits[0, -1], oracle(theirs, TEXTS[0]).logits[0], atol=1e-4)
    with pytest.raises(hw.InputError, match="calibrated for the model"):
        hw.load(tmp_path, device="cpu").predict(TEXTS, policy=hw.calibrate(longer))
    with pytest.raises(hw.InputError, match="--exits does not apply to an encoder"):
        hw.load(tmp_path, exits=[2])


@pytest.mark.parametrize("inputs", ["a cat", ["cat", None], [("a", "b", "c")], ["\ud800"]])
def test_what_is_no_text_is_refused(inputs, tmp_path):
    write_encoder(tmp_path)
    with pytest.raises(hw.InputError):
        hw.load(tmp_path, device="cpu").predict(inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "albert/albert-base-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
@torch.no_grad()
def test_real_weights_and_tokenizers_equal_transformers(name):
    texts = ["My card hasn't arrived!", "Café costs £5 — naïve?  東京", ("It was a dull film.", "I loved it")]
    checkpoint, tokenizer = (
        read_encoder(locate_encoder(name)),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    head = transformers.AutoModelForSequenceClassification if checkpoint.exits else transformers.AutoModel
    theirs, pairs = head.from_pretrained(name), ([text] if isinstance(text, str) else text for text in texts)
    encoded = [tokenizer(*pair, return_tensors="pt") for pair in pairs]
    wanted = [theirs(**each, output_hidden_states=True) for each in encoded]
    for depth, x in enumerate(each_depth(checkpoint, texts), 1):
        torch.testing.assert_close(
            x, torch.cat([each.hidden_states[depth][0] for each in wanted]), atol=1e-4, rtol=0
        )
    if checkpoint.exits:
        record = hw.load(name, device="cpu").record(texts)
        np.testing.assert_allclose(
            record.logits[:, -1], torch.cat([each.logits for each in wanted]), atol=1e-4
        )
        assert record.class_names == ("NEGATIVE", "POSITIVE")


def test_added_tokens_and_the_side_of_truncation_are_read_as_transformers_reads_them(tmp_path):
    write_encoder(tmp_path, vocab_size=len(WORDS) + 2)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    files = {
        "added_tokens.json": {"zebra": len(WORDS) + 1, "yak": len(WORDS)},
        "tokenizer_config.json": {"truncation_side": "left", "model_max_length": 6},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8")
    text = "the old red cat is a zebra yak"
    (tokens,), truncated = read_encoder(tmp_path).tokenizer.encode([text])
    wanted = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, truncation=True)["input_ids"]
    assert (tokens[:, 0].tolist(), truncated) == (wanted, 1) and wanted[-2] == len(WORDS)


@pytest.mark.parametrize(
    "options",
    [
        {"type_vocab_size": 2, "layer_norm_eps": 0.1, "hidden_act": "relu", "classifier_act": "tanh"},
        {"position_embedding_type": "relative_key", "add_cross_attention": True},
    ],
)
def test_distilbert_ignores_the_options_that_transformers_ignores(tmp_path, options):
    theirs = write_encoder(tmp_path, "distilbert")
    edit_config(tmp_path, activation=None, **options)
    logits = hw.load(tmp_path, device="cpu").record(TEXTS[:1]).logits[0, -1]
    np.testing.assert_allclose(logits, oracle(theirs, TEXTS[0]).logits[0], atol=1e-4)
