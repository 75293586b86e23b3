"""Records of tokens, and the measured cost and time of exits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import naive_lm as naive
from helpers.tiny_lm import all_logits, middling

from haltwise import InputError, Policy, Trajectories
from haltwise.inference.scoring import scorer as scoring

TEXTS = ["The cat sat on the mat.", "No", "The cat ran off!"]


def test_a_record_of_tokens_is_that_of_the_plain_pass(model, monkeypatch, tmp_path):
    monkeypatch.setattr(scoring, "CPU_LOGITS", 5 * 259)
    model.record_text(TEXTS, window=9).save(tmp_path / "record.safetensors")
    record, texts = Trajectories.load(tmp_path / "record.safetensors"), model._tokenizer.encode(TEXTS)
    windows = [ids[:-1][start : start + 9] for ids in texts for start in range(0, len(ids) - 1, 9)]
    logits = torch.cat([all_logits(model._network, ids) for ids in windows], 1).transpose(0, 1)
    expected = Trajectories.from_arrays(logits, labels=np.concatenate([ids[1:] for ids in texts]))
    np.testing.assert_allclose(record.loss, expected.loss, atol=1e-4)
    np.testing.assert_allclose(record.signal("kl"), expected.signal("kl"), atol=1e-4)
    assert (record.predictions == expected.predictions).all()
    assert (record.logits, record.origin.unit) == (None, "token")
    assert [np.count_nonzero(record.groups == record.groups[row]) for row in (0, 22, 23)] == [22, 1, 15]
    assert len(set(record.ids)) == len(record)


def test_token_ids_and_a_capped_sample_of_hidden_states(ouro):
    arrays = [ids.astype(np.uint16) for ids in ouro._tokenizer.encode(TEXTS)]
    record, whole = ouro.record_text(arrays, hidden_bytes=25 * 4 * 32 * 4), ouro.record_text(TEXTS)
    assert 0 < len(record.hidden_rows) <= 25
    assert (record.hidden == whole.hidden[record.hidden_rows]).all()
    assert (record.ids == whole.ids).all()
    assert (record.signal("gate") == whole.signal("gate")).all()


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("abc", "not one string"),
        ([], "no texts"),
        (["ab", "c"], "text 2: has fewer"),
        ([[0.5, 1]], "token ids"),
    ],
)
def test_bad_texts(ouro, texts, message):
    with pytest.raises(InputError, match=message):
        ouro.record_text(texts)


def test_the_cost_of_exits(model):
    policy, losses, depths = middling(model, "entropy"), [], []
    cost = model.measure_exits(TEXTS, policy=policy, prompt_tokens=5, max_new_tokens=6)
    for ids in model._tokenizer.encode(TEXTS):
        decoder = naive.OneByOne(model._network)
        logits, taken = zip(*(decoder.feed(int(token), policy) for token in ids[:-1]), strict=True)
        losses += F.cross_entropy(torch.stack(logits), torch.from_numpy(ids[1:]), reduction="none").tolist()
        depths += taken
    assert cost.real_perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert cost.real_depth == np.mean(depths)
    record = model.record_text(TEXTS)
    predicted = record.loss[np.arange(len(record)), policy.depths(record) - 1]
    assert cost.recorded_perplexity == pytest.approx(np.exp(predicted.mean()), rel=1e-4)
    assert cost.recorded_perplexity != pytest.approx(cost.real_perplexity, rel=1e-5)
    same, agreeing = [], []
    for text in TEXTS:
        early, _ = naive.with_exits(model, text[:5], 6, policy)
        same.append(np.equal(early, naive.uncached(model, text[:5], 6)))
        ids = [*model._tokenizer.encode([text[:5]])[0], *early[:-1]]
        agreeing.append(all_logits(model._network, ids)[-1, -6:].argmax(-1).numpy() == early)
    assert cost.identical == np.all(same, 1).mean()
    assert cost.matching_prefix == np.cumprod(same, 1).mean()
    assert cost.token_agreement == pytest.approx(np.mean(agreeing))


def test_full_depth_costs_nothing(ouro):
    cost = ouro.measure_exits(TEXTS, policy=Policy.fixed(4), max_new_tokens=4)
    assert cost.real_perplexity == pytest.approx(cost.full_perplexity, rel=1e-4)
    assert cost.identical == cost.token_agreement == 1


def test_timing_counts_tokens_and_drafts(ouro):
    options = {"policy": Policy.fixed(1), "max_new_tokens": 4, "repeats": 1}
    timing = ouro.bench_generation(["a", "bc"], **options)
    assert (timing.tokens, timing.mean_depth) == (8, 7 / 4)
    lossless = ouro.bench_generation(["a"], lossless=True, **options)
    assert lossless.ceiling is None
    assert lossless.acceptance_rate is not None
